"""The products (x - center) . w of a tile's rows, in each layout, and predictions made of them.

All arithmetic is float64, whatever the data holds. Sparse rows and levels ignore the centre, so
that they stay sparse, and their caller accounts for it. An empty centre stands for zeros, unless
rows are staged or coded.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.codes import fetch_levels, levels_at, term_of
from fastgd.kernels.layouts import (
    Coded,
    Columns,
    Dense,
    Narrow,
    Rows,
    Scratch,
    Span,
    Sparse,
    Staged,
)
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, inline, kernel
from fastgd.kernels.machine.lanes import add_rows, fold
from fastgd.kernels.machine.memory import itemsize, pointer_to
from fastgd.kernels.machine.simd import (
    LANES,
    Vector,
    load,
    load_first,
    plus,
    prefetch,
    read,
    store,
    zeros,
)
from fastgd.kernels.pack import gather_columns, pack
from fastgd.kernels.rows import (
    centered,
    entries,
    entry,
    first_four,
    locate,
    locate_short,
    request_ends,
    request_entries,
    short_columns,
    upcoming,
)


@generic
def fetch(X: Rows, span: Span, center: Floats, scratch: Scratch) -> Any:
    """Get a span ready. Return the prefetch distance, and the centre still to be subtracted."""


@generic
def multiply(X: Rows, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch) -> None:
    """Write the product of each row of a fetched span to ``scratch.residuals``."""


fetch.register(Dense)(lambda X, span, center, scratch: (locate(X, span, scratch.offsets), center))


class Walk(NamedTuple):
    """How dense rows are read. Loops are written out again for its common values, as constants.

    Left as variables they use up the registers, which costs a quarter of the speed on long rows.
    """

    ahead: int
    shifted: bool  # whether there is a centre to subtract
    twice: bool  # whether a second look at the rows takes over half of the prefetching


@inline
def row_products(
    X: Dense, k: int, center: Floats, w: Floats, walk: Walk, offsets: Indices
) -> tuple[Vector, Vector]:
    """The products of a vector of rows from k on, and the last vector of each of those rows."""
    (ahead, shifted, twice), rows, sums = walk, read(offsets, k, LANES), zeros(LANES, w)
    first, second, pace = upcoming(X, offsets, k, ahead, twice)
    last = (X.width - 1) // LANES * LANES  # the only vector that may be short
    for j in range(0, last, LANES):
        prefetch(X.values, plus(first, pace * j))
        if not twice:
            prefetch(X.values, plus(second, pace * j))
        sums += centered(X, rows, j, LANES, center, shifted) * load(w, j)
    prefetch(X.values, plus(first, pace * last))
    if not twice:
        prefetch(X.values, plus(second, pace * last))
    request_ends(X, offsets, k + LANES - 4, ahead)
    request_ends(X, offsets, k + LANES, ahead)
    ending = centered(X, rows, last, X.width - last, center, shifted)
    return fold(sums + ending * load_first(w, last, X.width - last)), ending


@inline
def _multiply_rows(
    X: Dense, count: int, center: Floats, w: Floats, walk: Walk, scratch: Scratch
) -> None:
    for k in range(0, count, LANES):
        store(scratch.residuals, k, row_products(X, k, center, w, walk, scratch.offsets)[0])


@multiply.register(Dense)
def _multiply_dense(
    X: Dense, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    if ahead == 0 and center.size == 0:
        _multiply_rows(X, span.count, center, w, Walk(0, False, False), scratch)
    else:
        _multiply_rows(X, span.count, center, w, Walk(ahead, center.size > 0, False), scratch)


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
def _index_columns(d: int, scratch: Scratch) -> None:
    """Turn the columns' addresses into indices of memory."""
    for j in range(d):
        scratch.offsets[j] //= itemsize(scratch.tile)


@fetch.register(Columns)
def _fetch_columns(X: Columns, span: Span, center: Floats, scratch: Scratch) -> Any:
    gather_columns(X, span, center[:0], scratch)
    _index_columns(X.width, scratch)
    cached = X.width * span.count <= 2**18  # whether the next span can be asked for early
    return span.count if cached else 0, center


@fetch.register(Staged)
def _fetch_staged(X: Staged, span: Span, center: Floats, scratch: Scratch) -> Any:
    pack(X, span, center, scratch)
    for j in range(X.width):
        scratch.offsets[j] = np.int64(scratch.tile[j * scratch.pitch :].ctypes.data)
    _index_columns(X.width, scratch)
    return 0, center[:0]


@inline
def column_values(starts: Any, k: int, count: int, ahead: int, scratch: Scratch) -> Vector:
    """A vector of rows from k on, of listed columns."""
    memory = pointer_to(0, scratch.tile)
    prefetch(memory, plus(starts, k + ahead))
    return load_first(memory, plus(starts, k), count - k)


@multiply.register(Columns, Staged)
def _multiply_columns(
    X: Columns | Staged, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    # Few columns at a time and far down each, since memory is slow to serve many short runs.
    sums, whole = scratch.residuals, X.width - X.width % 4
    for k in range(0, span.count, LANES):
        store(sums, k, zeros(1, sums))
    for j in range(0, whole, 4):
        starts = read(scratch.offsets, j, 4)
        middle, four = first_four(center[j:], 4), read(w, j, 4)
        for k in range(0, span.count, LANES):
            x = column_values(starts, k, span.count, ahead, scratch) - middle
            store(sums, k, add_rows(load(sums, k), x * four))
    for j in range(whole, X.width):
        start, one, weight = read(scratch.offsets, j, 1), center[j] if center.size else 0.0, w[j]
        for k in range(0, span.count, LANES):
            column = column_values(start, k, span.count, ahead, scratch) - one
            store(sums, k, load(sums, k) + column * weight)


fetch.register(Sparse)(lambda X, span, center, scratch: (0, center))


@inline
def _entry_product(X: Sparse, place: int, w: Floats) -> float:
    j, x = entry(X, np.uintp(place))
    return x * w[j]


@inline
def sparse_product(X: Sparse, places: range, w: Floats) -> float:
    """The product of one row. Four running sums keep the additions from waiting for each other."""
    a = b = c = d = 0.0
    first, stop = np.int64(places.start), np.int64(places.stop)
    whole = stop - (stop - first) % 4
    for place in range(first, whole, 4):
        request_entries(X, place)
        a += _entry_product(X, place, w)
        b += _entry_product(X, place + 1, w)
        c += _entry_product(X, place + 2, w)
        d += _entry_product(X, place + 3, w)
    for place in range(whole, stop):
        a += _entry_product(X, place, w)
    return (a + b) + (c + d)


@multiply.register(Sparse)
def _multiply_sparse(
    X: Sparse, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    for k in range(span.count):
        scratch.residuals[k] = sparse_product(X, entries(X, span, k), w)


@fetch.register(Coded)
def _fetch_coded(X: Coded, span: Span, center: Floats, scratch: Scratch) -> Any:
    fetch_levels(X.factors, span, scratch)
    return fetch(X.numbers, span, center, scratch)


@multiply.register(Coded)
def _multiply_coded(
    X: Coded, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    multiply(X.numbers, span, center, w, ahead, scratch)
    for f in range(X.factors.codes.width):
        levels = scratch.offsets[levels_at(f, scratch) :]
        own = w[X.numbers.width + X.factors.firsts[f] :]
        for k in range(span.count):
            j, x = term_of(levels[k])
            scratch.residuals[k] += x * own[j]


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
