"""Where the NaNs are among staged rows, and the means of the values that are not NaN."""

import numpy as np

from fastgd.kernels.layouts import Scratch, Span, Staged
from fastgd.kernels.machine.arrays import Floats, Indices, Mask
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.lanes import totals
from fastgd.kernels.machine.simd import LANES, load, zeros
from fastgd.kernels.pack import pack
from fastgd.kernels.rows import gather_weights

WEIGHT, MEAN, GAPS = range(3)  # rows of ``observed_means``, with a column for each of X's


@kernel
def mark_gaps(
    X: Staged,
    origin: Floats,
    has_gap: Mask,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    unused: Floats,
) -> None:
    """Set ``has_gap`` for each position whose row holds a NaN."""
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        pack(X, span, origin, scratch)
        marks = has_gap[first:]
        for j in range(X.width):
            column = scratch.tile[j * scratch.pitch :]
            for k in range(span.count):
                marks[k] |= np.isnan(column[k])


@inline
def _observe(column: Floats, count: int, scratch: Scratch) -> tuple[float, float, int]:
    """The weight and the mean of a tile's observed values, and the gaps among rows with weight."""
    weights, kept, apart = scratch.weights, scratch.targets, scratch.residuals
    end, gaps, origin = count + -count % LANES, 0, 0.0
    for k in range(end):
        gaps += np.isnan(column[k]) & (weights[k] > 0.0)
        kept[k] = 0.0 if np.isnan(column[k]) else weights[k]
    for k in range(count):  # about one of the values, a constant has exactly its own mean
        if kept[k] > 0.0:
            origin = column[k]
            break
    for k in range(end):
        apart[k] = column[k] - origin if kept[k] > 0.0 else 0.0
    weight = total = zeros(1, kept)
    for k in range(0, end, LANES):
        weight += load(kept, k)
        total += load(kept, k) * load(apart, k)
    return totals(weight)[0], origin + totals(total)[0] / (totals(weight)[0] or 1.0), gaps


@kernel
def observed_means(
    X: Staged,
    weights: Floats,
    origin: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Merge each column's ``WEIGHT`` and ``MEAN`` without its NaNs, and its ``GAPS``, into out."""
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        pack(X, span, origin, scratch)
        gather_weights(weights, span, scratch.weights)
        for j in range(X.width):
            weight, mean, gaps = _observe(scratch.tile[j * scratch.pitch :], span.count, scratch)
            out[GAPS, j] += gaps
            if weight > 0.0:
                out[WEIGHT, j] += weight
                out[MEAN, j] += (mean - out[MEAN, j]) * (weight / out[WEIGHT, j])
