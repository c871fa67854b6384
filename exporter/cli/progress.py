"""Progress on standard error: a bar on a terminal, and a plain line now and then elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import click

from kvexport.cli.output import size

Progress = Callable[[str, int, int], None]
_SECONDS_BETWEEN_LINES = 5.0


def progress_display() -> AbstractContextManager[Progress]:
    return _bar() if sys.stderr.isatty() else nullcontext(_Lines())


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    bars = progress.Progress(
        "{task.description}", *columns, progress.TimeRemainingColumn(), console=Console(stderr=True)
    )
    tasks = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage, total=total)
        bars.update(tasks[stage], completed=done)

    try:
        yield show
    finally:
        if tasks:
            bars.stop()


class _Lines:
    def __init__(self) -> None:
        self._stage = ""
        self._started = self._printed = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._started, self._printed = stage, now, now
            click.echo(f"{stage} {size(total)}", err=True)
        elif done and now - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed, rate = now, done / (now - self._started)
            click.echo(f"{stage}: {done / total:.0%}, {size(rate)}/s, {(total - done) / rate:.0f} s left", err=True)
