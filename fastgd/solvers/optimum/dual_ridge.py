"""Ridge with fewer rows than terms, by conjugate gradients on its dual.

With A the centred rows and b the centred target, each times the root of its share of the weight::

    (A A' + l2) a = b,  w = A' a

The preconditioner is that matrix for A rounded to 16 bits. Unlike descent on w, this is as quick
for any l2. The duality gap is half the squared residual of the system.
"""

import math

import numpy as np
from scipy.linalg import norm
from scipy.sparse.linalg import LinearOperator, cg

from fastgd.data.sketch import sketch
from fastgd.kernels.fixed_point import ROUNDING_VARIANCE
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.direct import best_constants
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.sketched import GramFactor
from fastgd.solvers.optimum.target import Estimate, Target

_MAX_STEPS = 30  # of two passes each; more are needed only if 16 bits cannot tell the rows apart
_NEAR = 0.01  # share of the objective; a larger gap means that the iteration has failed
_AIM = 0.1  # share of the allowed gap, since the objective is only estimated beforehand


def fit(targets: list[Target], hessian: Hessian) -> None:
    """Give each target the solution of the dual as its estimate, if that has come near."""
    dual = _Dual(hessian)
    for target in targets:
        estimate = dual.solve(target)
        if estimate.gap.size <= max(
            _NEAR * estimate.value, target.allowed_gap(estimate.theta, 0.0)
        ):
            target.estimate = estimate


class _Dual:
    """The system, and its preconditioner. Each product with A or A' is a pass."""

    def __init__(self, hessian: Hessian) -> None:
        self._hessian = hessian
        self._coordinates = coordinates = hessian.coordinates
        self._table = table = hessian.source.collect().counted_only()
        self._untargeted = table.without_targets()
        self._roots = np.sqrt(table.explicit_weights / coordinates.weight)
        hessian.before_pass()
        gains = coordinates.free[:-1] / math.sqrt(coordinates.weight)
        rounded = sketch(table, 1.0, coordinates.center, gains)
        shift = hessian.ridge + ROUNDING_VARIANCE * rounded.squared_lengths
        self._factor = GramFactor(rounded, shift)

    def _coefficients(self, a: Floats) -> Floats:
        """A' a, as a theta with no intercept."""
        self._hessian.before_pass()
        sums = self._table.row_sum(self._coordinates.center, self._roots * a)
        return with_intercept(sums[:-1], 0.0) * self._coordinates.free

    def _predictions(self, theta: Floats) -> Floats:
        """A w."""
        self._hessian.before_pass()
        return self._roots * self._untargeted.residuals(self._coordinates.center, theta[None])[:, 0]

    def _times(self, a: Floats) -> Floats:
        return self._predictions(self._coefficients(a)) + self._hessian.ridge * a

    def _centered(self, a: Floats) -> Floats:
        """The part of a that is orthogonal to the intercept's column, as the dual requires."""
        return a - self._roots * self._roots.dot(a) * self._coordinates.fit_intercept

    def _precondition(self, residual: Floats) -> Floats:
        return self._centered(self._factor.solve(self._centered(residual)))

    def solve(self, target: Target) -> Estimate:
        """One target's model, objective and duality gap."""
        coordinates, penalty = self._coordinates, target.penalty
        constant = best_constants(coordinates.moments, coordinates)[target.index]
        table = self._table.for_target(target.index)
        y = -table.residuals(coordinates.center, 0.0 * constant[None])[:, 0]
        b = self._roots * (y - constant[-1])

        least_objective = 0.5 * penalty.l2 * b.dot(self._precondition(b))  # nearly
        shape = len(b), len(b)
        a, _ = cg(
            LinearOperator(shape, self._times, dtype=float),
            self._centered(b),
            rtol=0.0,
            atol=math.sqrt(2 * _AIM * target.allowed_gap(constant, least_objective)),
            maxiter=_MAX_STEPS,
            M=LinearOperator(shape, self._precondition, dtype=float),
        )

        slopes = self._coefficients(a)
        theta = slopes + constant
        residuals = self._predictions(slopes) - b
        value = 0.5 * float(residuals.dot(residuals)) + penalty.value(theta[:-1])
        unsolved = residuals + penalty.l2 * a
        residual_error = coordinates.residual_error(theta)
        gap = stopping.widened(0.5 * unsolved.dot(unsolved), 0.5 * residual_error**2)
        # w is A' a only to within the rounding of its sums.
        rounding = coordinates.summation_error * norm(a) * coordinates.sizes[:-1]
        return Estimate(theta, value, stopping.Gap(gap + penalty.value(rounding)))
