"""A learner's functions over slabs of members: vmapped, sharded and compiled once."""

import concurrent.futures
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compjax.tasks.rows import take_rows
from compjax.training.devices import core_count
from compjax.training.learner import Learner, State
from compjax.training.plan import Plan

_MEMBERS, _EVERYWHERE = PartitionSpec("members"), PartitionSpec()


class Engine:
    """The programs of one group. Each takes the slab's arguments first, then shared ones.

    Attributes:
        init: `(values, initial) -> state`.
        advance: `(state, values, shared, start, stop) -> state`, reusing the state's memory.
        evaluate: By split, `(state, values, shared, step, batch, index) -> per-example values`.
        shared: The learner's shared arrays, on every device.
    """

    def __init__(self, learner: Learner, plan: Plan) -> None:
        self.learner, self.plan = learner, plan
        self._mesh = Mesh(np.array(jax.local_devices()[: plan.devices]), ("members",))
        self.shared = self.replicate(learner.shared)
        # Not under `shard_map`, where `nn.with_partitioning` would look for the user's own mesh.
        self.init = jax.jit(
            jax.vmap(learner.init, (0, None)), out_shardings=NamedSharding(self._mesh, _MEMBERS)
        )
        advance = functools.partial(learner.advance, single=plan.stepwise)
        self.advance = self._over_slab(advance, donate=True)
        # Splits with the same function share one program.
        evaluator = functools.cache(
            lambda function: self._over_slab(functools.partial(learner.evaluate, function))
        )
        self.evaluate = {
            name: evaluator(learner.task.evaluator(name)) for name in learner.task.rows
        }

    def scatter(self, tree: Any) -> Any:
        """Puts a slab's host arrays `(slab, ...)` on the devices, a chunk on each."""
        return jax.device_put(tree, NamedSharding(self._mesh, _MEMBERS))

    def replicate(self, tree: Any) -> Any:
        """Puts host arrays on every device."""
        return jax.device_put(tree, NamedSharding(self._mesh, _EVERYWHERE))

    def compile(self, state: State, values: Mapping[str, jax.Array]) -> None:
        """Compiles all programs side by side, ahead of their first calls.

        Args:
            state: The shapes of one member's state.
            values: One slab's values, on the devices.
        """
        sharding = NamedSharding(self._mesh, _MEMBERS)
        slab = jax.tree.map(
            lambda s: jax.ShapeDtypeStruct((self.plan.slab, *s.shape), s.dtype, sharding=sharding),
            state,
        )
        common, step = (slab, values, self.shared), np.int32(0)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = {}

            def submit(program: Any, *args: Any) -> None:
                key = program, str(jax.tree.map(np.shape, args))
                if key not in jobs:
                    jobs[key] = pool.submit(program.lower(*args).compile)

            submit(self.advance, *common, step, step)
            submit(self.init, values, self.learner.initial)
            for split, program in self.evaluate.items():
                for batch in self.learner.batcher.examples(split):
                    submit(program, *common, step, batch, step)
            for job in jobs.values():
                job.result()

    def _over_slab(self, function: Callable[..., Any], donate: bool = False) -> Any:
        """Maps `function(state, values, ...)` over a slab; its other arguments are shared."""

        def over_chunk(mine: Any, common: Any) -> Any:
            if self.plan.chunk > 1:
                return jax.vmap(lambda args: function(*args, *common))(mine)
            # Without the extra axis XLA picks plain, faster kernels.
            return take_rows(function(*take_rows(mine, 0), *common), None)

        # Unlike automatic partitioning, this guarantees that devices never communicate.
        sharded = jax.shard_map(
            over_chunk,
            mesh=self._mesh,
            in_specs=(_MEMBERS, _EVERYWHERE),
            out_specs=_MEMBERS,
            check_vma=False,
        )

        def program(state: State, values: Any, *common: Any) -> Any:
            return sharded((state, values), common)

        return jax.jit(
            program,
            donate_argnums=(0,) if donate else (),
            out_shardings=NamedSharding(self._mesh, _MEMBERS),
            compiler_options=_compiler_options(self.plan),
        )


def _compiler_options(plan: Plan) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    return {
        # LLVM stops at 256 bits unless told otherwise. A CPU with narrower vectors ignores this.
        "xla_cpu_prefer_vector_width": 512,
        # Once every core has its own members, sharing a product out only costs thread switches.
        "xla_cpu_multi_thread_eigen": plan.devices < core_count(),
    }
