"""`manifest.json`: what a run is, and whether another sweep is the same run."""

import dataclasses
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compjax._version import __version__
from compjax.errors import InputError, first_line, listing, require
from compjax.models.layers import Axes, recorded_axes
from compjax.runs.data import same_data
from compjax.runs.files import jsonable, write_file
from compjax.runs.readings import changed
from compjax.tasks import Phases

FILE_NAME = "manifest.json"
FORMAT = "compjax-run"
FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class GroupRecord:
    """What the members of one compiled group share.

    Attributes:
        values: The group's value on each of `grid.axes`.
        settings: Each resolved config field that affects results, by dotted path.
        task: `name`, `builtin`, its `data_facts`, `notes`, `rows`, `metrics`, `headline`, `phases`,
            `ordered_tokens`; with a transcript, its `text_facts`; with `train.select`, the
            `selection`, which has a `metric`, its `split` and whether `higher` is better; and
            with `task.data`, that as an absolute path, under `data`.
        model: `name`, `builtin`, `options` and `parameters` (how many are trained).
        given: Fingerprints of the `initial` and `frozen` weights; whether `optimizer` and
            `penalty` were given; in a run of `masks`, what they mask.
        axes: By path, the `Axes` of each weight whose name and shape would mislead.
        layout: The `layout_of` the model's variables, unless they are dicts with text keys.
        behaviour: What `observe` found, if any code is the user's own. Format 1 has none.
    """

    values: dict[str, Any]
    settings: dict[str, Any]
    task: dict[str, Any]
    model: dict[str, Any]
    given: dict[str, Any]
    axes: dict[str, Any]
    layout: Any = None
    behaviour: dict[str, Any] | None = None

    @property
    def has_own_code(self) -> bool:
        """Whether the user gave the task, the model, the optimiser or the penalty."""
        builtin = self.task["builtin"] and self.model["builtin"]
        return bool(not builtin or self.given["optimizer"] or self.given["penalty"])

    @property
    def weight_axes(self) -> dict[str, Axes | None]:
        """`axes`, for `weight_matrices`."""
        return recorded_axes(self.axes)

    @property
    def phases(self) -> Phases | None:
        """The task's phase thresholds."""
        return Phases(**self.task["phases"]) if self.task["phases"] else None

    def differences(self, new: "GroupRecord") -> list[str]:
        """Words for each way in which `new` would train differently."""
        ours, theirs = self.settings, new.settings
        # The data may move, since its fingerprint is compared.
        changes = [
            f"{path} ({_show(ours.get(path))} there, {_show(theirs.get(path))} here)"
            for path in sorted((ours.keys() | theirs.keys()) - {"task.data"})
            if _show(ours.get(path)) != _show(theirs.get(path))
        ]
        gained = set(new.task["metrics"]) - set(self.task["metrics"])
        # Format 1 gave no accuracy, and so no phases, for some models with a loss of their own.
        mended = gained and not self.behaviour and all(n.endswith("_accuracy") for n in gained)
        facts = {
            "the task's data": not same_data(self.task, new.task),
            "the task's metrics": set(self.task["metrics"]) != set(new.task["metrics"])
            and not mended,
            "the task's phases": self.task["phases"] != new.task["phases"] and not mended,
            "the model": self.model != new.model,
            "the optimizer": self.given["optimizer"] != new.given["optimizer"],
            "the penalty": self.given["penalty"] != new.given["penalty"],
            "the masks' bases, split, parameters or method": self.given.get("masks")
            != new.given.get("masks"),
            "the initial weights": self.given["initial"] != new.given["initial"],
            "the frozen weights": self.given["frozen"] != new.given["frozen"],
        }
        # A changed setting changes these too, and is the better thing to name.
        changes = changes or [what for what, differs in facts.items() if differs]
        if not changes and self.behaviour and new.behaviour:
            aspects = changed(self.behaviour["readings"], new.behaviour["readings"])
            return [f"the code, which now gives other {listing(aspects)}"] if aspects else []
        return changes


