"""Kernels that parse whole lines, the last of which must end in a newline.

Each goes on from `start`, filling `out` from `row`, until the text ends or a line is bad. It
returns the rows filled so far, the fault (`FINE` if none) and the position of the fault.
"""

from typing import Any

import numpy as np

from looseknit.fm.kernels.cityhash import city_hash
from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.memory import eight_bytes, four_bytes
from looseknit.fm.kernels.numbers import (
    COLON,
    HASH,
    MINUS,
    NEWLINE,
    POINT,
    RETURN,
    SPACE,
    TAB,
    ZERO,
    digit_at,
    real_number,
    short_number,
    whole_number,
)
from looseknit.fm.rows import Rows

FINE, BAD_LABEL, BAD_ENTRY, BAD_FIELD_COUNT, BAD_INTEGER = range(5)
LIBSVM, LIBFFM, LIBFFM_BY_FIELD, ADFEA = range(4)
CRITEO_INTEGERS, CRITEO_FIELDS = 13, 39
FIELD_SHIFT = np.uint64(44)

_GROUP_BITS = np.uint64(12)
_ONE, _QID = ord("1"), tuple(b"qid:")
_IS_ONE = np.uint64(int.from_bytes(b":1 ", "little"))


@kernel
def parse_pairs(text: Array, start: int, out: Rows, row: int, dialect: int) -> tuple[int, int, int]:
    position = start
    while position < len(text):
        position = _past_blanks(text, position)
        if not _is_line_end(text, position):
            if dialect == ADFEA:
                end = _adfea_label(text, position, out, row)
            else:
                end = _label(text, position, out, row)
            if end < 0:
                return row, BAD_LABEL, position
            position, entry = _past_qid(text, _past_blanks(text, end)), out.starts[row]
            if dialect == LIBSVM:
                position, entry = _ones(text, position, out, entry)
            while not _is_line_end(text, position):
                key, value, end = _entry(text, position, dialect)
                if end < 0 or not _is_word_end(text, end):
                    return row, BAD_ENTRY, position
                out.keys[at(entry)], out.values[at(entry)] = key, value
                entry += int(value != 0)
                position = _past_blanks(text, end)
                if dialect == LIBSVM and value == 1:
                    position, entry = _ones(text, position, out, entry)
            row += 1
            out.starts[row] = entry
        position = _next_line(text, position)
    return row, FINE, position


@kernel
def parse_criteo(
    text: Array, start: int, out: Rows, row: int, labelled: bool, binned: bool
) -> tuple[int, int, int]:
    position = start
    while position < len(text):
        blanks = _past_blanks(text, position)
        has_every_tab = not labelled and _tabs(text, position, blanks) == CRITEO_FIELDS - 1
        if text[at(blanks)] == HASH:  # a spreadsheet's #N/A is no comment
            has_every_tab = _tabs(text, blanks, _next_line(text, blanks)) >= CRITEO_FIELDS - 1
        if _is_line_end(text, blanks) and not has_every_tab:
            position = _next_line(text, blanks)
            continue
        label, entry, line = 0.0, out.starts[row], position
        if labelled:
            label, position = real_number(text, line)
            if position == line or text[at(position)] != TAB:
                return row, BAD_LABEL, line
            position += 1
        for column in range(CRITEO_FIELDS):
            first, last, position = _field(text, position)
            if (text[at(position)] == TAB) == (column == CRITEO_FIELDS - 1):
                return row, BAD_FIELD_COUNT, line
            if first < last:
                if binned and column < CRITEO_INTEGERS:
                    token, good = _bin(text, first, last)
                    if not good:
                        return row, BAD_INTEGER, first
                else:
                    token = city_hash(text, first, last)
                out.keys[at(entry)] = _pack(token, column)
                entry += 1
            position += 1
        out.labels[row], out.starts[row + 1] = label, entry
        row += 1
    return row, FINE, position


@inlined
def _label(text: Array, start: int, out: Rows, row: int) -> int:
    """`label[:weight]`. Returns where it ends, or -1."""
    out.labels[row], end = real_number(text, start)
    out.weights[row] = 1
    if end > start and text[at(end)] == COLON:
        start = end + 1
        out.weights[row], end = real_number(text, start)
    return end if end > start and out.weights[row] >= 0 and _is_word_end(text, end) else -1


