"""The least-squares gradient in twice the working precision, for the last digits of small fits.

A number is a pair (high, low) whose sum is its value (Dekker, 1971).
"""

from typing import TypeAlias

from fastgd.kernels.arrays import Floats
from fastgd.kernels.jit import inline, kernel
from fastgd.kernels.rows import Terms
from fastgd.kernels.simd import fma

Pair: TypeAlias = tuple[float, float]


@inline
def _add(a: Pair, b: Pair) -> Pair:
    high = a[0] + b[0]
    part = high - a[0]
    low = (a[0] - (high - part)) + (b[0] - part) + (a[1] + b[1])
    total = high + low
    return total, low - (total - high)


@inline
def _multiply(a: Pair, b: Pair) -> Pair:
    high = a[0] * b[0]
    return high, fma(a[0], b[0], -high) + (a[0] * b[1] + a[1] * b[0])


@inline
def _expand(terms: Terms, out: Floats) -> None:
    for t in range(terms.scale.size, terms.parent.size):
        a, b = out[terms.parent[t]], out[terms.factor[t]]
        out[t, 0], out[t, 1] = _multiply((a[0], a[1]), (b[0], b[1]))


@kernel
def exact_gradient(
    X: Floats,
    y: Floats,
    weights: Floats,
    powers: Floats,
    terms: Terms,
    center: Floats,
    work: Floats,
    out: Floats,
) -> None:
    """Add the gradient with respect to the centred ``terms`` and the intercept to pairs in ``out``.

    The model is ``powers``: coefficients of the plain powers of X, and then the intercept.
    """
    d, size = terms.scale.size, terms.parent.size
    plain, shifted = work[0], work[1]
    for i in range(y.size):
        for j in range(d):
            plain[j, 0], plain[j, 1] = X[i, j], 0.0
            offset = _add((X[i, j], 0.0), (-terms.shift[j], 0.0))
            shifted[j, 0], shifted[j, 1] = _multiply(offset, (terms.scale[j], 0.0))
        _expand(terms, plain)
        _expand(terms, shifted)
        r = _add((powers[size], 0.0), (-y[i], 0.0))
        for t in range(size):
            r = _add(r, _multiply((plain[t, 0], plain[t, 1]), (powers[t], 0.0)))
        r = _multiply(r, (weights[i], 0.0))
        for t in range(size):
            x = _add((shifted[t, 0], shifted[t, 1]), (-center[t], 0.0))
            out[t, 0], out[t, 1] = _add((out[t, 0], out[t, 1]), _multiply(r, x))
        out[size, 0], out[size, 1] = _add((out[size, 0], out[size, 1]), r)
