"""Each message ends in a checksum of it and its subject, so that no stray one passes for ours."""

import zlib
from collections.abc import Sequence

_BYTES = 4


def framed(subject: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    return b"".join([*pieces, _checksum(subject, pieces)])


def unframed(subject: str, data: bytes) -> memoryview | None:
    body = memoryview(data)[:-_BYTES]
    return body if data[-_BYTES:] == _checksum(subject, [body]) else None


def _checksum(subject: str, pieces: Sequence[bytes | memoryview]) -> bytes:
    checksum = zlib.crc32(subject.encode())
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum.to_bytes(_BYTES)
