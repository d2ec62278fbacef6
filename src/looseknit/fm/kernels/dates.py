"""Dates and times in text, as seconds since 1970 in UTC. A newline must follow the text."""

import math
from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined
from looseknit.fm.kernels.numbers import COLON, MINUS, PLUS, SPACE, real_number, whole_number

EPOCH, YYYYMMDD, YYMMDDHH, SPREADSHEET = range(4)
"""What a plain number means."""

_SLASH, _T, _Z, _U, _C = b"/TZUC"


@inlined
def seconds_in(text: Array, end: int, digits: int) -> float:
    """NaN if the text is neither ISO 8601 nor such a number."""
    number, stop = real_number(text, 0)
    if stop == 0 or stop < end:
        return _iso(text, end)
    if digits == EPOCH:
        while abs(number) >= 1e11:  # milliseconds, microseconds or nanoseconds
            number /= 1000
        return number
    if digits == SPREADSHEET:  # days since the end of 1899
        return np.floor((number - 25569) * 86400 + 0.5) if abs(number) < 1e6 else math.nan
    if not (stop == 8 and number > 0 if digits == YYMMDDHH else 1e7 <= number < 1e14):
        return math.nan
    n = int(number) + 2_000_000_000 * (digits == YYMMDDHH)
    while n < 10**13:
        n *= 100
    day = _midnight(n // 10**10, n // 10**8 % 100, n // 10**6 % 100)
    return day + _clock(n // 10**4 % 100, n // 100 % 100, n % 100)


@inlined
def _iso(text: Array, end: int) -> float:
    year, position = _number(text, 0)
    mark = text[at(position)]
    if position != 4 or mark not in (MINUS, _SLASH):
        return math.nan
    month, position = _number(text, position + 1)
    day, hour, minute, second = 1, 0, 0, 0.0
    if text[at(position)] == mark:
        day, position = _number(text, position + 1)
    if text[at(position)] in (SPACE, _T):
        hour, position = _number(text, position + 1)
        if text[at(position)] == COLON:
            minute, position = _number(text, position + 1)
        if text[at(position)] == COLON:
            second, position = real_number(text, position + 1)
    return _midnight(year, month, day) + _clock(hour, minute, second) - _zone(text, position, end)


@inlined
def _zone(text: Array, start: int, end: int) -> float:
    """Seconds ahead of UTC."""
    start += int(text[at(start)] == SPACE)
    sign = text[at(start)]
    is_utc = end == start + 3 and sign == _U and text[start + 1] == _T and text[start + 2] == _C
    if start == end or (end == start + 1 and sign == _Z) or is_utc:
        return 0.0
    hours, position = _number(text, start + 1)
    minutes = 0
    if text[at(position)] == COLON:
        minutes, position = _number(text, position + 1)
    elif position == start + 5:
        hours, minutes = hours // 100, hours % 100
    if position != end or sign not in (PLUS, MINUS):
        return math.nan
    return _clock(hours, minutes, 0) * (-1 if sign == MINUS else 1)


@inlined
def _number(text: Array, start: int) -> tuple[int, int]:
    """Too large for any part of a date, if there is none."""
    value, end = whole_number(text, start)
    return int(np.int64(value)) if start < end <= start + 4 else 99_999, end


@inlined
def _midnight(year: int, month: int, day: int) -> float:
    if not (1 <= month <= 12 and 1 <= day <= 31):
        return math.nan
    year -= int(month <= 2)  # so that a leap day ends its year
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5
    return 86400.0 * (days + day - 719_469)


@inlined
def _clock(hour: int, minute: int, second: Any) -> float:
    is_valid = hour <= 24 and minute < 60 and 0 <= second < 61
    return 3600.0 * hour + 60 * minute + second if is_valid else math.nan
