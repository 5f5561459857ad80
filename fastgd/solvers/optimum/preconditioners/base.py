"""What every preconditioner offers."""

import functools
import math
from abc import ABC, abstractmethod

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import EPS, Floats, Indices
from fastgd.lazy import lazy
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

# A combination of terms is zero if it is no larger than this share of the values that it combines.
# That covers the rounding of a sum of columns, and of numbers that were written with 15 digits.
NULL_SIZE = 16 * EPS
_COLLINEAR_PART = 1e-4  # of the largest part of a null direction; smaller ones may be rounding
_SIGMAS = 4.0  # typical errors, beyond which a slope is not rounding
_PROBES = 4  # enough that an estimate of a trace is under a tenth of it one time in fifty


@functools.lru_cache(maxsize=8)
def probes(size: int) -> Floats:
    """Fixed random rows P with E[P'P] = I, so that sum(P * (P @ M)) estimates the trace of M."""
    return np.random.default_rng(0).standard_normal((_PROBES, size)) / math.sqrt(_PROBES)


class Preconditioner(ABC):
    """A matrix M that is near a Hessian H. Vectors have an entry for each entry of theta.

    A subclass gives ``solve``. To prove anything it also gives ``solve_below``, for a matrix that
    is known to lie below H.
    """

    def __init__(self, hessian: Hessian, moments: Moments) -> None:
        self.hessian = hessian
        self.moments = moments
        self.curvature = moments.weight / hessian.divisor  # the entry of H for the intercept

    @abstractmethod
    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient, for one gradient or for each row of a stack."""

    def solve_below(self, gradient: Floats) -> Floats:
        """B^-1 gradient, for a matrix B with (1 - ``error``) B <= H."""
        return self.solve(gradient)

    @property
    def error(self) -> float:
        """By what share B may exceed H in any direction. At 1 or more, nothing can be proved."""
        return math.inf

    @property
    def is_assumed(self) -> bool:
        """Whether the ``null`` directions could not be checked against the rows."""
        return False

    @property
    def null(self) -> Floats:
        """Rows v with H v = 0, which ``solve`` leaves out."""
        return np.empty((0, len(self.hessian.coordinates.free)))

    @property
    def collinear(self) -> Indices:
        """The terms that take part in a null direction."""
        if not len(self.null):
            return np.empty(0, np.int64)
        parts = np.abs(self.null[:, :-1]) * self.hessian.coordinates.spread[:-1]
        return np.flatnonzero((parts > _COLLINEAR_PART * parts.max(axis=1)[:, None]).any(axis=0))

    @property
    def is_singular(self) -> bool:
        """Whether there are directions that ``solve`` leaves out."""
        return False

    def is_consistent(self, gradient: Floats, errors: Floats) -> bool:
        """Whether H x = gradient has a solution, to within these errors in the gradient."""
        return bool((np.abs(self.null @ gradient) <= np.abs(self.null) @ errors).all())

    @lazy
    def amplification(self) -> float:
        """The typical size, in the norm of B^-1, of an error of ``sizes[j]`` in each entry j."""
        return self._estimate_amplification()

    def _estimate_amplification(self) -> float:
        sizes = self.hessian.coordinates.sizes
        errors = probes(len(sizes)) * sizes
        return math.sqrt(abs(np.vdot(errors, self.solve_below(errors))))

    def newton_decrement(self, gradient: Floats, error: float, size: float) -> float:
        """An upper bound on sqrt(g' H^-1 g) for the Hessian of all the rows; or infinity.

        Entry j of the gradient is good to ``error * sizes[j]``. ``size`` is the root mean square
        of the rows' derivatives, which limits the slope that rounding leaves where H is flat.
        """
        if not self.error < 1:
            return math.inf
        if self.is_singular:
            coordinates = self.hessian.coordinates
            errors = NULL_SIZE * size * coordinates.magnitudes + _SIGMAS * error * coordinates.sizes
            if not self.is_consistent(gradient, errors):
                return math.inf
        norm = math.sqrt(abs(gradient.dot(self.solve_below(gradient))))
        least_share = (1 - self.error) * self.hessian.share
        if least_share < 0:  # an iterative solve has just failed
            return math.inf
        return (norm + error * self.amplification) / math.sqrt(least_share)
