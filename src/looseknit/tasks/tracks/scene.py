"""One file's points, resampled and in order, each with its nearest neighbours."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from looseknit.errors import UsageError, quoted
from looseknit.tasks.tracks.points import Floats, Indices, Points

NEIGHBOURS = 16


@dataclass(frozen=True)
class Scene:
    """Its arrays have an entry for each point, by agent and then by frame."""

    frames: Indices
    agents: Indices
    classes: Indices
    xy: Floats
    neighbours: Indices
    """The nearest points of the same frame, or -1."""
    agent_names: list[str]
    class_names: list[str]
    step: int

    def runs(self) -> tuple[Indices, Indices]:
        """For each point, how many its track has before it and after it, with no gap."""
        rows = np.arange(len(self.frames))
        starts = np.ones(len(rows), bool)
        starts[1:] = (np.diff(self.agents) != 0) | (np.diff(self.frames) != self.step)
        bounds, run = np.append(rows[starts], len(rows)), starts.cumsum() - 1
        return rows - bounds[run], bounds[run + 1] - 1 - rows

    def has_run_of(self, points: int) -> bool:
        return bool((self.runs()[0] >= points - 1).any())


def scene_of(points: Points, step: int | None, source: str, labelled: bool = True) -> Scene:
    """Unless `labelled`, no track is lost between the steps: its past can be interpolated."""
    rows = _in_order(points, source)
    frames, same_agent = points.frames[rows], np.diff(points.agents.codes[rows]) == 0
    gaps, counts = np.unique(np.diff(frames)[same_agent], return_counts=True)
    own = int(gaps[counts.argmax()]) if len(gaps) else 1
    step = step or (points.step if points.step and points.step % own == 0 else own)
    if step % own and labelled:
        raise UsageError(
            f"{source} has a point every {own} frames, so it has none every {step}. "
            f"Give --frame-step a multiple of {own}."
        )
    kept = frames // own % (1 if step % own else step // own) == 0
    if not labelled:
        codes = points.agents.codes[rows]
        kept |= np.bincount(codes, kept)[codes] < 2
    rows = rows[kept]
    frames, xy = points.frames[rows], points.xy[rows]
    agents, classes = points.agents, points.classes
    return Scene(
        frames,
        agents.codes[rows],
        classes.codes[rows],
        xy,
        _nearest(frames, xy),
        agents.names,
        classes.names,
        step,
    )


def with_time(xy: Floats, moments: Indices, apart: float) -> Floats:
    """Points in space, where those of different moments are at least `apart`."""
    return np.column_stack([xy, moments * apart])


def _in_order(points: Points, source: str) -> Indices:
    """The rows that are in view, each once."""
    rows = np.lexsort((points.frames, points.agents.codes))
    rows = rows[np.isfinite(points.xy[rows]).all(axis=1)]
    again = np.zeros(len(rows), bool)
    again[1:] = (np.diff(points.agents.codes[rows]) == 0) & (np.diff(points.frames[rows]) == 0)
    for row in rows[1:][again[1:] & np.diff(points.xy[rows], axis=0).any(axis=1)]:
        raise UsageError(
            f"{source}: agent {quoted(points.agents.names[points.agents.codes[row]])} is in two "
            f"places in frame {points.frames[row]}. Give each scene a file of its own, "
            "and check --columns."
        )
    return rows[~again]


def usual_step(scenes: Iterable[Scene]) -> float | None:
    steps = [np.diff(scene.xy, axis=0)[scene.runs()[0][1:] > 0] for scene in scenes]
    return usual_length(np.concatenate([np.zeros((0, 2)), *steps]))


def usual_length(steps: Floats) -> float | None:
    """The median of those over half the mean, so that standing still does not count."""
    lengths = np.linalg.norm(steps, axis=1)
    if not lengths.any():
        return None
    return float(f"{np.median(lengths[lengths > lengths.mean() / 2]):.3g}")


def _nearest(frames: Indices, xy: Floats) -> Indices:
    """Those that tie for the last place are all left out, so that no order of rows matters."""
    if not len(xy):
        return np.zeros((0, NEIGHBOURS), np.int64)
    reach = 2 * float(np.ptp(xy, axis=0).max()) + 1
    places = with_time(xy, np.unique(frames, return_inverse=True)[1], 2 * reach)
    distances, found = KDTree(places).query(places, NEIGHBOURS + 2, distance_upper_bound=reach)
    kept = (distances < distances[:, -1:]) & (found != np.arange(len(xy))[:, None])
    first = np.argsort(~kept, axis=1, kind="stable")[:, :NEIGHBOURS]
    return np.take_along_axis(np.where(kept, found, -1), first, axis=1)
