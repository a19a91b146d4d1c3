"""Progress on stderr: a bar on a terminal, and lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from flobject_scale import logs, metrics

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_BARS = 0.1

Advance = Callable[[float], None]


def printable(text: str) -> str:
    """Escape control characters, so that a file's name cannot steer the terminal or break the line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def clock(seconds: float | None) -> str:
    """Format seconds as H:MM:SS.t. A still image has no time, and gives "still"."""
    if seconds is None:
        return "still"
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes // 60}:{minutes % 60:02d}:{tenths / 10:04.1f}"


@dataclass(frozen=True)
class Progress:
    """Prints notes and progress bars, unless it is quiet."""

    quiet: bool = False

    def note(self, text: str, **fields: Any) -> None:
        """Print one line to stderr. A JSON log has `fields` beside it."""
        if not self.quiet:
            logs.write(printable(text), logging.INFO, **fields)

    def warn(self, text: str, **fields: Any) -> None:
        """Print a note about a failure that the work survives. A JSON log gives it the level of a warning."""
        if not self.quiet:
            logs.write(printable(text), logging.WARNING, **fields)

    @contextmanager
    def task(self, name: str, total: float, unit: str) -> Iterator[Advance]:
        """Show progress for the block, which gets a function to call with each amount done."""
        stage = metrics.STAGES.setdefault(name, metrics.StageProgress(unit))
        stage.total += total
        stage.is_active = True
        earlier_seconds = stage.seconds
        started = time.monotonic()
        done = 0.0

        def status(finished: bool = False) -> str:
            """Return the amount done and the rate, with the time that is left, or the time that it took."""
            elapsed = max(time.monotonic() - started, 1e-3)
            rate = done / elapsed
            text = f"{done:,.0f}/{total:,.0f} {unit}, {rate:,.1f}/s"
            if finished:
                return f"{text}, took {timedelta(seconds=round(elapsed))}"
            left = timedelta(seconds=round((total - done) / rate)) if done else "?"
            return f"{text}, {left} left"

        def print_line(finished: bool = False) -> None:
            line = f"{name}: {status(finished)}"
            self.note(line, stage=name, done=float(done), total=float(total), unit=unit, finished=finished)

        has_bar = sys.stderr.isatty() and not self.quiet
        interval = _SECONDS_BETWEEN_BARS if has_bar else _SECONDS_BETWEEN_LINES
        show_after = 0 if has_bar else interval
        with _bar(name, total) if has_bar else nullcontext() as update_bar:

            def advance(amount: float) -> None:
                """Add an amount to what is done. Every result of every worker comes here, so few calls show it."""
                nonlocal done, show_after
                done += amount
                elapsed = time.monotonic() - started
                stage.done += amount
                stage.seconds = earlier_seconds + elapsed
                if elapsed >= show_after:
                    show_after = elapsed + interval
                    if update_bar:
                        update_bar(done, status())
                    elif done < total:
                        print_line()

            try:
                yield advance
            finally:
                stage.is_active = False
        print_line(finished=True)


@contextmanager
def _bar(name: str, total: float) -> Iterator[Callable[[float, str], None]]:
    """Yield a function that takes the amount done and a status, and updates a bar on the terminal."""
    from rich import console, progress

    columns = (progress.SpinnerColumn(), name, progress.BarColumn(), "{task.description}")
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("", total=total)
        yield lambda done, status: bars.update(bar, completed=done, description=status)
