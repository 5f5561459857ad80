"""Proximal Newton on a working set, for an L1 penalty on too many terms for their matrix.

Most coefficients end at zero. So each step takes the Hessian of only those that are not zero or
that violate the KKT conditions most.
"""

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.lazy import lazy
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import on_terms
from fastgd.solvers.optimum.target import Evaluating

MAX_TERMS = 2048  # beyond this, the lasso on the set takes seconds
_MAX_SUPPORT = 0.9 * MAX_TERMS  # which leaves room for others to enter
_NEWCOMERS = 32  # that may enter at once, beyond as many as the support has


class WorkingSet(Method):
    """It is given a diagonal, and its ``preconditioner`` then becomes the working set's matrix."""

    _inner: ProximalNewton | None = None
    _gains: Floats  # what each coefficient would gain by moving alone
    _is_stale = True  # whether the next step should choose a new set

    @lazy
    def _diagonal(self) -> Preconditioner:
        return self.preconditioner

    def propose(self) -> float:
        """The decrease within the set, and that of moving each other coefficient alone."""
        subgradient = self.target.penalty.least_subgradient(self.point.theta, self.point.gradient)
        self._gains = 0.5 * self.scale * subgradient * self._diagonal.solve(subgradient)
        if self._inner is None:
            return float(self._gains.sum())
        outside = self._gains[:-1].copy()
        outside[self._inner.preconditioner.terms] = 0.0
        self._is_stale = bool(outside.any())
        if self._is_stale and self.point.shape is SQUARED:  # the last step solved the set exactly
            return float(outside.sum())
        return self._inner.propose() + float(outside.sum())

    def step(self) -> Evaluating[float]:
        """Renew the set if others want to enter it, and take a proximal Newton step."""
        if self._inner is None or self._is_stale:
            in_support = self.point.theta[:-1] != 0
            size = int(in_support.sum())
            if size > _MAX_SUPPORT:
                return 0.0
            scores = np.where(in_support, np.inf, self._gains[:-1])
            size = max(1, min(int(np.count_nonzero(scores)), 2 * size + _NEWCOMERS, MAX_TERMS))
            terms = np.sort(np.argpartition(-scores, size - 1)[:size])
            self.preconditioner = on_terms(self._diagonal.hessian, terms)
            self._inner = ProximalNewton(self.target, self.point, self.preconditioner, self.scale)
            self._inner.propose()
        share = yield from self._inner.step()
        self.point = self._inner.point
        return share
