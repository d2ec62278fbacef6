"""Bringing a scene of another frame rate, or other units, to the pace that the model knows."""

import math

import numpy as np

from looseknit.tasks.tracks.history import TrackHistory
from looseknit.tasks.tracks.scene import Scene, usual_length
from looseknit.tasks.tracks.settings import TrackSpec

_ALIKE = 1.5  # frame steps within this factor, such as 10 and 12, are taken as they are
_CLEARLY = 1.2
_STRIDE, _STEADY = 4, 0.6  # in so many steps a mover covers this share of its path; jitter does not


def choose_step(scene: Scene, spec: TrackSpec) -> int:
    """The frames between the points that the model is to see.

    Another step than training's may mean another rate, or the same rate in other numbers: every
    tenth frame, counted 1, 2, 3. Only the distance that agents cover can tell which.
    """
    own, trained = scene.step, spec.frame_step
    if trained is None or 1 / _ALIKE < own / trained < _ALIKE:
        return own
    gaps = np.diff(scene.frames)[np.diff(scene.agents) == 0]
    is_patchy = own > trained and trained in gaps  # the rate is training's, but most are missed
    as_is, resampled = _pace(scene, own), _pace(scene, trained)
    if is_patchy or not as_is or not resampled:
        return trained
    off, off_resampled = (abs(math.log(pace / spec.scale)) for pace in (as_is, resampled))
    return own if off + math.log(_CLEARLY) < off_resampled else trained


def stretch_of(scene: Scene, step: int, spec: TrackSpec) -> float:
    """The scene's usual step over the model's, if that is beyond its `pace_range`; else 1."""
    if not (pace := _pace(scene, step)):
        return 1.0
    if (ratio := pace / spec.scale) > spec.pace_range:
        return ratio
    is_slow = ratio < 1 / spec.pace_range
    is_steady = is_slow and (_pace(scene, _STRIDE * step) or 0) > _STEADY * _STRIDE * pace
    return ratio if is_steady else 1.0


def _pace(scene: Scene, step: int) -> float | None:
    if not len(scene.xy):
        return None
    earlier = TrackHistory([scene], [step]).a_step_before(np.arange(len(scene.xy)), np.array(step))
    return usual_length((scene.xy - earlier)[~np.isnan(earlier[:, 0])])
