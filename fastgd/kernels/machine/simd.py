"""A stack of vector registers as a value in compiled code.

A ``Block`` is a few rows of one machine vector each. It broadcasts like a small NumPy array, so a
kernel can say "four rows at a time" in one line and get exactly that. Leaving it to the
auto-vectoriser would need ``fastmath``, and would give slow scalar tails on narrow rows.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastgd.kernels.machine.internals import cpu_features

Vector: TypeAlias = Any  # a Block, which exists only in compiled code

AVX512 = "+avx512f" in cpu_features()
LANES = 8 if AVX512 else 4  # float64 values in a vector
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Block(types.Type):
    """The Numba type of ``rows`` vectors of ``dtype``."""

    def __init__(self, rows: int, dtype: Any = types.float64) -> None:
        self.rows, self.dtype = rows, dtype
        self.lanes = LANES * 64 // dtype.bitwidth
        element = ir.DoubleType() if dtype == types.float64 else ir.FloatType()
        self.vector = ir.VectorType(element, self.lanes)
        super().__init__(f"Block({rows}, {dtype})")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.vector, block.rows))


def emit_shuffle(builder: Any, a: Any, b: Any, picks: Sequence[int]) -> Any:
    """A vector of lanes picked from two."""
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(picks))(list(picks)))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _I32(0))
    return emit_shuffle(builder, one, one, [0] * lanes)


def _each(context: Any, builder: Any, kind: Any, value: Any, to: Any) -> list[Any]:
    """The members of a tuple, or a lone number, cast to ``to``."""
    if isinstance(kind, types.BaseTuple):
        members = zip(cgutils.unpack_tuple(builder, value), kind, strict=True)
        return [context.cast(builder, member, its, to) for member, its in members]
    return [context.cast(builder, value, kind, to)]


def _broadcast(context: Any, builder: Any, kind: Any, value: Any, to: Block) -> list[Any]:
    if isinstance(kind, Block):
        rows = cgutils.unpack_tuple(builder, value)
    else:
        rows = [
            _splat(builder, x, to.lanes) for x in _each(context, builder, kind, value, to.dtype)
        ]
    return rows * (to.rows // len(rows))


def _height(kind: Any) -> int:
    return kind.rows if isinstance(kind, Block) else getattr(kind, "count", 1)


def _elementwise(function: Any, emit: Callable[..., Any], scalars: bool = False) -> None:
    """Define ``function(a, b)`` on Blocks. A tuple counts as a column, one number to a row."""

    def result(a: Any, b: Any) -> Any:
        blocks = [kind for kind in (a, b) if isinstance(kind, Block)]
        if blocks:
            return Block(max(_height(a), _height(b)), blocks[0].dtype)
        return types.float64 if scalars else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        out, pairs = signature.return_type, list(zip(signature.args, values, strict=True))
        if not isinstance(out, Block):
            return emit(builder, *(context.cast(builder, v, kind, out) for kind, v in pairs))
        a, b = (_broadcast(context, builder, kind, value, out) for kind, value in pairs)
        return cgutils.pack_array(builder, [emit(builder, *two) for two in zip(a, b, strict=True)])

    type_callable(function)(lambda context: result)
    others = (types.Number, types.BaseTuple)
    for kinds in [(Block, Block), *((Block, k) for k in others), *((k, Block) for k in others)]:
        lower_builtin(function, *kinds)(lower)
    if scalars:
        lower_builtin(function, types.Number, types.Number)(lower)


def at_least(x: Any, low: Any) -> Any:
    """``max(x, low)`` on numbers or Blocks. A NaN in ``x`` survives."""
    return np.maximum(x, low)


def at_most(x: Any, high: Any) -> Any:
    """``min(x, high)`` on numbers or Blocks. A NaN in ``x`` survives."""
    return np.minimum(x, high)


def equals(a: Any, b: Any) -> Any:
    """One where the two are equal and zero elsewhere."""
    return 1.0 * (a == b)


def rounded_product(a: Any, b: Any) -> Any:
    """``a * b`` on Blocks, never fused with a sum."""


def product_error(a: Any, b: Any) -> Any:
    """What ``rounded_product`` loses, exactly."""


def emit_add(builder: Any, a: Any, b: Any) -> Any:
    """A sum that may fuse with a product."""
    return builder.fadd(a, b, flags=["contract"])


def emit_multiply(builder: Any, a: Any, b: Any) -> Any:
    """A product that may fuse with a sum."""
    return builder.fmul(a, b, flags=["contract"])


_elementwise(operator.add, emit_add)
_elementwise(operator.iadd, emit_add)
_elementwise(operator.mul, emit_multiply)
_elementwise(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_elementwise(at_least, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x), scalars=True)
_elementwise(at_most, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), y, x), scalars=True)
_elementwise(equals, lambda b, x, y: b.uitofp(b.fcmp_ordered("==", x, y), x.type), scalars=True)
_elementwise(rounded_product, lambda b, x, y: b.fmul(x, y))
_elementwise(
    product_error,
    lambda b, x, y: _call(b, f"llvm.fma.v{LANES}f64", x.type, x, y, b.fneg(b.fmul(x, y))),
)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_pointers(context: Any, builder: Any, signature: Any, values: Any, count: Any) -> list[Any]:
    """Addresses of ``count`` values at each start, checked under ``NUMBA_BOUNDSCHECK``."""
    starts = _each(context, builder, signature.args[1], values[1], types.int64)
    if isinstance(signature.args[0], types.CPointer):
        return [builder.gep(values[0], [start]) for start in starts]
    array = context.make_array(signature.args[0])(context, builder, values[0])
    if context.enable_boundscheck and count is not None:
        for start in starts:
            for index in (start, builder.add(start, builder.sub(count, _I64(1)))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    return [builder.gep(array.data, [start]) for start in starts]


def emit_convert(builder: Any, vector: Any, element: Any, signed: bool = True) -> Any:
    """A vector with another type of element."""
    if vector.type.element == element:
        return vector
    cast = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    if isinstance(vector.type.element, ir.IntType):
        cast = builder.sitofp if signed else builder.uitofp
    return cast(vector, ir.VectorType(element, vector.type.count))


@intrinsic
def load(typing: Any, array: Any, starts: Any) -> Any:
    """One whole vector of the array's own type at each start."""
    out = Block(_height(starts), array.dtype)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = emit_pointers(context, builder, signature, values, _I64(out.lanes))
        casts = [builder.bitcast(pointer, out.vector.as_pointer()) for pointer in pointers]
        return cgutils.pack_array(builder, [builder.load(cast, align=1) for cast in casts])

    return out(array, starts), lower


