"""Operations across the rows and lanes of a ``Block``: sums, products and transposes."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline
from fastgd.kernels.machine.simd import (
    LANES,
    Block,
    emit_add,
    emit_convert,
    emit_multiply,
    emit_pointers,
    emit_shuffle,
    load_first,
    zeros,
)

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _on_rows(result: Any, emit: Callable[..., Any], *blocks: Block) -> Any:
    """An intrinsic that maps the rows of its Blocks to the members of its result."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [cgutils.unpack_tuple(builder, value) for value in values]
        return cgutils.pack_array(builder, emit(builder, *rows))

    return result(*blocks), lower


def _interleave(builder: Any, a: Any, b: Any, width: int) -> tuple[Any, Any]:
    """One stage of a transpose: swap a's odd groups of ``width`` lanes with b's even ones."""
    lanes = a.type.count
    evens = [i if i // width % 2 == 0 else lanes + i - width for i in range(lanes)]
    return emit_shuffle(builder, a, b, evens), emit_shuffle(
        builder, a, b, [i + width for i in evens]
    )


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    for width in (1 << stage for stage in range(len(rows).bit_length() - 1)):
        for i in (i for i in range(len(rows)) if i // width % 2 == 0):
            rows[i], rows[i + width] = _interleave(builder, rows[i], rows[i + width], width)
    return rows


@intrinsic
def transpose(typing: Any, block: Any) -> Any:
    """Transpose a square Block."""
    return _on_rows(block, _transposed, block)


@intrinsic
def deinterleave(typing: Any, block: Any) -> Any:
    """Read n vectors as consecutive rows of n values, and return four columns or zeros."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        if block.rows == LANES:
            return _transposed(builder, rows)[:4]
        a, b, c, d = (4 * rows)[:4]
        halves = [emit_shuffle(builder, *two, range(2 * LANES)) for two in ((a, b), (c, d))]
        picks = (range(j, block.rows * LANES, block.rows) for j in range(block.rows))
        columns = [emit_shuffle(builder, halves[0], halves[1], column) for column in picks]
        return columns + [block.vector(None)] * (4 - block.rows)

    return _on_rows(Block(4), emit, block)


def emit_fold(builder: Any, rows: list[Any], add: Any = None) -> list[Any]:
    """Vectors that hold each row's sum. Rows are folded together, which shares the shuffles."""
    for width in (1 << stage for stage in range(rows[0].type.count.bit_length() - 1)):
        twos = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [(add or builder.fadd)(*_interleave(builder, a, b, width)) for a, b in twos]
    return rows


@intrinsic
def fold(typing: Any, block: Any) -> Any:
    """The sum of each row of a square Block, as one vector."""
    return _on_rows(Block(1), emit_fold, block)


@intrinsic
def totals(typing: Any, block: Any) -> Any:
    """The sum of each row, as a tuple."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        rows = [emit_convert(builder, row, ir.DoubleType()) for row in emit_fold(builder, rows)]
        places = (divmod(k, block.lanes) for k in range(block.rows))
        return [builder.extract_element(rows[row], _I32(lane)) for row, lane in places]

    return _on_rows(types.UniTuple(types.float64, block.rows), emit, block)


@intrinsic
def add_totals(typing: Any, array: Any, starts: Any, block: Any) -> Any:
    """Add the sums of a Block's rows to float64 values: an equal share of them at each start."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        width = block.rows // getattr(starts, "count", 1)
        sums = emit_fold(builder, cgutils.unpack_tuple(builder, values[2]))
        for k, pointer in enumerate(
            emit_pointers(context, builder, signature, values, _I64(width))
        ):
            row, lane = divmod(k * width, block.lanes)
            some = emit_shuffle(builder, sums[row], sums[row], range(lane, lane + width))
            some = emit_convert(builder, some, ir.DoubleType())
            place = builder.bitcast(pointer, some.type.as_pointer())
            builder.store(builder.fadd(builder.load(place, align=1), some), place, align=1)

    return types.none(array, starts, block), lower


@intrinsic
def firsts(typing: Any, block: Any) -> Any:
    """The first value of each row, as a tuple."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        return [builder.extract_element(row, _I32(0)) for row in rows]

    return _on_rows(types.UniTuple(block.dtype, block.rows), emit, block)


@intrinsic
def read_lanes(typing: Any, block: Any) -> Any:
    """The first four numbers of a vector."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        return [builder.extract_element(rows[0], _I32(lane)) for lane in range(4)]

    return _on_rows(types.UniTuple(types.float64, 4), emit, block)


@intrinsic
def add_rows(typing: Any, start: Any, block: Any) -> Any:
    """One vector plus every row of a Block."""

    def emit(builder: Any, total: list[Any], rows: list[Any]) -> list[Any]:
        add = functools.partial(emit_add, builder)
        chains = [*total, *rows[:4]], rows[4:]  # two short waits, not one long one
        return [functools.reduce(add, [functools.reduce(add, chain) for chain in chains if chain])]

    return _on_rows(start, emit, start, block)


@intrinsic
def outer(typing: Any, a: Any, b: Any) -> Any:
    """The products ``a[i] * b[j]`` for every i and j."""

    def emit(builder: Any, left: list[Any], right: list[Any]) -> list[Any]:
        return [emit_multiply(builder, x, y) for x in left for y in right]

    return _on_rows(Block(a.rows * b.rows, a.dtype), emit, a, b)


@intrinsic
def pairs(typing: Any, a: Any, b: Any) -> Any:
    """The products ``a[i] * b[j]`` for i < j."""

    def emit(builder: Any, left: list[Any], right: list[Any]) -> list[Any]:
        return [emit_multiply(builder, x, y) for i, x in enumerate(left) for y in right[i + 1 :]]

    return _on_rows(Block(a.rows * (a.rows - 1) // 2, a.dtype), emit, a, b)


@inline
def dot(a: Floats, b: Floats, count: int) -> float:
    """The product of the first ``count`` values of two vectors."""
    sums = zeros(1, a)
    for j in range(0, count, LANES):
        sums += load_first(a, j, count - j) * load_first(b, j, count - j)
    return float(totals(sums)[0])
