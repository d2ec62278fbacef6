"""`model.safetensors`, with a CRC-32 of its tensors in its own header."""

import json
import struct
import zlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000  # as in the safetensors library
_BLOCK = 1 << 20
_METADATA, _KEY = "__metadata__", "looseknit_crc32"


class Inspection(NamedTuple):
    whole: bool
    """As far as can be told: without a checksum, only the length is known."""
    has_checksum: bool
    checksum: str = ""


def write_model(file: IO[bytes], blocks: Iterable[bytes | memoryview]) -> None:
    """`blocks` are a safetensors file, and the first holds all of its header."""
    blocks = iter(blocks)
    first = memoryview(next(blocks))
    start = _LENGTH.size + _LENGTH.unpack_from(first)[0]
    entries = json.loads(bytes(first[_LENGTH.size : start]))
    file.write(_header(entries, 0))
    crc = zlib.crc32(first[start:], _crc_of(entries))
    file.write(first[start:])
    for block in blocks:
        crc = zlib.crc32(block, crc)
        file.write(block)
    file.seek(0)
    file.write(_header(entries, crc))


def inspect(file: IO[bytes]) -> Inspection:
    try:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        entries = json.loads(file.read(min(length, _LONGEST_HEADER)))
        stored = entries.pop(_METADATA, {}).get(_KEY)
        missing = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError):
        return Inspection(whole=False, has_checksum=False)
    crc = _crc_of(entries)
    while block := file.read(_BLOCK):
        crc, missing = zlib.crc32(block, crc), missing - len(block)
    return Inspection(not missing and stored in (None, f"{crc:08x}"), bool(stored), f"{crc:08x}")


def _crc_of(entries: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())


def _header(entries: dict[str, Any], crc: int) -> bytes:
    metadata = {"format": "pt", _KEY: f"{crc:08x}"}  # Transformers refuses any with no format
    text = json.dumps({_METADATA: metadata} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text
