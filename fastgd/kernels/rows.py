"""The walk over a span of rows: finding them, asking memory for them early, and reading them."""

from typing import Any

import numpy as np

from fastgd.kernels.layouts import Columns, Dense, Narrow, Rows, Span, Sparse, Staged, Targets
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, inline
from fastgd.kernels.machine.lanes import deinterleave, read_lanes
from fastgd.kernels.machine.memory import itemsize
from fastgd.kernels.machine.simd import (
    LANES,
    Vector,
    load_first,
    plus,
    prefetch,
    read,
    steps,
    store,
)

AHEAD = 32  # the most rows between asking for a row and using it
_LEAD = 6144  # the bytes between asking and using, when memory is read in order
ROW_LEAD = 128  # the same along each of several long rows, in values
_ENTRIES_AHEAD = 512  # the same for sparse rows, in stored values


@inline
def row_at(order: Indices, position: int) -> Any:
    """The row at a position, unsigned. Positions past the end repeat the last row."""
    return np.uintp(order[np.uintp(min(position, order.size - 1))] if order.size else position)


@inline
def locate(X: Dense, span: Span, offsets: Indices) -> int:
    """List where a span's rows start, and then later ones, so that rows can go in fours or vectors.

    Return how far down the list the rows to prefetch are; or 0 if the rows lie end to end.
    """
    if span.order.size == 0 and X.stride <= X.width + LANES:
        ahead = 0
    else:
        ahead = max(4, min(AHEAD, 1024 // X.width))
    if span.order.size:
        for k in range(span.count + 2 * LANES + ahead):
            offsets[k] = np.int64(row_at(span.order, span.start + k)) * X.stride
    else:
        last = X.values.size - X.width
        for k in range(span.count + 2 * LANES + ahead):
            offsets[k] = min((span.start + k) * X.stride, last)
    return ahead


def _planner(rows: int) -> Any:
    half = rows // 2

    @inline
    def plan(X: Dense, offsets: Indices, k: int, ahead: int, twice: bool) -> Any:
        """Two tuples of places to prefetch after rows k on, and their pace for each column.

        One tuple goes with each look at rows that are read ``twice``. Rows that lie end to end are
        asked for in the order of their addresses, which memory serves a third faster.
        """
        if ahead:
            later = k + ahead + rows - 4
            return read(offsets, later, half), read(offsets, later + half, half), 1
        place = read(offsets, k, 1)[0] + rows * X.width + _LEAD // itemsize(X.values)
        first = steps(place, LANES, half)
        return first, plus(first, half * (X.width if twice else LANES)), half if twice else rows

    return plan


upcoming, upcoming_four = _planner(LANES), _planner(4)


@inline
def request_ends(X: Dense, offsets: Indices, k: int, ahead: int) -> None:
    """Ask for the ends of four scattered rows, which may reach into one more cache line."""
    if ahead and X.width > 1:
        prefetch(X.values, plus(read(offsets, k + ahead, 4), X.width - 1))


@inline
def centered(X: Dense, starts: Any, j: int, count: int, center: Floats, shifted: bool) -> Vector:
    """``count`` columns from j on, of some rows, less the centre if they are to be ``shifted``."""
    x = load_first(X.values, plus(starts, j), count)
    return x - load_first(center, j, count) if shifted else x


@inline
def locate_short(X: Dense, span: Span, offsets: Indices) -> int:
    """``locate`` for ``short_columns``; or -1 if whole vectors of rows lie end to end."""
    if X.stride == X.width and span.order.size == 0 and span.count % LANES == 0:
        return -1
    return locate(X, span, offsets)


@inline
def short_columns(X: Dense, span: Span, k: int, ahead: int, offsets: Indices) -> Vector:
    """The first four columns, or zeros for them, of a vector of rows from k on."""
    if ahead >= 0:
        prefetch(X.values, read(offsets, k + ahead, LANES))
        return deinterleave(load_first(X.values, read(offsets, k, LANES), X.width))
    first = (span.start + k) * X.width
    prefetch(X.values, steps(first + _LEAD // itemsize(X.values), LANES, 4))
    if X.width == 1:
        return deinterleave(load_first(X.values, first, LANES))
    if X.width == 2:
        return deinterleave(load_first(X.values, steps(first, LANES, 2), LANES))
    if X.width == 3:
        return deinterleave(load_first(X.values, steps(first, LANES, 3), LANES))
    return deinterleave(load_first(X.values, steps(first, LANES, 4), LANES))


@inline
def first_four(values: Floats, count: int) -> Any:
    """Up to four values as a tuple, filled up with zeros."""
    return read_lanes(load_first(values, 0, count)) if values.size else (0.0, 0.0, 0.0, 0.0)


@inline
def gather(y: Targets, target: int, span: Span, out: Floats) -> None:
    """Copy a span of one target."""
    values, stride = y.values[target * y.step :], y.stride
    if span.order.size == 0 and stride == 1:
        for k in range(0, span.count, LANES):
            prefetch(values, span.start + k + 512)
            store(out, k, load_first(values, span.start + k, span.count - k))
    elif span.order.size == 0:
        for k in range(0, span.count, LANES):
            place = (span.start + k) * stride
            prefetch(values, place + span.count * stride + target * (LANES - 1))
            for i in range(min(LANES, span.count - k)):
                out[np.uintp(k + i)] = values[np.uintp(place + i * stride)]
    else:
        for k in range(span.count):
            prefetch(values, np.int64(row_at(span.order, span.start + k + 2 * AHEAD)) * stride)
            row = np.int64(row_at(span.order, span.start + k))
            out[np.uintp(k)] = values[np.uintp(row * stride)]


@inline
def gather_weights(weights: Floats, span: Span, out: Floats) -> None:
    """Copy a span's weights, or ones, followed by two vectors of zeros."""
    if weights.size:
        gather(Targets(weights, 1, 0, 1), 0, span, out)
    else:
        for k in range(span.count):
            out[k] = 1.0
    for k in range(2 * LANES):
        out[np.uintp(span.count + k)] = 0.0


@inline
def entries(X: Sparse, span: Span, k: int) -> range:
    """The places of the stored values in row k of a span. Later rows are prefetched."""
    if span.order.size:
        prefetch(X.starts, row_at(span.order, span.start + k + 16))
        later = row_at(span.order, span.start + k + 8)
        for place in range(np.int64(X.starts[later]), np.int64(X.starts[later + np.uintp(1)]), 8):
            prefetch(X.values, place)
            prefetch(X.columns, place)
    row = row_at(span.order, span.start + k)
    return range(np.uintp(X.starts[row]), np.uintp(X.starts[row + np.uintp(1)]))


@inline
def request_entries(X: Sparse, place: int) -> None:
    """Ask for later entries. Scattered reads of w keep the processor from doing that by itself."""
    prefetch(X.values, place + _ENTRIES_AHEAD)
    prefetch(X.columns, place + _ENTRIES_AHEAD)


@inline
def _less(x: float, shift: Floats | None, column: int) -> float:
    return x if shift is None else x - shift[column]


@inline
def entry(X: Sparse, place: int) -> tuple[Any, float]:
    """The column and value at a place."""
    column = X.columns[place]
    return column, _less(np.float64(X.values[place]), X.shift, column)


@generic
def is_uncentered(X: Rows) -> Any:
    """Whether kernels leave centring to their caller."""


is_uncentered.register(Sparse)(lambda X: True)
is_uncentered.register(Dense, Narrow, Columns, Staged)(lambda X: False)
