"""Preconditioned conjugate gradients, for the squared error with a smooth penalty."""

import math

import numpy as np

from fastgd.kernels.machine.arrays import EPS, Floats
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.target import Evaluating, Target

_LEAST_SHRINK = 0.5  # of the trial step, from one step to the next


class ConjugateGradients(Method):
    """The Hestenes-Stiefel form: p = -z + (y . z) / (y . s) * s, with z = M^-1 g.

    s is the last step, and y the change of gradient over it. Along a line the objective is a
    parabola, so one evaluation gives the lowest point and its gradient.
    """

    _last: tuple[Floats, Floats] | None = None  # s and y
    _direction: Floats

    def propose(self) -> float:
        """Choose the next conjugate direction."""
        gradient = self.point.gradient
        newton = -self.preconditioner.solve(gradient)
        self._direction = newton
        if self._last is not None:
            s, y = self._last
            self._direction = newton - y.dot(newton) / y.dot(s) * s
        return max(0.0, -0.5 * float(gradient.dot(newton)))

    def step(self) -> Evaluating[float]:
        """Go to the lowest point of the line."""
        point, step = self.point, self.scale * self._direction
        trial = yield from self.target.evaluate(point.theta + step, point.shape)
        change = trial.gradient - point.gradient
        curvature = float(change.dot(step))
        share = -float(point.gradient.dot(step)) / curvature if curvature > 0 else 0.0
        if not share > 0:
            self._last = None
            return 0.0
        self.point = _interpolated(self.target, point, trial, step, share)
        self._last = step, change
        # The next trial should land near the lowest point. One that falls far short is worse than
        # one that overshoots, since extrapolation multiplies the errors of the gradients.
        self.scale *= max(share, _LEAST_SHRINK)
        return share


def _interpolated(target: Target, start: Point, trial: Point, step: Floats, share: float) -> Point:
    """The lowest point of the line through two points, which lies at this share of the step."""
    nearer, distance = (start, share) if share < 0.5 else (trial, share - 1)
    theta = start.theta + share * step
    value = max(0.0, nearer.value + 0.5 * distance * float(nearer.gradient.dot(step)))
    penalty = target.penalty.value(theta[:-1])
    # Interpolation carries over the errors of both ends, and extrapolation multiplies them.
    error = math.hypot((1 - share) * start.gradient_error, share * trial.gradient_error)
    residual_error = target.coordinates.residual_error(theta)
    moved = abs(distance) * float(np.abs(step).dot(target.coordinates.sizes))
    rounding = residual_error * nearer.derivative_size + error * moved
    return start._replace(
        theta=theta,
        value=value,
        penalty=penalty,
        gradient=trial.gradient + (share - 1) * (trial.gradient - start.gradient),
        derivative_size=math.sqrt(2 * max(0.0, value - penalty)),
        gradient_error=error,
        residual_error=residual_error,
        value_error=nearer.value_error + EPS * nearer.value + rounding,
    )
