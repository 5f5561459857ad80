"""Arithmetic on covariance matrices, where NumPy's many calls would outlast a small fit."""

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import kernel
from fastgd.kernels.machine.lanes import dot
from fastgd.kernels.machine.simd import at_least
from fastgd.kernels.sums.gradient import SUM_U, SUM_UZ

FAR = 1e4  # a squared mean this many variances from the origin costs four digits
# Sparse rows are never centred, so their every gradient pays that cost. They are shifted sooner.
SPARSE_FAR = 400.0


@kernel
def to_covariance(sums: Floats, diagonal: bool, mean: Floats) -> bool:
    """Turn what ``kernels.sums.moments`` adds up into means, and in place into covariances.

    Return whether all is ordinary: every variance in range, and every mean near the origin.
    """
    size, totals = mean.size, sums[0 if diagonal else mean.size]
    weight, ordinary = totals[size] or 1.0, True
    for j in range(size):
        mean[j] = totals[j] / weight
    for top in range(0, 0 if diagonal else size, 16):  # in squares, for the mirrored writes' sake
        for left in range(0, top + 1, 16):
            for i in range(top, min(top + 16, size)):
                for j in range(left, min(left + 16, i + 1)):
                    sums[i, j] = sums[j, i] = sums[i, j] / weight - mean[i] * mean[j]
    for j in range(size):
        row, square = 1 if diagonal else j, mean[j] * mean[j]
        if diagonal:
            sums[row, j] = sums[row, j] / weight - square
        if mean[j] != 0.0 and sums[row, j] <= 1e-14 * square:  # only rounding is left
            sums[row, j] = 0.0
            for i in range(0 if diagonal else size):
                sums[i, j] = sums[j, i] = 0.0
        ordinary &= square <= FAR * sums[row, j] < 1e290
    return ordinary


@kernel
def squared_error(
    covariance: Floats, origin: Floats, offset: Floats, center: Floats, thetas: Floats, out: Floats
) -> None:
    """What ``kernels.sums.gradient`` gives for each target's squared error, per unit of weight."""
    d = center.size
    for t in range(len(thetas)):
        w, with_y, g = thetas[t], covariance[d + t], out[t]
        miss, spread = (w[d] - origin[d + t]) - offset[d + t], with_y[d + t]
        for j in range(d):
            miss += ((origin[j] - center[j]) + offset[j]) * w[j]
        for j in range(d):
            slope = dot(covariance[j], w, d) - with_y[j]
            spread += w[j] * (slope - with_y[j])
            g[j] = slope + ((origin[j] - center[j]) + offset[j]) * miss
        g[d + SUM_U], g[d + SUM_UZ] = miss, max(0.0, spread) + miss * miss


@kernel
def equilibrate(matrix: Floats, scale: Floats, out: Floats) -> None:
    """Scale a matrix to a unit diagonal, and leave each column's factor in ``scale``.

    ``scale`` brings the least size that each diagonal entry is taken to have. A column of zeros
    gets a factor of 0.
    """
    for j in range(scale.size):
        scale[j] = 1.0 / np.sqrt(max(matrix[j, j], scale[j])) if matrix[j, j] > 0.0 else 0.0
    for i in range(scale.size):
        source, row = matrix[i], out[i]
        for j in range(scale.size):
            row[j] = source[j] * scale[j] * scale[i]


@kernel
def moment_epochs(
    covariance: Floats,
    mean: Floats,
    anchor: Floats,
    slope: Floats,
    floor: float,
    rates: Floats,
    sequential: bool,
    theta: Floats,
    work: Floats,
    path: Floats,
) -> None:
    """Batch epochs that read only moments. Each row of ``path`` gets theta and the cost it met.

    With e = theta - anchor, split into coefficients w and intercept b, the cost is exactly::

        floor + slope . e + (w . covariance w + (b + mean . w) ** 2) / 2

    Keeping the mean apart from the covariance is what spares offset columns any cancellation.
    """
    d, e, spread = len(covariance), work[0], work[1]
    for epoch in range(len(path)):
        for j in range(d + 1):
            e[j] = theta[j] - anchor[j]
        for j in range(d):
            spread[j] = dot(covariance[j], e, d)
        level = e[d] + dot(mean, e, d)
        cost = floor + dot(slope, e, d + 1) + 0.5 * (dot(spread, e, d) + level * level)
        path[epoch, d + 1] = at_least(cost, 0.0)
        move = -rates[d] * (slope[d] + level)
        theta[d] += move
        if sequential:
            level += move
        for j in range(d):
            move = -rates[j] * (slope[j] + spread[j] + mean[j] * level)
            theta[j] += move
            if sequential:
                level += mean[j] * move
                for i in range(j + 1, d):
                    spread[i] += covariance[j, i] * move
        for j in range(d + 1):
            path[epoch, j] = theta[j]
