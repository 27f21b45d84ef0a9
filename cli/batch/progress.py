"""How far a run is: a bar on a terminal, and now and then a line in a log."""

import contextlib
import math
import sys
import time
from pathlib import Path

import rich.progress
from rich.console import Console

from .output import Output

_BAR_SECONDS, _LINE_SECONDS, _SETBACK_SECONDS = 0.2, 10.0, 30.0
_FAILURES_SHOWN = 10


def tell(text: str) -> None:
    with contextlib.suppress(OSError):  # A terminal that has gone is no reason to stop.
        print(text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, source: Path, output: Output, total: int) -> None:
        self._source, self._output, self._total = source, output, total
        self._began = self._shown_at = time.monotonic()
        self._at_first = self._done
        self._setback_at = -math.inf
        self._failures = 0
        console = Console(stderr=True, soft_wrap=True)
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(20),
            rich.progress.TimeRemainingColumn(),
            rich.progress.TextColumn("{task.description}"),
            console=console,
            transient=True,
            auto_refresh=False,
            disable=not console.is_interactive,
        )
        self._task = self.bar.add_task("", total=total, completed=self._done)

    @property
    def _done(self) -> int:
        return self._output.succeeded + self._output.failed

    def show(self, under_way: int, waiting: int) -> None:
        now = time.monotonic()
        if now - self._shown_at < (_LINE_SECONDS if self.bar.disable else _BAR_SECONDS):
            return
        self._shown_at = now
        rate = (self._done - self._at_first) / (now - self._began)
        text = (
            f"{self._done:,} of {self._total:,}, {self._output.failed:,} failed, "
            f"{rate:,.1f}/s, {under_way} under way"
        ) + f", {waiting} put off" * bool(waiting)
        if self.bar.disable:
            tell(text)
        else:
            self.bar.update(self._task, completed=self._done, description=text, refresh=True)

    def setback(self, text: str) -> None:
        if time.monotonic() - self._setback_at >= _SETBACK_SECONDS:
            self._setback_at = time.monotonic()
            tell(text)

    def failed(self, number: int, text: str) -> None:
        self._failures += 1
        if self._failures <= _FAILURES_SHOWN:
            tell(f"{self._source}:{number}: {text}")
        elif self._failures == _FAILURES_SHOWN + 1:
            tell(f"Further failed requests are only in {self._output.path}.")
