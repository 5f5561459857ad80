"""Preconditioned, accelerated descent for one target.

The acceleration is limited-memory BFGS on top of the preconditioner. For the squared error the
line search is exact and costs no pass, and the method is then conjugate gradients.

Everything here is a generator that yields a theta and is sent the ``Point`` there. That lets
several targets, each at its own stage, share every pass over the data.
"""

from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fastgd.kernels.arrays import Floats
from fastgd.kernels.losses import SQUARED, Loss, is_squared
from fastgd.solvers.metrics import Metric
from fastgd.solvers.objective import Point

T = TypeVar("T")
Evaluating = Generator[Floats, Point, T]
Memory = deque[tuple[Floats, Floats]]  # recent changes of theta and of the gradient
_SUFFICIENT = 0.05  # of the fall that the slope promises


@dataclass
class Track:
    """One target's progress. It is valid at every moment, since passes can run out at any."""

    target: int
    theta: Floats
    spread: Floats  # the typical size of each centred term, and 1 for the intercept
    loss: Loss = SQUARED
    point: Point | None = None  # at theta, for this loss
    value: float = np.nan
    gap: float = np.inf  # how far the value may be above its minimum
    epsilon: float | None = None
    scale: float = np.nan  # the root mean square of the residuals at the start, if it is known
    final: bool = False  # whether the loss is the one asked for, or its smoothing
    smoothed: bool = False  # whether the loss stands in for one with a corner
    ceiling: float = np.inf  # a generous loss for a typical row
    reach: float = 1.0  # how much longer steps have to be than the preconditioner says
    damping: float = 0.01
    memory: Memory = field(default_factory=lambda: deque(maxlen=8))

    @property
    def noise(self) -> float:
        """The rounding error of a residual."""
        return 4e-15 * float(np.abs(self.theta) @ self.spread)

    @property
    def yardstick(self) -> float:
        """What tolerances are relative to: the value, but not as wild targets inflate it."""
        return min(self.value, self.ceiling)

    @property
    def shortfall(self) -> float:
        """How far the value may be above the minimum of the problem as it was asked."""
        if not (self.final or self.loss is SQUARED):
            return np.inf
        return min(
            self.gap + (self.point.unmatched if self.smoothed and self.point else 0.0), self.value
        )

    @property
    def curvature(self) -> float:
        """The loss's mean second derivative; or, if few rows have any, that of reweighting."""
        point = self.point
        assert point is not None
        reweighted = point.pull / (2 * point.value) if point.value > 0 else 0.0
        return max(self.loss.slope * point.curved, reweighted) or self.loss.slope

    def move_to(self, point: Point) -> None:
        """Accept an evaluated point."""
        self.theta, self.point = point.theta, point
        self.value = point.corner if self.smoothed else point.value

    def use(self, loss: Loss) -> None:
        """Change the loss, which outdates the point."""
        if loss != self.loss:
            self.loss, self.point = loss, None
            self.memory.clear()


def _two_loop(
    g: Floats, memory: list[tuple[Floats, Floats]], solve: Callable[[Floats], Floats]
) -> Floats:
    """The L-BFGS step (Nocedal and Wright, algorithm 7.4)."""
    usable = [(s, y, sy) for s, y in memory if (sy := s @ y) > 0]
    step, shares = -g, []
    for s, y, sy in reversed(usable):
        shares.append(s @ step / sy)
        step -= shares[-1] * y
    step = solve(step)
    for s, y, sy in usable:
        step += (shares.pop() - y @ step / sy) * s
    return step


def _steepest(point: Point, l1: float) -> Floats:
    """The shortest subgradient, which is zero for a coefficient that should stay at zero."""
    g, w = point.gradient.copy(), point.theta[:-1]
    g[:-1] += np.where(w == 0, -np.clip(g[:-1], -l1, l1), l1 * np.sign(w))
    return g


