"""A sweep's progress on standard error: a bar on a terminal, plain lines anywhere else."""

import datetime
import sys
import time
from typing import Self

import rich.console
import rich.progress

_LINE_SECONDS = 10.0


class Display:
    """Shows member-steps done and the time left. With `enabled` off it shows nothing."""

    def __init__(self, total: int, enabled: bool) -> None:
        self._console = rich.console.Console(stderr=True, quiet=not enabled, force_jupyter=False)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("Training"),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (enabled and total and self._console.is_interactive),
        )
        self._task = self._bar.add_task("", total=total)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        """Prints a line, above the bar if there is one."""
        self._last_line = time.monotonic()
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, member_steps: int) -> None:
        """Moves the bar, or now and then prints a line."""
        self._bar.advance(self._task, member_steps)
        task = self._bar.tasks[0]
        due = task.finished or time.monotonic() - self._last_line > _LINE_SECONDS
        if self._bar.disable and due:
            self._last_line = time.monotonic()
            line = f"Trained {task.completed:,.0f} of {task.total:,.0f} member-steps"
            left = datetime.timedelta(seconds=task.time_remaining or 0)
            self.note(f"{line} ({task.percentage:.0f}%)" + (f", {left} left." if left else "."))
