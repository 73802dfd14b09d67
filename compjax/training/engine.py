"""A learner's functions over slabs of members: vmapped, sharded and compiled once."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compjax.tasks.rows import count_rows, take_rows
from compjax.training.devices import core_count
from compjax.training.learner import Learner, Shared, State
from compjax.training.plan import Plan
from compjax.training.streaming import Stream

_MEMBERS, _BATCH, _EVERYWHERE = PartitionSpec("members"), PartitionSpec("batch"), PartitionSpec()


class Engine:
    """The programs of one group. Each takes the slab's arguments first, then shared ones.

    Attributes:
        init: `(values, initial) -> state`.
        advance: `(state, values, shared, start, stop) -> state`, reusing the state's memory.
        feed: `(state, values, batch, shared, step) -> state`: one step, for a `stream`.
        evaluate: By split, `(state, values, shared, step, batch, index) -> per-example values`.
        shared: The learner's shared arrays, on every device; without the rows, for a `stream`.
        stream: The training rows, if they stay on the host.
        held: The places in a slab that are on this process's devices.
        owned: Those of them that it answers for. A member with shards may span processes.
    """

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.learner, self.plan = learner, plan
        self._mesh = _mesh(plan)
        self._by_member = NamedSharding(self._mesh, _MEMBERS)
        self.stream = Stream(learner) if plan.stream else None
        shared = Shared((), learner.frozen) if plan.stream else learner.shared
        self.shared = jax.tree.map(self._replicate, shared)
        places = self.scatter(np.arange(plan.slab, dtype=np.int32)).addressable_shards
        self.held = np.unique([shard.data for shard in places])
        self.owned = np.unique([s.data for s in places if s.replica_id == 0]).astype(int)

        # Not under `shard_map`, where `nn.with_partitioning` would look for the user's own mesh.
        self.init = jax.jit(jax.vmap(learner.init, (0, None)), out_shardings=self._by_member)
        advance = functools.partial(learner.advance, single=plan.stepwise)
        self.advance = self._over_slab(advance, donate=True)
        self.feed = self._over_slab(learner.feed, donate=True, own=3)
        # Splits with the same function share one program.
        evaluator = functools.cache(
            lambda function: self._over_slab(functools.partial(learner.evaluate, function))
        )
        self.evaluate = {
            name: evaluator(learner.task.evaluator(name)) for name in learner.task.rows
        }

    def scatter(self, tree: Any, rows: np.ndarray | None = None) -> Any:
        """Puts host arrays `(slab, ...)`, or these `(slab, ...)` rows of them, on the devices.

        Only the rows at the `held` places are read.
        """
        index = np.arange(self.plan.slab) if rows is None else rows

        def place(leaf: np.ndarray) -> jax.Array:
            def part(where: Any) -> np.ndarray:
                return leaf[index[where[0]]]

            shape = *index.shape, *leaf.shape[1:]
            return jax.make_array_from_callback(shape, self._by_member, part)

        return jax.tree.map(place, tree)

    def compile(self, state: State, values: Mapping[str, jax.Array]) -> None:
        """Compiles all programs side by side, ahead of their first calls.

        Args:
            state: The shapes of one member's state.
            values: One slab's values, on the devices.
        """
        slab = jax.tree.map(lambda s: self._slab_of(s.shape, s.dtype), state)
        common, step = (slab, values, self.shared), np.int32(0)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {}

            def submit(program: Any, *args: Any) -> None:
                key = program, str(jax.tree.map(np.shape, args))
                if key not in jobs:
                    jobs[key] = pool.submit(program.lower(*args).compile)

            if self.stream:
                for rows in self.stream.buckets:
                    submit(self.feed, slab, values, self._batch_like(rows), self.shared, step)
            else:
                submit(self.advance, *common, step, step)
            submit(self.init, values, self.learner.initial)
            for split, program in self.evaluate.items():
                for batch in self.learner.batcher.examples(split):
                    submit(program, *common, step, batch, step)
            for job in jobs.values():
                job.result()

    def _replicate(self, leaf: np.ndarray) -> jax.Array:
        # `device_put` would first send it to every other process, to compare.
        sharding = NamedSharding(self._mesh, _EVERYWHERE)
        return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)

    def _slab_of(self, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.plan.slab, *shape), dtype, sharding=self._by_member)

    def _batch_like(self, rows: Any) -> Any:
        size = min(self.learner.settings.train.batch_size, count_rows(rows))
        return jax.tree.map(lambda x: self._slab_of((size, *x.shape[1:]), x.dtype), rows)

    def _over_slab(self, function: Callable[..., Any], donate: bool = False, own: int = 2) -> Any:
        """Maps a function over a slab. A member has its `own` first arguments; the rest are shared.

        Members are split by hand, which guarantees that their devices never communicate. A batch
        is split by the compiler, so that batch statistics, dropout and losses across rows stay
        what they are on one device.
        """
        if self.plan.shards > 1:
            spread = functools.partial(jax.lax.with_sharding_constraint, shardings=_BATCH)
            function = functools.partial(function, spread=spread)

        def over_chunk(mine: Any, common: Any) -> Any:
            if self.plan.chunk > 1:
                return jax.vmap(lambda args: function(*args, *common))(mine)
            # Without the extra axis XLA picks plain, faster kernels.
            return take_rows(function(*take_rows(mine, 0), *common), None)

        sharded = jax.shard_map(
            over_chunk,
            mesh=self._mesh,
            in_specs=(_MEMBERS, _EVERYWHERE),
            out_specs=_MEMBERS,
            axis_names={"members"} if self.plan.shards > 1 else {"members", "batch"},
            check_vma=False,
        )

        def program(*args: Any) -> Any:
            return sharded(args[:own], args[own:])

        return jax.jit(
            program,
            donate_argnums=(0,) if donate else (),
            out_shardings=self._by_member,
            compiler_options=_compiler_options(self.plan),
        )


def _mesh(plan: Plan) -> Mesh:
    """As many devices of each process. A member's shards are neighbours."""
    processes = range(jax.process_count())
    devices = [jax.local_devices(p)[: plan.devices // len(processes)] for p in processes]
    return Mesh(np.array(devices).reshape(-1, plan.shards), ("members", "batch"))


def _compiler_options(plan: Plan) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {
        # LLVM stops at 256 bits unless told otherwise. A CPU with narrower vectors ignores this.
        "xla_cpu_prefer_vector_width": 512,
        # Once every core has its own members, sharing a product out only costs thread switches.
        "xla_cpu_multi_thread_eigen": plan.devices < core_count() * jax.process_count(),
    }
    if jax.__version__ in ("0.10.2", "0.11.0"):
        # These hand sums of broadcast products to YNNPACK, which gets some wrong and crashes on
        # others. On one thread its matrix products are slower than Eigen's too, so it gets nothing.
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return options
