"""The bookkeeping around stochastic steps, compiled because a stream may bring single rows."""

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import kernel
from fastgd.kernels.steps.rule import CLOCK, INTERCEPT, LAG, MASS, TOTAL, WEIGHTS

# Rows of the running statistics, with a column for each term. The mean is ORIGIN + OFFSET.
ORIGIN, OFFSET, VARIANCE, CENTER, GAIN, COUNTS = range(6)
STATISTICS = 6
WEIGHT, ROWS, PRECISION = range(3)  # in COUNTS
# A chunk's statistics have one more row: how far apart each term's values may be and still count
# as one, or -1 for a term that varies within the chunk. PRECISION times the value is added to it.
RESOLUTION = STATISTICS


def new_chunk(d: int) -> Floats:
    """Blank statistics for a chunk with d terms."""
    return np.zeros((STATISTICS + 1, max(d, PRECISION + 1)))


@kernel
def follow(
    d: int,
    chunk: Floats,
    standardize: bool,
    intercept: bool,
    l2: float,
    running: Floats,
    states: Floats,
) -> float:
    """Merge a chunk's statistics into the running ones, and rescale without moving the model.

    Return the mean squared length of a scaled row; or -1, changing nothing, if a value is unfit.
    """
    for j in range(d):
        if not abs(chunk[ORIGIN, j]) <= 1e150:
            return -1.0
    first = running[COUNTS, WEIGHT] == 0.0
    running[COUNTS, WEIGHT] += chunk[COUNTS, WEIGHT]
    running[COUNTS, ROWS] += chunk[COUNTS, ROWS]
    new, length = chunk[COUNTS, WEIGHT] / running[COUNTS, WEIGHT], 1.0 * intercept
    for j in range(d):
        if first:
            running[ORIGIN, j] = chunk[ORIGIN, j]
        apart = (chunk[ORIGIN, j] - running[ORIGIN, j]) + (chunk[OFFSET, j] - running[OFFSET, j])
        running[OFFSET, j] += new * apart
        variance = (1.0 - new) * (running[VARIANCE, j] + new * apart * apart) + new * chunk[
            VARIANCE, j
        ]
        mean = running[ORIGIN, j] + running[OFFSET, j]
        center = mean if standardize and intercept else 0.0
        for state in states:  # intercepts are predictions at the centre
            for row in range(TOTAL + 1):
                state[row, d + INTERCEPT] += state[row, j] * (center - running[CENTER, j])
        square = variance + (mean - center) ** 2
        resolution = chunk[RESOLUTION, j] + chunk[COUNTS, PRECISION] * abs(mean)
        has_moved = running[GAIN, j] > 0.0 or abs(apart) > resolution
        has_varied = resolution < 0.0 if first else has_moved
        has_effect = square > 0.0 and (has_varied or not intercept)
        gain = 1.0 if not standardize else 1.0 / (square + l2) if has_effect else 0.0
        running[VARIANCE, j], running[CENTER, j], running[GAIN, j] = variance, center, gain
        length += gain * square
    return length


@kernel
def current_theta(d: int, state: Floats, sparse: bool, center: Floats, out: Floats) -> None:
    """Write the average if there is one, or else the last iterate, then its plain intercept.

    An average is never exactly zero, so a ``sparse`` model takes its zeros from the last iterate.
    """
    mass, plain = state[CLOCK, MASS], 0.0
    for j in range(d + 1):
        out[j] = state[TOTAL, j] / mass if mass > 0.0 else state[WEIGHTS, j] + state[LAG, j]
        if j < d:
            if sparse and state[WEIGHTS, j] == 0.0:
                out[j] = 0.0
            plain += out[j] * center[j]
    out[d + 1] = out[d] - plain
