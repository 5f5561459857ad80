"""What Numba's arrays cannot say: constant sizes, reading by address, and atomic counters."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def itemsize(typing: Any, array: Any) -> Any:
    """The bytes in a value, as a constant. With ``array.itemsize``, loops really would divide."""
    size = array.dtype.bitwidth // 8
    return types.int64(array), lambda context, *_: context.get_constant(types.int64, size)


@intrinsic
def pointer_to(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer, which can be indexed, to values of a NumPy type or of an array's."""
    out = types.CPointer(dtype.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(out))

    return out(types.int64, dtype), lower


@intrinsic
def peek(typing: Any, address: Any, dtype: Any, swapped: Any) -> Any:
    """The number at an address of any alignment and byte order, as float64."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = dtype.dtype.bitwidth
        word = context.get_value_type(types.Integer.from_bitwidth(bits))
        raw = builder.load(builder.inttoptr(values[0], word.as_pointer()), align=1)
        if bits > 8:
            raw = builder.select(values[2], builder.bswap(raw), raw)
        number = builder.bitcast(raw, context.get_value_type(dtype.dtype))
        return context.cast(builder, number, dtype.dtype, types.float64)

    return types.float64(types.int64, dtype, types.boolean), lower


def _counter(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, [values[1]])


@intrinsic
def atomic_read(typing: Any, counters: Any, index: Any) -> Any:
    """Read a counter, and see all that its writer did before writing it."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, signature, values), "acquire", 8)

    return types.int64(counters, types.int64), lower


@intrinsic
def atomic_add(typing: Any, counters: Any, index: Any, amount: Any) -> Any:
    """Add to a counter and return what it held before."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = _counter(context, builder, signature, values)
        return builder.atomic_rmw("add", counter, values[2], "acq_rel")

    return types.int64(counters, types.int64, types.int64), lower


@intrinsic
def atomic_claim(typing: Any, counters: Any, index: Any, ticket: Any) -> Any:
    """Advance a counter by one if it still holds ``ticket``, and say whether it did."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counter = _counter(context, builder, signature, values)
        following = builder.add(values[2], values[2].type(1))
        outcome = builder.cmpxchg(counter, values[2], following, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(counters, types.int64, types.int64), lower
