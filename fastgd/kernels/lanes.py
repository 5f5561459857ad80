"""Operations across the rows and lanes of a ``Block``: sums, products and transposes."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastgd.kernels.simd import LANES, Block, emit_add, emit_convert, emit_multiply, emit_shuffle

_I32 = ir.IntType(32)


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


@intrinsic
def transpose(typing: Any, block: Any) -> Any:
    """Transpose a square Block."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        for width in (1 << stage for stage in range(block.lanes.bit_length() - 1)):
            for i in (i for i in range(block.lanes) if i // width % 2 == 0):
                rows[i], rows[i + width] = _interleave(builder, rows[i], rows[i + width], width)
        return rows

    return _on_rows(block, emit, block)


@intrinsic
def deinterleave(typing: Any, block: Any) -> Any:
    """Read a Block of two to four vectors as consecutive short rows, and return their columns."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        a, b, c, d = (rows + rows)[:4]
        halves = (emit_shuffle(builder, *two, range(2 * LANES)) for two in ((a, b), (c, d)))
        first, second, width = *halves, block.rows
        return [
            emit_shuffle(builder, first, second, range(j, width * LANES, width))
            for j in range(width)
        ]

    return _on_rows(block, emit, block)


@intrinsic
def totals(typing: Any, block: Any) -> Any:
    """The sum of each row, as a tuple. Rows are folded together, which shares the shuffles."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        for width in (1 << stage for stage in range(block.lanes.bit_length() - 1)):
            twos = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
            rows = [builder.fadd(*_interleave(builder, a, b, width)) for a, b in twos]
        rows = [emit_convert(builder, row, ir.DoubleType()) for row in rows]
        places = (divmod(k, block.lanes) for k in range(block.rows))
        return [builder.extract_element(rows[row], _I32(lane)) for row, lane in places]

    return _on_rows(types.UniTuple(types.float64, block.rows), emit, block)


@intrinsic
def firsts(typing: Any, block: Any) -> Any:
    """The first value of each row, as a tuple."""

    def emit(builder: Any, rows: list[Any]) -> list[Any]:
        return [builder.extract_element(row, _I32(0)) for row in rows]

    return _on_rows(types.UniTuple(block.dtype, block.rows), emit, block)


@intrinsic
def from_lanes(typing: Any, four: Any) -> Any:
    """A vector that starts with four numbers, and then has zeros."""

    def emit(builder: Any, numbers: list[Any]) -> list[Any]:
        vector = Block(1).vector(None)
        for lane, number in enumerate(numbers):
            vector = builder.insert_element(vector, number, _I32(lane))
        return [vector]

    return _on_rows(Block(1), emit, four)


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
        for row in rows:
            total = [emit_add(builder, total[0], row)]
        return total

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
