"""Ridge with fewer rows than terms, by conjugate gradients on its dual.

With A the centred rows and b the centred target, each times the root of its share of the weight::

    (A A' + l2) a = b,  w = A' a

The preconditioner is that matrix for A rounded to 16 bits. Unlike descent on w, this is as quick
for any l2. The duality gap is half the squared residual of the system.
"""

import math

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from fastgd.data.sketch import sketch
from fastgd.kernels.fixed_point import ROUNDING_VARIANCE
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.sketched import GramFactor
from fastgd.solvers.optimum.target import Estimate, Target

_MAX_STEPS = 30  # of two passes each; more are needed only if 16 bits cannot tell the rows apart
_AIM = 0.1  # share of the allowed gap, since the objective is only estimated beforehand


def fit(targets: list[Target], hessian: Hessian) -> None:
    """Give each target the solution of the dual as its estimate, with the gap."""
    dual = _Dual(hessian)
    for target in targets:
        target.estimate = dual.solve(target)


class _Dual:
    def __init__(self, hessian: Hessian) -> None:
        table, coordinates = hessian.source.collect(), hessian.coordinates
        self.hessian = hessian
        self.table = table if table.counted is None else table.subset(table.counted)
        self.untargeted = self.table.without_targets()
        weights = self.table.row_weights if table.weights.size else np.ones(table.n_rows)
        self.roots = np.sqrt(weights / coordinates.weight)
        hessian.before_pass()
        gains = coordinates.free[:-1] / math.sqrt(coordinates.weight)
        rounded = sketch(self.table, 1.0, coordinates.center, gains, hessian.n_jobs)
        shift = hessian.ridge + ROUNDING_VARIANCE * rounded.squared_lengths
        self.factor = GramFactor(rounded, shift)

    def _theta(self, a: Floats, intercept: float = 0.0) -> Floats:
        """A' a, in one pass."""
        self.hessian.before_pass()
        coordinates = self.hessian.coordinates
        sums = self.table.row_sum(coordinates.center, self.roots * a)
        return with_intercept(sums[:-1], intercept) * coordinates.free

    def _predictions(self, theta: Floats) -> Floats:
        """A w, and the intercept's part, in one pass."""
        self.hessian.before_pass()
        center = self.hessian.coordinates.center
        return self.roots * self.untargeted.residuals(center, theta[None])[:, 0]

    def _centered(self, a: Floats) -> Floats:
        """The part of a that is orthogonal to the intercept's column, as the dual requires."""
        return a - self.roots * self.roots.dot(a) * self.hessian.coordinates.fit_intercept

    def solve(self, target: Target) -> Estimate:
        coordinates, l2 = target.coordinates, target.penalty.l2
        moments, table = coordinates.moments, self.table.for_target(target.index)
        level = float(moments.mean[moments.width + target.index]) * coordinates.fit_intercept
        constant = with_intercept(np.zeros(moments.width), level)
        y = -table.residuals(coordinates.center, 0.0 * constant[None])[:, 0]
        b = self.roots * (y - level)

        def times(a: Floats) -> Floats:
            return self._predictions(self._theta(a)) + l2 * a

        def precondition(residual: Floats) -> Floats:
            return self._centered(self.factor.solve(self._centered(residual)))

        b_centered, shape = self._centered(b), (len(b), len(b))
        objective = 0.5 * l2 * b_centered.dot(precondition(b))
        a, _ = cg(
            LinearOperator(shape, times, dtype=float),
            b_centered,
            rtol=0.0,
            atol=math.sqrt(2 * _AIM * target.allowed_gap(constant, objective)),
            maxiter=_MAX_STEPS,
            M=LinearOperator(shape, precondition, dtype=float),
        )

        w = self._theta(a)
        residuals = self._predictions(w) - b
        theta = w + constant
        value = 0.5 * residuals.dot(residuals) + target.penalty.value(w[:-1])
        unsolved = residuals + l2 * a
        gap = stopping.widened(
            0.5 * unsolved.dot(unsolved), 0.5 * coordinates.residual_error(theta) ** 2
        )
        # w is A' a only to within the rounding of its sums.
        rounding = coordinates.summation_error * np.linalg.norm(a) * coordinates.sizes[:-1]
        return Estimate(theta, float(value), stopping.Gap(gap + target.penalty.value(rounding)))
