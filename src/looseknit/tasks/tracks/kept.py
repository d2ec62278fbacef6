"""The cells that `predict --keep` copies beside a track's forecast."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from looseknit.errors import UsageError
from looseknit.files.columns import listed, positions_of
from looseknit.files.header import names_of
from looseknit.tasks.tracks.columns import choose_columns
from looseknit.tasks.tracks.points import open_table, read_points
from looseknit.tasks.tracks.settings import TrackReading


def last_cells(path: Path, given: TrackReading, keep: Sequence[str]) -> dict[str, dict[str, str]]:
    """By agent, from the row in which it was last seen."""
    if not (table := open_table(path)):
        raise UsageError(f"--keep is for tables, and {path} has no columns.")
    header, points = choose_columns(table, given).header, read_points(path, given)
    wanted = list(listed(keep, names := names_of(table, header)))
    order = np.argsort(points.frames, kind="stable")
    order = order[np.isfinite(points.xy[order]).all(axis=1)]
    last = dict(zip(points.agents.codes[order].tolist(), order.tolist(), strict=True))
    agents = {row: points.agents.names[code] for code, row in last.items()}
    found, first = {}, 0
    for part in table.parts(header):
        cells = part.read(positions_of(wanted, names, path))
        for row in agents.keys() & range(first, first + cells.size):
            texts = (column[row - first].as_py() for column in cells.columns)
            found[agents[row]] = dict(zip(wanted, texts, strict=True))
        first += cells.size
    return found
