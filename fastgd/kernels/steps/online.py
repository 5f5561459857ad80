"""The bookkeeping around stochastic steps, compiled because a stream may bring single rows."""

from typing import NamedTuple

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.steps.rule import CLOCK, INTERCEPT, LAG, MASS, SHRUNK, TOTAL, WEIGHTS

# Rows of the running statistics, with a column for each term. The mean is ORIGIN + OFFSET.
# A KURTOSIS of NaN is unknown, and stays so.
ORIGIN, OFFSET, VARIANCE, CENTER, GAIN, COUNTS, KURTOSIS = range(7)
STATISTICS = 7
WEIGHT, ROWS, PRECISION = range(3)  # in COUNTS
# A chunk's statistics have one more row: how far apart each term's values may be and still count
# as one, or -1 for a term that varies within the chunk. PRECISION times the value is added to it.
RESOLUTION = STATISTICS
# A term's scale jumps if its mean square in m new rows is over 2 + 14 / m times what it was. For
# one row that is four standard deviations. Slower growth is undone by the average's forgetting.
JUMP, JUMP_OF_ONE_ROW = 2.0, 14.0
JUMP_SHARE = 0.25  # of the predictions' mean square, below which such terms can do little harm


class GainRule(NamedTuple):
    """How the gains follow from the statistics."""

    standardize: bool
    intercept: bool
    ridge: float  # what the L2 penalty adds to each term's curvature
    most_kurtosis: float  # a term with more has its gain lowered in proportion


def new_chunk(d: int) -> Floats:
    """Blank statistics for a chunk with d terms."""
    return np.zeros((STATISTICS + 1, max(d, PRECISION + 1)))


@inline
def _merged_variance(old: float, added: float, apart: float, share: float) -> float:
    """The variance of two sets of rows whose means are ``apart``. The added have this share."""
    return (1.0 - share) * (old + share * apart * apart) + share * added


@inline
def _fourth_moment(kurtosis: float, variance: float, distance: float) -> float:
    """The fourth moment about a point at this squared distance from the mean, without the skew."""
    return kurtosis * variance * variance + 6.0 * variance * distance + distance * distance


@inline
def _merged_kurtosis(
    running: Floats, chunk: Floats, j: int, apart: float, share: float, variance: float
) -> float:
    """The kurtosis of term j over both sets of rows, which together have this variance."""
    unit = 1.0 / max(variance, 1e-300)  # fourth powers of the values themselves could overflow
    distance = apart * apart * unit
    old = _fourth_moment(running[KURTOSIS, j], running[VARIANCE, j] * unit, share**2 * distance)
    added = _fourth_moment(
        chunk[KURTOSIS, j], chunk[VARIANCE, j] * unit, (1.0 - share) ** 2 * distance
    )
    return float((1.0 - share) * old + share * added)


@inline
def _mean_square(running: Floats, j: int) -> float:
    """The mean square of term j about its centre."""
    mean = running[ORIGIN, j] + running[OFFSET, j]
    return float(running[VARIANCE, j] + (mean - running[CENTER, j]) ** 2)


@kernel
def set_gains(d: int, rule: GainRule, running: Floats, states: Floats) -> float:
    """Set the gain of each term that has one, and return the mean squared length of a scaled row.

    A gain is the inverse of the term's curvature: its mean square, or its tail's, plus the ridge.
    """
    length = 1.0 * rule.intercept
    for j in range(d):
        if running[GAIN, j] > 0.0:
            square = _mean_square(running, j)
            tail = running[VARIANCE, j] * (running[KURTOSIS, j] / rule.most_kurtosis)
            gain = 1.0 / ((tail if tail > square else square) + rule.ridge)
            for state in states:  # the L1 penalty that is due is a multiple of the gain
                state[SHRUNK, j] *= gain / running[GAIN, j]
            running[GAIN, j] = gain
            length += gain * square
    return length


