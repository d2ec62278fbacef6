"""The report's charts, as SVG to put in a page."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from looseknit.report.history import Event

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
}
_FEW_POINTS, _LONGEST_NAME = 40, 30


class Curve(NamedTuple):
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    events: Sequence[Event] = ()


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def line_chart(title: str, along: str, curves: Sequence[Curve], from_zero: bool = False) -> str:
    """Nothing, if there are no points. A loss is a cross on the axis, and a return a triangle."""
    if not any(curve.points for curve in curves):
        return ""
    with matplotlib.rc_context(_STYLE):
        axes = Figure((5.2, 2.9), layout="constrained").add_subplot(title=title, xlabel=along)
        for _, colour, points, events in curves:
            if points:
                marker = "." if len(points) <= _FEW_POINTS else ""
                axes.plot(*zip(*points, strict=True), color=colour, marker=marker, linewidth=1.4)
            for event in events:
                mark = "^" if event.what in ("joined", "resumed") else "x"
                axes.axvline(event.seconds, color=colour, linestyle=":", linewidth=0.9)
                on_axis = axes.get_xaxis_transform()
                axes.plot(event.seconds, 0, mark, color=colour, transform=on_axis, clip_on=False)
        if 1 < len(named := [curve for curve in curves if curve.points]) <= len(COLOURS):
            keys = [Line2D([], [], color=curve.colour) for curve in named]
            axes.legend(keys, [curve.name[-_LONGEST_NAME:] for curve in named], frameon=False)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=along != "seconds"))
        if from_zero:
            axes.set_ylim(bottom=0)
        axes.grid(alpha=0.2)
        with warnings.catch_warnings(action="ignore"):  # of glyphs, which the browser will find
            axes.figure.savefig(svg := io.StringIO(), format="svg", metadata=_NO_METADATA)  # type: ignore[union-attr]
    return svg.getvalue()[svg.getvalue().index("<svg") :]


_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