@intrinsic
def load_first(typing: Any, array: Any, starts: Any, count: Any) -> Any:
    """Up to ``count`` values at each start, as float64, then zeros. Nothing past them is read."""
    out = Block(_height(starts))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = builder.icmp_signed(">=", values[2], _I64(LANES))
        used = builder.select(whole, _I64(LANES), values[2])
        vector = ir.VectorType(context.get_value_type(array.dtype), LANES)
        pointers = emit_pointers(context, builder, signature, values, used)
        pointers = [builder.bitcast(pointer, vector.as_pointer()) for pointer in pointers]
        result = cgutils.alloca_once(builder, context.get_value_type(out))

        def keep(rows: list[Any]) -> None:
            signed = getattr(array.dtype, "signed", True)
            wide = [emit_convert(builder, row, ir.DoubleType(), signed) for row in rows]
            builder.store(cgutils.pack_array(builder, wide), result)

        with builder.if_else(whole) as (then, otherwise):
            with then:
                keep([builder.load(pointer, align=1) for pointer in pointers])
            with otherwise:
                lanes = ir.VectorType(_I64, LANES)(list(range(LANES)))
                mask = builder.icmp_signed("<", lanes, _splat(builder, used, LANES))
                name = f"llvm.masked.load.v{LANES}{vector.element.intrinsic_name}.p0"
                rest = _I32(1), mask, vector(None)
                keep([_call(builder, name, vector, pointer, *rest) for pointer in pointers])
        return builder.load(result)

    return out(array, starts, types.int64), lower


@intrinsic
def store(typing: Any, array: Any, starts: Any, block: Any) -> Any:
    """Write each row of a Block at its start, in the array's own type."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointers = emit_pointers(context, builder, signature, values, _I64(block.lanes))
        for pointer, row in zip(pointers, cgutils.unpack_tuple(builder, values[2]), strict=True):
            row = emit_convert(builder, row, context.get_value_type(array.dtype))
            builder.store(row, builder.bitcast(pointer, row.type.as_pointer()), align=1)

    return types.none(array, starts, block), lower


@intrinsic
def prefetch(typing: Any, array: Any, starts: Any) -> Any:
    """Ask for the cache line at each start. An index out of range is harmless."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for pointer in emit_pointers(context, builder, signature, values, None):
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(3), _I32(1))

    return types.none(array, starts), lower


@intrinsic(prefer_literal=True)
def zeros(typing: Any, rows: Any, like: Any) -> Any:
    """A constant number of zero vectors, of the type that the array ``like`` holds."""
    if not isinstance(rows, types.IntegerLiteral):
        return None
    out = Block(rows.literal_value, like.dtype)
    return out(rows, like), lambda context, *_: context.get_value_type(out)(None)


@intrinsic(prefer_literal=True)
def steps(typing: Any, first: Any, step: Any, count: Any) -> Any:
    """The tuple ``(first, first + step, ...)`` of a constant length."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        strides = [builder.mul(values[1], _I64(k)) for k in range(count.literal_value)]
        return cgutils.pack_array(builder, [builder.add(values[0], s) for s in strides])

    return types.UniTuple(types.int64, count.literal_value)(types.int64, types.int64, count), lower


@intrinsic(prefer_literal=True)
def read(typing: Any, array: Any, first: Any, count: Any) -> Any:
    """The tuple ``array[first : first + count]`` of a constant length."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (pointer,) = emit_pointers(context, builder, signature, values, _I64(count.literal_value))
        places = [builder.gep(pointer, [_I64(k)]) for k in range(count.literal_value)]
        return cgutils.pack_array(builder, [builder.load(place) for place in places])

    return types.UniTuple(array.dtype, count.literal_value)(array, types.int64, count), lower


@intrinsic
def plus(typing: Any, starts: Any, offset: Any) -> Any:
    """Add one number to each of a tuple of indices."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        members = cgutils.unpack_tuple(builder, values[0])
        return cgutils.pack_array(builder, [builder.add(start, values[1]) for start in members])

    return starts(starts, types.int64), lower


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` with one rounding."""
    double = types.float64
    return double(double, double, double), lambda _, builder, __, values: builder.fma(*values)
