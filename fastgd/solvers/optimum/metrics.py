"""Preconditioners: approximations H to the Hessian that turn a gradient into a step.

The intercept is eliminated first, which is the same as centring the columns on their mean.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import View
from fastgd.kernels.machine.arrays import Floats
from fastgd.lazy import lazy
from fastgd.solvers.objective import Objective, Point
from fastgd.solvers.optimum.factor import Factor
from fastgd.solvers.optimum.lasso import Lasso


@dataclass
class Metric:
    """H from moments: a whole matrix or a diagonal, of all the terms or of a view of them."""

    moments: Moments
    center: Floats
    objective: Objective
    curvature: float = 1.0  # the loss's mean second derivative
    share: float = 1.0  # of all the weight that the moments saw; the Hessian is at least share * H
    view: View | None = None
    least: Floats | float = 0.0  # as in Factor

    def __post_init__(self) -> None:
        d, view = self.moments.width, self.view
        self.diagonal = self.moments.covariance.ndim == 1
        self.columns = (
            slice(len(self.center)) if view is None or view.columns is None else view.columns
        )
        self.combinations = None if view is None else view.combinations
        center = self.center[self.columns] if self.combinations is None else np.zeros(d)
        self.mean = self.moments.mean_from(center)

    @lazy
    def hessian(self) -> Floats:
        """H for the coefficients, once the intercept has been eliminated."""
        d, l2, free = self.moments.width, self.objective.l2, self.objective.fit_intercept
        if self.diagonal:
            return self.curvature * (self.moments.variance[:d] + (not free) * self.mean**2) + l2
        matrix = self.moments.covariance[:d, :d]
        if not free:
            matrix = matrix + np.outer(self.mean, self.mean)
        if l2 or self.curvature != 1.0:
            matrix = self.curvature * matrix
        if l2 and self.combinations is not None:
            matrix += l2 * (self.combinations.T @ self.combinations)
        elif l2:
            matrix.flat[:: d + 1] += l2
        return matrix

    @lazy
    def factor(self) -> Factor:
        """The factorisation of a whole matrix."""
        return Factor(self.hessian, self.least * self.curvature)

    @lazy
    def lasso(self) -> Lasso:
        """The solver for steps with an L1 penalty."""
        return Lasso(self.hessian)

    @lazy
    def inverse_diagonal(self) -> Floats:
        """1 / H for a diagonal H, with zeros for constant columns, and then for the intercept."""
        diagonal = np.append(self.hessian, self.curvature)
        return np.divide(1.0, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)

    def _reduced(self, gradient: Floats) -> Floats:
        g = gradient[..., self.columns]
        if self.combinations is not None:
            g = g @ self.combinations
        return g - self.mean * gradient[..., -1:]

    def _restored(self, step: Floats, intercept: Any) -> Floats:
        out = np.zeros((*step.shape[:-1], len(self.center) + 1))
        out[..., self.columns] = step if self.combinations is None else step @ self.combinations.T
        if self.objective.fit_intercept:
            out[..., -1] = intercept - step.dot(self.mean)
        return out

    def solve(self, gradient: Floats) -> Floats:
        """H^-1 gradient, for one gradient or a stack."""
        if self.diagonal:  # these are always centred on their own mean
            return gradient * self.inverse_diagonal
        small = gradient.ndim == 1 and len(gradient) <= 32 and self.view is None
        if small and self.factor.smallest > 1e-6:  # so well conditioned that an inverse will do
            return gradient.dot(self._inverse)  # one call, where the Python would outlast a pass
        step = self.factor.solve(self._reduced(gradient))
        return self._restored(step, gradient.T[-1] / self.curvature)

    @lazy
    def _inverse(self) -> Floats:
        return self.solve(np.eye(len(self.center) + 1))

    def newton(self, point: Point, reach: float = 1.0) -> tuple[Floats, float]:
        """The step to the minimum of the model with Hessian H / reach, and the fall it promises."""
        g, l1 = point.gradient, self.objective.l1
        if not l1:
            step = self.solve(g) * -reach
            return step, max(0.0, -0.5 * float(g.dot(step)))
        w, reduced = point.theta[self.columns], self._reduced(g)
        best, certain = self.lasso.solve(w, reach * reduced, reach * l1)
        move = best - w
        fall = 0.5 * reach * g[-1] ** 2 / self.curvature - l1 * (abs(best) - abs(w)).sum()
        fall -= move.dot(reduced + self.hessian @ move / (2 * reach))
        step = self._restored(move, -reach * g[-1] / self.curvature)
        return step, max(0.0, float(fall)) if certain else np.inf

    @property
    def magnitudes(self) -> Floats:
        """The root mean square of each column, on which the rounding of its values depends."""
        d = self.moments.width
        return np.sqrt(self.moments.variance[:d] + self.moments.mean[:d] ** 2)

    def is_blind(self, point: Point, size: float = 0.0) -> bool:
        """Whether the gradient points somewhere that H takes to be flat.

        That happens when a sample misses a rare column, or columns are so nearly collinear that
        their covariance matrix has lost the difference. Truly collinear columns leave only
        rounding, in proportion to the residuals or to a ``size`` if that is larger.
        """
        if self.diagonal or self.view is not None:
            return False
        l1 = self.objective.l1
        if self.share < 1:
            unseen = self._reduced(point.gradient)[self.hessian.diagonal() <= 0]
            if np.any(np.abs(unseen) > l1):
                return True
        if l1 or not self.factor.null.size:  # with an L1 penalty, steps use flat directions too
            return False
        factor, size = self.factor, max(size, np.sqrt(point.pull))
        g = self._reduced(point.gradient) * factor.scale
        rounding = 1e-13 * size * ((self.magnitudes * factor.scale) @ np.abs(factor.null))
        return bool(np.any(np.abs(g @ factor.null) > rounding + 1e-6 * np.linalg.norm(g)))
