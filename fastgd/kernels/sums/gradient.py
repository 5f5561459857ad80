"""The loss and its gradient, with one read of each row.

Rows are multiplied by theta, turned into derivatives, and added back into the gradient while they
are still in the nearest cache. theta holds the coefficients, then the intercept: a prediction is
(x - center) . w + b.
"""

from typing import Any, NamedTuple

from fastgd.kernels.codes import levels_at, term_of
from fastgd.kernels.layouts import (
    Coded,
    Columns,
    Data,
    Dense,
    Narrow,
    Rows,
    Scratch,
    Span,
    Sparse,
    Staged,
)
from fastgd.kernels.losses import LossShape, derive, is_squared
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, inline, kernel
from fastgd.kernels.machine.lanes import add_rows, add_totals
from fastgd.kernels.machine.simd import (
    LANES,
    Vector,
    at_least,
    equals,
    load,
    load_first,
    plus,
    prefetch,
    read,
    store,
    zeros,
)
from fastgd.kernels.rows import (
    ROW_LEAD,
    centered,
    entries,
    entry,
    first_four,
    gather,
    gather_weights,
    short_columns,
    upcoming,
)
from fastgd.kernels.sums.products import (
    Walk,
    column_values,
    fetch,
    multiply,
    row_products,
    sparse_product,
)

# Weighted sums that follow the gradient of the coefficients, in the terms of losses.py. The last
# two are the weight where the loss is curved, and the smoothing gap: by how much u z falls short
# of the loss with an infinite slope. Both stay zero for the squared error.
SUM_U, SUM_UZ, SUM_UU, SUM_CURVED, SUM_SMOOTHING_GAP = range(5)
SUMS = 5


class _At(NamedTuple):
    """Where a tile's gradient is taken."""

    center: Floats
    theta: Floats
    intercept: float
    loss: LossShape
    plain: int  # the leading rows whose derivative is just their residual
    ahead: int
    slopes: bool  # whether the gradient is wanted, or only the sums
    support: Indices  # if not empty, the only terms whose coefficients may not be zero


