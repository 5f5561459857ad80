"""Predictions, and the loss and its gradient, with one read of each row.

A tile's rows are multiplied by theta, turned into derivatives, and added back into the gradient
while they are still in the nearest cache. All arithmetic is float64, whatever the data holds.

theta holds the coefficients, then the intercept: a prediction is (x - center) . w + b. Sparse rows
ignore the centre, so that they stay sparse, and their caller accounts for it.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.arrays import Floats, Indices
from fastgd.kernels.jit import generic, inline, kernel
from fastgd.kernels.lanes import add_rows, from_lanes, read_lanes, totals
from fastgd.kernels.losses import Loss, derive, is_squared
from fastgd.kernels.pack import pack
from fastgd.kernels.rows import (
    Data,
    Dense,
    Rows,
    Scratch,
    Span,
    Sparse,
    Staged,
    centered,
    entries,
    entry,
    gather,
    gather_weights,
    locate,
    request,
    request_more,
)
from fastgd.kernels.simd import LANES, at_least, equals, load, load_first, read, steps, store, zeros

# Weighted sums that follow the gradient of the coefficients, in the terms of losses.py. The last
# two are the weight where the loss is curved, and how far u z falls short of a sharp corner.
SUM_U, SUM_UZ, SUM_UU, SUM_CURVED, SUM_UNMATCHED = range(5)
SUMS = 5


class _At(NamedTuple):
    """Where a tile's gradient is taken."""

    center: Floats
    theta: Floats
    loss: Loss
    weighted: bool
    ahead: int


@generic
def fetch(X: Rows, span: Span, center: Floats, scratch: Scratch) -> int:  # type: ignore[empty-body]
    """Get a span ready for ``multiply``. Return the prefetch distance."""


@generic
def multiply(X: Rows, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch) -> None:
    """Write (x - center) . w for each row to ``scratch.residuals``."""


@generic
def _add_tile(X: Rows, span: Span, at: _At, scratch: Scratch, out: Floats) -> None:
    """Add a fetched span's gradient and sums to ``out``."""


@inline
def _derive_tile(
    count: int, intercept: float, loss: Loss, weighted: bool, scratch: Scratch, sums: Floats
) -> None:
    """Turn the tile's products into weighted derivatives, and add up the loss."""
    residuals = scratch.residuals
    squared, tube = is_squared(loss), 1.0 * (loss.dead > 0.0)
    quick = count - count % (4 * LANES) if squared and not weighted else 0
    totals_u = totals_uz = zeros(4, sums)
    for k in range(0, quick, 4 * LANES):
        # The target goes from the intercept first: both may be huge beside their difference.
        places = steps(k, LANES, 4)
        four = load(residuals, places) + (intercept - load(scratch.targets, places))
        store(residuals, places, four)
        totals_u += four
        totals_uz += four * four
    uu = curved = unmatched = zeros(1, sums)
    u_sum, uz = add_rows(uu, totals_u), add_rows(uu, totals_uz)
    for k in range(quick, count, LANES):
        weight = load_first(scratch.weights, k, count - k)
        r = load_first(residuals, k, count - k) + (intercept - load(scratch.targets, k))
        z, u = derive(r, loss)
        wu = weight * u
        store(residuals, k, wu)
        u_sum += wu
        uz += wu * z
        uu += wu * u
        curved += weight * (equals(u, z * loss.slope) - equals(z, 0.0) * tube)
        unmatched += weight * at_least(z * (loss.low - u), z * (loss.high - u))
    if quick < count:
        store(residuals, steps(count + -count % LANES, LANES, 3), zeros(3, sums))
    sums[SUM_U] += totals(u_sum)[0]
    sums[SUM_UZ] += totals(uz)[0]
    sums[SUM_UU] += totals(uz if squared else uu)[0]
    if not squared:
        sums[SUM_CURVED] += totals(curved)[0]
        sums[SUM_UNMATCHED] += totals(unmatched)[0]


@fetch.register(Dense)
def _fetch_dense(X: Dense, span: Span, center: Floats, scratch: Scratch) -> int:
    return locate(X, span, scratch.offsets)


