"""The door of a sweep: a config is parsed here, once, into frozen dataclasses."""

import dataclasses
from collections.abc import Callable, Mapping
from itertools import repeat

import chex
from ml_collections import ConfigDict

from compjax.errors import InputError, blame, listing, require, unknown
from compjax.models.adapters import AnyModel, as_model, is_model
from compjax.models.model import Model
from compjax.models.registry import MODELS
from compjax.options import missing_options, option_types, parse, resolve_options
from compjax.presets.defaults import as_config
from compjax.presets.fields import ConfigLike, Fields, flatten_fields, to_fields, with_values
from compjax.presets.sections import EVALUATED, EXECUTION_FIELDS, NOT_OF_A_GROUP, Settings
from compjax.runs.results import RESERVED_COLUMNS
from compjax.sweep.describe import describe_value
from compjax.sweep.grid import Grid
from compjax.tasks.registry import TASKS
from compjax.tasks.task import Loss, Task
from compjax.training.hyper import DEFAULTS
from compjax.training.optimizers import OptimizerSource
from compjax.training.recipe import Parametrization

TaskSource = Task | Callable[[ConfigDict], Task]
ModelSource = AnyModel | Callable[[ConfigDict, Task], AnyModel]


@dataclasses.dataclass(frozen=True)
class Given:
    """What was passed to `run_sweep` beside the config. Only instruments set the last three.

    Attributes:
        parametrization: In place of training the weights themselves, and of `initial` and `frozen`.
        derive_task: From each group's task to the one that is trained on.
        facts: More for the manifest to hold under `given`.
    """

    task: TaskSource | None = None
    model: ModelSource | None = None
    optimizer: OptimizerSource | None = None
    initial: chex.ArrayTree | None = None
    frozen: chex.ArrayTree | None = None
    penalty: Loss | None = None
    parametrization: Parametrization | None = None
    derive_task: Callable[[Task], Task] | None = None
    facts: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def ignored_sections(self) -> set[str]:
        """The config sections that a finished object replaces. A function may read its own."""
        replaced = {
            "task": isinstance(self.task, Task),
            "model": is_model(self.model),
            "optimizer": self.optimizer is not None,
            "penalty": self.penalty is not None,
        }
        return {name for name, is_replaced in replaced.items() if is_replaced}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A registered task or model, and the options that are set."""

    name: str
    options: Mapping[str, object]

    @classmethod
    def of(cls, section: Mapping[str, object]) -> "Choice":
        """From `config.task` or `config.model`, in which None leaves an option unset."""
        options = {key: value for key, value in section.items() if value is not None}
        return cls(str(options.pop("name")), options)

    def task(self) -> Task:
        """The task of this name."""
        return parse(TASKS[self.name], self.options, "task")

    def model(self, sizes: Mapping[str, object]) -> Model:
        """The model of this name, with the sizes that a task implies unless they are set."""
        options = {**sizes, **self.options}
        if lacking := missing_options(MODELS[self.name], options):
            suited = [name for name, kind in MODELS.items() if not missing_options(kind, sizes)]
            raise InputError(
                f"model.{lacking[0]} is needed, and the task does not imply it; set it, or choose "
                f"a model that suits the data{f': {listing(suited)}' if suited else ''}"
            )
        return as_model(parse(MODELS[self.name], options, "model"))


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """One combination of `grid.axes`.

    Attributes:
        values: Its value on each of those axes.
        grid: The part of the grid that has them.
        task: The user's, or a registered one with every option resolved.
        model: The user's, or a registered one.
        config: Its whole config, which only the user's own functions read.
    """

    values: Mapping[str, object]
    grid: Grid
    settings: Settings
    task: Choice | TaskSource
    model: Choice | ModelSource
    config: ConfigDict

    def build_model(self, task: Task) -> Model:
        """Its model, for its task."""
        if isinstance(self.model, Choice):
            return self.model.model({**task.sizes, **task.model_options})
        return own_model(self.model, self.config, lambda: task)

    def recorded(self, given: Given, task: Task, model: Model) -> Fields:
        """Each resolved field that bears on its results, by dotted path."""
        fields = self.config.to_dict() | dataclasses.asdict(self.settings)
        if isinstance(self.task, Choice):
            fields["task"] = {"name": self.task.name, **self.task.options}
        if isinstance(self.model, Choice):
            fields["model"] = {"name": self.model.name, **model.options}
        ignored = (*NOT_OF_A_GROUP, *(f"{section}." for section in given.ignored_sections()))
        ignored += () if task.padding else ("train.buckets",)
        kept = {
            path: value
            for path, value in flatten_fields(fields).items()
            if not path.startswith(ignored) or (self.settings.train.select and path in EVALUATED)
        }
        return describe_value(kept | {p: v for p, v in self.values.items() if p not in kept})


@dataclasses.dataclass(frozen=True)
class Spec:
    """A sweep, checked as far as that needs no task and no model.

    Attributes:
        recorded: The config as JSON, for the manifest.
    """

    grid: Grid
    groups: tuple[GroupSpec, ...]
    given: Given
    recorded: Fields

    @classmethod
    def parse(cls, config: ConfigLike, given: Given) -> "Spec":
        """Checks every field of every group.

        Raises:
            InputError: With the first mistake in the config.
        """
        own = [section for section in ("task", "model") if getattr(given, section) is not None]
        fields = to_fields(config, own)
        grid = Grid.parse(fields)
        _check_axes(grid, given)
        values, parts = zip(*grid.groups(), strict=True)
        configs = [with_values(fields, own) for own in values]
        settings = [_settings(config) for config in configs]
        tasks = _tasks(configs) if given.task is None else repeat(given.task)
        models = _choices("model", MODELS, configs) if given.model is None else repeat(given.model)
        groups = map(GroupSpec, values, parts, settings, tasks, models, map(as_config, configs))
        axes = {path: grid.axes[path] for path in fields["grid"]["axes"]}
        points = grid.points if fields["grid"]["points"] else None
        fields["grid"] = grid.traced | {"scalars": grid.scalars, "axes": axes, "points": points}
        return cls(grid, tuple(groups), given, describe_value(fields))


def own_task(source: TaskSource, config: ConfigDict) -> Task:
    """The user's task for one group's config."""
    with blame("the function that builds the task failed"):
        task = source if isinstance(source, Task) else source(config)
    require(isinstance(task, Task), f"the task must be a Task, not a {type(task).__name__}")
    return task


def own_model(source: ModelSource, config: ConfigDict, task: Callable[[], Task]) -> Model:
    """The user's model for one group's config."""
    if is_model(source) or not callable(source):
        return as_model(source)
    with blame("the function that builds the model failed"):
        return as_model(source(config, task()))


def _settings(fields: Fields) -> Settings:
    kinds = option_types(Settings).items()
    return Settings(**{name: parse(kind, fields[name], name) for name, kind in kinds})


def _tasks(configs: list[Fields]) -> list[Choice]:
    chosen = _choices("task", TASKS, configs)
    return [Choice(c.name, resolve_options(TASKS[c.name], c.options, "task")) for c in chosen]


def _choices(
    section: str, registry: Mapping[str, Callable[..., object]], configs: list[Fields]
) -> list[Choice]:
    """An option that is set must be taken by at least one of the chosen entries."""
    for name in (config[section]["name"] for config in configs):
        require(
            name is not None,
            f"there is no {section}: set {section}.name, pass {section}= to run_sweep, or define "
            f"get_{section}() in the config file",
        )
        if not isinstance(name, str) or name not in registry:
            raise unknown(f"{section}.name", name, registry)
    chosen = [Choice.of(config[section]) for config in configs]
    names = sorted({choice.name for choice in chosen})
    taken = {option for name in names for option in option_types(registry[name])}
    for key in sorted({key for choice in chosen for key in choice.options} - taken):
        raise InputError(
            f"{section}.{key} is not an option of {' or '.join(names)}; set it to none"
        )
    return chosen


def _check_axes(grid: Grid, given: Given) -> None:
    for path in grid.axes:
        section, name = path.partition(".")[0], path.rpartition(".")[2]
        require(
            section != "grid" and path not in DEFAULTS,
            f"{path} is traced, and cannot be in grid.axes; list its values in grid.{name}",
        )
        require(path not in RESERVED_COLUMNS, f"the axis {path} has a reserved name; rename it")
        require(
            not path.startswith(EXECUTION_FIELDS),
            f"{path} does not change results, and cannot be an axis; set it directly",
        )
        require(
            section not in given.ignored_sections(),
            f"the axis {path} would have no effect on the {section} you passed; remove it"
            + f", or pass a function that builds the {section}" * (section in ("task", "model")),
        )
