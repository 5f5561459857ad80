"""Proximal Newton steps, for an L1 penalty with the Hessian as a matrix."""

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.lazy import lazy
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.lasso import Lasso
from fastgd.solvers.optimum.methods.line_search import wolfe_search
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky
from fastgd.solvers.optimum.target import Evaluating

# A well-conditioned lasso takes under ten rounds. More are worth it only if the model is exact.
_ROUNDS = 10
_EXACT_ROUNDS = 200


class ProximalNewton(Method):
    """Each step s minimises g . s + s . M s / (2 * scale) + l1 * |w + s| exactly."""

    preconditioner: Cholesky
    _step: Floats
    _shortening = 1.0  # what line searches have left of ``scale``

    @lazy
    def _lasso(self) -> Lasso:
        return Lasso(self.preconditioner.matrix)

    def propose(self) -> float:
        """Minimise the model."""
        model, l1 = self.preconditioner, self.target.penalty.l1
        scale = self.scale * self._shortening
        w = self.point.theta[model.terms]
        gradient = model.reduce(self.point.gradient)
        intercept_slope = self.point.gradient[-1]
        rounds = _EXACT_ROUNDS if self.point.shape is SQUARED else _ROUNDS
        best = self._lasso.solve(w, scale * gradient, scale * l1, rounds)
        move = best - w
        self._step = model.extend(move, -scale * intercept_slope)
        smooth_change = move.dot(gradient + model.matrix @ move / (2 * scale))
        smooth_change -= 0.5 * scale * intercept_slope**2 / model.curvature
        change = smooth_change + l1 * (np.abs(best) - np.abs(w)).sum()
        return max(0.0, -float(change)) / self._shortening

    @property
    def next_iterate(self) -> Floats:
        """The minimum of the model."""
        return self.point.theta + self._step

    def step(self) -> Evaluating[float]:
        """Search along the step, and shorten the next one if this was too long."""
        self.point, share = yield from wolfe_search(self.target, self.point, self._step)
        if share:
            self._shortening = min(1.0, self._shortening * (2.0 if share == 1 else share))
        return share
