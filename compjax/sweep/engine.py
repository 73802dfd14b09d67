"""A run's functions over many members: vmapped, sharded and compiled once."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from compjax import compiler
from compjax.devices import core_count
from compjax.reuse import Reused
from compjax.sweep.cpu_forms import in_cpu_forms
from compjax.sweep.gpu_forms import in_gpu_forms
from compjax.sweep.plan import Plan
from compjax.sweep.streaming import Stream
from compjax.tasks.rows import count_rows, take_rows
from compjax.tasks.task import Evaluate
from compjax.training import steps
from compjax.training.hyper import Numbers, as_values
from compjax.training.recipe import Recipe, Shared
from compjax.training.settings import TrainSettings
from compjax.training.state import State

_MEMBERS, _BATCH, _EVERYWHERE = PartitionSpec("members"), PartitionSpec("batch"), PartitionSpec()
_FORMS = {"cpu": in_cpu_forms, "gpu": in_gpu_forms}


class Engine:
    """The programs of one group. Each takes the arguments of one call's members first.

    Attributes:
        init: `(values, initial) -> state`.
        advance: `(state, values, shared, start, stop) -> state`, reusing the state's memory.
        advance_once: `(state, values, batch, shared, step) -> state`; a batch only for a `stream`.
        evaluate: By split, `(state, values, shared, batch, index) -> per-example values`.
        where: `(mask, tree, other) -> tree`, which takes the other's rows where the mask is off.
        shared: The recipe's shared arrays, on every device; without the rows, for a `stream`.
        stream: The training rows, if they stay on the host.
        held: The places in a call that are on this process's devices.
        owned: Those of them that it answers for. A member with shards may span processes.
    """

    def __init__(self, recipe: Recipe, plan: Plan, shared: Shared | None = None) -> None:
        self.recipe, self.plan = recipe, plan
        self._mesh = _mesh(plan)
        self._by_member = NamedSharding(self._mesh, _MEMBERS)
        self.stream = Stream(recipe) if plan.stream else None
        if shared is None:
            on_host = Shared((), recipe.parametrization.frozen) if plan.stream else recipe.shared
            shared = jax.tree.map(self._replicate, on_host)
        self.shared = shared
        places = self.scatter(np.arange(plan.per_call, dtype=np.int32)).addressable_shards
        self.held = np.unique([shard.data for shard in places])
        self.owned = np.unique([s.data for s in places if s.replica_id == 0]).astype(int)

        # Not under `shard_map`, where `nn.with_partitioning` would look for the user's own mesh.
        init = jax.vmap(functools.partial(steps.init, recipe), (0, None))
        options = {"out_shardings": self._by_member, "compiler_options": compiler.quickly()}
        self.init = Reused(init, options)
        self.where = Reused(jax.vmap(optax.tree.where), options)
        self.advance = self._mapped(steps.advance, trains=True)
        self.advance_once = self._mapped(steps.advance_once, trains=True, own=3)
        # Splits with the same function share one program.
        evaluator = functools.cache(functools.partial(self._mapped, _score))
        self.evaluate = {name: evaluator(recipe.task.evaluator(name)) for name in recipe.task.rows}

    def with_plan(self, plan: Plan) -> "Engine":
        """An engine for another plan, which shares what it can with this one."""
        if plan == self.plan:
            return self
        fits = (_mesh(plan), plan.stream) == (self._mesh, self.plan.stream)
        return Engine(self.recipe, plan, self.shared if fits else None)

    def scatter(self, tree: chex.ArrayTree, rows: np.ndarray | None = None) -> chex.ArrayTree:
        """Puts host arrays `(members, ...)`, or these rows of them, on the devices.

        Only the rows at the `held` places are read.
        """
        index = np.arange(self.plan.per_call) if rows is None else rows

        def place(leaf: np.ndarray) -> jax.Array:
            def part(where: Any) -> np.ndarray:
                return leaf[index[where[0]]]

            shape = *index.shape, *leaf.shape[1:]
            return jax.make_array_from_callback(shape, self._by_member, part)

        return jax.tree.map(place, tree)

    def compile(self, state: State, member: Numbers, init: bool = True) -> None:
        """Compiles all programs side by side, ahead of their first calls.

        Args:
            state: The shapes of one member's state.
            member: Any member's values.
            init: Whether members will start on this engine.
        """
        one = state, as_values(member)
        states, values = jax.tree.map(lambda s: self._for_members(s.shape, s.dtype), one)
        common, step = (states, values, self.shared), np.int32(0)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {}

            def submit(program: Reused, *args: chex.ArrayTree) -> None:
                if (job := program.prepare(*args)) not in jobs:
                    jobs[job] = pool.submit(job)

            if self.stream:
                for rows in self.stream.buckets:
                    submit(
                        self.advance_once, states, values, self._batch_like(rows), self.shared, step
                    )
            elif self.plan.stepwise:
                submit(self.advance_once, states, values, None, self.shared, step)
            else:
                submit(self.advance, *common, step, step)
            if init:
                submit(self.init, values, self.recipe.parametrization.initial)
            for split, program in self.evaluate.items():
                for batch in self.recipe.batcher.examples(split):
                    submit(program, *common, batch, step)
            for job in jobs.values():
                job.result()

    def _replicate(self, leaf: np.ndarray) -> jax.Array:
        # `device_put` would first send it to every other process, to compare.
        sharding = NamedSharding(self._mesh, _EVERYWHERE)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

    def _for_members(self, shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.plan.per_call, *shape), dtype, sharding=self._by_member)

    def _batch_like(self, rows: chex.ArrayTree) -> chex.ArrayTree:
        size = min(self.recipe.train.batch_size, count_rows(rows))
        return jax.tree.map(lambda x: self._for_members((size, *x.shape[1:]), x.dtype), rows)

    def _mapped(
        self,
        function: Callable[..., chex.ArrayTree],
        *fixed: object,
        trains: bool = False,
        own: int = 2,
    ) -> Reused:
        """`function(recipe, *fixed, ...)` over members. Each has its `own` next arguments.

        Members are split by hand, which guarantees that their devices never communicate. A batch
        is split by the compiler, so that batch statistics, dropout and losses across rows stay
        what they are on one device.
        """
        function = functools.partial(function, self.recipe, *fixed)
        if self.plan.shards > 1:
            spread = functools.partial(jax.lax.with_sharding_constraint, shardings=_BATCH)
            function = functools.partial(function, spread=spread)

        def over_chunk(mine: chex.ArrayTree, common: chex.ArrayTree) -> chex.ArrayTree:
            if self.plan.chunk > 1:
                return jax.vmap(lambda args: function(*args, *common))(mine)
            # Without the extra axis XLA picks plain, faster kernels.
            return take_rows(function(*take_rows(mine, 0), *common), None)

        in_forms = _FORMS.get(_platform())
        sharded = jax.shard_map(
            in_forms(over_chunk) if in_forms else over_chunk,
            mesh=self._mesh,
            in_specs=(_MEMBERS, _EVERYWHERE),
            out_specs=_MEMBERS,
            axis_names={"members"} if self.plan.shards > 1 else {"members", "batch"},
            check_vma=False,
        )

        def program(*args: chex.ArrayTree) -> chex.ArrayTree:
            return sharded(args[:own], args[own:])

        options = {"out_shardings": self._by_member, "donate_argnums": (0,) if trains else ()}
        return Reused(program, options | {"compiler_options": self._compiler_options(trains)})

    def _compiler_options(self, trains: bool) -> dict[str, object]:
        if _platform() == "gpu":
            return _gpu_options(self.recipe.train) if trains else compiler.quickly()
        return _cpu_options(self.plan) if _platform() == "cpu" else {}


def _score(
    recipe: Recipe, function: Evaluate, state: State, *args: Any, **spread: Any
) -> dict[str, jax.Array]:
    """Each member is scored at its own step, since selected weights come from different ones."""
    values, shared, *batch = args
    return steps.score(recipe, function, state, values, shared, state.step, *batch, **spread)


def _mesh(plan: Plan) -> Mesh:
    """As many devices of each process. A member's shards are neighbours."""
    processes = range(jax.process_count())
    devices = [jax.local_devices(p)[: plan.devices // len(processes)] for p in processes]
    return Mesh(np.array(devices).reshape(-1, plan.shards), ("members", "batch"))


def _platform() -> str:
    return jax.default_backend()


def _gpu_options(train: TrainSettings) -> dict[str, object]:
    """Triton's kernels repay their search on tensor cores, which float32 products do not use."""
    exact = (train.matmul_precision, train.compute_dtype) == ("highest", "float32")
    return compiler.WITHOUT_TRITON_PRODUCTS if exact else {}


def _cpu_options(plan: Plan) -> dict[str, object]:
    options: dict[str, object] = {
        # LLVM stops at 256 bits unless told otherwise. A CPU with narrower vectors ignores this.
        "xla_cpu_prefer_vector_width": 512,
        # Once every core has its own members, sharing a product out only costs thread switches.
        "xla_cpu_multi_thread_eigen": plan.devices < core_count() * jax.process_count(),
        # It would drop the barriers of `cpu_forms` before they have kept anything from fusing.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    }
    if compiler.is_affected():
        # The guard leaves YNNPACK the matrix products, but on one thread Eigen's are faster.
        options[compiler.YNNPACK_SHARE] = ""
    return options
