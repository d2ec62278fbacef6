"""Objects in a library's checkpoint that only pickle could carry, such as a script's settings.

The job carries a checksum in place of each. A worker that takes up the state uses its own object,
if that has the same checksum.
"""

import pickle
import zlib
from typing import Any

from looseknit.errors import UsageError
from looseknit.replica.packing import pack

_MARK = "checksum of an object"


def with_checksums(state: Any) -> Any:
    try:
        pack({"state": state})
    except UsageError:
        if isinstance(state, dict):
            return {key: with_checksums(part) for key, part in state.items()}
        return {_MARK: _checksum(state)}
    return state


def with_objects(state: Any, own: Any, where: str = "checkpoint") -> Any:
    """Undoes `with_checksums` in place, from the state that this worker has."""
    if not isinstance(state, dict):
        return state
    if _MARK not in state:
        for key, part in state.items():
            ours = own.get(key) if isinstance(own, dict) else None
            state[key] = with_objects(part, ours, f"{where}[{key!r}]")
        return state
    if state[_MARK] is None or state[_MARK] != _checksum(own):
        raise UsageError(
            f"{where} has changed in training, and cannot be handed on without pickle. Keep it as "
            "tensors, numbers and text, or resume from the library's checkpoint with run=None."
        )
    return own


def _checksum(value: Any) -> int | None:
    try:
        return zlib.crc32(pickle.dumps(value))  # these bytes are never sent or loaded
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
