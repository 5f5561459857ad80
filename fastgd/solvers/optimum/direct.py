"""The squared error from moments alone: one Newton step or one exact lasso, with no pass."""

import math

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import squares_as_met
from fastgd.solvers.optimum.target import Request, Target


def points_from_moments(
    targets: list[Target], thetas: Floats, matrix: Preconditioner
) -> list[Point]:
    """Each target's point, with the errors that the moments' rounding gives it."""
    moments, coordinates = matrix.moments, matrix.hessian.coordinates
    d = moments.width
    means = moments.gradient(coordinates.center, thetas)
    squares = squares_as_met(moments, coordinates)
    entry_error = matrix.hessian.entry_error(moments.n_rows)
    # The value is a sum of products of the terms and y, which may nearly cancel.
    uncancelled = (thetas[:, :d] ** 2).dot(squares[:d]) + squares[d:]
    points = []
    for target, theta, sums, size in zip(targets, thetas, means, uncancelled.tolist(), strict=True):
        point = target.point_from(Request(theta, SQUARED), sums)
        error = 2 * entry_error * math.sqrt(size)  # the origin is seldom over two spreads away
        points.append(point._replace(gradient_error=error, value_error=error * math.sqrt(size)))
    return points


def minimize_moments(targets: list[Target], matrix: Preconditioner) -> list[Point]:
    """Each target's least-squares solution on the rows that the preconditioner's moments are of."""
    moments, coordinates = matrix.moments, matrix.hessian.coordinates
    if targets[0].penalty.is_smooth:
        # From the best constant, the step is the shortest of the solutions.
        thetas = np.zeros((len(targets), moments.width + 1))
        thetas[:, -1] = moments.mean[moments.width :] * coordinates.fit_intercept
        gradients = moments.gradient(coordinates.center, thetas)[:, : moments.width + 1]
        thetas -= matrix.solve(gradients * coordinates.free)
        return points_from_moments(targets, thetas, matrix)
    thetas = np.array([target.estimate.theta for target in targets])
    # A warm start helps to find the zeros, but leaves its own rounding in the first step.
    for _ in range(2 if np.count_nonzero(thetas[:, :-1]) else 1):
        points = points_from_moments(targets, thetas, matrix)
        for target, point, theta in zip(targets, points, thetas, strict=True):
            method = ProximalNewton(target, point, matrix)
            method.propose()
            theta[:] = method.ahead
    return points_from_moments(targets, thetas, matrix)
