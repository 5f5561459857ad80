"""The products (x - center) . w of a tile's rows, in each layout, and predictions made of them.

All arithmetic is float64, whatever the data holds. Sparse rows ignore the centre, so that they stay
sparse, and their caller accounts for it. An empty centre stands for zeros, unless rows are staged.
"""

from typing import Any

import numpy as np

from fastgd.kernels.arrays import Floats, Indices
from fastgd.kernels.jit import generic, inline, kernel
from fastgd.kernels.lanes import add_rows, fold
from fastgd.kernels.memory import pointer_to
from fastgd.kernels.pack import gather_columns, pack
from fastgd.kernels.rows import (
    Columns,
    Dense,
    Narrow,
    Rows,
    Scratch,
    Span,
    Sparse,
    Staged,
    centered,
    entries,
    entry,
    first_four,
    locate,
    locate_short,
    request,
    short_columns,
)
from fastgd.kernels.simd import LANES, Vector, load, load_first, plus, prefetch, read, store, zeros


@generic
def fetch(X: Rows, span: Span, center: Floats, scratch: Scratch) -> Any:
    """Get a span ready. Return the prefetch distance, and the centre still to be subtracted."""


@generic
def multiply(X: Rows, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch) -> None:
    """Write the product of each row of a fetched span to ``scratch.residuals``."""


fetch.register(Dense)(lambda X, span, center, scratch: (locate(X, span, scratch.offsets), center))


@inline
def row_products(
    X: Dense, k: int, center: Floats, w: Floats, ahead: int, again: bool, offsets: Indices
) -> tuple[Vector, Vector]:
    """The products of a vector of rows from k on, and the last vector of each of those rows.

    If the rows will be read ``again``, half of the prefetching is left for then.
    """
    rows, sums = read(offsets, k, LANES), zeros(LANES, w)
    last = (X.width - 1) // LANES * LANES  # the only vector that may be short
    for j in range(0, last, LANES):
        request(X, offsets, k + 4, ahead, j, j)
        if not again:
            request(X, offsets, k + LANES, ahead, j, j)
        sums += centered(X, rows, j, LANES, center) * load(w, j)
    request(X, offsets, k + 4, ahead, last, X.width - 1)
    request(X, offsets, k + LANES, ahead, last, X.width - 1)
    ending = centered(X, rows, last, X.width - last, center)
    return fold(sums + ending * load_first(w, last, X.width - last)), ending


@multiply.register(Dense)
def _multiply_dense(
    X: Dense, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    for k in range(0, span.count, LANES):
        store(scratch.residuals, k, row_products(X, k, center, w, ahead, False, scratch.offsets)[0])


@fetch.register(Narrow)
def _fetch_narrow(X: Narrow, span: Span, center: Floats, scratch: Scratch) -> Any:
    return locate_short(X, span, scratch.offsets), center


@multiply.register(Narrow)
def _multiply_narrow(
    X: Narrow, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    middle, four = first_four(center, X.width), first_four(w, X.width)
    for k in range(0, span.count, LANES):
        x = short_columns(X, span, k, ahead, scratch.offsets) - middle
        store(scratch.residuals, k, add_rows(zeros(1, w), x * four))


@inline
def _list_columns(d: int, count: int, scratch: Scratch) -> None:
    """Turn the columns' addresses into indices of memory, and follow them with the next span's."""
    for j in range(d):
        scratch.offsets[j] //= scratch.tile.itemsize
    for j in range(4):
        scratch.offsets[d + j] = scratch.offsets[j] + count


@fetch.register(Columns)
def _fetch_columns(X: Columns, span: Span, center: Floats, scratch: Scratch) -> Any:
    gather_columns(X, span, center[:0], scratch)
    _list_columns(X.width, span.count, scratch)
    return 4, center


@fetch.register(Staged)
def _fetch_staged(X: Staged, span: Span, center: Floats, scratch: Scratch) -> Any:
    pack(X, span, center, scratch)
    for j in range(X.width):
        scratch.offsets[j] = np.int64(scratch.tile[j * scratch.pitch :].ctypes.data)
    _list_columns(X.width, span.count, scratch)
    return 0, center[:0]


@inline
def column_values(starts: Any, k: int, count: int, middle: Any, scratch: Scratch) -> Vector:
    """A vector of rows from k on, of listed columns, less their centres."""
    return load_first(pointer_to(0, scratch.tile), plus(starts, k), count - k) - middle


@multiply.register(Columns, Staged)
def _multiply_columns(
    X: Columns | Staged, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    # Few columns at a time and far down each, since memory is slow to serve many short runs.
    sums, memory, whole = scratch.residuals, pointer_to(0, scratch.tile), X.width - X.width % 4
    for k in range(0, span.count, LANES):
        store(sums, k, zeros(1, sums))
    for j in range(0, whole, 4):
        starts, later = read(scratch.offsets, j, 4), read(scratch.offsets, j + ahead, 4)
        middle, four = first_four(center[j:], 4), read(w, j, 4)
        for k in range(0, span.count, LANES):
            prefetch(memory, plus(later, k))
            x = column_values(starts, k, span.count, middle, scratch)
            store(sums, k, add_rows(load(sums, k), x * four))
    for j in range(whole, X.width):
        start, following = read(scratch.offsets, j, 1), scratch.offsets[j + ahead]
        one, weight = center[j] if center.size else 0.0, w[j]
        for k in range(0, span.count, LANES):
            prefetch(memory, following + k)
            column = column_values(start, k, span.count, one, scratch)
            store(sums, k, load(sums, k) + column * weight)


fetch.register(Sparse)(lambda X, span, center, scratch: (0, center))


@multiply.register(Sparse)
def _multiply_sparse(
    X: Sparse, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    for k in range(span.count):
        total = 0.0
        for place in entries(X, span, k):
            j, x = entry(X, place)
            total += x * w[j]
        scratch.residuals[k] = total


@kernel
def predict(
    X: Rows,
    center: Floats,
    thetas: Floats,
    fitted: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    faults: Floats,
) -> None:
    """Fill ``fitted[:, start:stop]``, a row for each theta. Count tiles that are not finite."""
    for first in range(start, stop, scratch.rows):
        span, finite = Span(order, first, min(scratch.rows, stop - first)), True
        ahead, left = fetch(X, span, center, scratch)
        for t in range(len(thetas)):
            multiply(X, span, left, thetas[t], ahead, scratch)
            intercept, part = thetas[t, X.width], fitted[t][first:]
            for k in range(span.count):
                part[k] = scratch.residuals[k] + intercept
                finite &= abs(scratch.residuals[k]) < np.inf
        faults[0] += not finite
