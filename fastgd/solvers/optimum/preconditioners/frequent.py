"""For sparse rows: the Hessian of the frequent terms as a full block, and a diagonal on the rest.

This is a block Jacobi preconditioner. Rare terms seldom meet, and so are little correlated.
"""

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.preconditioners.cholesky import on_terms
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

# The share of its variance that a term has to itself, below which it counts as dependent.
_DEPENDENT = 0.1
_FEW = 8  # dependent terms, each of which costs conjugate gradients only a few steps


class FrequentBlock(Diagonal):
    """It takes a pass for the moments of the ``terms``, and proves nothing."""

    def __init__(self, terms: Indices, hessian: Hessian, moments: Moments) -> None:
        super().__init__(hessian, moments)
        self._block = on_terms(hessian, terms)
        self.inverse[terms[self._block.factor.kept]] = 0.0
        self.inverse[-1] = 0.0  # the block has the intercept too

    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient."""
        return self._block.solve(gradient) + super().solve(gradient)


def is_worth_a_block(terms: Indices, hessian: Hessian) -> bool:
    """Whether more than a few of these terms nearly depend on the others, in these rows."""
    if len(terms) <= _FEW:
        return False
    factor = on_terms(hessian, terms).factor
    independent = np.count_nonzero(factor.lower.diagonal() ** 2 > _DEPENDENT)
    return bool(len(terms) - independent > _FEW)
