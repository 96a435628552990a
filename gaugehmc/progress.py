"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

Report = Callable[[str, int, int, float], None]
"""Takes the stage, the trajectories done and planned in it, and the acceptance so far."""

_SECONDS_BETWEEN_LINES = 10.0


def _lines() -> Report:
    last_stage, last_time = "", -math.inf

    def report(stage: str, done: int, total: int, acceptance: float) -> None:
        nonlocal last_stage, last_time
        if (
            stage != last_stage
            or done == total
            or time.monotonic() > last_time + _SECONDS_BETWEEN_LINES
        ):
            last_stage, last_time = stage, time.monotonic()
            print(
                f"{stage} {done}/{total}, acceptance {acceptance:.2f}", file=sys.stderr, flush=True
            )

    return report


@contextlib.contextmanager
def progress_report(wanted: bool | None) -> Iterator[Report]:
    """With None, progress is shown on a terminal only."""
    on_terminal = sys.stderr.isatty()
    if not (on_terminal if wanted is None else wanted):
        yield lambda *_: None
    elif not on_terminal:
        yield _lines()
    else:
        from rich import progress
        from rich.console import Console

        bar = progress.Progress(
            progress.TextColumn("{task.description:9}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("acceptance {task.fields[acceptance]:.2f}"),
            console=Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=False,
        )
        tasks: dict[str, progress.TaskID] = {}

        def report(stage: str, done: int, total: int, acceptance: float) -> None:
            if stage not in tasks:
                tasks[stage] = bar.add_task(
                    stage, completed=done, total=total, acceptance=acceptance
                )
            bar.update(tasks[stage], completed=done, total=total, acceptance=acceptance)

        with bar:
            yield report
