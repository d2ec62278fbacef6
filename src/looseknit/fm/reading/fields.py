"""Whether a libffm file numbers its features across all fields, or within each."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from looseknit.files import chunks
from looseknit.files.paths import is_compressed, size_of
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.parsers import FIELD_SHIFT
from looseknit.fm.reading.lines import parse_lines
from looseknit.fm.reading.spreading import spread

_SAMPLED_FILES = _SAMPLED_CHUNKS = 3


def numbers_by_field(files: Sequence[Path]) -> bool:
    """If two fields share ids, and not just as hashes do now and then."""
    pairs = [
        [parse_lines(chunk, format, False, 1000).rows.keys for format in ("libffm", "by_field")]
        for chunk in _chunks(files)
    ]
    if not pairs:
        return False
    ids, keys = map(np.concatenate, zip(*pairs, strict=True))
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    ids, fields = ids[firsts], (ids ^ keys)[firsts] >> FIELD_SHIFT
    shared = len(ids) - len(np.unique(ids))
    return shared > 0 and not (shared < 0.1 * len(ids) and _are_hashes(ids, fields, counts))


def _are_hashes(ids: Array, fields: Array, counts: Array) -> bool:
    """Then even the fields with few values have ids from all over the range."""
    _, members, values = np.unique(fields, return_inverse=True, return_counts=True)
    means = np.bincount(members, ids.astype(float)) / values
    few = np.bincount(members, counts) > 10 * values
    scattered = (means > 0.1 * float(ids.max())) & (means > 10 * values)
    return bool(2 * scattered[few].sum() > few.sum() > 1)


def _chunks(files: Sequence[Path]) -> Iterator[chunks.Chunk]:
    """From the start, the middle and the end, since rows may be in order of a field."""
    for path in spread(files, _SAMPLED_FILES):
        if is_compressed(path):
            yield from itertools.islice(chunks.read_chunks(path), _SAMPLED_CHUNKS)
            continue
        for number in spread(range(math.ceil(size_of(path) / chunks.CHUNK_BYTES)), _SAMPLED_CHUNKS):
            yield from chunks.read_chunks(path, range(number, number + 1))
