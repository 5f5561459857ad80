"""The diagonal of the Hessian: Jacobi's preconditioner."""

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.hessian import Hessian


def reciprocals(diagonal: Floats) -> Floats:
    """1 / diagonal, with zeros left as they are."""
    return np.divide(1.0, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)


class Diagonal(Preconditioner):
    """It proves nothing, because a diagonal does not show columns that nearly agree."""

    def __init__(self, hessian: Hessian, moments: Moments) -> None:
        super().__init__(hessian, moments)
        coordinates = hessian.coordinates
        squares = moments.variance[: moments.width] + moments.mean_from(coordinates.center) ** 2
        diagonal = with_intercept(self.curvature * squares + hessian.ridge, self.curvature)
        self.inverse = reciprocals(diagonal * coordinates.free)

    def solve(self, gradient: Floats) -> Floats:
        """The gradient over the diagonal."""
        return gradient * self.inverse
