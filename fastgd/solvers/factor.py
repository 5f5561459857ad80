"""A Cholesky factorisation that finds collinear columns instead of failing on them."""

import numpy as np
from scipy.linalg import blas, lapack

from fastgd.kernels.arrays import Floats, Indices
from fastgd.lazy import lazy

# A column with less than this share of its variance to itself is, as far as a covariance matrix
# can tell, a combination of the others.
COLLINEAR = 1e-10


def _solve(lower: Floats, b: Floats) -> Floats:
    if not b.size:
        return b
    return np.asarray(blas.dtrsv(lower, blas.dtrsv(lower, b, lower=1), lower=1, trans=1))


class Factor:
    """Solves H x = b for a positive semi-definite H. Of many solutions it gives the shortest.

    Lengths are measured with H scaled to a unit diagonal, so units do not matter. A column is
    scaled as if its diagonal were no less than ``least``.
    """

    def __init__(self, matrix: Floats, least: Floats | float = 0.0) -> None:
        diagonal = matrix.diagonal()
        self.constant = diagonal <= 0
        self.scale = 1.0 / np.sqrt(np.where(self.constant, 1.0, np.maximum(diagonal, least)))
        self.scale[self.constant] = 0.0
        self.null: Floats = np.empty((len(matrix), 0))  # orthonormal, in the scaled columns
        self.kept: Indices = np.arange(len(matrix))
        self.lower, failed = lapack.dpotrf(self._scaled(matrix), lower=1, clean=0, overwrite_a=1)
        if failed or self.lower.diagonal().min() ** 2 < COLLINEAR or self.smallest < 1e-13:
            self.__dict__.pop("smallest", None)
            self._pivot(self._scaled(matrix))

    def _scaled(self, matrix: Floats) -> Floats:
        scaled = np.multiply(matrix, self.scale, order="C")
        scaled *= self.scale[:, None]
        scaled[self.constant, self.constant] = 1.0
        return scaled.T  # the order that LAPACK works in

    def _pivot(self, scaled: Floats) -> None:
        lower, order, rank, _ = lapack.dpstrf(scaled, tol=COLLINEAR, lower=1, overwrite_a=1)
        self.kept, dropped = order[:rank] - 1, order[rank:] - 1
        self.lower = np.asfortranarray(lower[:rank, :rank])
        null = np.zeros((len(order), len(dropped)))
        null[dropped, np.arange(len(dropped))] = 1.0
        if dropped.size and rank:
            null[self.kept] = -lapack.dtrtrs(self.lower, lower[rank:, :rank].T, lower=1, trans=1)[0]
        self.null = np.linalg.qr(null)[0]

    @lazy
    def smallest(self) -> float:
        """An estimate, by inverse iteration, of the least eigenvalue that the factor holds."""
        first = _solve(self.lower, np.cos(np.arange(len(self.lower)) ** 2.0))
        second = _solve(self.lower, first)
        return float(np.sqrt((first @ first) / (second @ second))) if first.size else 1.0

    @property
    def collinear(self) -> Indices:
        """The columns that take part in a linear dependence."""
        return np.flatnonzero((self.null**2).sum(axis=1) > 1e-8)

    def solve(self, b: Floats) -> Floats:
        """The shortest x for the part of b that H can reach."""
        b = b * self.scale
        if not self.null.size:
            b[self.kept] = _solve(self.lower, b[self.kept])
            return b * self.scale
        b -= self.null @ (b @ self.null)
        x = np.zeros_like(b)
        x[self.kept] = _solve(self.lower, b[self.kept])
        return (x - self.null @ (x @ self.null)) * self.scale

    def whitening(self) -> Floats:
        """Combinations of the columns: uncorrelated ones of unit size, and then the null ones."""
        rank = len(self.kept)
        combinations = np.zeros((len(self.scale), rank))
        combinations[self.kept] = np.tril(lapack.dtrtri(self.lower, lower=1)[0]).T
        return np.hstack([combinations, self.null]) * self.scale[:, None]
