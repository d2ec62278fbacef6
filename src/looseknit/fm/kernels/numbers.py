"""Numbers in text. The text must go on past a number, if only with a newline."""

import math
from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined
from looseknit.fm.kernels.memory import trailing_zeros

NEWLINE, RETURN, TAB, SPACE, COLON, HASH, MINUS, PLUS, POINT, ZERO = b"\n\r\t :#-+.0"

_U = np.uint64
_TENTH = _U((2**64 - 1) // 10)
_POWERS = 10.0 ** np.arange(23)
_LARGEST = float(np.finfo(np.float32).max)
_LOWER_CASE, _E = 32, ord("e")


@inlined
def digit_at(text: Array, position: int) -> Any:
    """Over 9 if it is not one."""
    return _U(text[at(position)]) - _U(ZERO)


@inlined
def whole_number(text: Array, start: int) -> tuple[Any, int]:
    """The uint64 and where it ends, which is `start` if there is none or it is too large."""
    value, position = _U(0), start
    while digit_at(text, position) <= _U(9):
        digit = digit_at(text, position)
        if value >= _TENTH and (value > _TENTH or digit > _U(5)):
            return value, start
        value, position = value * _U(10) + digit, position + 1
    return value, position


@inlined
def short_number(word: Any) -> tuple[Any, int]:
    """The number that eight bytes of text begin with, and its length, with no branch to guess."""
    digits = word ^ _U(0x3030303030303030)
    others = ((digits + _U(0x7676767676767676)) | digits) & _U(0x8080808080808080)
    length = trailing_zeros(others) >> 3
    digits <<= _U(-8 * length & 63)
    digits = (digits * _U(10) + (digits >> _U(8))) & _U(0x00FF00FF00FF00FF)
    digits = (digits * _U(100) + (digits >> _U(16))) & _U(0x0000FFFF0000FFFF)
    return (digits * _U(10_000) + (digits >> _U(32))) & _U(0xFFFFFFFF), length


@inlined
def real_number(text: Array, start: int) -> tuple[float, int]:
    """The number and where it ends, which is `start` if there is none that float32 can hold."""
    negative = text[at(start)] == MINUS
    first = start + int(negative or text[at(start)] == PLUS)
    digits, dropped, position = _digits(text, first, _U(0))
    exponent, count = dropped, position - first
    if text[at(position)] == POINT:
        digits, dropped, end = _digits(text, position + 1, digits)
        exponent -= end - position - 1 - dropped
        count, position = count + end - position - 1, end
    if text[at(position)] | _LOWER_CASE == _E:
        sign = text[at(position + 1)]
        first = position + 1 + int(sign in (MINUS, PLUS))
        written, position = whole_number(text, first)
        if position == first:
            return 0.0, start
        exponent += int(np.int64(min(written, _U(10**9)))) * (-1 if sign == MINUS else 1)
    value = float(digits)
    if exponent and digits:
        size = abs(exponent)
        power = _POWERS[size] if size < len(_POWERS) else math.pow(10.0, float(size))
        value = value * power if exponent > 0 else value / power
    if count == 0 or np.float32(value) > _LARGEST:
        return 0.0, start
    return -value if negative else value, position


@inlined
def _digits(text: Array, position: int, value: Any) -> tuple[Any, int, int]:
    """Appends them to `value`. Also returns how many did not fit, and where they end."""
    dropped = 0
    while digit_at(text, position) <= _U(9):
        if value < _TENTH:
            value = value * _U(10) + digit_at(text, position)
        else:
            dropped += 1
        position += 1
    return value, dropped, position
