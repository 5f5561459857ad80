"""The Hessian of rows with factors, inverted by block elimination, in the terms of level_blocks.py.

With D the major factor's diagonal, B its block with the dense unknowns and G theirs, eliminating it
leaves the Schur complement G - B' D^-1 B, which is factored. If there are linked factors, that
factor only preconditions the iteration in linked.py.
"""

import math

import numpy as np

from fastgd.data.coded_moments import CodedMoments
from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.base import NULL_SIZE
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky, Factorization
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.factor import LEAST_PIVOT, Factor
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.level_blocks import LevelBlocks
from fastgd.solvers.optimum.preconditioners.linked import Linked

# The relative error of an iterated solve, in the norm of H: for a step, and for a bound.
_STEP_ERROR, _BOUND_ERROR = 1e-5, 0.1


class Elimination(Factorization):
    """It is exact without linked factors."""

    def __init__(self, hessian: Hessian, moments: CodedMoments) -> None:
        super().__init__(hessian, moments)
        self._blocks = blocks = LevelBlocks(hessian, moments)
        self._levels = slice(moments.numbers.width, moments.width)
        self._major = blocks.spans[blocks.major]
        self._inverse = reciprocals(blocks.diagonal[self._major])
        self._coupling = blocks.with_dense(blocks.major)
        dense = blocks.of_dense()
        scaled = self._coupling * np.sqrt(self._inverse)[:, None]
        self._complement = dense - scaled.T @ scaled

        # As in ``Cholesky``. What was there before the elimination sets the size of the errors.
        coordinates = hessian.coordinates
        rounding = NULL_SIZE / LEAST_PIVOT**0.5 * coordinates.magnitudes[blocks.dense]
        if moments.basis is not None:
            rounding = np.maximum(rounding, coordinates.units[blocks.dense])
        about_origin = with_intercept(moments.offset[: moments.width], 0.0)[blocks.dense]
        least = dense.diagonal() + self.curvature * np.maximum(rounding, abs(about_origin)) ** 2
        self.factor = Factor(self._complement, least, hessian.entry_error(moments.n_rows))
        self._linked = Linked(blocks, self._coupling, dense, self.factor) if blocks.linked else None
        self._nested = {f: blocks.between(blocks.major, f) for f in blocks.nested}

    @property
    def error(self) -> float:
        """The factor's, and that of any iteration."""
        if self._linked is None:
            return self.factor.error + self.hessian.entry_error(self.moments.n_rows)
        return math.inf if self._linked.has_failed else self.factor.error + _BOUND_ERROR

    @property
    def is_assumed(self) -> bool:
        """Whether directions flatter than the regularisation are taken to be null."""
        return self._linked is not None

    def _estimate_amplification(self) -> float:
        """The regularisation bounds it without iterating."""
        if self._linked is None:
            return super()._estimate_amplification()
        return math.sqrt(self.moments.width / (self.hessian.regularization * self.curvature))

    @property
    def collinear(self) -> Indices:
        """The levels of nested factors."""
        terms = np.arange(self.moments.width)
        return np.concatenate([terms[:0], *(terms[self._blocks.spans[f]] for f in self._nested)])

    def _uncentered(self, gradient: Floats) -> Floats:
        gradient = gradient.copy()
        center = self.hessian.coordinates.center
        gradient[..., self._levels] += center[self._levels] * gradient[..., -1:]
        return gradient

    def _extend(self, step: Floats, major_gradient: Floats | float) -> Floats:
        """Fill in the major factor's part of a step, and return to centred levels."""
        pushed = step[..., self._blocks.dense] @ self._coupling.T
        step[..., self._major] = (major_gradient - pushed) * self._inverse
        for f, table in reversed(self._nested.items()):  # the coarsest takes its groups' means
            weights = self._blocks.diagonal[self._blocks.spans[f]]
            means = (step[..., self._major] @ table) * reciprocals(weights)
            step[..., self._blocks.spans[f]] = means
            step[..., self._major] -= (means @ table.T) * self._inverse
        center = self.hessian.coordinates.center
        step[..., -1] += step[..., self._levels] @ center[self._levels]
        return step

    def _solve(self, gradient: Floats, error: float) -> Floats:
        gradient, dense = self._uncentered(gradient), self._blocks.dense
        major, step = gradient[..., self._major], np.zeros_like(gradient)
        reduced = gradient[..., dense] - (major * self._inverse) @ self._coupling
        if self._linked is None:
            step[..., dense] = self.factor.solve(reduced)
        else:
            for row in np.ndindex(gradient.shape[:-1]):
                self._linked.solve(gradient[row], reduced[row], step[row], error)
        return self._extend(step, major)

    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient, which is zero for the terms that are left out or dropped."""
        return self._solve(gradient, _STEP_ERROR)

    def solve_below(self, gradient: Floats) -> Floats:
        """The same, to within ``error``."""
        return self._solve(gradient, _BOUND_ERROR)

    @property
    def is_singular(self) -> bool:
        """Whether there are directions that ``solve`` leaves out, as there nearly always are."""
        return True

    def is_consistent(self, gradient: Floats, errors: Floats) -> bool:
        """Whether levels without weight have no slope, and nested ones only that of their parts.

        A spare level needs no test, since every row has a level of a complete factor.
        """
        blocks, center = self._blocks, self.hessian.coordinates.center
        slopes, limits = self._uncentered(gradient), errors + with_intercept(center, 0) * errors[-1]
        is_tested = (blocks.diagonal == 0) & self.hessian.coordinates.free
        is_tested[: self._levels.start] = is_tested[-1] = False
        for f, table in self._nested.items():
            slopes[blocks.spans[f]] -= (slopes[self._major] * self._inverse) @ table
            limits[blocks.spans[f]] += (limits[self._major] * self._inverse) @ table
            is_tested[blocks.spans[f]] = True
        return bool((np.abs(slopes) <= limits)[is_tested].all())

    def _dependences(self) -> Floats:
        rows = np.zeros((len(self.factor.dropped), self.moments.width + 1))
        rows[:, self._blocks.dense] = self.factor.dependences(self._complement)
        return self._extend(rows, 0.0)

    def _magnitudes(self) -> Floats:
        weighted = with_intercept(self.moments.magnitudes, 1.0)
        return np.maximum(self.hessian.coordinates.magnitudes, weighted)


def factorize(hessian: Hessian, moments: Moments) -> Factorization:
    """The factorisation that suits moments with products."""
    if isinstance(moments, CodedMoments):
        return Elimination(hessian, moments)
    return Cholesky(hessian, moments)
