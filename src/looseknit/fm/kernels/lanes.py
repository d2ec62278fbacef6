"""Sixteen floats as one value in a kernel. LLVM maps it to whatever vectors the CPU has."""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from looseknit.fm.kernels.compiling import Array

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_CACHE_LINE = 64


def padded(dim: int) -> int:
    """The width in memory of `dim` factors. The padding stays zero."""
    return math.ceil(dim / LANES) * LANES


def aligned(rows: int, width: int, make: Any = np.zeros) -> Array:
    """No vector straddles two cache lines, and pages take memory only once written."""
    spare = make(rows * width + LANES, np.float32)
    start = -spare.ctypes.data % _CACHE_LINE // spare.itemsize
    return spare[start : start + rows * width].reshape(rows, width)


class _Lanes(types.Type):  # type: ignore[misc]
    pass


_lanes = _Lanes("Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, kind: Any, matrix: Any, row: Any, column: Any) -> Any:
    array = context.make_array(kind)(context, builder, matrix)
    if context.enable_boundscheck:
        last = builder.add(column, column.type(LANES - 1))
        cgutils.get_item_pointer(context, builder, kind, array, [row, last], boundscheck=True)
    first = cgutils.get_item_pointer(context, builder, kind, array, [row, column])
    return builder.bitcast(first, _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, matrix: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, matrix, *arguments), align=4)

    return _lanes(matrix, types.intp, types.intp), build


@intrinsic
def store(typing: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[3], _address(context, builder, matrix, *arguments[:3]), align=4)

    return types.void(matrix, types.intp, types.intp, _lanes), build


@intrinsic
def spread(typing: Any, number: Any) -> Any:
    """That number in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes(types.float32), build


def _call(builder: Any, name: str, result: Any, *arguments: Any, flags: Any = ()) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments, fastmath=flags)


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = ir.FloatType()(0)
        return _call(builder, "vector.reduce.fadd", zero.type, zero, *arguments, flags=["reassoc"])

    return types.float32(_lanes), build


@intrinsic
def root(typing: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, "sqrt", _VECTOR, *arguments)

    return _lanes(_lanes), build


def _bits(builder: Any, value: Any) -> tuple[Any, Any]:
    """Of a float or of lanes, with a way to make constants to match."""
    kind = ir.VectorType(ir.IntType(32), LANES) if value.type == _VECTOR else ir.IntType(32)
    return builder.bitcast(value, kind), kind


@intrinsic
def pair(typing: Any, first: Any, second: Any) -> Any:
    """Two floats, or two sets of lanes, rounded to bfloat16 and kept in the bits of one."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (high, number), (low, _) = (_bits(builder, value) for value in arguments)
        high, low = (builder.add(bits, number(0x8000)) for bits in (high, low))
        both = builder.or_(builder.and_(high, number(0xFFFF0000)), builder.lshr(low, number(16)))
        return builder.bitcast(both, arguments[0].type)

    return first(first, first), build


@intrinsic
def unpair(typing: Any, both: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, number = _bits(builder, arguments[0])
        halves = builder.and_(bits, number(0xFFFF0000)), builder.shl(bits, number(16))
        floats = [builder.bitcast(half, arguments[0].type) for half in halves]
        return context.make_tuple(builder, signature.return_type, floats)

    return types.UniTuple(both, 2)(both), build


def _define(instruction: str, *operators: Any) -> None:
    def typer(left: Any, right: Any) -> Any:
        return _lanes if left == right == _lanes else None

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])

    for symbol in operators:
        type_callable(symbol)(lambda context: typer)
        lower_builtin(symbol, _Lanes, _Lanes)(build)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
