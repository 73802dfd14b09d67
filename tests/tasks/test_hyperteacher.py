import itertools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from compjax import InputError
from compjax.exposure import split_by_coverage
from compjax.tasks.hyperteacher import Teacher, hyperteacher_task
from compjax.tasks.supports import Support, draw_support


@pytest.mark.parametrize("kind", get_args(Support))
def test_supports_are_of_their_kind_and_share_a_test_set(kind):
    train, test = draw_support(8, 3, 0.2, kind, seed=1)
    assert test == draw_support(8, 3, 0.8, "random", seed=0)[1]
    found = compjax.audit(train, test).summary
    assert (found["n_train"], found["n_test_seen_in_train"]) == (18, 0)
    assert found["n_train_islands"] == 1 + (kind == "disconnected")
    assert found["n_unseen_atoms"] == (kind == "withheld")


def test_the_teacher_follows_its_formula():
    teacher = Teacher.draw(4, 3, 5)
    (inputs,), (y,) = teacher.rows(jax.random.key(1), jnp.array([[1, 0, 1, 0]]), 2)
    z, x = np.split(np.asarray(inputs[1]), [4])
    hidden = sum(z[m] / 3**0.5 * (x @ teacher.weights[m] + teacher.biases[m]) for m in range(4))
    np.testing.assert_allclose(y[1], np.maximum(hidden, 0) @ teacher.readout, atol=1e-5)
    assert ((z >= 0.5) == [1, 0, 1, 0]).all()


@pytest.mark.parametrize(("modules", "most", "seed"), [(8, 3, 1), (12, 2, 2), (6, 4, 3)])
def test_a_random_support_is_that_of_split_by_coverage(modules, most, seed):
    every = (itertools.combinations(range(modules), k) for k in range(1, most + 1))
    subsets = list(map(frozenset, itertools.chain(*every)))
    pool, test = ([subsets[i] for i in part] for part in split_by_coverage(subsets, 0.8))
    chosen = split_by_coverage(pool, round(0.3 * len(subsets)) / len(pool), seed=seed).train
    assert draw_support(modules, most, 0.3, "random", seed) == ([pool[i] for i in chosen], test)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"most_active": 8}, "task.most_active must be from 2"),
        ({"modules": 100}, "166,750 subsets"),
        ({"coverage": 0.9}, "at most 0.8"),
        ({"coverage": 0.01}, "cannot join all modules"),
        ({"coverage": 0.8, "support": "withheld"}, "no withheld support"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        hyperteacher_task(**options)