def _propose(track: Track, point: Point, metric: Metric) -> tuple[Floats, float]:
    """A step, and the fall in value that the preconditioner alone would promise."""
    l1, reach = metric.objective.l1, track.reach
    if l1 and metric.diagonal:  # orthant-wise steps on the free coefficients (Andrew and Gao, 2007)
        g = _steepest(point, l1)
        free = np.flatnonzero((g != 0) | (point.theta != 0))
        g, inverse, step = g[free], metric.inverse_diagonal[free], np.zeros_like(g)
        memory = [(s[free], y[free]) for s, y in track.memory]
        step[free] = _two_loop(g, memory, lambda v: reach * inverse * v)
        step[free[(point.theta[free] == 0) & (step[free] * g > 0)]] = 0.0
        return step, 0.5 * float(g @ (inverse * g))
    if l1:
        step, fall = metric.newton(point, reach)
        return step, fall / min(reach, 1.0)
    step, fall = metric.newton(point)
    if not track.memory:
        return reach * step, fall
    if is_squared(track.loss):  # after an exact search, the two loops come to this
        s, y = track.memory[-1]
        return reach * (step - (y @ step) / (s @ y) * s), fall
    return _two_loop(point.gradient, list(track.memory), lambda v: reach * metric.solve(v)), fall


def _exact_search(point: Point, step: Floats) -> Evaluating[tuple[Point, float]]:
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


def _wolfe_search(
    point: Point, step: Floats, l1: float, slack: float
) -> Evaluating[tuple[Point, float]]:
    """Find a point that is lower and flatter. With an L1 penalty, go no further than the step."""

    def slope(at: Point, side: float) -> float:
        w, move = at.theta[:-1], step[:-1]
        corner = l1 * np.where(w == 0, side * np.abs(move), np.sign(w) * move).sum() if l1 else 0.0
        return float(at.gradient @ step + corner)

    first = slope(point, 1.0)
    low, best, t = (0.0, point.value, first), point, 1.0
    high: tuple[float, float, float] | None = None
    for _ in range(30 if first < 0 else 0):
        trial = yield point.theta + t * step
        now = slope(trial, -1.0)
        lower = trial.value <= point.value + _SUFFICIENT * t * first + slack
        if now > 0 and not (lower and now < -first):
            high = t, trial.value, now
        elif now >= 0.7 * first or (l1 and t == 1.0):
            return trial, t
        else:
            low, best = (t, trial.value, now), trial
        if high is None:
            t *= min(10.0, first / min(first - now, 0.1 * first))
            continue
        # Fit a parabola joined to a straight line, which is the shape of all these losses.
        width, rise = high[0] - low[0], high[2] - low[2]
        meet = np.clip((high[2] - (high[1] - low[1]) / width) / rise, 1e-4, 1 - 1e-4)
        meet = meet if -low[2] * width > 10 * slack else 0.5
        begin, end = max(0.0, 2 * meet - 1), min(1.0, 2 * meet)
        t = low[0] + width * float(np.clip(begin - (end - begin) * low[2] / rise, 1e-4, 0.99))
    return best, low[0]


def _orthant_search(
    point: Point, step: Floats, l1: float, slack: float
) -> Evaluating[tuple[Point, float]]:
    """Backtrack, stopping at zero any coefficient that would change its sign."""
    g, t = _steepest(point, l1), 1.0
    for _ in range(30):
        theta = point.theta + t * step
        theta[:-1][theta[:-1] * point.theta[:-1] < 0] = 0.0
        trial = yield theta
        promised, rise = float(g @ (theta - point.theta)), trial.value - point.value
        if rise <= 1e-4 * min(promised, 0.0) + slack:
            return trial, t
        t *= float(np.clip(0.5 * promised / (promised - rise), 0.05, 0.5))
    return point, 0.0


