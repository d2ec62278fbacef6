"""Where an agent was some frames before a point, whether or not it was detected then."""

from collections.abc import Sequence

import numpy as np

from looseknit.tasks.tracks.points import Floats, Indices
from looseknit.tasks.tracks.scene import Scene

_LONGEST_GAP = 20  # steps. After that an id may be another's, or its owner anywhere


class TrackHistory:
    """Of the scenes' points, one after another. No point after the one asked about is used."""

    def __init__(self, scenes: Sequence[Scene], steps: Sequence[int]) -> None:
        self.xy = np.concatenate([scene.xy for scene in scenes])
        gaps = np.concatenate([_gaps(*each) for each in zip(scenes, steps, strict=True)])
        self._times = np.maximum(gaps, 1).cumsum(dtype=float)
        self._starts = np.maximum.accumulate(np.where(gaps, 0, np.arange(len(gaps))))

    def at(self, rows: Indices, ago: Indices) -> Floats:
        """On the line between the points on either side, or NaN before the track began."""
        wanted = self._times[rows] - ago
        places = np.interp(wanted, self._times, self.xy.view(complex)[:, 0])
        places[wanted < self._times[self._starts[rows]]] = complex(np.nan, np.nan)
        return places[..., None].view(float)

    def a_step_before(self, rows: Indices, step: Indices) -> Floats:
        """As `at`, but a track shorter than the step is extended. A lone point has no past."""
        span = np.minimum(self._times[rows] - self._times[self._starts[rows]], step)
        earliest = self.at(rows, span)
        beyond = (step - span) / np.where(span, span, np.nan)
        return earliest + beyond[..., None] * (earliest - self.xy[rows])


def _gaps(scene: Scene, step: int) -> Indices:
    """The frames since each point's predecessor, or 0 where a track begins."""
    gaps = np.diff(scene.frames, prepend=scene.frames[:1])
    follows = np.diff(scene.agents, prepend=-1) == 0
    return gaps * (follows & (gaps <= _LONGEST_GAP * max(step, scene.step)))