@inlined
def _adfea_label(text: Array, start: int, out: Rows, row: int) -> int:
    """`lineid count label`."""
    end = start
    for _ in range(3):
        start = _past_blanks(text, end)
        end = real_number(text, start)[1]
        if end == start or not _is_word_end(text, end):
            return -1
    out.labels[row], out.weights[row] = text[at(start)] == _ONE, 1
    return end


@inlined
def _ones(text: Array, position: int, out: Rows, entry: int) -> tuple[int, int]:
    """The commonest entries, such as "1234:1 ", quickly. Returns the next position and entry."""
    while position + 12 <= len(text):
        key, length = short_number(eight_bytes(text, position))
        if length == 0 or four_bytes(text, position + length) & np.uint64(0xFFFFFF) != _IS_ONE:
            break
        out.keys[at(entry)], out.values[at(entry)] = key, 1
        position, entry = position + length + 3, entry + 1
    return _past_blanks(text, position), entry


@inlined
def _entry(text: Array, start: int, dialect: int) -> tuple[Any, Any, int]:
    """Its id, its value, and where it ends, or -1."""
    one = np.float32(1)
    key, end = whole_number(text, start)
    if dialect != LIBSVM:
        if end == start or text[at(end)] != COLON:
            return key, one, -1
        before, start = key, end + 1
        key, end = whole_number(text, start)
        if dialect == ADFEA:
            return _pack(before, key), one, end if end > start and key >> _GROUP_BITS == 0 else -1
        if dialect == LIBFFM_BY_FIELD:
            key ^= before << FIELD_SHIFT
    if end == start:
        return key, one, -1
    if text[at(end)] != COLON:
        return key, one, end if dialect == LIBSVM else -1
    if text[at(end + 1)] == _ONE and text[at(end + 2)] <= SPACE:
        return key, one, end + 2
    value, after = real_number(text, end + 1)
    return key, np.float32(value), after if after > end + 1 else -1


@inlined
def _past_qid(text: Array, start: int) -> int:
    for i in range(len(_QID)):
        if text[at(start + i)] | (SPACE if i < 3 else 0) != _QID[i]:  # in either case
            return start
    end = start + len(_QID)
    while not _is_word_end(text, end):
        end += 1
    return _past_blanks(text, end)


@inlined
def _field(text: Array, start: int) -> tuple[int, int, int]:
    """Where its text begins and ends without blanks, and where its tab or newline is."""
    end = start
    while text[at(end)] > NEWLINE or text[at(end)] < TAB:
        end += 1
    last = end
    while last > start and text[at(last - 1)] <= SPACE:
        last -= 1
    while start < last and text[at(start)] == SPACE:
        start += 1
    return start, last, end


@inlined
def _bin(text: Array, first: int, last: int) -> tuple[Any, bool]:
    """0 for a negative integer, and otherwise 1 + its length in bits."""
    negative = text[at(first)] == MINUS
    value, end = whole_number(text, first + int(negative))
    good = end > first + int(negative)
    if text[at(end)] == POINT and digit_at(text, end + 1) == 0:  # as pandas writes it
        end += 2
    length = 0
    while value >> np.uint64(length) and length < 63:
        length += 1
    return np.uint64(0 if negative and value else 1 + length), good and end == last


@inlined
def _pack(token: Any, group: Any) -> Any:
    return np.uint64(token) << _GROUP_BITS | np.uint64(group)


@inlined
def _tabs(text: Array, start: int, end: int) -> int:
    count = 0
    for position in range(start, end):
        count += int(text[at(position)] == TAB)
    return count


@inlined
def _past_blanks(text: Array, position: int) -> int:
    while text[at(position)] == SPACE or text[at(position)] == TAB:
        position += 1
    return position


@inlined
def _is_line_end(text: Array, position: int) -> bool:
    byte = text[at(position)]
    return byte < ZERO and (
        byte in (NEWLINE, HASH) or (byte == RETURN and text[at(position + 1)] == NEWLINE)
    )


@inlined
def _is_word_end(text: Array, position: int) -> bool:
    return text[at(position)] in (SPACE, TAB) or _is_line_end(text, position)


@inlined
def _next_line(text: Array, position: int) -> int:
    while text[at(position)] != NEWLINE:
        position += 1
    return position + 1
