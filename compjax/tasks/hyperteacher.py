"""The hyperteacher of arXiv 2507.07207: a task is a subset of modules, which sum to a network.

Shape letters: T tasks, N inputs of each, M modules, D inputs, hidden units and outputs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from compjax.errors import require
from compjax.tasks.supports import Support, draw_support
from compjax.tasks.task import BoundModel, Context, Task

_EVALUATED_INPUTS = 256


def hyperteacher_task(
    *,
    modules: int = 8,
    most_active: int = 3,
    size: int = 8,
    inputs_per_row: int = 4,
    coverage: float = 0.2,
    support: Support = "random",
    seed: int = 0,
) -> Task:
    """From the modules' strengths and an input, to the output of the network that they sum to.

    A row is one subset with many inputs. `train` samples rows; `seen` has fixed ones of the same
    subsets, and `ood` of a fifth that is always the same. `r2` is taken within each row and
    output, since pooling the subsets would inflate it.

    Args:
        modules: Of the teacher.
        most_active: The size of the largest subsets.
        size: The teacher's inputs, hidden units and outputs.
        inputs_per_row: In `train`; the other splits have 256.
        coverage: The share of all subsets that is trained on, up to 0.8.
        support: Which those are; see `draw_support`.
        seed: Of that choice. The teacher depends on its sizes alone.

    Raises:
        InputError: If an option is out of range, or no such support is found.
    """
    require(min(size, inputs_per_row) >= 1, "task.size and task.inputs_per_row must be at least 1")
    train, test = (
        jnp.array([[m in subset for m in range(modules)] for subset in part])
        for part in draw_support(modules, most_active, coverage, support, seed)
    )
    teacher = Teacher.draw(modules, most_active, size)

    def sample(key: jax.Array, n: int) -> tuple[jax.Array, jax.Array]:
        which, rest = jax.random.split(key)
        return teacher.rows(rest, jax.random.choice(which, train, (n,)), inputs_per_row)

    def fixed(active: jax.Array, stream: int) -> tuple[jax.Array, jax.Array]:
        # Each subset recurs with other strengths of its modules.
        repeated = jnp.resize(active, (max(len(active), 4 * len(test)), modules))
        return teacher.rows(jax.random.key(stream), repeated, _EVALUATED_INPUTS)

    return Task(
        splits={"train": sample, "seen": fixed(train, 1), "ood": fixed(test, 2)},
        loss=_errors,
        evaluate={"train": functools.partial(_evaluate, False)}
        | dict.fromkeys(["seen", "ood"], functools.partial(_evaluate, True)),
        inputs=lambda batch: batch[0].reshape(-1, modules + size),
        headline="ood_r2",
        sizes={"num_outputs": size},
        sample_rows=256,
        name="hyperteacher",
    )


class Teacher(NamedTuple):
    """The modules' weights `(M, D, D)` and biases `(M, D)`, and their shared readout `(D, D)`."""

    weights: jax.Array
    biases: jax.Array
    readout: jax.Array
    most_active: int

    @classmethod
    def draw(cls, modules: int, most_active: int, size: int) -> "Teacher":
        """Always the same one for these sizes."""
        keys = jax.random.split(jax.random.key(0), 3)
        normal = jax.nn.initializers.variance_scaling(3**0.5, "fan_in", "truncated_normal")
        weights = jax.vmap(lambda key: normal(key, (size, size)))(
            jax.random.split(keys[0], modules)
        )
        biases = jax.random.uniform(keys[1], (modules, size), maxval=0.5)
        return cls(weights, biases, normal(keys[2], (size, size)), most_active)

    def rows(
        self, key: jax.Array, active_TM: jax.Array, inputs: int
    ) -> tuple[jax.Array, jax.Array]:
        """For each task, the student's inputs `[z, x]` `(T, N, M + D)` and targets `(T, N, D)`."""
        z_key, x_key = jax.random.split(key)
        z_TM = active_TM * jax.random.randint(z_key, active_TM.shape, 5, 11) / 10
        x_TND = jax.random.uniform(x_key, (len(z_TM), inputs, len(self.readout)), minval=-1)
        shares = z_TM / self.most_active**0.5
        with jax.default_matmul_precision("highest"):
            hidden = jnp.einsum("tm,tni,mih->tnh", shares, x_TND, self.weights)
            y_TND = jax.nn.relu(hidden + (shares @ self.biases)[:, None]) @ self.readout
        return jnp.concatenate([jnp.repeat(z_TM[:, None], inputs, axis=1), x_TND], axis=-1), y_TND


def _errors(model: BoundModel, batch: tuple[jax.Array, jax.Array], context: Context) -> jax.Array:
    x, y = batch
    return jnp.square(model(x.reshape(-1, x.shape[-1])).reshape(y.shape) - y).mean(axis=1)


def _evaluate(
    with_r2: bool, model: BoundModel, batch: tuple[jax.Array, jax.Array], context: Context
) -> dict[str, jax.Array]:
    errors_TD = _errors(model, batch, context)
    r2 = {"r2": (1 - errors_TD / batch[1].var(axis=1)).mean(axis=1)} if with_r2 else {}
    return {"loss": errors_TD.mean(axis=1), **r2}
