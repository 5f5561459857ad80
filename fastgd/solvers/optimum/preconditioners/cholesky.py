"""The whole Hessian as a matrix, from the covariance matrix of the rows or of a sample of them."""

from abc import abstractmethod

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.covariance import FAR
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.lazy import lazy
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.preconditioners.base import NULL_SIZE, Preconditioner
from fastgd.solvers.optimum.preconditioners.factor import LEAST_PIVOT, Factor
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.subspace import Completed, Subspace, complete

# Up to this many terms, and while an explicit inverse keeps ten digits, one product with it is
# several times quicker than the calls of a solve.
_INVERTED_TERMS = 32
_INVERTED_ERROR = 1e-10


def squares_about_origin(moments: Moments, coordinates: Coordinates) -> Floats:
    """The mean square of each term and target about the origin of the pass for the moments.

    Dense rows are measured again when their mean is ``FAR`` from it. Sparse ones cannot be.
    """
    variance, offsets = moments.variance, moments.offset**2
    return variance + (offsets if coordinates.is_sparse else np.minimum(offsets, FAR * variance))


class Factorization(Preconditioner):
    """A preconditioner from the products of the terms, whose ``factor`` may have dropped some."""

    factor: Factor

    @abstractmethod
    def _dependences(self) -> Floats:
        """For each dropped term, the direction that subtracts its fit by the others from it."""

    @abstractmethod
    def _magnitudes(self) -> Floats:
        """``Coordinates.magnitudes``, or the terms' sizes under these weights where larger."""

    @property
    def completed(self) -> Preconditioner:
        """The result of ``completion``, which is kept if it took passes."""
        return self._completed if self.factor.dropped.size else self

    @lazy
    def _completed(self) -> Preconditioner:
        return self.completion()  # a reference cycle, which only the garbage collector frees

    def completion(self) -> Preconditioner:
        """The preconditioner that also covers the dropped terms. It may take passes."""
        if not self.factor.dropped.size:
            return self
        if not self.hessian.can_read:
            return Completed(self, Subspace.assumed_null(self._dependences()))
        return complete(self, self._dependences(), self._magnitudes())

    def newton_decrement(self, gradient: Floats, error: float, size: float) -> float:
        """As for any preconditioner, once the dropped terms are covered too."""
        if self.factor.dropped.size:
            return self.completed.newton_decrement(gradient, error, size)
        return super().newton_decrement(gradient, error, size)


class Cholesky(Factorization):
    """H on the intercept and on some ``terms``; by default, all that are free.

    The intercept is eliminated first, which is the same as centring the terms on their ``mean``.
    ``matrix`` is what that leaves of H. ``covered`` lists the terms that the moments are of.
    """

    def __init__(
        self,
        hessian: Hessian,
        moments: Moments,
        covered: Indices | None = None,
        terms: Indices | None = None,
    ) -> None:
        super().__init__(hessian, moments.with_matrix())
        coordinates = hessian.coordinates
        if terms is None:
            terms = coordinates.free[:-1].nonzero()[0] if covered is None else covered
        self.covered = covered
        self.terms = terms
        self._places = terms if covered is None else np.searchsorted(covered, terms)
        center = coordinates.center if covered is None else coordinates.center[covered]
        self.mean = moments.mean_from(center)[self._places]
        self._solves = 0

    def on_terms(self, terms: Indices) -> "Cholesky":
        """The same Hessian on some of these terms."""
        if len(terms) == len(self.terms):
            return self
        return Cholesky(self.hessian, self.moments, self.covered, terms)

    @lazy
    def matrix(self) -> Floats:
        """H for the coefficients of ``terms``, once the intercept has been eliminated."""
        count, ridge = len(self.terms), self.hessian.ridge
        if count == self.moments.width:
            matrix = self.moments.covariance[:count, :count]
        else:
            matrix = self.moments.covariance.take(self._places, 0).take(self._places, 1)
        if not self.hessian.coordinates.fit_intercept:
            matrix = matrix + np.outer(self.mean, self.mean)
        if isinstance(ridge, float) and not ridge and self.curvature == 1.0:
            return matrix
        matrix = self.curvature * matrix
        matrix.flat[:: count + 1] += ridge if isinstance(ridge, float) else ridge[self.terms]
        return matrix

    @lazy
    def factor(self) -> Factor:
        """The factorisation of ``matrix``."""
        coordinates = self.hessian.coordinates
        # A term is dropped if what it has to itself may be the rounding of its values.
        least = NULL_SIZE / LEAST_PIVOT**0.5 * coordinates.magnitudes[self.terms]
        if coordinates.moments.basis is not None:
            least = np.maximum(least, coordinates.units[self.terms])
        least = self.curvature * np.maximum(
            least * least, squares_about_origin(self.moments, coordinates)[self._places]
        )
        entry_error = self.hessian.entry_error(self.moments.n_rows)
        return Factor(self.matrix, least, entry_error, self.hessian.n_jobs)

    @property
    def error(self) -> float:
        """The factor's. If it has dropped terms, this holds for the kept ones alone."""
        return self.factor.error

    def reduce(self, gradient: Floats) -> Floats:
        """The gradient for ``matrix``: that of ``terms``, once the intercept is eliminated."""
        return gradient.take(self.terms, -1) - self.mean * gradient[..., -1:]

    def extend(self, step: Floats, intercept_gradient: Floats | float) -> Floats:
        """The solution for all of theta, given its part for ``terms``."""
        coordinates = self.hessian.coordinates
        whole = np.zeros((*step.shape[:-1], len(coordinates.free)))
        whole[..., self.terms] = step
        if coordinates.fit_intercept:
            whole[..., -1] = intercept_gradient / self.curvature - step.dot(self.mean)
        return whole

    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient, which is zero for the terms that are left out or dropped."""
        if gradient.ndim == 1 and len(gradient) <= _INVERTED_TERMS and self.error < _INVERTED_ERROR:
            self._solves += 1
            if self._solves > 2:  # a descent is under way
                return gradient.dot(self._inverse)
        return self.extend(self.factor.solve(self.reduce(gradient)), gradient.T[-1])

    @lazy
    def _inverse(self) -> Floats:
        return self.solve(np.eye(len(self.hessian.coordinates.free)))

    def _dependences(self) -> Floats:
        return self.extend(self.factor.dependences(self.matrix), 0.0)

    def _magnitudes(self) -> Floats:
        magnitudes = self.hessian.coordinates.magnitudes.copy()
        weighted = self.moments.magnitudes[self._places]
        magnitudes[self.terms] = np.maximum(magnitudes[self.terms], weighted)
        return magnitudes


def on_terms(hessian: Hessian, terms: Indices) -> Cholesky:
    """The Hessian of only these terms, in one pass."""
    return Cholesky(hessian, hessian.term_moments(terms), covered=terms)
