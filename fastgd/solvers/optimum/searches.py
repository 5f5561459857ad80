"""How far to go along a step. Each search returns the point reached, and its share of the step."""

from typing import NamedTuple

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Point
from fastgd.solvers.optimum.track import Evaluating

_SUFFICIENT = 0.05  # of the fall that the slope promises


class _End(NamedTuple):
    """One end of a bracket round the lowest point."""

    t: float
    value: float
    slope: float


def within(x: float, low: float, high: float) -> float:
    """``np.clip`` for one number."""
    return min(max(x, low), high)


def steepest(point: Point, l1: float) -> Floats:
    """The shortest subgradient, which is zero for a coefficient that should stay at zero."""
    g, w = point.gradient.copy(), point.theta[:-1]
    g[:-1] += np.where(w == 0, -np.clip(g[:-1], -l1, l1), l1 * np.sign(w))
    return g


def exact_search(point: Point, step: Floats) -> Evaluating[tuple[Point, float]]:
    """Along a line the squared error is a parabola, so one evaluation gives its lowest point."""
    trial = yield point.theta + step
    start, end = float(point.gradient @ step), float(trial.gradient @ step)
    if not end > start:
        return point, 0.0
    t = start / (start - end)
    value = point.value + 0.5 * t * start if t < 0.5 else trial.value + 0.5 * (t - 1) * end
    gradient = trial.gradient + (t - 1) * (trial.gradient - point.gradient)
    pull = max(0.0, min(point.pull, trial.pull))
    return Point(point.theta + t * step, max(value, 0.0), gradient, pull), t


def wolfe_search(
    point: Point, step: Floats, l1: float, slack: float
) -> Evaluating[tuple[Point, float]]:
    """Find a point that is lower and flatter. With an L1 penalty, go no further than the step."""

    def slope(at: Point, side: float) -> float:
        w, move = at.theta[:-1], step[:-1]
        corner = l1 * np.where(w == 0, side * np.abs(move), np.sign(w) * move).sum() if l1 else 0.0
        return float(at.gradient.dot(step) + corner)

    first = slope(point, 1.0)
    low, high, best, t = _End(0.0, point.value, first), None, point, 1.0
    for _ in range(30 if first < 0 else 0):
        trial = yield point.theta + t * step
        now = slope(trial, -1.0)
        lower = trial.value <= point.value + _SUFFICIENT * t * first + slack
        if now > 0 and not (lower and now < -first):
            high = _End(t, trial.value, now)
        elif now >= 0.7 * first or (l1 and t == 1.0):
            return trial, t
        else:
            low, best = _End(t, trial.value, now), trial
        if high is None:
            t /= max(0.1, 1.0 - now / first)
        else:
            t = _between(low, high, slack)
    return best, low.t


def _between(low: _End, high: _End, slack: float) -> float:
    """The lowest point of a parabola joined to a straight line: the shape of all these losses."""
    width, rise, meet = high.t - low.t, high.slope - low.slope, 0.5
    if -low.slope * width > 10 * slack:  # the values differ by more than their rounding
        meet = within((high.slope - (high.value - low.value) / width) / rise, 1e-4, 1 - 1e-4)
    begin, end = max(0.0, 2 * meet - 1), min(1.0, 2 * meet)
    return low.t + width * within(begin - (end - begin) * low.slope / rise, 1e-4, 0.99)


def orthant_search(
    point: Point, step: Floats, l1: float, slack: float
) -> Evaluating[tuple[Point, float]]:
    """Backtrack, stopping at zero any coefficient that would change its sign."""
    g, t = steepest(point, l1), 1.0
    for _ in range(30):
        theta = point.theta + t * step
        theta[:-1][theta[:-1] * point.theta[:-1] < 0] = 0.0
        trial = yield theta
        promised, rise = float(g @ (theta - point.theta)), trial.value - point.value
        if rise <= 1e-4 * min(promised, 0.0) + slack:
            return trial, t
        t *= within(0.5 * promised / (promised - rise), 0.05, 0.5)
    return point, 0.0
