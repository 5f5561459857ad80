"""The bookkeeping around stochastic steps, compiled because a stream may bring single rows."""

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.steps.rule import (
    CLOCK,
    INTERCEPT,
    LAG,
    MASS,
    SHRUNK,
    TARGET_MEAN,
    TARGET_VARIANCE,
    TARGET_WEIGHT,
    TOTAL,
    WEIGHTS,
)

# Rows of the running statistics, with a column for each term. The mean is ORIGIN + OFFSET.
# A KURTOSIS of NaN is unknown, and stays so.
ORIGIN, OFFSET, VARIANCE, CENTER, GAIN, COUNTS, KURTOSIS = range(7)
STATISTICS = 7
WEIGHT, ROWS, PRECISION = range(3)  # in COUNTS
# A chunk's statistics have one more row: how far apart each term's values may be and still count
# as one, or -1 for a term that varies within the chunk. PRECISION times the value is added to it.
RESOLUTION = STATISTICS
# A term's outlying values lie at about z ** 2 = its kurtosis. Once that nears the squared length of
# a whole row, their steps are truncated, they count for less than their due, and the fit is biased.
# So a term's gain is lowered until its kurtosis is this share of that length, or a Laplace's 6.
TAIL_SHARE, ORDINARY_KURTOSIS = 0.5, 6.0
# The relative norm of a model is the sum of its squared standardised coefficients, over y's
# variance. A true model of uncorrelated terms has at most 1, whatever rows come.
PLAUSIBLE_NORM = 2.0
SUDDEN_GROWTH = 1.5  # of that norm in one chunk, which is suspect at any size
# Sampling moves the norm by a few times the new rows' share of the weight. Treating that as growth
# would wear down the large, cancelling coefficients that correlated terms need.
SAMPLING_GROWTH = 4.0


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
def set_gains(d: int, intercept: bool, ridge: float, running: Floats, states: Floats) -> float:
    """Set the gain of each term that has one, and return the mean squared length of a scaled row.

    A gain is the inverse of the term's curvature: its mean square, or its tail's, plus ``ridge``.
    """
    length = 1.0 * intercept
    most_kurtosis = max(ORDINARY_KURTOSIS, TAIL_SHARE * (d + 1))
    for j in range(d):
        if running[GAIN, j] > 0.0:
            square = _mean_square(running, j)
            tail = running[VARIANCE, j] * (running[KURTOSIS, j] / most_kurtosis)
            gain = 1.0 / ((tail if tail > square else square) + ridge)
            for state in states:  # the L1 penalty that is due is a multiple of the gain
                state[SHRUNK, j] *= gain / running[GAIN, j]
            running[GAIN, j] = gain
            length += gain * square
    return length


@kernel
def follow(
    d: int,
    chunk: Floats,
    standardize: bool,
    intercept: bool,
    ridge: float,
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
    return set_gains(d, intercept, ridge, running, states) if standardize else raw_length


@inline
def _relative_norm(d: int, centered: bool, running: Floats, state: Floats) -> float:
    """The squared standardised coefficients over y's variance, for the iterate or the average."""
    clock, last, average = state[CLOCK], 0.0, 0.0
    per_mass = 1.0 / clock[MASS] if clock[MASS] > 0.0 else 0.0
    for j in range(d):
        last += (state[WEIGHTS, j] + state[LAG, j]) ** 2 * _mean_square(running, j)
        average += (state[TOTAL, j] * per_mass) ** 2 * _mean_square(running, j)
    size = clock[TARGET_VARIANCE] + (0.0 if centered else clock[TARGET_MEAN] ** 2)
    return float(max(last, average) / max(size, 1e-300))


@inline
def _keep_standardized(
    d: int, old_running: Floats, old: Floats, running: Floats, state: Floats
) -> None:
    """Let no coefficient's standardised size be above what it was."""
    for j in range(d):
        before, after = _mean_square(old_running, j), _mean_square(running, j)
        had_scale = old_running[GAIN, j] > 0.0 and before > 0.0
        factor = np.sqrt(before / after) if had_scale else 1.0
        for row in range(TOTAL + 1):
            if not abs(state[row, j]) <= abs(old[row, j] * factor):
                state[row, j] = old[row, j] * factor


@kernel
def limit_growth(
    d: int,
    weight: float,
    targets: Floats,
    centered: bool,
    old_running: Floats,
    old_states: Floats,
    running: Floats,
    states: Floats,
) -> None:
    """After a change of scale, shrink any model that has grown out of proportion to its target.

    A term that has hardly varied takes a large coefficient from mere noise. When the term does
    vary, its standardised coefficient grows, and y's variance does not. The coefficients are then
    rescaled as in the normalised updates of Ross, Mineiro and Langford (2013).

    ``targets`` has a row of (mean, variance) for each target, over new rows of this ``weight``.
    """
    for k in range(len(states)):
        old, state, clock = old_states[k], states[k], states[k, CLOCK]
        clock[TARGET_WEIGHT] += weight
        share = weight / clock[TARGET_WEIGHT]
        apart = targets[k, 0] - clock[TARGET_MEAN]
        clock[TARGET_MEAN] += share * apart
        variance = _merged_variance(clock[TARGET_VARIANCE], targets[k, 1], apart, share)
        clock[TARGET_VARIANCE] = variance
        if old[CLOCK, TARGET_WEIGHT] == 0.0:  # nothing to compare with
            continue

        before = _relative_norm(d, centered, old_running, old)
        after = _relative_norm(d, centered, running, state)
        ceiling = max(PLAUSIBLE_NORM, before * (1.0 + SAMPLING_GROWTH * share))
        if not after <= min(ceiling, SUDDEN_GROWTH * before):
            _keep_standardized(d, old_running, old, running, state)
            # The intercept is the prediction at the terms' mean, so it follows the mean of y.
            shift = share * apart if centered else 0.0
            state[WEIGHTS, d + INTERCEPT] = old[WEIGHTS, d + INTERCEPT] + shift
            state[LAG, d + INTERCEPT] = old[LAG, d + INTERCEPT]
            state[TOTAL, d + INTERCEPT] = old[TOTAL, d + INTERCEPT] + shift * clock[MASS]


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
