"""Products of 16-bit integers, of which x86 does twice as many a cycle as of float32 values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.kernels.machine.lanes import emit_fold
from fastgd.kernels.machine.simd import LANES, emit_pointers, emit_shuffle

INT16_LANES = 4 * LANES  # int16 values in a vector
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_INT16S = ir.VectorType(ir.IntType(16), INT16_LANES)
_SUMS = ir.VectorType(_I32, INT16_LANES // 2)


def _widened(builder: Any, pointer: Any, offset: Any) -> Any:
    place = builder.bitcast(builder.gep(pointer, [offset]), _INT16S.as_pointer())
    return builder.sext(builder.load(place, align=1), ir.VectorType(_I32, INT16_LANES))


def _paired_products(builder: Any, a: Any, b: Any) -> Any:
    """a[2k] * b[2k] + a[2k + 1] * b[2k + 1], a pattern that LLVM turns into one instruction."""
    products = builder.mul(a, b)
    evens = emit_shuffle(builder, products, products, range(0, INT16_LANES, 2))
    odds = emit_shuffle(builder, products, products, range(1, INT16_LANES, 2))
    return builder.add(evens, odds)


@intrinsic
def integer_products(typing: Any, values: Any, lefts: Any, rights: Any, count: Any) -> Any:
    """The dot product of ``count`` int16 values at each left start with those at each right one.

    ``count`` is a multiple of ``INT16_LANES``. A result is exact if it fits in an int32.
    """
    size = lefts.count * rights.count

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, left_starts, right_starts, length = arguments
        left, right = (
            emit_pointers(context, builder, types.none(values, kind), (array, starts), length)
            for kind, starts in ((lefts, left_starts), (rights, right_starts))
        )
        slots = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(size)]
        with cgutils.for_range_slice(builder, _I64(0), length, _I64(INT16_LANES)) as (k, _):
            a = [_widened(builder, pointer, k) for pointer in left]
            b = [_widened(builder, pointer, k) for pointer in right]
            products = (_paired_products(builder, x, y) for x in a for y in b)
            for slot, product in zip(slots, products, strict=True):
                builder.store(builder.add(builder.load(slot), product), slot)
        sums = emit_fold(builder, [builder.load(slot) for slot in slots], builder.add)
        places = (divmod(k, _SUMS.count) for k in range(size))
        totals = [builder.extract_element(sums[row], _I32(lane)) for row, lane in places]
        return cgutils.pack_array(builder, totals)

    return types.UniTuple(types.int32, size)(values, lefts, rights, types.int64), lower
