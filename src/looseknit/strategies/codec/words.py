"""Between 32 floats and the 32 bits of a word, inside Numba kernels.

Written as LLVM vectors, each is a few instructions on any CPU. LLVM does not find them in a loop.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

WORD = 32

_FLOATS, _FLAGS = ir.VectorType(ir.FloatType(), WORD), ir.VectorType(ir.IntType(1), WORD)
_ARRAY = types.float32[::1]


@intrinsic
def signs(typing: Any, values: Any, word: Any) -> Any:
    """Bit i says whether number i of that word of `values` is 0 or more."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        numbers = builder.load(_address(context, builder, *arguments), align=4)
        return builder.bitcast(builder.fcmp_ordered(">=", numbers, _FLOATS(None)), ir.IntType(WORD))

    return types.uint32(_ARRAY, types.intp), generate


@intrinsic
def add_signs(typing: Any, values: Any, word: Any, bits: Any, size: Any) -> Any:
    """To number i of that word of `values`, add `size` if bit i is set and `-size` if not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, word, bits, size = arguments
        first = builder.insert_element(_FLOATS(None), size, ir.IntType(32)(0))
        sizes = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WORD)(None))
        signed = builder.select(builder.bitcast(bits, _FLAGS), sizes, builder.fneg(sizes))
        address = _address(context, builder, values, word)
        builder.store(builder.fadd(builder.load(address, align=4), signed), address, align=4)

    return types.void(_ARRAY, types.intp, types.uint32, types.float32), generate


def _address(context: Any, builder: Any, values: Any, word: Any) -> Any:
    start = context.make_array(_ARRAY)(context, builder, values).data
    return builder.gep(builder.bitcast(start, _FLOATS.as_pointer()), [word])