@generic
def _add_tile(X: Rows, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    """Add a fetched span's gradient to ``out``, and return a vector for each of the ``SUMS``."""


@inline
def _no_sums(like: Floats) -> Any:
    zero = zeros(1, like)
    return zero, zero, zero, zero, zero


@inline
def _derive(products: Vector, k: int, count: int, at: _At, scratch: Scratch, sums: Any) -> Any:
    """The weighted derivatives of a vector of rows from k on, and the sums with those rows."""
    u_sum, uz, uu, curved, gap = sums
    # The target goes from the intercept first: both may be huge beside their difference.
    r, loss = products + (at.intercept - load(scratch.targets, k)), at.loss
    if k < at.plain:
        return r, (u_sum + r, uz + r * r, uu, curved, gap)
    weight = load_first(scratch.weights, k, count - k)
    z, u = derive(r, loss)
    wu = weight * u
    curved += weight * (equals(u, z * loss.slope) - equals(z, 0.0) * (1.0 * (loss.dead > 0.0)))
    gap += weight * at_least(z * (loss.low - u), z * (loss.high - u))
    return wu, (u_sum + wu, uz + wu * z, uu + wu * u, curved, gap)


@inline
def _derive_products(count: int, at: _At, scratch: Scratch) -> Any:
    """Turn the products in ``scratch.residuals`` into weighted derivatives, and return the sums."""
    sums = _no_sums(at.theta)
    for k in range(0, count, LANES):
        products = load_first(scratch.residuals, k, count - k)
        u, sums = _derive(products, k, count, at, scratch, sums)
        store(scratch.residuals, k, u)
    return sums


@inline
def _derive_tile(X: Rows, span: Span, at: _At, scratch: Scratch) -> Any:
    """Leave every row's weighted derivative in ``scratch.residuals``, and return the sums."""
    multiply(X, span, at.center, at.theta, at.ahead, scratch)
    return _derive_products(span.count, at, scratch)


@inline
def _add_rows(X: Dense, count: int, at: _At, walk: Walk, scratch: Scratch, out: Floats) -> Any:
    # Adding each vector of rows back at once keeps arithmetic and waiting for memory evenly mixed.
    sums, last, offsets = _no_sums(out), (X.width - 1) // LANES * LANES, scratch.offsets
    for k in range(0, count, LANES):
        products, ending = row_products(X, k, at.center, at.theta, walk, offsets)
        derivatives, sums = _derive(products, k, count, at, scratch, sums)
        store(scratch.residuals, k, derivatives)
        rows, u = read(offsets, k, LANES), read(scratch.residuals, k, LANES)
        _, later, pace = upcoming(X, offsets, k, walk.ahead, True)
        store(out, last, add_rows(load(out, last), ending * u))
        for j in range(0, last, LANES):
            prefetch(X.values, plus(later, pace * j))
            x = centered(X, rows, j, LANES, at.center, walk.shifted)
            store(out, j, add_rows(load(out, j), x * u))
        prefetch(X.values, plus(later, pace * last))
    return sums


@inline
def _add_by_support(X: Dense, count: int, at: _At, scratch: Scratch, out: Floats) -> Any:
    """For few coefficients that are not zero. Long rows are then read once, not twice."""
    for k in range(count):
        row, total = X.values[scratch.offsets[k] :], 0.0
        for j in at.support:
            total += (row[j] - (at.center[j] if at.center.size else 0.0)) * at.theta[j]
        scratch.residuals[k] = total
    sums = _derive_products(count, at, scratch)
    for k in range(0, count, LANES):
        rows, u = read(scratch.offsets, k, LANES), read(scratch.residuals, k, LANES)
        for j in range(0, X.width, LANES):
            prefetch(X.values, plus(rows, j + ROW_LEAD))
            x = centered(X, rows, j, X.width - j, at.center, at.center.size > 0)
            store(out, j, add_rows(load(out, j), x * u))
    return sums


@_add_tile.register(Dense)
def _add_dense(X: Dense, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    if at.support.size:
        return _add_by_support(X, span.count, at, scratch, out)
    if not at.slopes:
        return _derive_tile(X, span, at, scratch)
    if at.ahead:
        return _add_rows(X, span.count, at, Walk(at.ahead, at.center.size > 0, True), scratch, out)
    if at.center.size:
        return _add_rows(X, span.count, at, Walk(0, True, True), scratch, out)
    return _add_rows(X, span.count, at, Walk(0, False, True), scratch, out)


@_add_tile.register(Narrow)
def _add_narrow(X: Narrow, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    middle, w = first_four(at.center, X.width), first_four(at.theta, X.width)
    sums, slopes = _no_sums(out), zeros(4, out)
    for k in range(0, span.count, LANES):
        x = short_columns(X, span, k, at.ahead, scratch.offsets) - middle
        u, sums = _derive(add_rows(zeros(1, out), x * w), k, span.count, at, scratch, sums)
        slopes += x * u
    add_totals(out, 0, slopes)  # zeros, beyond the last column
    return sums


@inline
def _add_slopes(X: Columns | Staged, span: Span, at: _At, scratch: Scratch, out: Floats) -> None:
    """Add each column's product with the derivatives in ``scratch.residuals``."""
    for j in range(0, X.width if at.slopes else 0, 4):
        count, listed = min(4, X.width - j), scratch.offsets[j:]
        starts = listed[0], listed[min(1, count - 1)], listed[min(2, count - 1)], listed[count - 1]
        middle, slopes = first_four(at.center[j:], count), zeros(4, out)
        for k in range(0, span.count, LANES):
            x = column_values(starts, k, span.count, at.ahead, scratch) - middle
            slopes += x * load(scratch.residuals, k)
        add_totals(out, j, slopes * (1.0, 1.0 * (count > 1), 1.0 * (count > 2), 1.0 * (count > 3)))


@_add_tile.register(Columns, Staged)
def _add_columns(X: Columns | Staged, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    sums = _derive_tile(X, span, at, scratch)
    _add_slopes(X, span, at, scratch, out)
    return sums


@_add_tile.register(Coded)
def _add_coded(X: Coded, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    sums = _derive_tile(X, span, at, scratch)
    _add_slopes(X.numbers, span, at, scratch, out)
    for f in range(X.factors.codes.width if at.slopes else 0):
        levels = scratch.offsets[levels_at(f, scratch) :]
        own = out[X.numbers.width + X.factors.firsts[f] :]
        for k in range(span.count):
            j, x = term_of(levels[k])
            own[j] += x * scratch.residuals[k]
    return sums


@_add_tile.register(Sparse)
def _add_sparse(X: Sparse, span: Span, at: _At, scratch: Scratch, out: Floats) -> Any:
    # Each row is added back at once, which keeps arithmetic and waiting for memory evenly mixed.
    for k in range(span.count):
        places = entries(X, span, k)
        product = scratch.residuals[k] = sparse_product(X, places, at.theta)
        u = product + (at.intercept - scratch.targets[k])
        if k >= at.plain:
            u = scratch.weights[k] * derive(u, at.loss)[1]
        if at.slopes and u != 0.0:
            for place in places:
                j, x = entry(X, place)
                out[j] += u * x
    return _derive_products(span.count, at, scratch)  # for the sums, which vectors add sooner


@inline
def add_gradient(
    data: Data,
    rows: Span,
    center: Floats,
    thetas: Floats,
    losses: Floats,
    slopes: bool,
    support: Indices,
    scratch: Scratch,
    out: Floats,
) -> None:
    """For each row of ``thetas``, add the gradient and then the ``SUMS`` to that row of ``out``.

    Row t belongs to target t, or to the only target. ``scratch.weights`` must start as ones.
    """
    X, weighted = data.X, data.weights.size > 0
    for done in range(0, rows.count, scratch.rows):
        span = Span(rows.order, rows.start + done, min(scratch.rows, rows.count - done))
        ahead, left = fetch(X, span, center, scratch)
        if weighted:
            gather_weights(data.weights, span, scratch.weights)
        for t in range(len(thetas)):
            gather(data.y, min(t, data.y.width - 1), span, scratch.targets)
            loss, total = LossShape(*read(losses, 4 * t, 4)), out[t][X.width :]
            plain = span.count - span.count % LANES if is_squared(loss) and not weighted else 0
            at = _At(left, thetas[t], thetas[t, X.width], loss, plain, ahead, slopes, support)
            u, uz, uu, curved, gap = _add_tile(X, span, at, scratch, out[t])
            add_totals(total, SUM_U, u)
            add_totals(total, SUM_UZ, uz)
            add_totals(total, SUM_UU, uz if is_squared(loss) else uu)
            if not is_squared(loss):
                add_totals(total, SUM_CURVED, curved)
                add_totals(total, SUM_SMOOTHING_GAP, gap)


@kernel
def gradient(
    data: Data,
    center: Floats,
    thetas: Floats,
    losses: Floats,
    slopes: bool,
    support: Indices,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """``add_gradient`` over positions ``start`` to ``stop``."""
    rows = Span(order, start, stop - start)
    add_gradient(data, rows, center, thetas, losses, slopes, support, scratch, out)
