"""Columns of text as numbers, as times, or as the ids of features."""

import itertools
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from looseknit.fm.kernels.cityhash import city_hash, hash_of
from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.dates import seconds_in
from looseknit.fm.kernels.numbers import MINUS, NEWLINE, POINT, SPACE, ZERO, digit_at, real_number
from looseknit.fm.reading.schema import CellKind, Digits

KINDS: tuple[CellKind, ...] = get_args(CellKind)
_INTEGER, _FRACTION, _BOOLEAN, TEXT, PADDED, ROUNDED = (1 << n for n in range(len(KINDS)))
LONGEST_INTEGER = 50
"""Longer ones count as this long."""

_NO_DIGITS = 1 << len(KINDS)
_DIGITS = get_args(Digits)
_COMMA = ord(",")
_TRUTHS = np.array([list(b"true\n"), list(b"false")], np.uint8)


def id_of(name: str) -> int:
    return int(hash_of(np.frombuffer(bytearray(name.encode()), np.uint8)))


def ids_of_levels(prefix: str, count: int) -> Array:
    return np.array([id_of(f"{prefix}{level}") for level in range(count)], np.uint64)


def as_numbers(column: Any, decimal_comma: bool) -> Array:
    """float64, with NaN for a cell that is not a number."""
    offsets, text, scratch = _buffers(column, b"")
    out = np.empty(len(column))
    _read_numbers(offsets, text, scratch, decimal_comma, out)
    return out


def as_seconds(column: Any, digits: Digits) -> Array:
    """Since 1970, with NaN for a cell that is not a time."""
    _read_times(*_buffers(column, b""), _DIGITS.index(digits), out := np.empty(len(column)))
    return out


def as_ids(column: Any, name: str) -> tuple[Array, Array]:
    """The hash of `name=value` for each cell, and which cells are not empty."""
    prefix = f"{name}=".encode()
    ids, filled = np.empty(len(column), np.uint64), np.empty(len(column), bool)
    _hash_cells(*_buffers(column, prefix), len(prefix), ids, filled)
    return ids, filled


def as_kinds(column: Any) -> Array:
    """For each cell, a bit for each of `KINDS` that it is, and above those, one for the length of
    an integer that has no sign and is not padded."""
    _read_kinds(*_buffers(column, b""), out := np.empty(len(column), np.int64))
    return out


def row_as_numbers(cells: Sequence[bytes]) -> Array:
    """`as_numbers`, across one row."""
    _read_numbers(*_joined(cells), False, out := np.empty(len(cells)))
    return out


def cell_as_seconds(cell: bytes, digits: Digits) -> Array:
    _read_times(*_joined([cell]), _DIGITS.index(digits), out := np.empty(1))
    return out


def row_as_ids(prefixes: Sequence[bytes], cells: Sequence[bytes]) -> Array:
    """`as_ids`, across one row, without the empty cells."""
    pieces = [piece for pair in zip(prefixes, cells, strict=True) for piece in pair]
    ids = np.empty(len(cells), np.uint64)
    return ids[: _hash_row(*_joined(pieces), ids)]


def _joined(pieces: Sequence[bytes]) -> tuple[Array, Array, Array]:
    text = np.frombuffer(bytearray().join(pieces), np.uint8)
    offsets = np.array([0, *itertools.accumulate(map(len, pieces))], np.int32)
    return offsets, text, np.empty(len(text) + 1, np.uint8)


def _buffers(column: Any, prefix: bytes) -> tuple[Array, Array, Array]:
    """Arrow's offsets and text, and room for the prefix and any one cell."""
    _, offsets, text = column.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset).copy()
    scratch = bytearray(prefix) + bytes(int(np.diff(offsets).max(initial=0)) + 1)
    return offsets, np.frombuffer(text or b"", np.uint8).copy(), np.frombuffer(scratch, np.uint8)


