"""Each file's scene is prepared once, and kept on this machine until the file changes."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from looseknit.errors import UsageError
from looseknit.files.cache import cache_folder, remove_old_beside
from looseknit.files.paths import replacing, stamp
from looseknit.tasks.tracks.points import read_points
from looseknit.tasks.tracks.scene import Scene, scene_of
from looseknit.tasks.tracks.settings import TrackReading

_VERSION = 2


def read_scene(path: Path, given: TrackReading, labelled: bool = True) -> Scene:
    options = given.model_dump_json(exclude={"min_agents"})
    key = f"{_VERSION} {path.absolute()!s} {options} {labelled}"
    name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
    entry = cache_folder("tracks") / f"{name}.safetensors"
    version = stamp(path)
    with contextlib.suppress(OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        arrays = safetensors.numpy.load(entry.read_bytes())
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts.pop("stamp") == version:
            return Scene(**arrays, **facts)  # type: ignore[arg-type]
    scene = scene_of(read_points(path, given), given.frame_step, str(path), labelled)
    with contextlib.suppress(OSError, UsageError):  # without a cache it is only slower
        _keep(scene, entry, version)
    return scene


def _keep(scene: Scene, entry: Path, version: str) -> None:
    if not entry.exists():
        remove_old_beside(entry)
    arrays = {name: value for name, value in vars(scene).items() if isinstance(value, np.ndarray)}
    facts = {name: value for name, value in vars(scene).items() if name not in arrays}
    arrays["facts"] = np.frombuffer(json.dumps(facts | {"stamp": version}).encode(), np.uint8)
    with replacing(entry) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays))
