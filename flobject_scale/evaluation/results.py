"""Tables of results, to print and to save."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flobject_scale.media.encode import encode_csv
from flobject_scale.store.folder import Folder

_MOST_PLOTS = 48


class Plot(NamedTuple):
    title: str
    x_label: str
    y_label: str
    curves: Mapping[str, Sequence[Any]]  # x and y, both from 0 to 1, by name


@dataclass(frozen=True)
class Table:
    """An evaluation's result. `print` lays it out as the command does."""

    name: str  # of its CSV file
    title: str
    rows: list[dict[str, Any]]
    plots: Sequence[Plot] = field(default=(), repr=False, compare=False)
    y_label: str | None = None  # if given, the rows are also saved as curves

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> Iterator[str]:
        """Yield the title and the aligned rows. A column `x` shares its cells with a column `x sd`."""
        columns = [name for name in self.rows[0] if not name.endswith(" sd")]
        cells = [columns]
        for row in self.rows:
            cells.append([_cell(row, name) for name in columns])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        yield self.title
        for line in cells:
            yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()

    def save(self, out: Folder) -> None:
        """Write the table as NAME.csv, and any plots as NAME.png."""
        out.write(f"{self.name}.csv", encode_csv(self.rows))
        if self.plots:
            _save_plots(self.plots, out, self.name)
        elif self.y_label:
            _save_curves(self, out, self.y_label)


def _save_plots(plots: Sequence[Plot], out: Folder, name: str) -> None:
    """Draw the plots side by side in one PNG."""
    from matplotlib.figure import Figure

    plots = plots[:_MOST_PLOTS]
    columns = min(len(plots), 4)
    rows = math.ceil(len(plots) / columns)
    figure = Figure(figsize=(3 * columns, 2.8 * rows), layout="constrained")
    for number, plot in enumerate(plots, 1):
        axes = figure.add_subplot(
            rows, columns, number, xlabel=plot.x_label, ylabel=plot.y_label, xlim=(0, 1), ylim=(0, 1.02)
        )
        axes.set_title(plot.title, parse_math=False)
        for label, (x, y) in plot.curves.items():
            axes.plot(x, y, label=label)
    figure.axes[0].legend()
    _save(figure, out, name)


def _save_curves(table: Table, out: Folder, y_label: str) -> None:
    """Plot each column against the first, with error bars."""
    from matplotlib.figure import Figure

    x_label, *names = (name for name in table.rows[0] if not name.endswith(" sd"))
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in names:
        x = [row.get(x_label, 0) for row in table.rows]
        y = [row.get(name, 0) for row in table.rows]
        deviation = [row.get(f"{name} sd", 0) for row in table.rows]
        axes.errorbar(x, y, deviation, label=name, marker="o", capsize=3, elinewidth=0.6)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, out, table.name)


def _save(figure: Any, out: Folder, name: str) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    out.write(f"{name}.png", picture.getvalue())


def _cell(row: dict[str, Any], name: str) -> str:
    """Format one value of a row, with its standard deviation in brackets if the row has one."""
    if f"{name} sd" in row:
        return f"{row[name]:.1f} ({row[f'{name} sd']:.1f})"
    return f"{row[name]:.3f}" if isinstance(row[name], float) else str(row[name])
