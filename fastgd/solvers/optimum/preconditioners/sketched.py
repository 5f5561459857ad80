"""The Hessian from a sketch S of the rows, in 16 bits: M = S'S + a diagonal.

A tall sketch gives M itself to factor. A short one spans only the directions of most curvature.
The diagonal D then stands in for the others, and M is inverted by Woodbury's identity::

    M^-1 = R (I - T' (I + T T')^-1 T) R,  with R = D^-1/2 and T = S R
"""

import math

import numpy as np
from scipy.linalg import get_blas_funcs

from fastgd.data.fixed_point import FixedPoint
from fastgd.data.moments import Moments
from fastgd.data.sketch import sketch
from fastgd.kernels.fixed_point import ROUNDING_VARIANCE
from fastgd.kernels.machine.arrays import EPS32, Array, Floats
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.tiled import cholesky

# float32 perturbs a factor of n columns by about EPS32 * sqrt(n) of its diagonal, in norm.
_FLOAT32_MARGIN = 8.0  # the shift must be this many times that
_PILOT_STEP = 4  # every fourth row of a sketch costs a sixteenth of its Gram matrix
_DECAY = 1.0, 3.0  # the least and the most exponent p of eigenvalues that fall as k ** -p


class GramFactor:
    """L L' = A A' + diag(shift), for a positive shift. It is in float32 where the shift allows."""

    def __init__(self, A: FixedPoint, shift: Floats | float) -> None:
        self._size = A.n_rows
        least_share = np.min(shift / (A.squared_lengths + shift))
        is_single = least_share > _FLOAT32_MARGIN * EPS32 * math.sqrt(A.n_rows)
        if not (is_single and self._factor(A, shift, np.float32)):
            # The products are exact, so only float64's own rounding has to be outweighed.
            self._factor(A, np.maximum(shift, EPS32**1.5 * A.squared_lengths), np.float64)

    def _factor(self, A: FixedPoint, shift: Floats | float, dtype: type) -> bool:
        self.lower: Array = np.empty(0)  # frees a factor that has failed
        self.lower = A.gram(dtype)
        added = np.ones(len(self.lower))  # the padding becomes an identity
        added[: self._size] = shift
        self.lower[np.diag_indices_from(self.lower)] += added
        return cholesky(self.lower, A.n_jobs)

    def solve(self, b: Floats) -> Floats:
        """(L L')^-1 b."""
        size = np.abs(b).max() or 1.0  # which keeps b within float32's range
        x = np.zeros(len(self.lower), self.lower.dtype)
        x[: self._size] = b / size
        trsv = get_blas_funcs("trsv", [self.lower])
        x = trsv(self.lower, trsv(self.lower, x, lower=1), lower=1, trans=1)
        return size * x[: self._size].astype(np.float64)


def _missed_curvature(S: FixedPoint) -> float:
    """The typical eigenvalue of the Hessian beyond the span of a short sketch.

    That is the last pivot of S S': the squared length of a row beyond the span of the others. It is
    extrapolated from a part of the sketch, by a power law.
    """
    pilot = S.every(_PILOT_STEP)
    n = pilot.n_rows
    shift = ROUNDING_VARIANCE * (float(pilot.squared_lengths.mean()) or 1.0)
    pivots = GramFactor(pilot, shift).lower.diagonal()[:n].astype(np.float64) ** 2
    # A sketch of only k rows would have rows that are sqrt(n_rows / k) times as long.
    curvatures = pivots * S.n_rows / np.arange(1, n + 1)
    halfway, last = (np.median(curvatures[int(0.9 * k) : k + 1]) for k in (n // 2, n - 1))
    decay = np.clip(math.log2(halfway / last), *_DECAY)
    return float(last / _PILOT_STEP**decay)


class Sketched(Preconditioner):
    """From a sketch of about ``size`` rows, which takes a pass. It proves nothing.

    The intercept is eliminated by centring the terms, and they are scaled to a unit diagonal.
    """

    def __init__(self, size: int, hessian: Hessian, moments: Moments) -> None:
        super().__init__(hessian, moments)
        coordinates, d = hessian.coordinates, moments.width
        self._mean = moments.mean_from(coordinates.center) * coordinates.fit_intercept
        squares = moments.variance[:d] if coordinates.fit_intercept else moments.magnitudes**2
        inverse = reciprocals((self.curvature * squares + hessian.ridge) * coordinates.free[:-1])
        self._gains = np.sqrt(inverse)
        ridge = hessian.ridge * inverse

        hessian.before_pass()
        share = min(1.0, size / coordinates.n_rows)
        at = coordinates.center + self._mean, self._gains / math.sqrt(hessian.divisor)
        S = sketch(hessian.source, share, *at)
        # S is rounded twice. Below the curvature that this adds, it tells nothing of H.
        noise = 2 * ROUNDING_VARIANCE * max(1.0, d / S.n_rows)
        self._rows: FixedPoint | None = None
        if S.n_rows >= d:
            S = S.transposed()
            self._factor = GramFactor(S, ridge + noise)
            return
        missed = (1 - share) * _missed_curvature(S) if share < 1 else 0.0
        roots = 1 / np.sqrt(ridge + noise + missed * (1 - ridge))
        S.scale_columns(roots)
        self._gains *= roots
        self._rows = S
        self._factor = GramFactor(S, 1.0)

    def solve(self, gradient: Floats) -> Floats:
        """M^-1 gradient."""
        if gradient.ndim > 1:
            return np.array([self.solve(one) for one in gradient])
        z = self._gains * (gradient[:-1] - self._mean * gradient[-1])
        if self._rows is None:
            z = self._factor.solve(z)
        else:
            z -= self._rows.transposed_times(self._factor.solve(self._rows.times(z)))
        step = self._gains * z
        return np.append(step, gradient[-1] / self.curvature - step.dot(self._mean))
