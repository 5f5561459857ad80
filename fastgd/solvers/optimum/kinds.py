"""Kinds of preconditioner, and the rungs that a ladder makes of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from fastgd.data.moments import Moments
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.orthant_wise import OrthantWise
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.methods.shrinking import Shrinking
from fastgd.solvers.optimum.methods.sparse_working_set import SparseWorkingSet
from fastgd.solvers.optimum.methods.working_set import WorkingSet
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky, Factorization
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.preconditioners.elimination import factorize
from fastgd.solvers.optimum.preconditioners.hessian import Hessian


@dataclass(frozen=True)
class Kind:
    """A kind of preconditioner: how one is built, and from which moments."""

    construct: Callable[[Hessian, Moments], Preconditioner]
    is_diagonal: bool = True  # whether variances are all that it needs of the moments
    is_exact: bool = False  # whether it inverts the Hessian that it is given
    l1_method: type[Method] = ProximalNewton
    can_prove: bool = True  # whether it may give a matrix below the Hessian
    passes: float = math.inf  # what one that is not exact costs, if it is worth weighting anew

    def build(self, hessian: Hessian) -> Preconditioner:
        """Take a pass for the moments, and construct the preconditioner."""
        return self.construct(hessian, hessian.moments(diagonal=self.is_diagonal))


MATRIX = Kind(
    lambda hessian, moments: factorize(hessian, moments).completion(),
    is_diagonal=False,
    is_exact=True,
)
L1_MATRIX = Kind(Cholesky, is_diagonal=False, is_exact=True)  # only its support is ever factored
DIAGONAL = Kind(Diagonal, l1_method=OrthantWise, can_prove=False)
SHRINKING = Kind(Diagonal, l1_method=Shrinking, can_prove=False)
SPARSE_SET = Kind(Diagonal, l1_method=SparseWorkingSet, can_prove=False)
WORKING_SET = Kind(Diagonal, l1_method=WorkingSet)


@dataclass
class Rung:
    """A kind of preconditioner, with the Hessian of least squares and what is known of it."""

    kind: Kind
    hessian: Hessian
    moments: Moments | None
    patience: float = math.inf  # the steps after which the next rung is worth its cost
    built: Preconditioner | None = None  # for the squared error
    incomplete: Factorization | None = None  # the same without its dropped terms, if computed
    _scaled: tuple[int, Preconditioner] | None = None

    def _taken_moments(self) -> Moments:
        self.moments = self.moments or self.hessian.moments(diagonal=self.kind.is_diagonal)
        return self.moments

    def least_squares(self) -> Preconditioner:
        """The preconditioner for the squared error. The first call may take passes."""
        if self.built is None and self.incomplete is not None:
            self.built = self.incomplete.completed
        elif self.built is None:
            self.built = self.kind.construct(self.hessian, self._taken_moments())
        return self.built

    def for_curvature(self, curvature: float) -> Preconditioner:
        """One for a loss with about this second derivative in every row, up to a factor."""
        power = round(math.log(curvature, 4))  # within a factor of 2 is near enough
        if not (self.hessian.ridge and power):
            return self.least_squares()
        if self._scaled is None or self._scaled[0] != power:
            self._scaled = None  # which frees its memory for the next
            scaled = replace(self.hessian, divisor=self.hessian.divisor / 4.0**power)
            self._scaled = power, self.kind.construct(scaled, self._taken_moments())
        return self._scaled[1]
