"""The Hessian as a full block on some directions, and as a diagonal on the rest.

With Q the inverse of H on the block and D the diagonal, this is the balancing preconditioner::

    M^-1 = Q + (I - Q H) D^-1 (I - H Q)

What H leaves once the block is eliminated is no less than the ridge. So l2 * I in the place of D
gives a matrix below H.
"""

import math

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal, reciprocals
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.subspace import orthogonalize


class Block(Diagonal):
    """``directions`` span the block, and include the intercept's if there is one.

    Either they are single terms, or they span all the rows and leave nothing of H but its ridge.
    """

    def __init__(
        self, hessian: Hessian, moments: Moments, directions: Floats, spans_rows: bool = False
    ) -> None:
        super().__init__(hessian, moments)
        coordinates = hessian.coordinates
        magnitudes = np.maximum(coordinates.magnitudes, with_intercept(moments.magnitudes, 1.0))
        self.subspace = orthogonalize(hessian, directions, magnitudes, self.curvature)
        self._is_bounded = spans_rows or bool(np.all(hessian.ridge))
        ridge = np.broadcast_to(hessian.ridge, moments.width)
        self._inverse_ridge = reciprocals(with_intercept(ridge, 0.0) * coordinates.free)
        if spans_rows:
            self.inverse = self._inverse_ridge
        else:  # the block leaves only rounding in its own terms' gradient
            self._inverse_ridge[directions.any(axis=0)] = 0.0

    @property
    def error(self) -> float:
        """The block's, if anything is known of H beyond it."""
        return self.subspace.error if self._is_bounded else math.inf

    @property
    def null(self) -> Floats:
        """The block's null directions."""
        return self.subspace.null

    @property
    def is_singular(self) -> bool:
        """Whether the block has any."""
        return bool(len(self.null))

    def _balanced(self, gradient: Floats, inverse: Floats) -> Floats:
        basis, images = self.subspace.basis, self.subspace.images
        within = gradient @ basis.T
        beyond = (gradient - within @ images) * inverse
        return beyond + (within - beyond @ images.T) @ basis

    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient."""
        return self._balanced(gradient, self.inverse)

    def solve_below(self, gradient: Floats) -> Floats:
        """The same with the ridge in the place of the diagonal."""
        return self._balanced(gradient, self._inverse_ridge)
