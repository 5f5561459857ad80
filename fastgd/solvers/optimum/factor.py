"""A Cholesky factorisation that finds collinear columns instead of failing on them."""

import functools
import math

import numpy as np
from scipy.linalg import blas, lapack

from fastgd.kernels.covariance import equilibrate
from fastgd.kernels.machine.arrays import Floats, Indices

# A column with less than this share of its variance to itself is, as far as a covariance matrix
# can tell, a combination of the others.
COLLINEAR = 1e-10


def solve_factored(lower: Floats, b: Floats) -> Floats:
    """L L' x = b, for a vector or for each row of a stack. Options go by position, for speed."""
    if not b.size:
        return b
    if b.size > len(lower):
        return np.asarray(lapack.dpotrs(lower, b.T, 1)[0].T)
    x: Floats = blas.dtrsv(lower, blas.dtrsv(lower, b.ravel(), 1, 0, 1), 1, 0, 1, 1)
    return x.reshape(b.shape)


@functools.lru_cache(maxsize=8)
def _probe(size: int) -> Floats:
    return np.cos(np.arange(size) ** 2.0)


def unit_diagonal(matrix: Floats, least: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """A matrix scaled as by ``kernels.covariance.equilibrate``, and the factor for each column."""
    scale, scaled = np.empty(len(matrix)), np.empty(matrix.shape)
    scale[:] = least
    equilibrate(matrix, scale, scaled)
    return scaled, scale


class Factor:
    """Solves H x = b for a positive semi-definite H. Of many solutions it gives the shortest.

    Lengths are measured with H scaled to a unit diagonal, so units do not matter. A column is
    scaled as if its diagonal were no less than ``least``. ``smallest`` is the least eigenvalue that
    the factor holds.
    """

    def __init__(self, matrix: Floats, least: Floats | float = 0.0) -> None:
        scaled, self.scale = unit_diagonal(matrix, least)
        self.null: Floats = np.empty((len(matrix), 0))  # orthonormal, in the scaled columns
        self.kept: Indices | slice = slice(None)
        self.lower, failed = lapack.dpotrf(scaled.T, lower=1, clean=0, overwrite_a=1)
        weak = failed or min(self.lower.diagonal().tolist()) ** 2 < COLLINEAR
        self.smallest = 0.0 if weak else self._least_eigenvalue()
        if self.smallest < 1e-13:
            self._pivot(unit_diagonal(matrix, least)[0].T)
            self.smallest = self._least_eigenvalue()

    def _pivot(self, scaled: Floats) -> None:
        lower, order, rank, _ = lapack.dpstrf(scaled, tol=COLLINEAR, lower=1, overwrite_a=1)
        self.kept, dropped = order[:rank] - 1, order[rank:] - 1
        self.lower = np.asfortranarray(lower[:rank, :rank])
        null = np.zeros((len(order), len(dropped)))
        null[dropped, np.arange(len(dropped))] = 1.0
        if dropped.size and rank:
            null[self.kept] = -lapack.dtrtrs(self.lower, lower[rank:, :rank].T, lower=1, trans=1)[0]
        self.null = np.linalg.qr(null)[0]

    def _least_eigenvalue(self) -> float:
        """An estimate, by inverse iteration."""
        first = solve_factored(self.lower, _probe(len(self.lower)))
        second = solve_factored(self.lower, first)
        return math.sqrt(first.dot(first) / second.dot(second)) if first.size else 1.0

    @property
    def collinear(self) -> Indices:
        """The columns that take part in a linear dependence."""
        if not self.null.size:
            return np.empty(0, np.int64)
        return np.flatnonzero((self.null**2).sum(axis=1) > 1e-8)

    def solve(self, b: Floats) -> Floats:
        """The shortest x for the part of b that H can reach. b may be a stack of rows."""
        b = b * self.scale
        if isinstance(self.kept, slice):
            return solve_factored(self.lower, b) * self.scale
        b -= b @ self.null @ self.null.T
        x = np.zeros_like(b)
        x[..., self.kept] = solve_factored(self.lower, b[..., self.kept])
        return (x - x @ self.null @ self.null.T) * self.scale

    def whitening(self) -> Floats:
        """Combinations of the columns: uncorrelated ones of unit size, and then the null ones."""
        rank = len(self.lower)
        combinations = np.zeros((len(self.scale), rank))
        combinations[self.kept] = np.tril(lapack.dtrtri(self.lower, lower=1)[0]).T
        return np.hstack([combinations, self.null]) * self.scale[:, None]
