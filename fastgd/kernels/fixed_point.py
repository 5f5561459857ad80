"""Matrices in 16-bit block fixed point: entry (i, j) is ``values[i, j] * scales[i, j // RUN]``.

Each run of a row is scaled to the length ``LENGTH`` and rounded. By Cauchy and Schwarz, the
product of two runs then fits in an int32, so Gram matrices are exact for the rounded values.

Rows are padded with zeros to whole ``ALIGNMENT``s, and so is their number.
"""

import numpy as np

from fastgd.kernels.layouts import Dense
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.integers import integer_products
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.lanes import add_rows, add_totals, dot, transpose
from fastgd.kernels.machine.simd import (
    AVX512,
    LANES,
    load,
    load_first,
    plus,
    prefetch,
    steps,
    store,
    zeros,
)

RUN = 2048  # values with one scale; four runs stay in the first-level cache
ALIGNMENT = 32  # values in a cache line
PANEL = 128  # rows, one run of which stays in the second-level cache
LENGTH = 32700.0  # rounding adds at most sqrt(RUN) / 2, and no int16 exceeds 32767
ROUNDING_VARIANCE = RUN / (12 * LENGTH**2)  # of an entry, as a share of its run's mean square
_ACROSS = 4 if AVX512 else 2  # 4 x _ACROSS running sums take half of the vector registers
WORK_PITCH = RUN + 8  # just off a power of two, so that runs do not compete for one cache set


@inline
def _round_run(work: Floats, count: int, out: Array) -> float:
    """Round the first ``count`` values of ``work`` into ``out``, and return their scale."""
    scale = np.sqrt(dot(work, work, count)) / LENGTH
    inverse = 1.0 / scale if scale > 0.0 else 0.0
    for j in range(count):
        out[j] = np.int32(np.rint(work[j] * inverse))
    return scale


@kernel
def combine_rows(
    X: Dense,
    members: Indices,
    factors: Floats,
    center: Floats,
    gains: Floats,
    work: Floats,
    values: Array,
    scales: Floats,
) -> None:
    """Set row i to the sum over t of ``factors[t, i] * gains * (X[members[t, i]] - center)``."""
    for i in range(members.shape[1]):
        for first in range(0, X.width, RUN):
            count = min(RUN, X.width - first)
            for j in range(0, count, LANES):
                store(work, j, zeros(1, work))
            for t in range(len(members)):
                start, factor = members[t, i] * X.stride + first, factors[t, i]
                for j in range(0, count, LANES):
                    prefetch(X.values, start + j + RUN)
                    x = load_first(X.values, start + j, count - j)
                    x = (x - load_first(center, first + j, count - j)) * factor
                    store(work, j, load(work, j) + x * load_first(gains, first + j, count - j))
            scales[i, first // RUN] = _round_run(work, count, values[i][first:])


@kernel
def scale_columns(values: Array, scales: Floats, gains: Floats, work: Floats) -> None:
    """Multiply each column by its gain, and round again."""
    for i in range(len(values)):
        for first in range(0, gains.size, RUN):
            count, row, own = min(RUN, gains.size - first), values[i][first:], gains[first:]
            for j in range(count):
                work[j] = row[j] * own[j]
            scales[i, first // RUN] *= _round_run(work, count, row)


@kernel
def transpose_columns(
    values: Array, scales: Floats, column: int, work: Floats, out: Array, out_scales: Floats
) -> None:
    """Round ``ALIGNMENT`` columns, from ``column`` on, into the same rows of the transpose."""
    stride, n_runs = values.shape[1], scales.shape[1]
    for first in range(0, len(values), RUN):
        count = min(RUN, len(values) - first)
        for k in range(0, count, LANES):
            starts = steps((first + k) * stride + column, stride, LANES)
            prefetch(values, plus(starts, 4 * LANES * stride))
            row_scales = transpose(
                load_first(scales, steps((first + k) * n_runs + column // RUN, n_runs, LANES), 1)
            )
            for j in range(0, ALIGNMENT, LANES):
                columns = transpose(load_first(values, plus(starts, j), LANES))
                scaled = columns * add_rows(zeros(1, work), row_scales)
                store(work, steps(j * WORK_PITCH + k, WORK_PITCH, LANES), scaled)
        for j in range(ALIGNMENT):
            scale = _round_run(work[j * WORK_PITCH :], count, out[column + j][first:])
            out_scales[column + j, first // RUN] = scale


@kernel
def add_gram_panel(values: Array, scales: Floats, top: int, out: Array) -> None:
    """Add the products of a ``PANEL`` of rows, from ``top`` on, to the upper triangle of out."""
    n_rows, stride = values.shape
    for run in range(scales.shape[1]):
        first = run * RUN
        count = min(RUN, stride - first)
        for j in range(top, n_rows, 4):
            lefts = steps(j * stride + first, stride, 4)
            for i in range(top, min(top + PANEL, j + 4), _ACROSS):
                rights = steps(i * stride + first, stride, _ACROSS)
                products = integer_products(values, lefts, rights, count)
                for b in range(_ACROSS):
                    row, scale = out[i + b][j:], scales[i + b, run]
                    for a in range(4):
                        row[a] += products[a * _ACROSS + b] * scale * scales[j + a, run]


@inline
def _four_scales(scales: Floats, i: int, run: int) -> tuple[float, float, float, float]:
    return scales[i, run], scales[i + 1, run], scales[i + 2, run], scales[i + 3, run]


@kernel
def multiply(values: Array, scales: Floats, x: Floats, out: Floats) -> None:
    """Add the matrix times x to ``out``."""
    stride = values.shape[1]
    for i in range(0, len(values), 4):
        for first in range(0, x.size, RUN):
            sums = zeros(4, x)
            for j in range(first, min(first + RUN, x.size), LANES):
                sums += load_first(values, steps(i * stride + j, stride, 4), LANES) * load(x, j)
            add_totals(out, i, sums * _four_scales(scales, i, first // RUN))


@kernel
def multiply_transposed(values: Array, scales: Floats, x: Floats, out: Floats) -> None:
    """Add x times the matrix to ``out``."""
    stride = values.shape[1]
    for i in range(0, len(values), 4):
        for first in range(0, out.size, RUN):
            a, b, c, d = _four_scales(scales, i, first // RUN)
            factors = a * x[i], b * x[i + 1], c * x[i + 2], d * x[i + 3]
            for j in range(first, min(first + RUN, out.size), LANES):
                rows = load_first(values, steps(i * stride + j, stride, 4), LANES)
                store(out, j, add_rows(load(out, j), rows * factors))