@kernel
def follow(d: int, chunk: Floats, rule: GainRule, running: Floats, states: Floats) -> float:
    """Merge a chunk's statistics into the running ones, and rescale without moving the model.

    Return the mean squared length of a scaled row; or -1, changing nothing, if a value is unfit.
    """
    for j in range(d):
        if not abs(chunk[ORIGIN, j]) <= 1e150:
            return -1.0
    standardize, intercept = rule.standardize, rule.intercept
    first = running[COUNTS, WEIGHT] == 0.0
    running[COUNTS, WEIGHT] += chunk[COUNTS, WEIGHT]
    running[COUNTS, ROWS] += chunk[COUNTS, ROWS]
    share = chunk[COUNTS, WEIGHT] / running[COUNTS, WEIGHT]
    raw_length = 1.0 * intercept
    for j in range(d):
        if first:
            running[ORIGIN, j] = chunk[ORIGIN, j]
        apart = (chunk[ORIGIN, j] - running[ORIGIN, j]) + (chunk[OFFSET, j] - running[OFFSET, j])
        running[OFFSET, j] += share * apart
        variance = _merged_variance(running[VARIANCE, j], chunk[VARIANCE, j], apart, share)
        running[KURTOSIS, j] = _merged_kurtosis(running, chunk, j, apart, share, variance)
        running[VARIANCE, j] = variance

        mean = running[ORIGIN, j] + running[OFFSET, j]
        center = mean if standardize and intercept else 0.0
        for state in states:  # intercepts are predictions at the centre
            for row in range(TOTAL + 1):
                state[row, d + INTERCEPT] += state[row, j] * (center - running[CENTER, j])
        running[CENTER, j] = center

        square = _mean_square(running, j)
        raw_length += square
        resolution = chunk[RESOLUTION, j] + chunk[COUNTS, PRECISION] * abs(mean)
        has_moved = running[GAIN, j] > 0.0 or abs(apart) > resolution
        has_varied = resolution < 0.0 if first else has_moved
        if standardize and not (square > 1e-300 and (has_varied or not intercept)):
            running[GAIN, j] = 0.0
        elif running[GAIN, j] == 0.0:
            running[GAIN, j] = 1.0
    return set_gains(d, rule, running, states) if standardize else raw_length


@inline
def _new_mean_square(chunk: Floats, running: Floats, j: int) -> float:
    """The mean square of term j in a chunk, about the running centre."""
    distance = (chunk[ORIGIN, j] - running[CENTER, j]) + chunk[OFFSET, j]
    return float(chunk[VARIANCE, j] + distance * distance)


@kernel
def find_jumps(
    d: int, chunk: Floats, running: Floats, states: Floats, factors: Floats, squares: Floats
) -> bool:
    """Whether terms whose scale jumps in this chunk make much of some model's predictions there.

    ``squares`` receives each term's mean square so far. ``factors`` receives that over its value
    with the chunk, for a term that jumps, and 1 for any other.
    """
    share = chunk[COUNTS, WEIGHT] / (running[COUNTS, WEIGHT] + chunk[COUNTS, WEIGHT])
    # While there are few rows, it is also a jump to double the mean square of them all.
    limit = min(JUMP + JUMP_OF_ONE_ROW / chunk[COUNTS, ROWS], 1.0 + 1.0 / share)
    found = False
    for j in range(d):
        old, new = _mean_square(running, j), _new_mean_square(chunk, running, j)
        squares[j], factors[j] = old, 1.0
        if running[GAIN, j] > 0.0 and old > 0.0 and not new <= limit * old:
            factors[j] = old / (old + share * (new - old)) if new < 1e290 else 0.0
            found = True
    if not found:
        return False
    for state in states:
        for row in (WEIGHTS, TOTAL):
            jumping = every = 0.0
            for j in range(d):
                part = state[row, j] ** 2 * _new_mean_square(chunk, running, j)
                every += part
                jumping += part if factors[j] < 1.0 else 0.0
            if not (jumping <= JUMP_SHARE * every < np.inf):
                return True
    return False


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
