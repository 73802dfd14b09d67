"""A config's training steps alone, on the path and with the plan that `run_sweep` would take."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from compjax.presets.fields import to_fields
from compjax.tasks.rows import take_rows
from compjax.training import devices
from compjax.training.engine import Engine
from compjax.training.grid import Grid, as_arrays
from compjax.training.plan import choose_plan
from compjax.training.population import Population
from compjax.workflows.groups import Given, build_groups
from experiments.benchmarks.measure import matmul_flops


class Training:
    """A contender whose units are member-steps.

    Attributes:
        learner: The config's one group's.
        members: Their values.
        flops: In the matrix products of one member-step.
    """

    def __init__(self, config: ConfigDict, steps: int, **given: Any) -> None:
        fields = to_fields(config)
        (group,) = build_groups(fields, Grid.parse(fields["grid"]), Given(**given))
        self.learner, self.members, self._steps = group.learner, group.members, steps
        execution = self.learner.settings.execution
        hardware = devices.detect(execution)
        plan = choose_plan(len(self.members), group.traced.footprint, hardware, execution)
        self._population = Population(Engine(self.learner, plan), self.members)
        self._population.initialize()
        one = group.traced.state, take_rows(as_arrays(self.members), 0), self.learner.shared
        step = jax.make_jaxpr(self.learner.advance)(*one, np.int32(0), np.int32(1))
        self.flops = matmul_flops(step.jaxpr)

    def __call__(self) -> float:
        self._population.advance(0, self._steps)
        return self._steps * len(self.members)
