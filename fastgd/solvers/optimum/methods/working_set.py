"""Proximal Newton on a working set, for an L1 penalty on too many terms for their matrix.

Most coefficients end at zero. So each step takes the Hessian of only those that are not zero or
that violate the KKT conditions most.
"""

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.lazy import lazy
from fastgd.solvers.optimum.methods import screening
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.preconditioners.cholesky import on_terms
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.target import Evaluating

MAX_TERMS = 2048  # beyond this, the lasso on the set takes seconds
_MAX_SUPPORT = 0.9 * MAX_TERMS  # which leaves room for others to enter
_NEWCOMERS = 256  # that may enter at once, beyond as many as the support has


class WorkingSet(Method):
    """It is given a diagonal, and its ``preconditioner`` then becomes the working set's matrix."""

    _inner: ProximalNewton | None = None
    _gains: Floats  # what each coefficient would gain by moving alone
    _is_stale = True  # whether the next step should choose a new set

    @lazy
    def _diagonal(self) -> Diagonal:
        assert isinstance(self.preconditioner, Diagonal)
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

    def _next_set(self, support: int) -> Indices:
        """The support, and as many again; but few more than the rows, which limit the support."""
        spare_rows = max(0, self.target.coordinates.n_rows - support)
        size = min(support + min(support, spare_rows) + _NEWCOMERS, MAX_TERMS)
        terms = screening.working_set(
            self.point, self.target.penalty.l1, self._diagonal.inverse, size
        )
        return terms if terms.size else np.zeros(1, np.int64)  # a matrix needs some term

    def step(self) -> Evaluating[float]:
        """Renew the set if others want to enter it, and take a proximal Newton step."""
        if self._inner is None or self._is_stale:
            support = int(np.count_nonzero(self.point.theta[:-1]))
            if support > _MAX_SUPPORT:
                return 0.0
            terms = self._next_set(support)
            self.preconditioner = on_terms(self._diagonal.hessian, terms)
            self._inner = ProximalNewton(self.target, self.point, self.preconditioner, self.scale)
            self._inner.propose()
        share = yield from self._inner.step()
        self.point = self._inner.point
        return share
