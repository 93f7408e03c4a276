"""Charts, as SVG. They hold no names: the table under a chart is its legend, and can set any script."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.dates import AutoDateLocator, DateFormatter
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from pgveil.console.wording import percent

COLOURS = ("#3577d0", "#e08a00", "#16937a", "#c2417c", "#7a5cc4", "#57b0e0", "#94805f")

_INK, _GRID, _EMPTY, _GAP = "#3d4754", "#e4e8ee", "#eceef1", "#fefefe"
_ON_A_DARK_PAGE = {_INK: "#b9c3d1", _GRID: "#323d4c", _EMPTY: "#2a3442", _GAP: "#1b232e"}
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "svg.hashsalt": "pgveil",
}
_HOLDS = 1 + 1e-9
_SHARES = (0, 0.25, 0.5, 0.75, _HOLDS)
_SHADES = ListedColormap(["#eaf3fb", "#c9e0f4", "#a3c8ea", "#79ade0"])
_drawing = threading.Lock()  # Matplotlib's settings are global.

Line = tuple[tuple[datetime, float], ...]


@contextmanager
def _canvas(svg: io.StringIO) -> Iterator[Axes]:
    with _drawing, matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=(5, 2.6))
        figure.subplots_adjust(left=0.12, right=0.95, bottom=0.17, top=0.96)
        axes = figure.subplots()
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, pad=5)
        yield axes
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)


def darkened(svg: str) -> str:
    for light, dark in _ON_A_DARK_PAGE.items():
        svg = svg.replace(light, dark)
    return svg


@lru_cache(maxsize=16)
def lines(series: tuple[Line, ...]) -> str:
    with _canvas(svg := io.StringIO()) as axes:
        for line, colour in reversed(list(zip(series, COLOURS, strict=False))):
            axes.plot(*zip(*line, strict=True), color=colour, linewidth=1.8, clip_on=False)
        days = (series[0][-1][0] - series[0][0][0]).days
        pattern = "%H:%M\n%d %b" if days < 3 else "%d %b\n%Y"
        # Round days of the month would crowd the 31st against the 1st.
        ticks = AutoDateLocator(UTC, 3, 7, interval_multiples=not 3 <= days < 100)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(ticks)
        axes.xaxis.set_major_formatter(DateFormatter(pattern, UTC))  # type: ignore[no-untyped-call]
        axes.margins(x=0)
        axes.set(ylim=(0, None), ylabel="ε spent")
        axes.yaxis.set_major_formatter("{x:.3g}")
        axes.grid(axis="y", color=_GRID)
    return svg.getvalue()


@lru_cache(maxsize=16)
def heat_map(
    epsilons: tuple[str, ...],
    deltas: tuple[str, ...],
    shares: tuple[tuple[float, ...], ...],
    marked: tuple[int, int],
) -> str:
    """`shares` has a row for each δ. `marked` is a row and a place in it.

    A pair that the spend does not fit is no budget, so it is left blank: a figure would read as a breach.
    """
    held = np.ma.masked_where(~(np.array(shares) < _HOLDS), shares)
    with _canvas(svg := io.StringIO()) as axes:
        shades, scale = _SHADES.with_extremes(bad=_EMPTY), BoundaryNorm(_SHARES, _SHADES.N)
        axes.pcolormesh(held.T, cmap=shades, norm=scale, edgecolors=_GAP, linewidth=1)
        for (x, y), share in np.ndenumerate(shares):
            label = percent(share) if share < _HOLDS else ""
            axes.text(x + 0.5, y + 0.47, label, ha="center", va="center", fontsize=8.5, color="#1c2430")
        frame = Rectangle(marked, 1, 1, fill=False, edgecolor="#e08a00", linewidth=1.8, clip_on=False)
        axes.add_patch(frame)
        axes.set_xticks(np.arange(len(deltas)) + 0.5, deltas)
        axes.set_yticks(np.arange(len(epsilons)) + 0.5, epsilons)
        axes.set_xlabel("δ")
        axes.set_ylabel("ε", rotation=0, labelpad=8)
    return svg.getvalue()
