"""The longest row, which limits the size of a stable step."""

from fastgd.kernels.layouts import Scratch, Span, Sparse, Staged
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, kernel
from fastgd.kernels.machine.simd import LANES, load, store, zeros
from fastgd.kernels.rows import entries, entry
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
