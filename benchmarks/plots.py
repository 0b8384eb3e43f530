"""Draws the figures of docs/performance.md, as SVG files in the folder that --plots names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Series = Mapping[str, Sequence[float]]


@contextmanager
def _plot(path: Path, title: str, x: str, y: str) -> Iterator[Axes]:
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "paceline"}):
        figure.savefig(path, metadata={"Date": None})


def lines(path: Path, title: str, x: str, at: Sequence[int], groups: Sequence[Series]) -> None:
    """Plots tokens a second. A group shares a colour, and its series differ in their strokes."""
    with _plot(path, title, x, "tokens a second") as axes:
        for colour, group in enumerate(groups):
            for (name, values), stroke in zip(group.items(), ("o-", "s--", ":"), strict=False):
                axes.plot(at, values, stroke, color=f"C{colour}", label=name)
        axes.set_xscale("log", base=2)
        axes.set_xticks(at, map(str, at))


def bars(path: Path, title: str, y: str, names: Sequence[str], series: Series) -> None:
    """A series may be shorter than `names`."""
    with _plot(path, title, "", y) as axes:
        width = 0.8 / len(series)
        for index, (name, values) in enumerate(series.items()):
            at = [place - 0.4 + (index + 0.5) * width for place in range(len(values))]
            axes.bar_label(axes.bar(at, values, width, label=name), fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(names)), names)
