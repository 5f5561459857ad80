"""The coordinates that a fit works in, and the sizes on which its rounding errors depend.

theta = (w, b) stands for the prediction (x - center) . w + b. Arrays here have an entry for each
term and then one for the intercept, unless they say otherwise.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.covariance import SPARSE_FAR
from fastgd.kernels.machine.arrays import EPS, Floats, Mask
from fastgd.lazy import lazy

_DEGREE_WEIGHT = 30.0  # for each degree, which leaves the higher of two equal terms a thousandth
_MAX_DEGREE_WEIGHT = _DEGREE_WEIGHT**4  # more would magnify the rounding of null directions


def with_intercept(values: Floats, last: float) -> Floats:
    """``np.append``, in a quarter of its time."""
    joined = np.empty(len(values) + 1)
    joined[:-1] = values
    joined[-1] = last
    return joined


@dataclass
class Coordinates:
    """They are fixed by the first moments that a fit takes, of all its rows or of a sample."""

    moments: Moments
    fit_intercept: bool
    weight: float  # of all the rows
    n_rows: int
    is_sparse: bool  # whether kernels leave the terms uncentred

    @lazy
    def center(self) -> Floats:
        """The mean of each term, or zeros if there is no intercept to absorb it."""
        d = self.moments.width
        return self.moments.mean[:d] if self.fit_intercept else np.zeros(d)

    @property
    def is_centered(self) -> bool:
        """Whether the intercept's column is orthogonal to the others, over all the rows."""
        return self.moments.n_rows == self.n_rows or not self.fit_intercept

    @lazy
    def spread(self) -> Floats:
        """The root mean square of x - center, which is zero for a term that has no effect."""
        terms = self.moments.deviation if self.fit_intercept else self.moments.magnitudes
        return with_intercept(terms, self.fit_intercept)

    @lazy
    def free(self) -> Mask:
        """The entries of theta that are fitted. The others stay at zero."""
        return self.spread > 0

    @lazy
    def magnitudes(self) -> Floats:
        """The size of the values whose rounding each term carries."""
        sizes = self.moments.magnitudes
        if self.moments.basis is not None:
            sizes = np.maximum(sizes, self.moments.term_rounding(EPS) / EPS)
        return with_intercept(sizes, 1.0)

    @lazy
    def sizes(self) -> Floats:
        """The size of the numbers that a pass multiplies by each entry of theta."""
        if self.moments.basis is not None:  # products are rounded before they are centred
            return with_intercept(self.moments.magnitudes, 1.0) * self.free
        if self.is_sparse:  # columns that are far from zero are shifted by one of their values
            is_shifted = self.magnitudes**2 > 4 * SPARSE_FAR * self.spread**2
            return np.where(is_shifted, 2 * self.spread, self.magnitudes)
        return self.spread

    @lazy
    def units(self) -> Floats:
        """The size of each term: its spread, or the product of its columns' spreads if larger.

        The square of a column with two levels barely varies, and must not be scaled up to rival it.
        """
        units = self.spread[:-1]
        basis = self.moments.basis
        if basis is not None and basis.movable:
            units = np.maximum(units, basis.expand(units[None, : basis.n_features], np)[0])
        return with_intercept(units, 0.0)

    @lazy
    def norm_weights(self) -> Floats:
        """Of many equally good fits, the one with the shortest theta * norm_weights is taken.

        Where a power merely repeats a lower one, as for a column with few levels, the lower one
        should keep the coefficient. With fewer rows than terms, all must share it.
        """
        basis = self.moments.basis
        if basis is None or not basis.movable or self.n_rows <= basis.width:
            return self.units
        by_degree = basis.expand(
            np.full((1, basis.n_features), _DEGREE_WEIGHT), np, _DEGREE_WEIGHT
        )[0]
        return self.units * with_intercept(np.minimum(by_degree, _MAX_DEGREE_WEIGHT), 0.0)

    @lazy
    def summation_error(self) -> float:
        """The relative error of a pass's sums. Errors of random sign grow as the root of a count.

        Rows are spread over several parts, tiles and lanes, which is what the divisor allows for.
        """
        return 0.5 * EPS * (1.0 + math.sqrt(self.n_rows) / 50)

    def residual_error(self, theta: Floats) -> float:
        """The rounding error of a typical residual at theta."""
        return 0.5 * EPS * float(abs(theta).dot(self.sizes))
