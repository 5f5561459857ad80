"""Means and covariances of terms and targets, which can be merged in any order."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastgd.data.cells import LARGEST
from fastgd.data.polynomial import Basis
from fastgd.kernels.covariance import FAR, squared_error, to_covariance
from fastgd.kernels.machine.arrays import EPS, EPS32, Floats, Indices, Mask
from fastgd.kernels.sums.gradient import SUMS

MAX_MOMENT_WIDTH = 4096  # a matrix of this width takes 134 MB, and under a second to factor
# A column whose values span no more than this many units in their last place is a constant. A few
# operations that should all give one value, such as shares that add up to 1, span up to three.
CONSTANT_ULPS = 4.0


@dataclass(eq=False)
class Moments:
    """Weighted moments of ``width`` terms followed by the targets.

    The mean is kept as ``origin + offset``, with the origin a value from the data. A column of Unix
    times then merges as accurately as any other, and a constant has a variance of exactly zero.

    ``precision`` and ``steady`` describe the user's columns, which are the first terms.
    """

    weight: float
    n_rows: int
    width: int
    origin: Floats
    offset: Floats
    covariance: Floats  # a matrix with contiguous rows, or only its diagonal
    basis: Basis | None = None
    precision: Floats | float = EPS  # of each column's own type
    steady: Mask | None = None  # the columns that are constant but for rounding; None for none

    @classmethod
    def from_sums(
        cls,
        sums: Floats,
        diagonal: bool,
        origin: Floats,
        width: int,
        n_rows: int,
        basis: Basis | None,
    ) -> tuple[Self, bool]:
        """From what the kernel adds up, which is overwritten; and if all is ordinary."""
        size = len(origin)
        weight, offset = float(sums[0 if diagonal else size, size]), np.empty(size)
        ordinary = to_covariance(sums, diagonal, offset)
        covariance = sums[1, :size] if diagonal else sums[:size, :size]
        return cls(weight, n_rows, width, origin, offset, covariance, basis), ordinary

    def find_steady(
        self, precisions: Callable[[], Floats | float], ranges: Callable[[Indices], Floats]
    ) -> None:
        """Fill in ``precision`` and ``steady``. The two functions are seldom needed.

        ``ranges`` gives the largest less the smallest value of some of the terms. A small variance
        is not enough, since one row in a million may differ by far more than rounding.
        """
        columns = self._of_columns()
        variance, size = columns.variance[: columns.width], np.abs(columns.mean[: columns.width])
        candidates = variance <= (CONSTANT_ULPS * EPS32 * size) ** 2
        if self.basis is None and not np.count_nonzero(candidates):
            return
        self.precision = precisions()
        limit = CONSTANT_ULPS * self.precision * size
        self.steady = variance <= limit**2
        unsure = np.flatnonzero(self.steady & (variance > 0))
        if unsure.size:
            scale = 1.0 if self.basis is None else self.basis.scale[unsure]
            self.steady[unsure] = ranges(unsure) <= limit[unsure] * scale

    def term_rounding(self, precision: Floats | float) -> Floats:
        """The typical change in each term when the user's values change by this share."""
        columns = self._of_columns()
        errors = precision * columns.magnitudes
        if self.basis is None:
            return errors
        z = self.magnitudes[: columns.width]
        if not self.basis.is_plain:  # standardised values have a size of 1, if not in these rows
            z = np.maximum(z, 1.0)
        return self.basis.term_errors(z, errors * self.basis.scale)

    @property
    def constant(self) -> Mask:
        """The terms that vary by no more than the rounding of the user's values."""
        variance = self.variance[: self.width]
        if self.steady is None:
            return variance == 0
        constant = variance <= self.term_rounding(CONSTANT_ULPS * self.precision) ** 2
        constant[: len(self.steady)] = self.steady
        return constant

    @property
    def deviation(self) -> Floats:
        """The standard deviation of each term, which is zero for a constant one."""
        return np.where(self.constant, 0.0, np.sqrt(self.variance[: self.width]))

    @property
    def magnitudes(self) -> Floats:
        """The root mean square of each term."""
        return np.hypot(np.sqrt(self.variance[: self.width]), self.mean[: self.width])

    @property
    def target_magnitudes(self) -> Floats:
        """The root mean square of each target."""
        return np.hypot(np.sqrt(self.variance[self.width :]), self.mean[self.width :])

    def standardizing(self, basis: Basis) -> Basis:
        """The basis of this kind that suits the columns whose moments these are."""
        columns, d = self._of_columns(), basis.n_features
        return basis.around(columns.mean[:d], columns.deviation[:d])

    @property
    def mean(self) -> Floats:
        """The mean of each term and target."""
        return self.origin + self.offset

    @property
    def variance(self) -> Floats:
        """The variance of each term and target."""
        return self.covariance if self.covariance.ndim == 1 else self.covariance.diagonal()

    @property
    def has_products(self) -> bool:
        """Whether the whole covariance matrix is known."""
        return self.covariance.ndim == 2

    @property
    def n_values(self) -> int:
        """The values that are stored."""
        return self.covariance.size

    def with_matrix(self) -> "Moments":
        """Moments with products, whose ``covariance`` is the whole matrix."""
        return self

    def mean_from(self, center: Floats) -> Floats:
        """The mean of the terms less ``center``, without the rounding of ``mean``."""
        return (self.origin[: self.width] - center) + self.offset[: self.width]

    def gradient(self, center: Floats, thetas: Floats) -> Floats:
        """``Source.gradient`` for the squared error, per unit of weight, without reading a row."""
        means = np.zeros((len(thetas), self.width + SUMS))
        at = np.array(center), np.array(thetas, order="C")
        squared_error(self.covariance, self.origin, self.offset, *at, means)
        return means

    def __add__(self, other: "Moments") -> "Moments":
        """Merge with the moments of other rows (Chan, Golub and LeVeque, 1979)."""
        if self.has_products != other.has_products:
            return self.diagonal() + other.diagonal()
        if not (self.weight and other.weight):
            return replace(self if self.weight else other, n_rows=self.n_rows + other.n_rows)
        if self.basis is not None and other.basis is not None and self.basis != other.basis:
            columns = self._of_columns() + other._of_columns()
            basis = self.basis.covering(columns.mean, columns.deviation)
            return self.in_basis(basis) + other.in_basis(basis)
        weight = self.weight + other.weight
        mine, theirs = self.weight / weight, other.weight / weight
        apart = (other.origin - self.origin) + (other.offset - self.offset)
        between = apart * math.sqrt(mine * theirs)
        covariance = between * (between if self.covariance.ndim == 1 else between[:, None])
        covariance += mine * self.covariance
        covariance += theirs * other.covariance
        return replace(
            self,
            weight=weight,
            n_rows=self.n_rows + other.n_rows,
            offset=self.offset + theirs * apart,
            covariance=covariance,
            precision=np.maximum(self.precision, other.precision),
            steady=self._steady_with(other),
        )

    def _steady_with(self, other: "Moments") -> Mask | None:
        """The columns that are steady in both sets of rows, at the same value."""
        if self.steady is None or other.steady is None:
            return None
        mine, theirs = (part._of_columns() for part in (self, other))
        own, their = mine.mean[: mine.width], theirs.mean[: mine.width]
        limit = CONSTANT_ULPS * np.maximum(self.precision, other.precision) * np.abs(own)
        count = min(len(self.steady), len(other.steady))
        return self.steady[:count] & other.steady[:count] & (np.abs(their - own) <= limit)[:count]

    def compact(self) -> Self:
        """A copy to keep, whose origin is the mean and so no longer a value from any row."""
        mean = self.mean
        offset = (self.origin - mean) + self.offset
        return replace(self, origin=mean, offset=offset, covariance=self.covariance.copy())

    def of_terms(self, terms: Indices) -> "Moments":
        """The moments of only these terms, as plain columns, and of the targets."""
        kept = np.append(terms, np.arange(self.width, len(self.origin)))
        varies = np.ones(len(kept))
        varies[: len(terms)] = ~self.constant[terms]
        if self.covariance.ndim == 1:
            covariance = self.covariance[kept] * varies
        else:
            covariance = self.covariance[np.ix_(kept, kept)] * np.outer(varies, varies)
        parts = self.origin[kept], self.offset[kept], covariance
        return Moments(self.weight, self.n_rows, len(terms), *parts)

    def diagonal(self) -> "Moments":
        """The same moments without the covariances."""
        return replace(self, covariance=self.variance.copy())

    def _of_columns(self) -> "Moments":
        """Moments whose terms are the user's columns, recovered from the first-degree terms."""
        if self.basis is None:
            return self
        shift, scale, d = self.basis.shift, self.basis.scale, self.basis.n_features
        return replace(
            self,
            width=d,
            origin=shift,
            offset=self.mean[:d] / scale,
            covariance=self.variance[:d] / scale**2,
            basis=None,
        )

    def mapped(self, matrix: Any) -> Self:
        """The means and covariances of a sparse matrix times the terms and targets."""
        if self.covariance.ndim == 1:  # as if they were uncorrelated
            covariance = matrix.power(2) @ self.covariance
        else:
            covariance = np.ascontiguousarray(matrix @ (matrix @ self.covariance).T)
        origin, offset = matrix @ self.origin, matrix @ self.offset
        return replace(self, origin=origin, offset=offset, covariance=covariance)

    def change_to(self, basis: Basis) -> tuple[Any, Floats]:
        """The matrix for the terms and targets, and the terms' constants, that give a basis."""
        from scipy import sparse

        assert self.basis is not None
        change = basis.in_terms_of(self.basis)
        targets = sparse.eye_array(len(self.origin) - self.width)
        linear = sparse.block_diag([change[1:, 1:], targets], format="csr")
        return linear, change[1:, [0]].toarray().ravel()

    def in_basis(self, basis: Basis | None) -> Self:
        """The moments of the same rows in another basis. A bare diagonal is only approximate."""
        if self.basis is None or basis is None or basis == self.basis:
            return self
        basis = replace(basis, n_extra=self.basis.n_extra)
        linear, constants = self.change_to(basis)
        moved = self.mapped(linear)
        moved.origin[: self.width] += constants
        return replace(moved, basis=basis)


def surveyed(
    measure: Callable[[Floats], tuple[Moments, bool]],
    origin: Floats,
    check: Callable[[], None],
    fixed: int = 0,
) -> Moments:
    """Measure about an origin, and again about the mean in the rare case that it was far off.

    ``check`` raises for unusable values. The first ``fixed`` entries of the origin cannot move.
    """
    found, ordinary = measure(origin)
    is_moderate = abs(origin).max() <= LARGEST  # a constant may be too large, with no variance
    if ordinary and is_moderate:
        return found
    if not (is_moderate and found.variance.max() < 1e290):
        check()
        if not np.isfinite(found.variance).all():
            raise ValueError("The weighted squares of X or y overflow. Rescale them.")
    far = found.offset**2 > FAR * found.variance
    far[:fixed] = False
    return measure(np.where(far, found.mean, origin))[0] if far.any() else found
