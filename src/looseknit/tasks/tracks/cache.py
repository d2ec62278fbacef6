"""Each file's scene is prepared once, and kept on this machine until the file changes."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from looseknit.errors import UsageError
from looseknit.files.paths import replacing, stamp
from looseknit.tasks.tracks.points import read_points
from looseknit.tasks.tracks.scene import Scene, scene_of
from looseknit.tasks.tracks.settings import TrackReading

_VERSION = 1
_KEPT_SECONDS = 30 * 24 * 3600


def read_scene(path: Path, given: TrackReading) -> Scene:
    key = f"{_VERSION} {path.absolute()!s} {given.model_dump_json(exclude={'min_agents'})}"
    entry = _folder() / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.safetensors"
    version = stamp(path)
    with contextlib.suppress(OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError):
        arrays = safetensors.numpy.load(entry.read_bytes())
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts.pop("stamp") == version:
            return Scene(**arrays, **facts)  # type: ignore[arg-type]
    scene = scene_of(read_points(path, given), given.frame_step, str(path))
    with contextlib.suppress(OSError, UsageError):  # without a cache it is only slower
        _keep(scene, entry, version)
    return scene


def _folder() -> Path:
    return Path(os.environ.get("LOOSEKNIT_CACHE") or Path.home() / ".cache/looseknit", "tracks")


def _keep(scene: Scene, entry: Path, version: str) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not entry.exists() and entry.name.startswith("0"):  # now and then, since it lists them all
        for old in entry.parent.glob("*.safetensors"):
            if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
                old.unlink()
    arrays = {name: value for name, value in vars(scene).items() if isinstance(value, np.ndarray)}
    facts = {name: value for name, value in vars(scene).items() if name not in arrays}
    arrays["facts"] = np.frombuffer(json.dumps(facts | {"stamp": version}).encode(), np.uint8)
    with replacing(entry) as draft:
        draft.write_bytes(safetensors.numpy.save(arrays))
