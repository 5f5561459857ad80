"""Sparse terms beside a few dense ones. If the sparse terms are one-hot, H has an exact inverse."""

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats, Mask
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.split import Split
from fastgd.solvers.optimum.preconditioners.subspace import complete


class OneHot(Preconditioner):
    """H on terms of which no row stores two. While they are not centred, that is a diagonal."""

    def __init__(self, hessian: Hessian, moments: Moments, is_one_hot: Mask) -> None:
        super().__init__(hessian, moments)
        diagonal = (self.curvature * moments.magnitudes**2 + hessian.ridge) * is_one_hot
        self._inverse = reciprocals(diagonal)
        self._is_weightless = is_one_hot & (diagonal == 0)

    @property
    def error(self) -> float:
        """That of a sum over the rows."""
        return self.hessian.entry_error(self.moments.n_rows)

    def _uncentered(self, gradient: Floats) -> Floats:
        return gradient[..., :-1] + self.hessian.coordinates.center * gradient[..., -1:]

    def solve(self, gradient: Floats) -> Floats:
        """The solution on these terms. Its intercept undoes their centring."""
        step = np.empty_like(gradient)
        step[..., :-1] = self._uncentered(gradient) * self._inverse
        step[..., -1] = step[..., :-1] @ self.hessian.coordinates.center
        return step

    @property
    def is_singular(self) -> bool:
        """Whether the rows of some term have no weight in H."""
        return bool(self._is_weightless.any())

    def is_consistent(self, gradient: Floats, errors: Floats) -> bool:
        """Whether the terms without weight have no slope either."""
        limits = errors[:-1] + np.abs(self.hessian.coordinates.center) * errors[-1]
        return bool((np.abs(self._uncentered(gradient)) <= limits)[self._is_weightless].all())


def eliminate_one_hot(split: Split, hessian: Hessian, moments: Moments) -> Preconditioner:
    """The exact inverse: the one-hot terms, and what they leave of the dense ones."""
    base = OneHot(hessian, moments, split.is_sparse)
    if not len(split.dense_entries):
        return base
    magnitudes = np.maximum(hessian.coordinates.magnitudes, with_intercept(moments.magnitudes, 1.0))
    return complete(base, split.dense_directions, magnitudes)
