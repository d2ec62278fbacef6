"""DiFacto's `rec` files: RecordIO frames round LZ4 blocks of sparse rows."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import lz4.block
import numpy as np

from looseknit.errors import UsageError
from looseknit.files.paths import reading
from looseknit.fm.reading.blocks import Block
from looseknit.fm.rows import Rows, unless_ones

MAGIC = struct.pack("<I", 0xCED7230A)
_PAYLOAD_MAGIC, _ID_BYTES = 1196140743, 8
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_LENGTH_BITS = 29
_MOST_EXPANSION = 255  # of LZ4


def read_records(path: Path) -> Iterator[bytes]:
    with reading(path) as file:
        parts: list[bytes] = []
        while head := file.read(8):
            flag, length = divmod(int.from_bytes(head[4:], "little"), 1 << _LENGTH_BITS)
            body = file.read(length + -length % 4) if head.startswith(MAGIC) else b""
            expected = (_MIDDLE, _LAST) if parts else (_WHOLE, _FIRST)
            if len(head) < 8 or head[:4] != MAGIC or len(body) < length or flag not in expected:
                raise _damaged(path)
            parts.append(body[:length])
            if flag in (_WHOLE, _LAST):
                yield MAGIC.join(parts)
                parts = []
        if parts:
            raise _damaged(path)


def parse_record(path: Path, number: int, payload: bytes) -> Block:
    try:
        rows = _unpack(payload)
    except (ValueError, OverflowError, struct.error, lz4.block.LZ4BlockError):
        raise _damaged(path, f", in record {number + 1}") from None
    return Block(
        rows, number << 32, place=lambda row: f"{path}, record {number + 1}, row {row + 1}"
    )


def write_record(file: IO[bytes], rows: Rows) -> None:
    payload = struct.pack("<3i", _PAYLOAD_MAGIC, _ID_BYTES, rows.size)
    for array in (rows.labels, rows.starts, rows.keys, rows.values, rows.weights):
        section = lz4.block.compress(array.tobytes(), store_size=False) if len(array) else b""
        payload += struct.pack("<i", len(section)) + section
    words = np.frombuffer(payload, np.uint32, count=len(payload) // 4)
    cuts = (4 * np.flatnonzero(words == int.from_bytes(MAGIC, "little"))).tolist()
    flags = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if cuts else [_WHOLE]
    starts, ends = [0, *(cut + 4 for cut in cuts)], [*cuts, len(payload)]
    for flag, start, end in zip(flags, starts, ends, strict=True):
        head = MAGIC + struct.pack("<I", flag << _LENGTH_BITS | end - start)
        file.write(head + payload[start:end] + bytes((start - end) % 4))


def _unpack(payload: bytes) -> Rows:
    magic, id_bytes, size = struct.unpack_from("<3i", payload)
    _require((magic, id_bytes) == (_PAYLOAD_MAGIC, _ID_BYTES) and size >= 0)
    position = 12

    def section(kind: type, count: int, optional: bool = False) -> np.ndarray:
        nonlocal position
        (length,) = struct.unpack_from("<I", payload, position)
        packed, position = payload[position + 4 : position + 4 + length], position + 4 + length
        wanted = count * np.dtype(kind).itemsize
        if not wanted or (optional and not length):
            return np.empty(0, kind)
        _require(len(packed) == length and 0 < wanted <= _MOST_EXPANSION * length)
        plain = lz4.block.decompress(packed, uncompressed_size=wanted, return_bytearray=True)
        return np.frombuffer(plain, kind, count)

    labels, starts = section(np.float32, size), section(np.int64, size + 1)
    _require(starts.min() >= 0 and (np.diff(starts) >= 0).all())
    starts = starts - starts[0]
    keys = section(np.uint64, int(starts[-1]))
    values, weights = (section(np.float32, count, optional=True) for count in (len(keys), size))
    _require(all(np.isfinite(array).all() for array in (labels, values, weights)))
    _require((weights >= 0).all())
    return Rows(labels, unless_ones(weights), starts, keys, unless_ones(values))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _damaged(path: Path, where: str = "") -> UsageError:
    return UsageError(f"{path} is cut short or damaged{where}, or is not a rec file.")
