"""Preconditioned, accelerated descent for one target.

The acceleration is limited-memory BFGS on top of the preconditioner. For the squared error the
line search is exact and costs no pass, and the method is then conjugate gradients.
"""

import math
from collections.abc import Callable

import numpy as np

from fastgd.kernels.losses import is_squared
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Point
from fastgd.solvers.optimum.metrics import Metric
from fastgd.solvers.optimum.searches import (
    exact_search,
    orthant_search,
    steepest,
    within,
    wolfe_search,
)
from fastgd.solvers.optimum.track import DAMPING, Evaluating, Track


def _two_loop(
    g: Floats, memory: list[tuple[Floats, Floats]], solve: Callable[[Floats], Floats]
) -> Floats:
    """The L-BFGS step (Nocedal and Wright, algorithm 7.4)."""
    usable = [(s, y, sy) for s, y in memory if (sy := s.dot(y)) > 0]
    step, shares = -g, []
    for s, y, sy in reversed(usable):
        shares.append(s.dot(step) / sy)
        step -= shares[-1] * y
    step = solve(step)
    for s, y, sy in usable:
        step += (shares.pop() - y.dot(step) / sy) * s
    return step


def _propose(track: Track, point: Point, metric: Metric) -> tuple[Floats, float]:
    """A step, and the fall in value that the preconditioner alone would promise."""
    l1, reach = metric.objective.l1, track.reach
    if l1 and metric.diagonal:  # orthant-wise steps on the free coefficients (Andrew and Gao, 2007)
        g = steepest(point, l1)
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
        g = steepest(point, objective.l1) if objective.l1 else point.gradient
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
        noise = track.noise
        floor = track.loss.at_most(noise)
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
        slack = 1e-15 * point.value + noise * math.sqrt(point.pull) / 16  # the value's rounding
        if l1 and metric.diagonal:
            new, t = yield from orthant_search(point, step, l1, slack)
        elif squared and not l1:
            new, t = yield from exact_search(point, step)
        else:
            new, t = yield from wolfe_search(point, step, l1, slack)
        hidden = t > 0 and track.ceiling < 1e-6 * point.value  # behind the rounding of wild targets
        stalls = 0 if new.value < point.value or hidden else stalls + (1 if t == 0 else 0.25)
        # Near corners damping stays high, for as long as that does not make steps timid.
        timid = point.value - new.value > 1.5 * fall
        least = min(track.damping, DAMPING) if track.smoothed and not timid else 1e-6
        track.damping = within(track.damping * (4.0 if t < 0.5 else 0.25), least, 1.0)
        track.move_to(new)
        _learn(track, metric, new.theta - point.theta, new.gradient - point.gradient, t)


def _learn(track: Track, metric: Metric, s: Floats, y: Floats, t: float) -> None:
    """Remember a step, and scale the next by the curvature met along it."""
    sy, l1 = float(s.dot(y)), metric.objective.l1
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
        track.reach = sy / max(float(moved.dot(metric.solve(moved))), 1e-300)