@inline
def _multiply_four(
    X: Dense, k: int, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> Any:
    rows = read(scratch.offsets, k, 4)
    sums, last = zeros(4, w), (X.width - 1) // LANES * LANES  # only the last vector may be short
    for j in range(0, last, LANES):
        request(X, scratch.offsets, k, ahead, j, j)
        sums += centered(X, rows, j, LANES, center) * load(w, j)
    request(X, scratch.offsets, k, ahead, last, X.width - 1)
    ending = centered(X, rows, last, X.width - last, center)
    products = totals(sums + ending * load(w, last))
    four = scratch.residuals[np.uintp(k) :]
    four[0], four[1], four[2], four[3] = products
    return products, ending


@multiply.register(Dense)
def _multiply_dense(
    X: Dense, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    for k in range(0, span.count, 4):
        _multiply_four(X, k, center, w, ahead, scratch)


@_add_tile.register(Dense)
def _add_dense(X: Dense, span: Span, at: _At, scratch: Scratch, out: Floats) -> None:
    # Adding four rows back at once keeps arithmetic and waiting for memory evenly mixed.
    b, last, tail = at.theta[X.width], (X.width - 1) // LANES * LANES, zeros(4, out)
    for k in range(0, span.count, 4):
        p, ending = _multiply_four(X, k, at.center, at.theta, at.ahead, scratch)
        y = read(scratch.targets, k, 4)
        u = p[0] + (b - y[0]), p[1] + (b - y[1]), p[2] + (b - y[2]), p[3] + (b - y[3])
        if at.weighted or not is_squared(at.loss) or k + 4 > span.count:
            weights = load_first(scratch.weights, k, span.count - k)
            u = read_lanes(weights * derive(from_lanes(u), at.loss)[1])
        tail += ending * u
        rows = read(scratch.offsets, k, 4)
        for j in range(0, last, LANES):
            store(out, j, add_rows(load(out, j), centered(X, rows, j, LANES, at.center) * u))
            request_more(X, scratch.offsets, k, at.ahead, j)
    store(out, last, add_rows(load(out, last), tail))
    _derive_tile(span.count, b, at.loss, at.weighted, scratch, out[X.width :])


@fetch.register(Staged)
def _fetch_staged(X: Staged, span: Span, center: Floats, scratch: Scratch) -> int:
    pack(X, span, center, scratch)
    return 0


@multiply.register(Staged)
def _multiply_staged(
    X: Staged, span: Span, center: Floats, w: Floats, ahead: int, scratch: Scratch
) -> None:
    for k in range(0, span.count, 4 * LANES):
        sums = zeros(4, w)
        for j in range(X.width):
            sums += load(scratch.tile, steps(j * scratch.pitch + k, LANES, 4)) * w[j]
        store(scratch.residuals, steps(k, LANES, 4), sums)


@_add_tile.register(Staged)
def _add_staged(X: Staged, span: Span, at: _At, scratch: Scratch, total: Floats) -> None:
    multiply(X, span, at.center, at.theta, 0, scratch)
    _derive_tile(span.count, at.theta[X.width], at.loss, at.weighted, scratch, total[X.width :])
    whole = X.width - X.width % 4
    for j in range(0, whole, 4):
        sums = zeros(4, total)
        for k in range(0, span.count, LANES):
            x = load(scratch.tile, steps(j * scratch.pitch + k, scratch.pitch, 4))
            sums += x * load(scratch.residuals, k)
        four = totals(sums)
        for i in range(4):
            total[np.uintp(j + i)] += four[i]
    for j in range(whole, X.width):
        sums = zeros(4, total)
        for k in range(0, span.count, 4 * LANES):
            x = load(scratch.tile, steps(j * scratch.pitch + k, LANES, 4))
            sums += x * load(scratch.residuals, steps(k, LANES, 4))
        total[np.uintp(j)] += totals(add_rows(zeros(1, total), sums))[0]


fetch.register(Sparse)(lambda X, span, center, scratch: 0)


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


@_add_tile.register(Sparse)
def _add_sparse(X: Sparse, span: Span, at: _At, scratch: Scratch, total: Floats) -> None:
    multiply(X, span, at.center, at.theta, 0, scratch)
    _derive_tile(span.count, at.theta[X.width], at.loss, at.weighted, scratch, total[X.width :])
    for k in range(span.count):
        u = scratch.residuals[k]
        for place in entries(X, span, k):
            j, x = entry(X, place)
            total[j] += u * x


@inline
def add_gradient(
    data: Data,
    rows: Span,
    center: Floats,
    thetas: Floats,
    losses: Floats,
    scratch: Scratch,
    out: Floats,
) -> None:
    """For each row of ``thetas``, add the gradient and then the ``SUMS`` to that row of ``out``.

    Row t belongs to target t, or to the only target. ``scratch.weights`` must start as ones.
    """
    X, weighted = data.X, data.weights.size > 0
    for done in range(0, rows.count, scratch.rows):
        span = Span(rows.order, rows.start + done, min(scratch.rows, rows.count - done))
        ahead = fetch(X, span, center, scratch)
        if weighted:
            gather_weights(data.weights, span, scratch.weights)
        for t in range(len(thetas)):
            gather(data.y.values, data.y.stride, min(t, data.y.width - 1), span, scratch.targets)
            at = _At(center, thetas[t], Loss(*read(losses, 4 * t, 4)), weighted, ahead)
            _add_tile(X, span, at, scratch, out[t])


@kernel
def gradient(
    data: Data,
    order: Indices,
    start: int,
    stop: int,
    center: Floats,
    thetas: Floats,
    losses: Floats,
    scratch: Scratch,
    out: Floats,
) -> None:
    """``add_gradient`` over positions ``start`` to ``stop``."""
    add_gradient(data, Span(order, start, stop - start), center, thetas, losses, scratch, out)


@kernel
def predict(
    X: Rows,
    order: Indices,
    start: int,
    stop: int,
    center: Floats,
    thetas: Floats,
    scratch: Scratch,
    out: Floats,
) -> bool:
    """Fill ``out[:, start:stop]``, a row for each theta. Return whether all of it is finite."""
    finite = True
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        ahead = fetch(X, span, center, scratch)
        for t in range(len(thetas)):
            multiply(X, span, center, thetas[t], ahead, scratch)
            intercept, part = thetas[t, X.width], out[t][first:]
            for k in range(span.count):
                part[k] = scratch.residuals[k] + intercept
                finite &= abs(scratch.residuals[k]) < np.inf
    return finite
