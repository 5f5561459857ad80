"""Weighted sums of products of the columns [x - center, y - center, 1], in one read of the rows."""

import numpy as np

from fastgd.kernels.layouts import Columns, Data, Dense, Narrow, Rows, Scratch, Span, Sparse, Staged
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.jit import generic, inline, kernel
from fastgd.kernels.machine.lanes import add_rows, add_totals, outer
from fastgd.kernels.machine.memory import itemsize
from fastgd.kernels.machine.simd import (
    AVX512,
    LANES,
    load,
    plus,
    prefetch,
    read,
    steps,
    store,
    zeros,
)
from fastgd.kernels.rows import (
    ROW_LEAD,
    centered,
    entries,
    entry,
    gather,
    gather_weights,
    request_entries,
    row_at,
)
from fastgd.kernels.sums.products import fetch

_ACROSS = 4 if AVX512 else 2  # 4 x _ACROSS running sums take half of the vector registers
_SUMS = 4 * _ACROSS
_PANEL = 128  # columns of a tile that stay in the second-level cache


@generic
def _request(X: object, first: int, count: int) -> None:
    """Prefetch ``count`` consecutive rows, where they lie together."""


@_request.register(Dense, Narrow)
def _request_dense(X: Dense, first: int, count: int) -> None:
    for place in range(
        first * X.stride, first * X.stride + count * X.width, 64 // itemsize(X.values)
    ):
        prefetch(X.values, place)


_request.register(Sparse, Columns)(lambda X, first, count: None)


@inline
def _add_products(X: Staged, span: Span, tile: Array, pitch: int, size: int, gram: Floats) -> None:
    """Add the lower triangle of tile @ tile.T to ``gram``."""
    lanes = 8 * LANES // itemsize(tile)
    # Memory would idle through all this arithmetic, so the next tile is asked for bit by bit.
    asked, share = 0, span.count * 8 * _ACROSS // (size * size) + 1
    for panel in range(0, size, _PANEL):
        for i in range(panel, size, 4):
            for j in range(panel, min(i + 4, panel + _PANEL), _ACROSS):
                if asked < span.count and span.order.size == 0:
                    _request(X.source, span.start + span.count + asked, share)
                    asked += share
                sums = zeros(_SUMS, tile)
                for k in range(0, span.count, lanes):
                    left = load(tile, steps(i * pitch + k, pitch, 4))
                    sums += outer(left, load(tile, steps(j * pitch + k, pitch, _ACROSS)))
                add_totals(gram, steps(i * len(gram) + j, len(gram), 4), sums)