def _bound(track: Track, point: Point, metric: Metric, fall: float, iteration: int) -> float:
    """How far the value may be above its minimum, given the fall that the model promises."""
    objective, squared = metric.objective, is_squared(track.loss)
    if not squared:
        fall *= max(1.0, track.reach, metric.curvature / track.curvature)
        if fall > 0.01 * track.loss.depth:  # the step would leave where the model holds
            return np.inf
    if not metric.diagonal:
        # Moments of some rows are less than those of all, so for the squared error this is sure.
        # Along the edges that corners and an L1 penalty make, a small slope can run a long way.
        caution = 1000.0 if track.smoothed and objective.l1 else 10.0
        return fall / metric.share * (1.1 if squared else caution)
    # A diagonal says nothing of the flattest direction, and two columns that nearly agree hide a
    # large gap behind a tiny gradient. So go on for as long as the line search can see.
    caution = 1e2 if track.smoothed else 1e6 if squared and not objective.l1 else 1e4
    estimate = fall * (caution + iteration**2)
    if objective.l2 and squared:  # the penalty alone curves this much
        g = _steepest(point, objective.l1) if objective.l1 else point.gradient
        return min(estimate, 0.5 * float(g[:-1] @ g[:-1] / objective.l2 + g[-1] ** 2))
    return estimate


def _finish(track: Track, point: Point, metric: Metric, step: Floats) -> None:
    """Take a last step without a pass, where it is sure to help or it settles the zeros."""
    if metric.diagonal:
        return
    if is_squared(track.loss) and metric.share == 1.0:
        track.theta = point.theta + metric.newton(point)[0]
    elif metric.objective.l1 and np.any((point.theta + step == 0) != (point.theta == 0)):
        track.theta = point.theta + step


def descend(
    track: Track,
    metric: Metric,
    tol: float,
    *,
    patience: float = np.inf,
    revise: Callable[[Point, float], Metric | None] | None = None,
) -> Evaluating[bool]:
    """Descend until the gap is below ``tol`` times the value, and return whether it got there.

    It gives up after ``patience`` steps, or when the metric turns out not to serve. ``revise`` is
    told each point and promised fall, and may answer with a better metric.
    """
    if track.point is None:
        track.move_to((yield track.theta))
    l1, squared, stalls = metric.objective.l1, is_squared(track.loss), 0.0
    iteration = -1
    while True:
        point, iteration = track.point, iteration + 1
        assert point is not None
        step, fall = _propose(track, point, metric)
        if revise is not None and (better := revise(point, fall)) is not None:
            metric, track.reach = better, 1.0
            track.memory.clear()
            step, fall = _propose(track, point, metric)
        floor = track.loss.at_most(track.noise)
        track.gap = min(_bound(track, point, metric, fall, iteration), point.value)
        if track.gap <= tol * track.yardstick + floor:
            if point.value > floor and metric.is_blind(point):
                track.gap = np.inf
                return False
            if fall < np.inf:
                _finish(track, point, metric, step)
            return True
        if iteration >= patience or stalls > 2:
            return stalls > 2 and track.gap <= tol * point.value
        slack = 1e-15 * point.value + track.noise * np.sqrt(point.pull) / 16  # the value's rounding
        if l1 and metric.diagonal:
            new, t = yield from _orthant_search(point, step, l1, slack)
        elif squared and not l1:
            new, t = yield from _exact_search(point, step)
        else:
            new, t = yield from _wolfe_search(point, step, l1, slack)
        hidden = t > 0 and track.ceiling < 1e-6 * point.value  # behind the rounding of wild targets
        stalls = 0 if new.value < point.value or hidden else stalls + (1 if t == 0 else 0.25)
        track.move_to(new)
        _learn(track, metric, new.theta - point.theta, new.gradient - point.gradient, t)


def _learn(track: Track, metric: Metric, s: Floats, y: Floats, t: float) -> None:
    """Remember a step, and scale the next by the curvature met along it."""
    track.damping = float(np.clip(track.damping * (4.0 if t < 0.5 else 0.25), 1e-6, 1.0))
    sy, l1 = float(s @ y), metric.objective.l1
    if not sy > 0:
        track.memory.clear()
        track.reach = 2 * track.reach if t else 1.0
    elif l1 and not metric.diagonal:
        track.reach *= t * (2.0 if t == 1 and track.reach < 1 else 1.0)
    elif is_squared(track.loss) and not l1:
        track.memory.clear()  # conjugate directions need only the last step
        track.memory.append((s, y))
        track.reach *= t
    else:
        track.memory.append((s, y))
        moved = y * (s != 0) if l1 else y
        track.reach = sy / max(float(moved @ metric.solve(moved)), 1e-300)
