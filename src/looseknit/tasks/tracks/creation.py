"""The task of a new run: from the options, from --init-from, and from what the data shows."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from looseknit.errors import UsageError, option, unknown_name
from looseknit.files.paths import locate
from looseknit.files.spelling import folded
from looseknit.files.splits import find_parts
from looseknit.runs.folder import RunFolder
from looseknit.tasks.classes import in_brief, read_classes
from looseknit.tasks.task import Begun
from looseknit.tasks.tracks.cache import read_scene
from looseknit.tasks.tracks.npz import Weights, read_npz
from looseknit.tasks.tracks.scene import Scene, usual_step
from looseknit.tasks.tracks.settings import Model, TrackReading, TrackSettings, TrackSpec
from looseknit.tasks.tracks.task import TracksTask
from looseknit.tasks.weights import read_weights

log = logging.getLogger(__name__)

_PACE_RANGE = 3.0


def create_tracks_task(
    settings: TrackSettings, public: Sequence[str], private: Sequence[str], begun: Begun = None
) -> TracksTask:
    given = settings.model_dump(exclude_none=True, exclude={"labels", "init_from"})
    if given.get("model", "naive") not in get_args(Model):
        raise unknown_name("model", given["model"], get_args(Model))
    reading = TrackReading(**{n: given.pop(n) for n in given.keys() & TrackReading.model_fields})
    if settings.labels:
        given["classes"] = read_classes(settings.labels).names
    facts, weights = _start(settings.init_from, given) if settings.init_from else ({}, None)
    facts |= given | {"reading": reading}
    # Given its scale, a simulated server does as a real one would with no tracks.
    data = public or (() if "scale" in facts or weights else private)
    scenes = [read_scene(path, reading) for path in find_parts(data).sample]
    if "scale" not in facts and not scenes and not weights:
        raise UsageError("Give the server --val or DATA, or else --scale.")
    facts.setdefault("classes", _classes_in(scenes))
    if not begun or "pace_range" in begun:
        facts["pace_range"] = _PACE_RANGE
        step = facts["frame_step"] = (
            reading.frame_step or facts.get("frame_step") or _step_of(scenes, facts)
        )
        scenes = [scene for scene in scenes if scene.step == step] or scenes
    facts["scale"] = facts.get("scale") or usual_step(scenes) or 1.0
    spec = _checked(facts, settings.init_from or ", ".join(data))
    steps = spec.frame_step or "each file's own"
    classes = in_brief(spec.classes) or "none"
    log.info("Frame step %s; scale %.3g; classes: %s.", steps, spec.scale, classes)
    return TracksTask(spec, weights)


def _checked(facts: dict[str, Any], source: str) -> TrackSpec:
    try:
        spec = TrackSpec.model_validate(facts)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{source} gives unusable {first['loc'][0]}. {first['msg']}.") from None
    if spec.per_class and spec.model == "constant-velocity":
        raise UsageError("--per-class has no effect on constant-velocity.")
    if spec.per_class and not spec.classes:
        raise UsageError("--per-class needs classes. Give --label, their column, or --labels.")
    return spec


def _start(name: str, given: dict[str, Any]) -> tuple[dict[str, Any], Weights]:
    if locate(name).is_dir():
        facts = (folder := RunFolder.at(name)).read_config()["task"]
        if facts.get("name") != "tracks":
            raise UsageError(f"--init-from {name} is not a run on tracks.")
        weights = read_weights(folder)
    else:
        facts, weights = read_npz(locate(name))
    fixed = ["model", "per_class", "classes"]
    fixed += ["observe", "horizon"] * (facts.get("model") == "attention")
    for key in (key for key in fixed if key in given and given[key] != facts.get(key)):
        flag = option("labels" if key == "classes" else key)
        raise UsageError(f"{name} has {key} {facts.get(key)}. Leave {flag} out.")
    return facts, weights


def _step_of(scenes: list[Scene], facts: dict[str, Any]) -> int | None:
    """The longest of any scene that has a window, since points can only be thinned."""
    points = sum(facts.get(n, TrackSpec.model_fields[n].default) for n in ("observe", "horizon"))
    return max((s.step for s in scenes if s.has_run_of(points)), default=None)


def _classes_in(scenes: list[Scene]) -> list[str]:
    counts, spelt = Counter[str](), dict[str, str]()
    for scene in scenes:
        for name, count in zip(scene.class_names, np.bincount(scene.classes), strict=False):
            counts[spelt.setdefault(folded(name), name)] += int(count)
    return sorted((name for name in +counts if name), key=lambda name: (-counts[name], name))
