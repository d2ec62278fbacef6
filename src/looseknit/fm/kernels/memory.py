"""Instructions that Numba does not offer: prefetching, atomics, and work on whole words."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_INT = ir.IntType(32)


def _item(context: Any, builder: Any, kind: Any, array: Any, index: Any, check: bool) -> Any:
    indices = [index, *[index.type(0)] * (kind.ndim - 1)]
    made = context.make_array(kind)(context, builder, array)
    checked = check and context.enable_boundscheck
    return cgutils.get_item_pointer(context, builder, kind, made, indices, boundscheck=checked)


@intrinsic
def prefetch(typing: Any, array: Any, index: Any, offset: Any) -> Any:
    """Ask for the cache line `offset` bytes past `array[index]`. No address can fault."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        item = _item(context, builder, array, arguments[0], arguments[1], check=False)
        address = builder.gep(builder.bitcast(item, cgutils.voidptr_t), arguments[2:])
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(array, types.intp, types.intp), build


@intrinsic
def take_next(typing: Any, counter: Any) -> Any:
    """`counter[0] += 1` atomically. Returns what it was."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = _item(context, builder, counter, arguments[0], cgutils.intp_t(0), check=True)
        return builder.atomic_rmw("add", item, _INT(1), "monotonic")

    return types.int32(counter), build


@intrinsic
def swap_if(typing: Any, array: Any, index: Any, expected: Any, wanted: Any) -> Any:
    """Compare and swap an int32. A thread that sees `wanted` sees what was written before it."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = _item(context, builder, array, arguments[0], arguments[1], check=True)
        outcome = builder.cmpxchg(item, *arguments[2:], "acq_rel", "monotonic")
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.intp, types.int32, types.int32), build


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.uint64), build


def _loader(size: int) -> Any:
    @intrinsic
    def word(typing: Any, text: Any, position: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data, first = arguments
            _item(context, builder, text, data, builder.add(first, first.type(size - 1)), True)
            item = _item(context, builder, text, data, first, check=True)
            value = builder.load(builder.bitcast(item, ir.IntType(8 * size).as_pointer()), align=1)
            return builder.zext(value, ir.IntType(64))

        return types.uint64(text, types.intp), build

    return word


four_bytes, eight_bytes = _loader(4), _loader(8)
"""As a little-endian number, at any position."""