@kernel
def _read_numbers(offsets: Array, text: Array, scratch: Array, comma: bool, out: Array) -> None:
    for row in range(len(out)):
        end = _copy_cell(offsets, text, row, scratch, 0)
        for position in range(end if comma else 0):
            if scratch[position] == _COMMA:
                scratch[position] = POINT
        value, stop = real_number(scratch, 0)
        out[row] = value if 0 < stop == end else np.nan


@kernel
def _read_times(offsets: Array, text: Array, scratch: Array, digits: int, out: Array) -> None:
    for row in range(len(out)):
        out[row] = seconds_in(scratch, _copy_cell(offsets, text, row, scratch, 0), digits)


@kernel
def _read_kinds(offsets: Array, text: Array, scratch: Array, out: Array) -> None:
    for row in range(len(out)):
        end = _copy_cell(offsets, text, row, scratch, 0)
        whole, sign = _whole_part(scratch, 0, end), np.int64(scratch[0] == MINUS)
        stop = sign
        while digit_at(scratch, stop) <= np.uint64(9):
            stop += 1
        if not sign < stop == whole:
            value, read = real_number(scratch, 0)
            if 0 < read == end:
                out[row] = _FRACTION | ROUNDED * (abs(value) >= 2.0**53)
            else:
                out[row] = _BOOLEAN if _lower_truth(scratch, 0, end) else TEXT * (end > 0)
        elif scratch[0] == ZERO and whole > 1:
            out[row] = PADDED
        else:
            length = 0 if sign else _NO_DIGITS << min(whole, LONGEST_INTEGER)
            out[row] = _INTEGER | length | ROUNDED * (end > whole >= 16)


@kernel
def _hash_cells(
    offsets: Array, text: Array, scratch: Array, start: int, ids: Array, filled: Array
) -> None:
    for row in range(len(ids)):
        ids[row], filled[row] = _hash_cell(offsets, text, row, scratch, start)


@kernel
def _hash_row(offsets: Array, text: Array, scratch: Array, ids: Array) -> int:
    """Prefixes and cells take turns in `text`. Returns how many cells are filled."""
    count = 0
    for column in range(len(ids)):
        first, start = offsets[2 * column], np.int64(offsets[2 * column + 1] - offsets[2 * column])
        for i in range(start):
            scratch[i] = text[first + i]
        ids[count], filled = _hash_cell(offsets, text, 2 * column + 1, scratch, start)
        count += filled
    return count


@inlined
def _hash_cell(offsets: Array, text: Array, row: int, scratch: Array, start: Any) -> Any:
    end = _copy_cell(offsets, text, row, scratch, start)
    _lower_truth(scratch, start, end)
    return city_hash(scratch, 0, _whole_part(scratch, start, end)), end > start


@inlined
def _copy_cell(offsets: Array, text: Array, row: int, scratch: Array, start: int) -> int:
    """Without the blanks round it, and with a newline after. Returns where it ends."""
    first, last = np.int64(offsets[row]), np.int64(offsets[row + 1])
    while first < last and text[at(first)] <= SPACE:
        first += 1
    while first < last and text[at(last - 1)] <= SPACE:
        last -= 1
    for i in range(last - first):
        scratch[at(start + i)] = text[at(first + i)]
    scratch[at(start + last - first)] = NEWLINE
    return start + int(last - first)


@inlined
def _whole_part(text: Array, start: int, end: int) -> int:
    """7.0 is 7: one missing value makes pandas write a column of ids that way."""
    if end - start < 3 or text[at(end - 2)] != POINT or text[at(end - 1)] != ZERO:
        return end
    for position in range(start + int(text[at(start)] == MINUS), end - 2):
        if digit_at(text, position) > np.uint64(9):
            return end
    return end - 2


@inlined
def _lower_truth(text: Array, start: int, end: int) -> bool:
    """Each program writes true and false in its own case. Returns whether it is either."""
    if not 4 <= end - start <= 5:
        return False
    word = _TRUTHS[end - start - 4]
    for i in range(end - start):
        if text[at(start + i)] | SPACE != word[i]:
            return False
    for i in range(end - start):
        text[at(start + i)] = word[i]
    return True