@inline
def _add_squares(count: int, tile: Array, pitch: int, size: int, out: Floats) -> None:
    """Add the last row of tile @ tile.T to ``out[0]``, and its diagonal to ``out[1]``."""
    for i in range(0, size, 4):
        sums = squares = zeros(4, tile)
        for k in range(0, count, 8 * LANES // itemsize(tile)):
            x = load(tile, steps(i * pitch + k, pitch, 4))
            sums += x * load(tile, (size - 1) * pitch + k)
            squares += x * x
        add_totals(out[0], i, sums)
        add_totals(out[1], i, squares)


@generic
def _add_tile(
    X: Rows, data: Data, span: Span, origin: Floats, scratch: Scratch, out: Floats
) -> None:
    """Add one fetched span, whose weights are in ``scratch``."""


@_add_tile.register(Staged)
def _add_staged(
    X: Staged, data: Data, span: Span, origin: Floats, scratch: Scratch, out: Floats
) -> None:
    y0 = origin[X.width :]
    tile, pitch, weights = scratch.tile, scratch.pitch, scratch.weights
    size, end = X.width + data.y.width + 1, span.count + -span.count % (2 * LANES)
    for t in range(data.y.width):
        gather(data.y, t, span, scratch.targets)
        for k in range(0, end, LANES):
            store(tile, (X.width + t) * pitch + k, load(scratch.targets, k) - y0[t])
    root, plain = tile[(size - 1) * pitch :], True
    for k in range(end):
        root[k] = weights[k]
        plain &= weights[k] == 1.0
    if not plain:
        for k in range(end):
            root[k] = np.sqrt(root[k])
        for j in range(size - 1):
            for k in range(0, end, 8 * LANES // itemsize(tile)):
                store(tile, j * pitch + k, load(tile, j * pitch + k) * load(root, k))
    if len(out) == 2:
        _add_squares(span.count, tile, pitch, size, out)
    else:
        _add_products(X, span, tile, pitch, size, out)


@inline
def _add_target_squares(data: Data, span: Span, y0: Floats, scratch: Scratch, out: Floats) -> None:
    """The sums and squares of the targets, and the weight, for rows that are not in a tile."""
    sums, squares, d = out[0], out[1], data.X.width
    for t in range(data.y.width):
        gather(data.y, t, span, scratch.targets)
        total = first = second = zeros(1, out)
        for k in range(0, span.count, LANES):
            weight, y = load(scratch.weights, k), load(scratch.targets, k) - y0[t]
            total, first, second = total + weight, first + weight * y, second + weight * y * y
        add_totals(sums, d + t, first)
        add_totals(squares, d + t, second)
        add_totals(sums, d + data.y.width, total * (0.0 if t else 1.0))


@_add_tile.register(Dense)
def _add_dense_squares(
    X: Dense, data: Data, span: Span, origin: Floats, scratch: Scratch, out: Floats
) -> None:
    """Only sums and squares, of long rows, which are read where they lie."""
    sums, squares = out[0], out[1]
    for k in range(0, span.count, LANES):
        rows, weights = read(scratch.offsets, k, LANES), read(scratch.weights, k, LANES)
        for j in range(0, X.width, LANES):
            prefetch(X.values, plus(rows, j + ROW_LEAD))
            x = centered(X, rows, j, X.width - j, origin, True)
            weighted = x * weights
            store(sums, j, add_rows(load(sums, j), weighted))
            store(squares, j, add_rows(load(squares, j), weighted * x))
    _add_target_squares(data, span, origin[X.width :], scratch, out)


@inline
def _add_sparse_squares(
    X: Sparse, data: Data, span: Span, y0: Floats, scratch: Scratch, out: Floats
) -> None:
    sums, squares, dense, weights = out[0], out[1], scratch.tile, scratch.weights
    for k in range(span.count):
        places = entries(X, span, k)
        weight = weights[k]
        for place in places:
            request_entries(X, np.int64(place))
            j, x = entry(X, place)
            sums[j] += weight * x
            squares[j] += weight * x * x
        if X.duplicates:  # the square of a sum also has the products of its parts
            for place in places:
                j, x = entry(X, place)
                squares[j] += 2.0 * weight * x * dense[j]
                dense[j] += x
            for place in places:
                dense[X.columns[place]] = 0.0
    _add_target_squares(data, span, y0, scratch, out)


@inline
def _add_sparse_products(
    X: Sparse, data: Data, span: Span, y0: Floats, scratch: Scratch, out: Floats
) -> None:
    # Only pairs in one order are met, so two entries of one column count twice.
    size = X.width + data.y.width + 1
    for k in range(span.count):
        places, row = entries(X, span, k), np.int64(row_at(span.order, span.start + k))
        weight, y = scratch.weights[k], scratch.tile
        for t in range(data.y.width):
            y[t] = data.y.values[row * data.y.stride + t * data.y.step] - y0[t]
        for a in places:
            i, x = entry(X, a)
            x *= weight
            for b in range(places.start, a):
                j, other = entry(X, b)
                out[max(i, j), min(i, j)] += x * other * (2.0 if i == j else 1.0)
            out[i, i] += x * entry(X, a)[1]
            for t in range(data.y.width):
                out[X.width + t, i] += x * y[t]
            out[size - 1, i] += x
        for t in range(data.y.width):
            for s in range(t + 1):
                out[X.width + t, X.width + s] += weight * y[t] * y[s]
            out[size - 1, X.width + t] += weight * y[t]
        out[size - 1, size - 1] += weight


@_add_tile.register(Sparse)
def _add_sparse(
    X: Sparse, data: Data, span: Span, origin: Floats, scratch: Scratch, out: Floats
) -> None:
    y0 = origin[X.width :]
    if len(out) == 2:
        _add_sparse_squares(X, data, span, y0, scratch, out)
    else:
        _add_sparse_products(X, data, span, y0, scratch, out)


@kernel
def moments(
    data: Data,
    origin: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add the lower triangle of the products to ``out``; or, if it has two rows, sums and squares.

    The products of dense rows are formed in the precision of the tile, and added up in float64.
    """
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch(data.X, span, origin, scratch)
        gather_weights(data.weights, span, scratch.weights)
        _add_tile(data.X, data, span, origin, scratch, out)
