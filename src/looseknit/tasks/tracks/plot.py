"""A picture of past, forecast and truth, for a few moments of the data."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.files.paths import replacing
from looseknit.tasks.tracks.models.forecaster import Forecasts
from looseknit.tasks.tracks.points import Floats
from looseknit.tasks.tracks.windows import Windows

_FORMATS = (".png", ".svg", ".pdf")
_PANELS, _AGENTS = 6, 12
_STYLES: dict[str, dict[str, Any]] = {
    "alternatives": dict(color="tab:orange", alpha=0.25, linewidth=0.7),
    "past": dict(color="dimgray", marker="."),
    "truth": dict(color="tab:blue", linestyle="--"),
    "forecast": dict(color="tab:red"),
}


def drawing(path: Path, windows: Windows, outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """Passes the outputs on, and draws once they end."""
    if path.suffix.lower() not in _FORMATS:
        raise UsageError(f"--plot is {path}. End its name in {', '.join(_FORMATS)}.")
    moments = windows.moments[windows.rows]
    distinct = np.unique(moments)
    chosen = np.unique(distinct[(np.arange(_PANELS) * 2 + 1) * len(distinct) // (2 * _PANELS)])
    panels = [np.flatnonzero(moments == moment)[:_AGENTS].tolist() for moment in chosen]
    paths, done = {}, 0
    for batch in outputs:
        for index in (n for panel in panels for n in panel if 0 <= n - done < len(batch)):
            paths[index] = Forecasts.of(batch).paths[index - done].numpy()
        done += len(batch)
        yield batch
    columns = min(len(panels), 3)
    figure = Figure((4.5 * columns, 4.5 * -(-len(panels) // columns)), layout="constrained")
    for number, panel in enumerate(panels, start=1):
        axes = figure.add_subplot(-(-len(panels) // columns), columns, number)
        lines = {}
        for index in panel:
            for name, points in _lines(windows, index, paths[index]):
                (lines[name],) = axes.plot(*points.T, **_STYLES[name])
        frame = windows.frames[windows.rows[panel[0]]]
        axes.set_title(f"{windows.about(panel[0])['scene']}, frame {frame}", parse_math=False)
        axes.set_aspect("equal", adjustable="datalim")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)


def _lines(windows: Windows, index: int, paths: Floats) -> Iterator[tuple[str, Floats]]:
    rows = windows.rows[[index]]
    last = windows.xy[rows]
    yield from (("alternatives", np.vstack([last, last + path])) for path in paths[1:])
    yield "past", windows.past(rows)[0]
    if windows.has_future:
        yield "truth", np.vstack([last, windows.xy[windows.future_rows(rows)[0]]])
    yield "forecast", np.vstack([last, last + paths[0]])
