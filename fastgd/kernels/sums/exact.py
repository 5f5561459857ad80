"""The least-squares gradient in twice the working precision, for the last digits of small fits.

A number is a pair (high, low) whose sum is its value (Dekker, 1971). Each lane takes a row.
"""

from typing import Any, TypeAlias

from fastgd.kernels.layouts import Data, Scratch, Span, Terms
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.simd import LANES, load, product_error, rounded_product, store, zeros
from fastgd.kernels.pack import pack
from fastgd.kernels.rows import gather, gather_weights

Pair: TypeAlias = tuple[Any, Any]
PAIR = 2 * LANES  # values that a pair of vectors takes up


@inline
def _add(a: Pair, b: Pair) -> Pair:
    high = a[0] + b[0]
    part = high - a[0]
    low = (a[0] - (high - part)) + (b[0] - part) + (a[1] + b[1])
    total = high + low
    return total, low - (total - high)


@inline
def _multiply(a: Pair, b: Pair) -> Pair:
    return rounded_product(a[0], b[0]), product_error(a[0], b[0]) + (a[0] * b[1] + a[1] * b[0])


@inline
def _get(pairs: Floats, t: int) -> Pair:
    return load(pairs, t * PAIR), load(pairs, t * PAIR + LANES)


@inline
def _put(pairs: Floats, t: int, pair: Pair) -> None:
    store(pairs, t * PAIR, pair[0])
    store(pairs, t * PAIR + LANES, pair[1])


@inline
def _expand(terms: Terms, center: Floats, scratch: Scratch, work: Floats) -> None:
    """The plain powers of a vector of rows, and their centred ``terms``, as the rows of work."""
    zero = zeros(1, work)
    for j in range(terms.scale.size):
        x = load(scratch.tile, j * scratch.pitch), zero
        _put(work[0], j, x)
        offset = _add(x, (zero - terms.shift[j], zero))
        _put(work[1], j, _multiply(offset, (zero + terms.scale[j], zero)))
    for some in work:
        for t in range(terms.scale.size, center.size):
            _put(some, t, _multiply(_get(some, terms.parent[t]), _get(some, terms.factor[t])))
    for t in range(center.size):
        _put(work[1], t, _add(_get(work[1], t), (zero - center[t], zero)))


@kernel
def exact_gradient(
    data: Data,
    terms: Terms,
    center: Floats,
    powers: Floats,
    work: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add each target's gradient, for the centred ``terms`` and the intercept, to pairs in ``out``.

    ``data`` has the user's own columns, and ``powers`` the coefficients of their plain powers.
    ``work`` starts as zeros. The lanes are added up in the first of each pair's places.
    """
    size, zero = center.size, zeros(1, work)
    for first in range(start, stop, LANES):
        span = Span(order, first, min(LANES, stop - first))
        pack(data.X, span, work[2], scratch)
        gather_weights(data.weights, span, scratch.weights)
        _expand(terms, center, scratch, work[:2])
        for target in range(len(powers)):
            gather(data.y, target, span, scratch.targets)
            theta, sums = powers[target], out[target]
            r = _add((zero + theta[size], zero), (zero - load(scratch.targets, 0), zero))
            for t in range(size):
                r = _add(r, _multiply(_get(work[0], t), (zero + theta[t], zero)))
            r = _multiply(r, (load(scratch.weights, 0), zero))
            for t in range(size):
                _put(sums, t, _add(_get(sums, t), _multiply(r, _get(work[1], t))))
            _put(sums, size, _add(_get(sums, size), r))
    for sums in out:
        for pair in sums:
            total = 0.0, 0.0
            for lane in range(LANES):
                total = _add(total, (pair[lane], pair[LANES + lane]))
            pair[0] = total[0]
