"""A line search for the strong Wolfe conditions, on a convex and piecewise quadratic objective.

It goes by slopes more than by values, since one huge target can hide every change in the value.
"""

from typing import NamedTuple

from fastgd.kernels.machine.arrays import EPS, Floats
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.target import Evaluating, Target

MAX_TRIALS = 30
_SUFFICIENT_DECREASE = 0.05  # Armijo's constant
_FLATTER = 0.7  # the share of the first slope that may be left
_MAX_GROWTH = 10.0  # of the step from one trial to the next, until the minimum is bracketed
_INSET = 1e-4, 0.99  # where in a bracket a trial may lie, so that the bracket always shrinks


class _End(NamedTuple):
    """One end of a bracket round the lowest point."""

    share: float  # of the step
    value: float
    slope: float


def within(x: float, low: float, high: float) -> float:
    """``np.clip`` for one number."""
    return min(max(x, low), high)


def value_rounding(point: Point) -> float:
    """How far two measurements of nearly the same value may differ."""
    return 4 * EPS * point.value + point.residual_error * point.derivative_size


def wolfe_search(target: Target, start: Point, step: Floats) -> Evaluating[tuple[Point, float]]:
    """A lower and flatter point, and its share of the step.

    With an L1 penalty it goes no further than the step, whose end has the exact zeros.
    """
    penalty = target.penalty

    def slope_at(point: Point, side: float) -> float:
        return float(point.gradient.dot(step)) + penalty.kink_slope(point.theta, step, side)

    first = slope_at(start, 1.0)
    if not first < 0:
        return start, 0.0
    rounding = value_rounding(start)
    low, high = _End(0.0, start.value, first), None
    best = start
    share = 1.0
    for _ in range(MAX_TRIALS):
        trial = yield from target.evaluate(start.theta + share * step, start.shape)
        slope = slope_at(trial, -1.0)
        is_lower = trial.value <= start.value + _SUFFICIENT_DECREASE * share * first + rounding
        if slope > 0 and not (is_lower and slope < -first):
            high = _End(share, trial.value, slope)
        elif slope >= _FLATTER * first or (share == 1.0 and not penalty.is_smooth):
            return trial, share
        else:
            low = _End(share, trial.value, slope)
            best = trial
        if high is None:
            share /= max(1 / _MAX_GROWTH, 1.0 - slope / first)  # the secant's root
        else:
            share = _between(low, high, rounding)
    return best, low.share


def _between(low: _End, high: _End, rounding: float) -> float:
    """The lowest point of the parabola and straight line that join up to match both ends."""
    length = high.share - low.share
    rise = high.slope - low.slope
    crossing = 0.5  # where the two tangents cross, as a share of the bracket
    if -low.slope * length > 10 * rounding:  # the difference of the values has a digit to trust
        chord = (high.value - low.value) / length
        crossing = within((high.slope - chord) / rise, _INSET[0], 1 - _INSET[0])
    # The parabola is centred on the crossing, and reaches to the nearer end.
    begin, end = max(0.0, 2 * crossing - 1), min(1.0, 2 * crossing)
    return low.share + length * within(begin - (end - begin) * low.slope / rise, *_INSET)