@dataclasses.dataclass(frozen=True)
class Member:
    """One run of the grid: its group's index and its traced values. Its id is its position."""

    group: int
    values: dict[str, Any]

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for equal members, and hashable."""
        return self.group, *sorted(self.values.items())


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A run's resolved config, groups and members, and what it last ran on."""

    config: dict[str, Any]
    groups: list[GroupRecord]
    members: list[Member]
    versions: dict[str, str]
    hardware: str

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        """Reads a run folder's manifest.

        Raises:
            InputError: If the folder is not a run, or is of a newer format.
        """
        path = root / FILE_NAME
        require(root.exists(), f"{root} does not exist; give the --out folder of a sweep")
        require(path.is_file(), f"{root} is not a run folder: it has no {FILE_NAME}")
        try:
            data = json.loads(path.read_bytes())
            require(
                isinstance(data, dict) and data.get("format") == FORMAT,
                f"{root} is not a run folder: compjax did not write its {FILE_NAME}",
            )
            require(
                data["format_version"] <= FORMAT_VERSION,
                f"{root} has format version {data['format_version']}, newer than this compjax "
                f"reads ({FORMAT_VERSION}); upgrade compjax",
            )
            for group in data["groups"]:
                group.pop("program", None)  # Format 1's digest, which no other version can check.
            return cls(
                config=data["config"],
                groups=[GroupRecord(**group) for group in data["groups"]],
                members=[Member(**member) for member in data["members"]],
                versions=data["versions"],
                hardware=data["hardware"],
            )
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({first_line(error)}); restore it, or use another folder"
            ) from error

    def as_json(self) -> dict[str, Any]:
        """Its fields, with the members last. Those are plain already, and may be a million."""
        fields = jsonable(vars(self) | {"groups": list(map(vars, self.groups)), "members": None})
        del fields["members"]
        return fields | {"members": [vars(member) for member in self.members]}

    def write(self, root: Path) -> None:
        """Replaces the folder's manifest."""
        fields = {"format": FORMAT, "format_version": FORMAT_VERSION} | self.as_json()
        # Indenting is ten times as slow, so the members go on one line.
        members = json.dumps(fields.pop("members"), ensure_ascii=False)
        rest = json.dumps(fields, indent=1, ensure_ascii=False).removesuffix("\n}")
        write_file(root / FILE_NAME, f'{rest},\n "members": {members}\n}}\n')

    def values(self, member: int) -> dict[str, Any]:
        """A member's value on every axis, traced or not."""
        return self.members[member].values | self.groups[self.members[member].group].values

    def continuing(self, old: "Manifest", root: Path) -> "Manifest":
        """This sweep, numbered so that the members of `old` keep their ids.

        Groups keep this manifest's order; only member ids are stored elsewhere.

        Raises:
            InputError: If the sweep differs from `old` other than by gaining members.
        """
        matches = []
        for group in old.groups:
            changes = [group.differences(new) for new in self.groups]
            if all(changes):
                raise different_sweep(root, min(changes, key=len))
            matches.append(changes.index([]))

        kept = [Member(matches[member.group], member.values) for member in old.members]
        known = {member.identity for member in kept}
        if not known <= {member.identity for member in self.members}:
            raise different_sweep(root, _lost_values(kept, self.members))
        added = [member for member in self.members if member.identity not in known]
        return dataclasses.replace(self, members=kept + added)


def different_sweep(root: Path, changes: list[str]) -> InputError:
    """The error for a sweep that cannot go on in this folder."""
    return InputError(
        f"{root} holds a different sweep, which differs in {'; '.join(changes)}. "
        "A grid may only gain values, and train.steps only rise: undo the change, or choose "
        "another --out folder"
    )


def library_versions() -> dict[str, str]:
    """The versions of everything that bears on a run's numbers or files."""
    names = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    versions = {"compjax": __version__, "python": platform.python_version()}
    return versions | {name: importlib.metadata.version(name) for name in names}


def _lost_values(old: list[Member], new: list[Member]) -> list[str]:
    def values(members: list[Member], axis: str) -> Mapping[str, None]:
        return dict.fromkeys(_show(member.values.get(axis)) for member in members)

    changes = []
    for axis in old[0].values | new[0].values:
        before, after = values(old, axis), values(new, axis)
        if before.keys() - after.keys():
            changes.append(f"grid.{axis} ({listing(before)} there, {listing(after)} here)")
    kept = {member.identity for member in new}
    lost = next(member for member in old if member.identity not in kept)
    return changes or [f"grid.points ({_show(lost.values)} is there, but not here)"]


def _show(value: Any) -> str:
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
