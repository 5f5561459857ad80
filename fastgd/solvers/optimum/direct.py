"""The squared error from moments alone: one Newton step or one exact lasso, with no pass."""

import math

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import Factorization, squares_about_origin
from fastgd.solvers.optimum.target import Estimate, Request, Target

# The terms' parts of a prediction, over the size of y. More comes of columns that nearly agree.
_MAX_CANCELLATION = 100.0


def best_constants(moments: Moments, coordinates: Coordinates) -> Floats:
    """Each target's theta with no slope, and with its mean as the intercept if there is one."""
    means = moments.mean[moments.width :]
    thetas = np.zeros((len(means), moments.width + 1))
    thetas[:, -1] = means * coordinates.fit_intercept
    return thetas


def _points(targets: list[Target], thetas: Floats, matrix: Preconditioner) -> list[Point]:
    """Each target's point, with the errors that the moments' rounding gives it."""
    moments, coordinates = matrix.moments, matrix.hessian.coordinates
    d = moments.width
    means = moments.gradient(coordinates.center, thetas)
    squares = squares_about_origin(moments, coordinates)
    entry_error = matrix.hessian.entry_error(moments.n_rows)
    # The value is a sum of products of the terms and y, which may nearly cancel.
    uncancelled = ((thetas[:, :d] * np.sqrt(squares[:d])) ** 2).sum(axis=1) + squares[d:]
    points = []
    for target, theta, sums, size in zip(targets, thetas, means, uncancelled.tolist(), strict=True):
        point = target.point_from(Request(theta, SQUARED), sums)
        error = 2 * entry_error * math.sqrt(size)  # the origin is seldom over two spreads away
        points.append(point._replace(gradient_error=error, value_error=error * math.sqrt(size)))
    return points


def _minimize(targets: list[Target], matrix: Preconditioner) -> list[Point]:
    """Each target's least-squares solution on the rows that the preconditioner's moments are of."""
    moments, coordinates = matrix.moments, matrix.hessian.coordinates
    if targets[0].penalty.is_smooth:
        # From the best constant, the step is the shortest of the solutions.
        thetas = best_constants(moments, coordinates)
        gradients = moments.gradient(coordinates.center, thetas)[:, : moments.width + 1]
        thetas -= matrix.solve(gradients * coordinates.free)
        return _points(targets, thetas, matrix)
    thetas = np.array([target.estimate.theta for target in targets])
    # A warm start helps to find the zeros, but leaves its own rounding in the first step.
    for _ in range(2 if np.count_nonzero(thetas[:, :-1]) else 1):
        points = _points(targets, thetas, matrix)
        for target, point, theta in zip(targets, points, thetas, strict=True):
            method = ProximalNewton(target, point, matrix)
            method.propose()
            theta[:] = method.next_iterate
    return _points(targets, thetas, matrix)


def move_to_minimum(targets: list[Target], ladder: Ladder) -> list[Point]:
    """Make the least-squares solution on the ladder's first matrix each target's estimate."""
    is_objective = targets[0].loss.is_quadratic and ladder.plan.start == "moments"

    def move(matrix: Preconditioner) -> list[Point]:
        points = _minimize(targets, matrix)
        for target, point in zip(targets, points, strict=True):
            target.estimate = Estimate(point.theta, point.value if is_objective else math.nan)
        return points

    first = ladder.first
    assert isinstance(first, Factorization)
    if targets[0].penalty.is_smooth and first.factor.dropped.size and ladder.hessian.can_read:
        move(first)  # in case the passes run out while the dropped terms are measured
    return move(ladder.first_rung.least_squares())


def _is_cancelling(point: Point, target: Target) -> bool:
    """Whether the gradient's rounding could hide a slope along a direction taken as null."""
    moments = target.coordinates.moments
    size = math.sqrt(moments.variance[moments.width + target.index])
    size += abs(moments.mean[moments.width + target.index]) * (not target.coordinates.fit_intercept)
    return point.value_error > _MAX_CANCELLATION * size * point.gradient_error


def bound_gaps(targets: list[Target], points: list[Point], ladder: Ladder) -> bool:
    """Bound the gaps of ``move_to_minimum``. Return whether the rows need no further look."""
    hessian, matrix = ladder.hessian, ladder.first_rung.least_squares()
    is_finished = True
    for target, point in zip(targets, points, strict=True):
        if not hessian.can_read:
            target.tolerance.least_rounding = math.sqrt(point.value_error)
        elif point.value_is_inexact:
            is_finished = False
            continue
        allowed = target.allowed_at(point)
        gap = stopping.decrement_bound(point, target.penalty, matrix)[0]
        if not gap.is_proved and _is_cancelling(point, target):
            gap = stopping.NO_BOUND
        if gap.size > allowed:
            gap = min(
                gap, stopping.bound_without_matrix(point, target.penalty, hessian.coordinates)
            )
        target.accept(point, gap)
        is_finished &= gap.size <= allowed
    return is_finished
