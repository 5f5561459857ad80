"""When a fit has converged: the gap that is allowed, and the bounds on the gap that there is.

The gap is the objective's excess over its minimum. Each bound here is the objective less the value
of a feasible point of the dual problem, with the rounding of the gradient and the residuals added.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastgd.kernels.losses import SQUARED, LossShape
from fastgd.kernels.machine.arrays import EPS, Floats, Indices
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky
from fastgd.solvers.penalty import Penalty

# A perfect fit has no value for ``tol`` to be a share of. Its residuals may be this many times
# their rounding error, which leaves room for that error in the bound as well as in the fit.
_ROUNDING_ALLOWANCE = 32.0
# Huge coefficients that cancel have a large rounding error, which must not excuse a poor fit.
# So that allowance never exceeds this share of the spread of y, beyond the rounding of y itself.
_MAX_ALLOWANCE = 1e-6
# Outliers in y inflate the objective, and must not loosen ``tol``. So it is relative to no more
# than this many times the loss of a residual of the median size, which normal noise stays lower.
_MAX_INFLATION = 4.0
# Where there is no bound, the preconditioned Hessian is taken to have no eigenvalue below this.
ASSUMED_EIGENVALUE = 1e-12
_RESOLVED = 0.01  # share of the allowed gap that the rounding of one gradient may cost
_MAX_UNRESOLVED = 64  # terms, whose matrix is then still cheap


class Gap(NamedTuple):
    """How far the objective may be above its minimum."""

    size: float
    is_proved: bool = True


NO_BOUND = Gap(math.inf)


@dataclass
class Tolerance:
    """What ``tol`` allows for one target."""

    tol: float
    largest_rounding: float = math.inf  # of a residual, that counts as a perfect fit
    typical_residual: float = math.inf  # a robust size, once it has been measured
    least_rounding: float = 0.0  # what moments cannot resolve, if the rows cannot be read again

    @classmethod
    def for_target(cls, tol: float, coordinates: Coordinates, target: int) -> "Tolerance":
        """From the mean and spread of that target."""
        moments = coordinates.moments
        y = moments.width + target
        level = float(moments.origin[y] + moments.offset[y])
        spread = math.sqrt(moments.variance[y])
        tolerance = cls(tol)
        tolerance.limit_rounding(spread, level)
        return tolerance

    def limit_rounding(self, spread: float, level: float) -> None:
        """Lower ``largest_rounding`` to what a target of this spread and level calls for."""
        limit = _MAX_ALLOWANCE * spread + _ROUNDING_ALLOWANCE * EPS * abs(level)
        self.largest_rounding = min(self.largest_rounding, limit)

    def scale(self, value: float, penalty: float, shape: LossShape) -> float:
        """What ``tol`` is a share of: the value, but not as outliers inflate it."""
        return min(value, penalty + _MAX_INFLATION * shape.upper_bound(self.typical_residual))

    def allowed(
        self, value: float, penalty: float, residual_error: float, shape: LossShape
    ) -> float:
        """The largest gap that counts as convergence."""
        rounding = max(_ROUNDING_ALLOWANCE * residual_error, self.least_rounding)
        rounding = min(rounding, self.largest_rounding)
        return self.tol * self.scale(value, penalty, shape) + shape.upper_bound(rounding)


def widened(gap: float, other: float) -> float:
    """What two errors may cost together, if alone they cost these. Costs grow as squares."""
    return (math.sqrt(abs(gap)) + math.sqrt(other)) ** 2


def value_bound(point: Point, value: float, shape: LossShape) -> float:
    """The gap is at most the value itself, since no objective is negative."""
    error = point.residual_error
    return value + point.value_error + shape.upper_bound(error) + error * point.derivative_size


def _shrinking_cost(shrink: float, point: Point) -> float:
    """What the rows add to the duality gap when their derivatives shrink by this share."""
    if point.shape is SQUARED:
        return shrink**2 * point.value
    # For a smoothed kink, the loss with the kink is the larger.
    return shrink * (point.value + point.smoothing_gap * point.shape.is_lipschitz)


def _mean_residual_bound(value: float, shape: LossShape) -> float:
    """The largest mean size of residuals whose mean loss is at most ``value``."""
    curved = math.sqrt(2 * value / shape.slope)
    return shape.dead + curved + value / min(shape.high, -shape.low)


def duality_gap(point: Point, scale: float, penalty: Penalty, coordinates: Coordinates) -> float:
    """The bound that a penalty gives without any matrix, for the point's smooth loss.

    The dual point is the rows' own derivatives, shrunk if need be to satisfy |X'u| <= l1. ``scale``
    is the value as ``Tolerance.scale`` caps it, since outliers do not move the intercept.
    """
    if not (penalty and coordinates.is_centered):
        return math.inf
    w = point.theta[:-1]
    loss_gradient = point.gradient[:-1] - penalty.l2 * w
    errors = point.gradient_error * coordinates.sizes[:-1]
    gap = penalty.fenchel_gap(w, loss_gradient, errors) if penalty.l2 else math.inf
    if not penalty.is_smooth:
        shrink = penalty.dual_excess(float((np.abs(loss_gradient) + errors).max()))
        shrunk = penalty.fenchel_gap(w, (1 - shrink) * loss_gradient, errors)
        gap = min(gap, shrunk + _shrinking_cost(shrink, point))
    # The derivatives must also add up to zero. Else the intercept may gain over two residuals.
    intercept_gradient = abs(point.gradient[-1]) + point.gradient_error * coordinates.fit_intercept
    if point.shape is SQUARED:
        gap += 0.5 * intercept_gradient**2
    else:
        gap += 2 * intercept_gradient * _mean_residual_bound(scale, point.shape)
    return float(_with_residual_rounding(gap, point))


def _with_residual_rounding(gap: float, point: Point) -> float:
    """A bound for residuals as they were computed, widened to hold for the exact ones."""
    mean_curvature = abs(point.curved) * point.shape.slope
    return widened(gap, 0.5 * mean_curvature * point.residual_error**2)


def _decrement(point: Point, gradient: Floats, lower: Preconditioner) -> float:
    size = point.derivative_size + math.sqrt(2 * point.penalty)
    return lower.newton_decrement(gradient, point.gradient_error, size)


def decrement_bound(point: Point, penalty: Penalty, lower: Preconditioner) -> tuple[Gap, float]:
    """The bound from a matrix that lies below the Hessian, and the Newton decrement under it.

    If f(theta + s) >= f(theta) + g . s + s . H s / 2, then the gap is at most g . H^-1 g / 2.
    """
    if penalty.is_smooth:
        decrement = _decrement(point, point.gradient, lower)
        gap, is_proved = 0.5 * decrement**2, not lower.is_assumed
    elif isinstance(lower, Cholesky):
        gap, decrement, is_proved = _support_bound(point, penalty, lower)
    else:
        return NO_BOUND, math.inf
    return Gap(_with_residual_rounding(gap, point), is_proved), decrement


def _support_bound(point: Point, penalty: Penalty, lower: Cholesky) -> tuple[float, float, bool]:
    """With an L1 penalty: the decrement on the matrix's non-zero coefficients, with fixed signs.

    The dual point is the derivatives after that Newton step. It satisfies |X'u| <= l1 on those
    coefficients, and is shrunk until it does on the others.
    """
    coordinates = lower.hessian.coordinates
    w, spread = point.theta[:-1], coordinates.spread[:-1]
    subgradient = penalty.least_subgradient(point.theta, point.gradient)
    support = lower.terms[w[lower.terms] != 0]
    on_support = lower.on_terms(support).completed
    decrement = _decrement(point, subgradient, on_support)
    if decrement == math.inf:
        return math.inf, math.inf, True

    # By Cauchy and Schwarz, the step changes gradient j by at most sqrt(H[j, j]) * decrement.
    root = math.sqrt(point.shape.slope)
    errors = point.gradient_error * coordinates.sizes[:-1]
    changes = errors + root * decrement * spread
    gradients = np.abs(point.gradient[:-1]) + changes
    # Where the matrix has the term, the change can be computed but for the errors of the solve.
    step = on_support.solve_below(subgradient)[lower.terms]
    after = np.abs(lower.reduce(point.gradient) - lower.matrix @ step)
    solve_error = point.gradient_error * on_support.amplification + on_support.error * decrement
    after += (errors + root * solve_error * spread)[lower.terms]
    gradients[lower.terms] = np.minimum(gradients[lower.terms], after)
    gradients[support] = 0.0
    # Non-zero coefficients outside the matrix add their own terms of the penalty's Fenchel gap.
    violations = np.abs(subgradient[:-1]) + changes
    violations[support] = 0.0

    shrink = penalty.dual_excess(float(gradients.max()))
    gap = widened(0.5 * decrement**2, _shrinking_cost(shrink, point))
    gap += shrink * point.penalty + float(violations.dot(np.abs(w)))
    return gap, decrement, not on_support.is_assumed


def unresolved_terms(
    point: Point, penalty: Penalty, coordinates: Coordinates, room: float
) -> Indices:
    """The non-zero coefficients whose gradient's rounding alone would spoil ``duality_gap``.

    They belong to columns of large numbers, such as times, and need ``decrement_bound``.
    """
    rounding = point.gradient_error + point.residual_error * point.shape.slope * point.curved
    shrink = rounding * coordinates.sizes[:-1] / penalty.l1
    is_unresolved = (point.theta[:-1] != 0) & (shrink * point.value > _RESOLVED * room)
    largest = np.argsort(-shrink * is_unresolved)[:_MAX_UNRESOLVED]
    return np.sort(largest[is_unresolved[largest]])


def with_smoothing_gap(gap: float, decrement: float, point: Point) -> float:
    """From a bound for a smoothed loss to one for the loss with its kink.

    The dual point is the same. Moving it by the Newton step changes the smoothing gap by at most
    the decrement times the size of the curved rows' residuals.
    """
    shape = point.shape
    size = max(shape.high, -shape.low) * math.sqrt(max(point.curved, 0.0) / shape.slope)
    return point.smoothing_gap + gap + decrement * size


def bound_without_matrix(point: Point, penalty: Penalty, coordinates: Coordinates) -> Gap:
    """For the squared error, the better of ``value_bound`` and ``duality_gap``."""
    by_value = value_bound(point, point.value, SQUARED)
    return Gap(min(by_value, duality_gap(point, point.value, penalty, coordinates)))


def estimated_gap(point: Point, scale: float, preconditioner: Preconditioner) -> float:
    """For a problem without a penalty and with too many terms for a matrix, which has no bound.

    The loss's curvature is taken to be its IRLS weight, which unlike its second derivative is not
    confined to a few rows. For the squared error both are 1.
    """
    decrease = 0.5 * float(point.gradient.dot(preconditioner.solve(point.gradient)))
    curvature = point.derivative_size**2 / (2 * scale) if scale else math.inf
    relative = min(curvature, point.shape.slope) / preconditioner.curvature
    return abs(decrease) / (relative * ASSUMED_EIGENVALUE) if relative else math.inf
