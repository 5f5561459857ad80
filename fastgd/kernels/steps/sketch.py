"""A CountSketch of the rows so far, which tells how any model would fare on all of them.

Each row [x, y, 1] is added, with a random sign, to one of a few rows of the sketch. A sum of
squared residuals over those is an unbiased estimate of that over the rows themselves.
"""

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.lanes import dot

SKETCH_ROWS = 64  # which estimate a sum of squares to about 18%
MOST_LOSS = 2.0  # times the best constant's


@inline
def _scrambled(key: int) -> int:
    """30 bits that look random, by SplitMix64's finaliser."""
    z = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(z >> np.uint64(34))


@inline
def _shrink(
    sketch: Floats, target: int, has_intercept: bool, center: Floats, theta: Floats
) -> None:
    d, ones = center.size, sketch.shape[1] - 1
    count = total = 0.0
    for row in sketch:
        count += row[ones] * row[ones]
        total += row[ones] * row[d + target]
    level = total / count if has_intercept else 0.0

    # With f and y taken about that constant, find the largest a with |a f - y| ** 2 within limit.
    intercept = theta[d] - dot(center, theta, d)
    ff = fy = yy = 0.0
    for row in sketch:
        f = dot(row, theta, d) + (intercept - level) * row[ones]
        y = row[d + target] - level * row[ones]
        ff, fy, yy = ff + f * f, fy + f * y, yy + y * y
    if ff - 2.0 * fy + yy > MOST_LOSS * yy:
        share = fy / ff + np.sqrt((fy / ff) ** 2 + (MOST_LOSS - 1.0) * yy / ff)
        for j in range(d):
            theta[j] *= share
        theta[d] = level + share * (theta[d] - level)


@kernel
def sketch_and_shrink(
    rows: Floats,
    key: int,
    sketch: Floats,
    has_intercept: bool,
    center: Floats,
    thetas: Floats,
) -> None:
    """Add rows [x, y, 1], each times the root of its weight. Then limit each theta's loss.

    A theta whose squared error is over ``MOST_LOSS`` times a constant's is shrunk toward it.
    """
    for k in range(len(rows)):
        bits = _scrambled(key + k)
        bucket, sign = sketch[(bits >> 1) % SKETCH_ROWS], 2.0 * (bits & 1) - 1.0
        for j in range(bucket.size):
            bucket[j] += sign * rows[k, j]
    for target in range(len(thetas)):
        _shrink(sketch, target, has_intercept, center, thetas[target])
