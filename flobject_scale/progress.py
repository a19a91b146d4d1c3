"""Progress on stderr: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

_SECONDS_BETWEEN_LINES = 10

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

    def note(self, text: str) -> None:
        """Print one line to stderr."""
        if not self.quiet:
            print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def task(self, name: str, total: float, unit: str) -> Iterator[Advance]:
        """Show progress for the block, which gets a function to call with each amount done."""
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

        display = self._bar if sys.stderr.isatty() and not self.quiet else self._lines
        with display(name, total) as show:

            def advance(amount: float) -> None:
                """Add an amount to what is done, and show that."""
                nonlocal done
                done += amount
                show(done, status())

            yield advance
        self.note(f"{name}: {status(finished=True)}")

    @contextmanager
    def _lines(self, name: str, total: float) -> Iterator[Callable[[float, str], None]]:
        """Yield a function that takes the amount done and a status, and prints a line every few seconds."""
        printed = time.monotonic()

        def show(done: float, status: str) -> None:
            """Print the status, unless a line was printed a moment ago or the task is complete."""
            nonlocal printed
            if time.monotonic() - printed >= _SECONDS_BETWEEN_LINES and done < total:
                printed = time.monotonic()
                self.note(f"{name}: {status}")

        yield show

    @contextmanager
    def _bar(self, name: str, total: float) -> Iterator[Callable[[float, str], None]]:
        """Yield a function that takes the amount done and a status, and updates a bar on the terminal."""
        from rich import console, progress

        columns = (progress.SpinnerColumn(), name, progress.BarColumn(), "{task.description}")
        terminal = console.Console(stderr=True)
        with progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bars:
            bar = bars.add_task("", total=total)
            yield lambda done, status: bars.update(bar, completed=done, description=status)
