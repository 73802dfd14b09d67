import itertools

import numpy as np
import pytest

import compjax
from compjax.errors import InputError
from compjax.models import CompositionTable
from tests.toys import config, random_variables

NAMES = {"edge_names": ("none", "a", "b"), "class_names": ("b", "c")}


def chain(*labels, nodes=None):
    nodes, steps = nodes or len(labels) + 1, np.arange(len(labels))
    edges = np.zeros((1, nodes, nodes), int)
    edges[0, steps, steps + 1] = labels
    real = np.arange(nodes)[None] <= len(labels)
    return {"edges": edges, "real": real, "query": np.array([[0, len(labels)]])}


def with_table(model, rules):
    size = len(model.relations)
    table = np.zeros((size,) * 3, "f")
    for rule in rules:
        table[tuple(map(model.relations.index, rule))] = 1
    zeros = {
        "prior": np.zeros(model.num_outputs, "f"),
        "direct": np.zeros(size * model.num_outputs, "f"),
    }
    return {"params": zeros | {"kernel": table.reshape(-1, size)}}


def test_it_equals_a_sum_over_pivots_written_out():
    model, rng = CompositionTable(2, 3, latent=1, **NAMES), np.random.default_rng(0)
    graph = chain(1, 2, 1) | {"edges": rng.integers(3, size=(1, 4, 4))}
    variables = random_variables(model, graph)
    params = variables["params"]
    given, table = np.eye(5)[graph["edges"][0]][..., 1:], params["kernel"].reshape(4, 4, 4) ** 2
    held = given
    for _ in range(3):
        more = given.copy()
        for i, pivot, j in itertools.product(range(4), repeat=3):
            left, right = ((given if a == b else held)[a, b] for a, b in ((i, pivot), (pivot, j)))
            more[i, j] += np.einsum("a,b,abr", left, right, table)
        held = more / np.maximum(1, more.sum(axis=-1, keepdims=True))
    guess = 2e-3 * np.exp(params["prior"]) / np.exp(params["prior"]).sum()
    guess *= np.exp(given[0, 3] @ params["direct"].reshape(4, 2))
    assert model.relations == ["a", "b", "c", "(latent 0)"]
    np.testing.assert_allclose(
        compjax.jit(model.apply)(variables, graph)[0], np.log(held[0, 3, 1:3] + guess), rtol=1e-5
    )


def test_it_finds_the_one_way_to_bracket_a_chain_and_padding_changes_nothing():
    model = CompositionTable(2, 3, **NAMES)
    variables, apply = with_table(model, ["abb"]), compjax.jit(model.apply)
    derived = apply(variables, chain(1, 1, 1, 1, 2))
    np.testing.assert_allclose(np.exp(derived), [[1.001, 0.001]], rtol=1e-5)
    np.testing.assert_allclose(np.exp(apply(variables, chain(1, 1, 2, 1, 1))), 0.001, rtol=1e-5)
    assert model.rules(variables["params"]) == {("a", "b", "b"): 1}

    cyclic = chain(1, 2, nodes=6)
    cyclic["edges"][0, [2, 3, 0], [0, 1, 4]] = 1
    variables = random_variables(model, cyclic)
    cropped = cyclic | {"edges": cyclic["edges"][:, :3, :3], "real": cyclic["real"][:, :3]}
    np.testing.assert_allclose(apply(variables, cyclic), apply(variables, cropped), rtol=1e-5)


def test_too_many_relations_or_too_few_names_are_refused():
    with pytest.raises(InputError, match=r"204 relations .* graphs_edge"):
        CompositionTable(100, 101)
    with pytest.raises(InputError, match="must name every"):
        CompositionTable(3, 3, **NAMES)


@pytest.mark.slow
def test_the_preset_learns_the_table_of_a_group_and_follows_longer_chains(tmp_path):
    task = {"task.name": "relations", "task.sides": 3, "task.test_hops": 12, "task.train_hops": 3}
    task |= {"task.rows_per_hop": 200, "task.test_rows_per_hop": 8, "train.buckets": 1}
    run = compjax.run_sweep(config(task | {"grid.seed": 0, "train.steps": 300}, "graphs"), tmp_path)
    assert run.results.ood_accuracy_k12[0] == 1
    rules = compjax.load_run(tmp_path).member(0).model.rules(run.params(0))
    turns = {rule for rule in rules if all(name.startswith("turn") for name in rule[:2])}
    pairs = itertools.product(range(3), repeat=2)
    assert turns == {(f"turn {a}", f"turn {b}", f"turn {(a + b) % 3}") for a, b in pairs}
