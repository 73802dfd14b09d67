"""`run_sweep`: the main job."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from compjax import hosts
from compjax.errors import require
from compjax.models.calling import flatten
from compjax.presets.fields import to_fields
from compjax.progress import Display
from compjax.runs.checkpoints import save_frozen
from compjax.runs.folder import claim, existing_run
from compjax.runs.ledger import Ledger
from compjax.runs.manifest import Manifest, Member, library_versions
from compjax.runs.results import write_tables
from compjax.tasks.task import Loss
from compjax.training import devices
from compjax.training.grid import Grid
from compjax.training.interrupts import StopRequest
from compjax.training.learner import OptimizerFactory
from compjax.training.plan import Plan, choose_plan
from compjax.training.preflight import check_ids
from compjax.training.resume import starting_points
from compjax.training.trainer import Callback, Trainer
from compjax.workflows.describe import describe_value
from compjax.workflows.groups import Given, Group, ModelSource, TaskSource, build_groups
from compjax.workflows.monitors import Monitor, OwnMonitor
from compjax.workflows.pivots import record_pivots
from compjax.workflows.run import Run


def run_sweep(
    config: ConfigDict | Mapping[str, Any],
    out_dir: str | os.PathLike[str],
    *,
    task: TaskSource | None = None,
    model: ModelSource | None = None,
    optimizer: OptimizerFactory | None = None,
    initial: Mapping[str, Any] | None = None,
    frozen: Mapping[str, Any] | None = None,
    penalty: Loss | None = None,
    monitor: OwnMonitor | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """Trains every member of a grid into a run folder, and writes its report.

    Called again on the same folder it resumes, and trains only what is missing. On a CPU, call
    `use_all_cores()` first. After `jax.distributed.initialize`, call it in every process: they
    share the members out.

    Args:
        config: From `get_config`. It is not changed.
        out_dir: A new or empty folder, or one that holds this sweep.
        task: In place of `config.task`: a `Task`, or `task(config)` to build one for each group.
        model: In place of `config.model`: a Linen module from a batch to outputs, or
            `model(config, task)`. It is passed `train=` if its `__call__` takes that.
        optimizer: In place of `config.optimizer`, schedule and clipping included:
            `optimizer(hyper)` gives an Optax transformation from a member's traced values, such
            as `hyper.learning_rate` and `hyper.weight_decay`.
        initial: Weights that every member starts from: a `params` tree, or variables with
            `params` and `batch_stats`. Whatever it lacks is initialised as usual.
        frozen: Part of a `params` tree that is not trained, and is held and saved only once.
        penalty: In place of `config.penalty`: `penalty(model, batch, context)`, as for a task's
            loss. It is added to that, times `grid.scalars.penalty` (by default 1).
        monitor: From a `Snapshot` to a dict of numbers, on the host. Whenever metrics are
            recorded, each is too, as `monitor/NAME`.
        callback: Receives each new row of `run.metrics`, as a dict; in process 0 only.
        progress: Whether to show progress on standard error.
        report: Whether to write `report.html` and the phase diagram.

    Returns:
        The finished run.

    Raises:
        InputError: Before compiling or writing, for a mistake in the config, data, model or path.
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM.
        OSError: If a checkpoint could not be saved, or another process has ended.
    """
    given = Given(task, model, optimizer, initial, frozen, penalty)
    return sweep_given(config, out_dir, given, monitor, callback, progress, report)


@hosts.together()
def sweep_given(
    config: ConfigDict | Mapping[str, Any],
    out_dir: str | os.PathLike[str],
    given: Given,
    monitor: OwnMonitor | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """`run_sweep`, for other workflows too."""
    root = Path(out_dir).expanduser().resolve()
    existing_run(root)
    require(callback is None or callable(callback), "callback must be a function of one dict")
    require(monitor is None or callable(monitor), "monitor must be a function of one snapshot")
    fields = to_fields(config, own=[n for n in ("task", "model") if getattr(given, n) is not None])
    grid = Grid.parse(fields["grid"])
    groups = build_groups(fields, grid, given)
    hardware = devices.detect(groups[0].learner.settings.execution)
    for group in groups:
        _plan(group, len(group.members), hardware)
        check_ids(group.learner, group.traced.state)
    monitors = [
        Monitor(group, monitor) if monitor or group.learner.settings.monitor.measures else None
        for group in groups
    ]

    fields["grid"] = grid.traced | {"scalars": grid.scalars, "axes": grid.axes}
    proposed = Manifest(
        config=describe_value(fields),
        groups=[group.record for group in groups],
        members=[Member(i, values) for i, group in enumerate(groups) for values in group.members],
        versions=library_versions(),
        hardware=devices.describe(),
    )
    hosts.agree(
        [str(root), dataclasses.asdict(proposed) | {"hardware": None}],
        "differ in --out, the config, the data, the code or library versions; start all alike",
    )
    with claim(root, proposed) as manifest:
        if groups[0].learner.frozen:
            save_frozen(root, flatten(groups[0].learner.frozen))
        _train(root, manifest, groups, monitors, hardware, callback, progress)
        run = Run(root, built=[group.learner for group in groups])
        if hosts.is_leader():
            record_pivots(run)
            if report:
                run.write_report()
    return run


def _train(
    root: Path,
    manifest: Manifest,
    groups: list[Group],
    monitors: list[Monitor | None],
    hardware: devices.Hardware,
    callback: Callback | None,
    progress: bool,
) -> None:
    ledger = Ledger(root)
    ids = [[m for m, x in enumerate(manifest.members) if x.group == i] for i in range(len(groups))]
    points = [
        starting_points(ledger, members, group.learner.settings, group.traced.footprint.state)
        for group, members in zip(groups, ids, strict=True)
    ]
    steps_left = [
        group.learner.settings.train.steps - (checkpoint.step if checkpoint else 0)
        for group, starts in zip(groups, points, strict=True)
        for checkpoint, members in starts.items()
        for _ in members
    ]
    resumed = [c.step for starts in points for c in starts if c]

    display = Display(sum(steps_left), progress and hosts.is_leader(), "Trained", "member-steps")
    with StopRequest() as stop, display:
        stop.check()  # Also, the leader prunes nothing until every process has looked.
        display.note(_opening(root, len(manifest.members), len(steps_left), resumed))
        for note in dict.fromkeys(note for group in groups for note in group.learner.task.notes):
            display.note(note)
        trainer = Trainer(manifest, ledger, display, stop, callback)
        try:
            for group, members, starts, monitor in zip(groups, ids, points, monitors, strict=True):
                trainer.prune(members, group.learner.settings)
                if starts:
                    plan = _plan(group, max(map(len, starts.values())), hardware)
                    display.note(_describe(group, plan, hardware))
                    trainer.train_group(group.learner, group.traced, plan, starts, monitor)
        finally:
            # From the disk, so that the tables never promise what a failed save has lost.
            if hosts.is_leader():
                write_tables(root, manifest, Ledger(root) if any(points) else ledger)
    stop.check()


def _plan(group: Group, members: int, hardware: devices.Hardware) -> Plan:
    return choose_plan(members, group.traced.footprint, hardware, group.learner.settings.execution)


def _opening(root: Path, members: int, left: int, resumed: list[int]) -> str:
    if not left:
        return f"Nothing to train: all {members} members of {root} are finished."
    count = f"{left} of {members}" if left < members else f"{members}"
    resuming = f", resuming from step {min(resumed)}" if resumed else ""
    return f"Training {count} member{'s' * (members > 1)} into {root}{resuming}."


def _describe(group: Group, plan: Plan, hardware: devices.Hardware) -> str:
    record = group.record
    axes = "".join(f"{path}={value}, " for path, value in record.values.items())
    layout = [
        f"{plan.devices} {hardware.platform} device{'s' * (plan.devices > 1)}"
        + f" in {hardware.hosts} processes" * (hardware.hosts > 1),
        f"each batch over {plan.shards}" * (plan.shards > 1),
        f"chunks of {plan.chunk}, {plan.block} in memory",
        "rows streamed from the host" * plan.stream,
    ]
    return (
        f"{record.model['name']} on {record.task['name']} ({axes}{record.model['parameters']:,} "
        f"parameters): {', '.join(filter(None, layout))}."
    )
