"""CityHash64, version 1.1 (Pike and Alakuijala), which is the hash that DiFacto uses."""

from typing import Any

import numpy as np

from looseknit.fm.kernels.compiling import Array, at, inlined, kernel
from looseknit.fm.kernels.memory import eight_bytes, four_bytes

_U = np.uint64
_K0, _K1, _K2 = _U(0xC3A5C85C97CB3127), _U(0xB492B66FBE98F273), _U(0x9AE16A3B2F90404F)
_PAIR = _U(0x9DDFEA08EB382D69)


@inlined
def city_hash(text: Array, start: int, end: int) -> Any:
    return _short(text, start, end) if end - start <= 16 else _long(text, start, end)


@kernel
def hash_of(text: Array) -> Any:
    return city_hash(text, 0, len(text))


@inlined
def _short(text: Array, start: int, end: int) -> Any:
    size = _U(end - start)
    factor = _K2 + size + size
    if size >= 8:
        a, b = eight_bytes(text, start) + _K2, eight_bytes(text, end - 8)
        return _pair(_turn(b, 37) * factor + a, (_turn(a, 25) + b) * factor, factor)
    if size >= 4:
        return _pair(size + (four_bytes(text, start) << _U(3)), four_bytes(text, end - 4), factor)
    if size == 0:
        return _K2
    y = _U(text[at(start)]) + (_U(text[at((start + end) // 2)]) << _U(8))
    z = size + (_U(text[at(end - 1)]) << _U(2))
    return _fold(y * _K2 ^ z * _K0) * _K2


@kernel
def _long(text: Array, start: int, end: int) -> Any:
    if end - start > 64:
        return _over_64(text, start, end)
    factor = _K2 + _U(2 * (end - start))
    first, second = eight_bytes(text, start), eight_bytes(text, start + 8)
    last, before_last = eight_bytes(text, end - 8), eight_bytes(text, end - 16)
    if end - start <= 32:
        a, c = first * _K1, last * factor
        left = _turn(a + second, 43) + _turn(c, 30) + before_last * _K2
        return _pair(left, a + _turn(second + _K2, 18) + c, factor)
    a, c, d = first * _K2, eight_bytes(text, end - 24), eight_bytes(text, end - 32)
    e, f = eight_bytes(text, start + 16) * _K2, eight_bytes(text, start + 24) * _U(9)
    h = before_last * factor
    u = _turn(a + last, 43) + (_turn(second, 30) + c) * _U(9)
    v = ((a + last) ^ d) + f + _U(1)
    w = _reversed((u + v) * factor) + h
    x, z = _turn(e + f, 42) + c, e + f + c
    y = (_reversed((v + w) * factor) + last) * factor
    a = _reversed((x + z) * factor + y) + second
    return _fold((z + a) * factor + d + h) * factor + x


@inlined
def _over_64(text: Array, start: int, end: int) -> Any:
    size, x = _U(end - start), eight_bytes(text, end - 40)
    y = eight_bytes(text, end - 16) + eight_bytes(text, end - 56)
    z = _pair(eight_bytes(text, end - 48) + size, eight_bytes(text, end - 24), _PAIR)
    v, w = _weak(text, end - 64, size, z), _weak(text, end - 32, y + _K1, x)
    x = x * _K1 + eight_bytes(text, start)
    for block in range(start, start + (end - start - 1) // 64 * 64, 64):
        x = (_turn(x + y + v[0] + eight_bytes(text, block + 8), 37) * _K1) ^ w[1]
        y = _turn(y + v[1] + eight_bytes(text, block + 48), 42) * _K1
        y += v[0] + eight_bytes(text, block + 40)
        z = _turn(z + w[0], 33) * _K1
        v = _weak(text, block, v[1] * _K1, x + w[0])
        w = _weak(text, block + 32, z + w[1], y + eight_bytes(text, block + 16))
        x, z = z, x
    left = _pair(v[0], w[0], _PAIR) + _fold(y) * _K1 + z
    return _pair(left, _pair(v[1], w[1], _PAIR) + x, _PAIR)


@inlined
def _weak(text: Array, start: int, a: Any, b: Any) -> tuple[Any, Any]:
    last, before = eight_bytes(text, start + 24), a + eight_bytes(text, start)
    after = before + eight_bytes(text, start + 8) + eight_bytes(text, start + 16)
    return after + last, _turn(b + before + last, 21) + _turn(after, 44) + before


@inlined
def _pair(u: Any, v: Any, factor: Any) -> Any:
    return _fold((v ^ _fold((u ^ v) * factor)) * factor) * factor


@inlined
def _fold(word: Any) -> Any:
    return word ^ (word >> _U(47))


@inlined
def _turn(word: Any, bits: int) -> Any:
    return (word >> _U(bits)) | (word << _U(64 - bits))


@inlined
def _reversed(word: Any) -> Any:
    result = _U(0)
    for byte in range(8):
        result = (result << _U(8)) | ((word >> _U(8 * byte)) & _U(0xFF))
    return result
