"""`run_sweep`: the main job."""

import dataclasses
import functools
import os
from pathlib import Path

import chex

from compjax import devices, hosts, registry
from compjax.errors import require, warn
from compjax.models.trees import flatten
from compjax.presets.fields import ConfigLike
from compjax.runs.checkpoints import save_frozen
from compjax.runs.events import require_tensorboard
from compjax.runs.folder import claim, existing_run
from compjax.runs.manifest import Manifest, Member, library_versions
from compjax.runs.texts import save_texts
from compjax.sweep.extending import as_it_was, extension
from compjax.sweep.format_1 import check_by_replay
from compjax.sweep.groups import build_groups, with_behaviour, with_location
from compjax.sweep.monitors import Monitor, OwnMonitor
from compjax.sweep.recording import Callback
from compjax.sweep.run import Run
from compjax.sweep.spec import Given, ModelSource, Spec, TaskSource
from compjax.sweep.work import train_groups
from compjax.tasks.task import Loss
from compjax.training.optimizers import OptimizerSource
from compjax.training.preflight import check_ids


def run_sweep(
    config: ConfigLike,
    out_dir: str | os.PathLike[str],
    *,
    task: TaskSource | None = None,
    model: ModelSource | None = None,
    optimizer: OptimizerSource | None = None,
    initial: chex.ArrayTree | None = None,
    frozen: chex.ArrayTree | None = None,
    penalty: Loss | None = None,
    monitor: OwnMonitor | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """Trains every member of a grid into a run folder, and writes its report.

    Called again on the same folder it resumes, and trains only what is missing: further members,
    or with a larger `train.steps`, further steps. If memory runs out, it goes on with fewer members
    at a time. After `jax.distributed.initialize`, call it in every process: they share the
    members out.

    Args:
        config: From `get_config`. It is not changed.
        out_dir: A new or empty folder, or one that holds this sweep.
        task: In place of `config.task`: a `Task`, or `task(config)` to build one for each group.
        model: In place of `config.model`: a Linen module or an adapter's result, as for
            `make_trainer`; or `model(config, task)` to build one for each group.
        optimizer: In place of `config.optimizer`, schedule and clipping included: an Optax
            transformation, or `optimizer(hyper)` to make one from a member's traced values, such
            as `hyper.learning_rate` and each of `grid.scalars`.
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
        InputError: Before training or writing, for a mistake in the config, data, model or path.
        KeyboardInterrupt: After saving, on Ctrl-C or SIGTERM.
        OSError: If a checkpoint could not be saved, or another process has ended.

    Example:
        >>> import compjax, tempfile, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(64, 4))
        >>> task = compjax.Task.from_arrays(train=(x, x.argmax(axis=1)))
        >>> config = compjax.get_config()
        >>> config.grid.seed, config.train.steps = (0, 1), 10
        >>> folder = tempfile.mkdtemp()
        >>> run = compjax.run_sweep(config, folder, task=task, progress=False, report=False)
        >>> run.results.status.tolist()
        ['ok', 'ok']
    """
    devices.claim_cores()
    given = Given(task, model, optimizer, initial, frozen, penalty)
    return sweep_given(config, out_dir, given, monitor, callback, progress, report)


@hosts.together()
def sweep_given(
    config: ConfigLike,
    out_dir: str | os.PathLike[str],
    given: Given,
    monitor: OwnMonitor | None = None,
    callback: Callback | None = None,
    progress: bool = True,
    report: bool = True,
) -> Run:
    """`run_sweep`, for instruments too."""
    root = Path(out_dir).expanduser().resolve()
    old = existing_run(root)
    require(callback is None or callable(callback), "callback must be a function of one dict")
    require(monitor is None or callable(monitor), "monitor must be a function of one snapshot")
    spec = Spec.parse(config, given)
    if spec.groups[0].settings.monitor.tensorboard:
        require_tensorboard()
    groups = build_groups(spec)
    execution = groups[0].settings.execution
    hardware = devices.detect(execution.devices, execution.memory_gb)
    for group in groups:
        group.plan(len(group.members), hardware)
        if group.gains_from_cores and not execution.devices and devices.claim_cores():
            _warn_of_idle_cores()
        check_ids(group.recipe)

    proposed = Manifest(
        config=spec.recorded,
        groups=[group.record for group in groups],
        members=[Member(i, dict(m)) for i, group in enumerate(groups) for m in group.members],
        versions=library_versions(),
        hardware=devices.describe(),
    )
    if hardware.hosts > 1:
        hosts.agree(
            [str(root), proposed.as_json() | {"hardware": None}],
            "differ in --out, the config, the data, the code or library versions; start all alike",
        )
    groups = [with_location(with_behaviour(group)) for group in groups]
    proposed = dataclasses.replace(proposed, groups=[group.record for group in groups])
    monitors = [
        Monitor(group, monitor) if monitor or group.settings.monitor.measures else None
        for group in groups
    ]

    longer = {}
    for i, group in enumerate(groups):
        if old:
            before = as_it_was(group, old, given)
            check_by_replay(root, old, before, group.plan(1, hardware))
            if before is not group:
                longer[i] = extension(root, old, before, group, given)
    with claim(root, proposed, longer) as manifest:
        if frozen := flatten(groups[0].recipe.parametrization.frozen):
            save_frozen(root, frozen)
        if hosts.is_leader() and groups[0].settings.eval.predictions:
            tasks = {group.record.task.get("texts"): group.recipe.task for group in groups}
            for digest in tasks.keys() - {None}:
                save_texts(root, str(digest), tasks[digest])
        train_groups(root, manifest, groups, monitors, hardware, callback, progress)
        run = Run(root, built=[group.recipe for group in groups])
        if hosts.is_leader():
            for hook in registry.modules("hook").values():
                hook.after_sweep(run)
            if report:
                run.write_report()
    return run


@functools.cache
def _warn_of_idle_cores() -> None:
    warn(
        f"JAX started with one CPU device, so a sweep cannot fill the {devices.core_count()} "
        "cores; call compjax.use_all_cores() before any JAX operation"
    )
