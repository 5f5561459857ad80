"""One target's part of a fit: its best answer so far, and how it asks for gradients.

A descent is a generator that yields a ``Request`` and is sent the mean sums at that point. Several
targets, each at its own stage, can then share every pass over the rows.
"""

import math
from collections.abc import Generator
from typing import NamedTuple, TypeVar

from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.stopping import NO_BOUND, Gap, Tolerance


class Request(NamedTuple):
    """Where the next pass is to take a gradient, and of which loss."""

    theta: Floats
    shape: LossShape


T = TypeVar("T")
Evaluating = Generator[Request, Floats, T]


class Estimate(NamedTuple):
    """A model for one target, and what is known of it."""

    theta: Floats
    value: float = math.nan  # NaN if the objective that was asked for is not known at theta
    gap: Gap = NO_BOUND
    value_is_inexact: bool = False  # as ``Point.value_is_inexact``


class Target:
    """``estimate`` is valid at every moment, since the passes can run out at any."""

    def __init__(
        self, index: int, objective: Objective, coordinates: Coordinates, tol: float, theta: Floats
    ) -> None:
        self.index = index
        self.objective = objective
        self.loss = objective.loss
        self.penalty = objective.penalty
        self.coordinates = coordinates
        self.tolerance = Tolerance.for_target(tol, coordinates, index)
        self.estimate = Estimate(theta)
        # Until the residuals' scale is known, an automatic epsilon goes by the spread of y.
        spread = math.sqrt(coordinates.moments.variance[coordinates.moments.width + index])
        self.epsilon = self.loss.epsilon_for(spread or 1.0)
        self.shape = self.loss.shape(self.epsilon)  # of the loss that was asked for

    def set_epsilon(self, epsilon: float) -> None:
        """Fix the loss. That outdates all but the theta of the estimate."""
        self.epsilon = epsilon
        self.shape = self.loss.shape(epsilon)
        self.estimate = Estimate(self.estimate.theta)

    def evaluate(self, theta: Floats, shape: LossShape) -> Evaluating[Point]:
        """The point at theta, from one pass."""
        request = Request(theta, shape)
        return self.point_from(request, (yield request))

    def point_from(self, request: Request, means: Floats) -> Point:
        """The point that these mean sums describe."""
        return Point.from_means(*request, means, self.penalty, self.coordinates)

    def is_measured_by(self, shape: LossShape) -> bool:
        """Whether a pass with this shape gives the objective that was asked for."""
        if self.shape.has_kink:
            return shape._replace(slope=self.shape.slope) == self.shape
        return shape == self.shape

    def value_at(self, point: Point) -> float:
        """The objective that was asked for, or NaN if the point was evaluated for another."""
        if point.shape == self.shape:
            return point.value
        return point.kinked_value if self.is_measured_by(point.shape) else math.nan

    def accept(self, point: Point, gap: Gap = NO_BOUND) -> None:
        """Make this point the estimate."""
        self.estimate = Estimate(point.theta, self.value_at(point), gap, point.value_is_inexact)

    def allowed_gap(self, theta: Floats, value: float) -> float:
        """The largest gap that counts as convergence, at a theta with this value."""
        error = self.coordinates.residual_error(theta)
        return self.tolerance.allowed(value, self.penalty.value(theta[:-1]), error, self.shape)

    def scale_at(self, point: Point) -> float:
        """What ``tol`` is a share of at this point."""
        return self.tolerance.scale(self.value_at(point), point.penalty, self.shape)

    def allowed_at(self, point: Point) -> float:
        """``allowed_gap`` at a point, whose parts are known."""
        value = self.value_at(point)
        return self.tolerance.allowed(value, point.penalty, point.residual_error, self.shape)

    @property
    def has_converged(self) -> bool:
        """Whether the estimate is within the tolerance."""
        theta, value, gap, _ = self.estimate
        return gap.size <= self.allowed_gap(theta, value)
