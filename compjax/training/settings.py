"""The config's sections, typed and checked. `compjax.presets.defaults` explains each field."""

import dataclasses
from typing import Any, Literal

import numpy as np

from compjax.errors import at_least, require

# These may change when a sweep resumes; every other field is part of what the run is.
EXECUTION_FIELDS = (
    "execution.",
    "checkpoint.",
    "monitor.",
    "train.checkpoint_every",
    "eval.every",
    "eval.rows",
    "eval.predictions",
)

# These make members, or may change: the rest of a config is what a group's members share.
NOT_OF_A_GROUP = ("grid.", *EXECUTION_FIELDS)


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    """`config.train`."""

    steps: int
    batch_size: int
    microbatches: int
    buckets: int
    checkpoint_every: int
    matmul_precision: Literal["default", "high", "highest"]
    compute_dtype: Literal["float32", "bfloat16"]

    def __post_init__(self) -> None:
        at_least(
            "train", self, steps=1, batch_size=1, microbatches=1, buckets=1, checkpoint_every=0
        )
        require(self.steps < 2**31, f"train.steps must be below 2**31, not {self.steps}")


@dataclasses.dataclass(frozen=True)
class InitSettings:
    """`config.init`."""

    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """`config.optimizer`."""

    name: Literal["adamw", "sgd"]
    b1: float
    b2: float
    eps: float
    momentum: float
    clip_norm: float | None
    schedule: Literal["constant", "cosine", "linear"]
    warmup: float
    start_factor: float
    end_factor: float

    def __post_init__(self) -> None:
        at_least("optimizer", self, eps=0, start_factor=0, end_factor=0)
        for name in ("b1", "b2", "momentum", "warmup"):
            value = getattr(self, name)
            require(0 <= value < 1, f"optimizer.{name} must be a fraction in [0, 1), not {value}")
        require(
            self.clip_norm is None or self.clip_norm > 0,
            f"optimizer.clip_norm must be above 0, not {self.clip_norm}; use none for no clipping",
        )


@dataclasses.dataclass(frozen=True)
class PenaltySettings:
    """`config.penalty`."""

    name: str | None
    parameters: tuple[str, ...] | None

    def __post_init__(self) -> None:
        require(
            self.name or not self.parameters, "penalty.parameters needs a penalty.name; set one"
        )


@dataclasses.dataclass(frozen=True)
class MonitorSettings:
    """`config.monitor`."""

    measures: tuple[str, ...] | None
    parameters: tuple[str, ...] | None
    sites: tuple[str, ...] | None

    def __post_init__(self) -> None:
        require(
            self.measures or not (self.parameters or self.sites),
            "monitor.parameters and monitor.sites need monitor.measures, such as stable_rank",
        )


@dataclasses.dataclass(frozen=True)
class EvalSettings:
    """`config.eval`."""

    every: int | None
    rows: int | None
    batch_size: int
    predictions: bool

    def __post_init__(self) -> None:
        at_least("eval", self, every=1, rows=1, batch_size=1)


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    """`config.checkpoint`."""

    log_spaced: int
    keep: int | None
    weights_only: bool

    def __post_init__(self) -> None:
        at_least("checkpoint", self, log_spaced=0, keep=1)


@dataclasses.dataclass(frozen=True)
class ExecutionSettings:
    """`config.execution`."""

    devices: int | None = None
    chunk: int | None = None
    block: int | None = None
    memory_gb: float | None = None
    shards: int | None = None
    stream: bool | None = None

    def __post_init__(self) -> None:
        at_least("execution", self, devices=1, chunk=1, block=1, memory_gb=0, shards=1)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything the trainer reads from one group's config."""

    train: TrainSettings
    init: InitSettings
    optimizer: OptimizerSettings
    penalty: PenaltySettings
    eval: EvalSettings
    monitor: MonitorSettings
    checkpoint: CheckpointSettings
    execution: ExecutionSettings

    def eval_steps(self) -> set[int]:
        """When metrics are recorded."""
        steps = self.train.steps
        return {*range(0, steps, self.eval.every or -(-steps // 10)), steps}

    def checkpoint_steps(self) -> set[int]:
        """When checkpoints are saved; empty if they are off."""
        steps, every = self.train.steps, self.train.checkpoint_every
        chosen = {round(step) for step in np.geomspace(1, steps, self.checkpoint.log_spaced)}
        if every:
            chosen.update(range(0, steps, every))
        return chosen | {0, steps} if chosen else set()
