"""How far out the rows lie, which limits a step: the longest row, and each column's tails."""

from fastgd.kernels.layouts import Scratch, Span, Sparse, Staged
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, kernel
from fastgd.kernels.machine.lanes import totals
from fastgd.kernels.machine.simd import LANES, load, load_first, store, zeros
from fastgd.kernels.rows import entries, entry, gather_weights
from fastgd.kernels.sums.products import fetch


@generic
def _measure(
    X: Staged | Sparse, span: Span, center: Floats, gain: Floats, scratch: Scratch
) -> None:
    """Write sum(gain * (x - center) ** 2), less its value at x = 0 if sparse, to the residuals."""


@_measure.register(Staged)
def _measure_staged(X: Staged, span: Span, center: Floats, gain: Floats, scratch: Scratch) -> None:
    for k in range(0, span.count, LANES):
        sums = zeros(1, gain)
        for j in range(X.width):
            x = load(scratch.tile, j * scratch.pitch + k)
            sums += x * gain[j] * x
        store(scratch.residuals, k, sums)


@_measure.register(Sparse)
def _measure_sparse(X: Sparse, span: Span, center: Floats, gain: Floats, scratch: Scratch) -> None:
    dense = scratch.tile
    for k in range(span.count):
        places, total = entries(X, span, k), 0.0
        for place in places:
            j, x = entry(X, place)
            total += gain[j] * x * (x + 2.0 * (dense[j] - center[j]))
            dense[j] += x
        for place in places:
            dense[X.columns[place]] = 0.0
        scratch.residuals[k] = total


@kernel
def longest_row(
    X: Staged | Sparse,
    center: Floats,
    gain: Floats,
    empty: float,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Raise ``out[0]`` to the largest squared length. ``empty`` is that of an empty sparse row."""
    longest = out[0]
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch(X, span, center, scratch)
        _measure(X, span, center, gain, scratch)
        for k in range(span.count):
            longest = max(longest, empty + scratch.residuals[k])
    out[0] = longest


@generic
def _add_powers(
    X: Staged | Sparse, span: Span, center: Floats, scale: Floats, scratch: Scratch, out: Floats
) -> None:
    """Add one fetched span, whose weights are in ``scratch``."""


@_add_powers.register(Staged)
def _add_staged_powers(
    X: Staged, span: Span, center: Floats, scale: Floats, scratch: Scratch, out: Floats
) -> None:
    for j in range(X.width):
        second = fourth = zeros(1, scale)
        for k in range(0, span.count, LANES):
            z = load_first(scratch.tile, j * scratch.pitch + k, span.count - k) * scale[j]
            weighted = load(scratch.weights, k) * z * z
            second += weighted
            fourth += weighted * z * z
        out[0, j] += totals(second)[0]
        out[1, j] += totals(fourth)[0]


@_add_powers.register(Sparse)
def _add_sparse_powers(
    X: Sparse, span: Span, center: Floats, scale: Floats, scratch: Scratch, out: Floats
) -> None:
    dense = scratch.tile
    for k in range(span.count):
        places = entries(X, span, k)
        for place in places:
            j, x = entry(X, place)
            # An entry replaces the powers of a zero, or of the duplicates before it.
            before = ((dense[j] - center[j]) * scale[j]) ** 2
            dense[j] += x
            after = ((dense[j] - center[j]) * scale[j]) ** 2
            out[0, j] += scratch.weights[k] * (after - before)
            out[1, j] += scratch.weights[k] * (after * after - before * before)
        for place in places:
            dense[X.columns[place]] = 0.0


@kernel
def even_powers(
    X: Staged | Sparse,
    weights: Floats,
    center: Floats,
    scale: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add each column's weighted sums of z ** 2 and z ** 4, for z = (x - center) * scale.

    For sparse rows the sums are less their values at x = 0.
    """
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch(X, span, center, scratch)
        gather_weights(weights, span, scratch.weights)
        _add_powers(X, span, center, scale, scratch, out)
