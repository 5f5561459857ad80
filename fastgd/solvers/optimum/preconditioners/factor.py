"""A Cholesky factorisation that sets nearly dependent columns aside instead of failing on them."""

import numpy as np
from scipy.linalg import blas, lapack

from fastgd.kernels.covariance import equilibrate
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.preconditioners.base import probes
from fastgd.solvers.optimum.preconditioners.tiled import cholesky

# The least share of its variance that a column must have to itself, whatever the error is thought
# to be. Sums of millions of equal numbers round in one direction, and can be off by a tenth of it.
LEAST_PIVOT = 1e-10
MAX_ERROR = 0.2  # of the factor, relatively and in any direction; descent still gains 20x a step


def solve_factored(lower: Floats, b: Floats) -> Floats:
    """L L' x = b, for a vector or for each row of a stack. Options go by position, for speed."""
    if not b.size:
        return b
    if b.size > len(lower):
        return np.asarray(lapack.dpotrs(lower, b.T, 1)[0].T)
    x: Floats = blas.dtrsv(lower, blas.dtrsv(lower, b.ravel(), 1, 0, 1), 1, 0, 1, 1)
    return x.reshape(b.shape)


def unit_diagonal(matrix: Floats, least: Floats | float = 0.0) -> tuple[Floats, Floats]:
    """A matrix scaled as by ``kernels.covariance.equilibrate``, and the factor for each column."""
    scale = np.empty(len(matrix))
    scale[:] = least
    scaled = np.empty(matrix.shape)
    equilibrate(matrix, scale, scaled)
    return scaled, scale


class Factor:
    """Factors a positive semi-definite matrix on the ``kept`` columns, which it can tell apart.

    Entry (i, j) is good to ``entry_error * sqrt(s[i] * s[j])``, with s the larger of the diagonal
    and ``least``. ``error`` is what that comes to in the worst direction, relatively.
    """

    def __init__(
        self, matrix: Floats, least: Floats | float, entry_error: float, n_jobs: int | None = 1
    ) -> None:
        scaled, self.scale = unit_diagonal(matrix, least)
        self.kept: Indices | slice = slice(None)
        self.dropped: Indices = np.empty(0, np.int64)
        self.lower = scaled.T
        is_definite = cholesky(self.lower, n_jobs)
        least_root = min(self.lower.diagonal().tolist(), default=1)
        is_regular = is_definite and least_root**2 > LEAST_PIVOT
        self.error = entry_error * self._inverse_trace() if is_regular else np.inf
        pivot = max(LEAST_PIVOT, entry_error / MAX_ERROR)
        while self.error > MAX_ERROR:
            self._pivot(unit_diagonal(matrix, least)[0].T, pivot)
            self.error = entry_error * self._inverse_trace()
            pivot *= 100  # at 1 no column is kept, so this ends

    def _pivot(self, scaled: Floats, least_pivot: float) -> None:
        largest = scaled.diagonal().max()
        lower, order, rank, _ = lapack.dpstrf(scaled, tol=least_pivot, lower=1, overwrite_a=1)
        rank = rank if largest > least_pivot else 0  # LAPACK never tests its first pivot
        order = order - 1 if rank else np.arange(len(order))
        self.kept = order[:rank]
        self.dropped = order[rank:]
        self.lower = np.asfortranarray(lower[:rank, :rank])

    def _inverse_trace(self) -> float:
        """An estimate of the trace of the scaled inverse, which bounds its largest eigenvalue."""
        some = probes(len(self.lower))
        return float(np.vdot(some, solve_factored(self.lower, some)))

    def solve(self, b: Floats) -> Floats:
        """The solution that is zero on the dropped columns. b may be a stack of rows."""
        if not self.dropped.size:
            return solve_factored(self.lower, b * self.scale) * self.scale
        x = np.zeros_like(b)
        x[..., self.kept] = solve_factored(self.lower, (b * self.scale)[..., self.kept])
        return x * self.scale

    def whitened(self, rows: Floats) -> Floats:
        """Combine rows, one for each column of the matrix, into rows that it makes orthonormal."""
        scaled = (rows * self.scale[:, None])[self.kept]
        return lapack.dtrtrs(self.lower, scaled, lower=1)[0] if len(scaled) else scaled

    def dependences(self, matrix: Floats) -> Floats:
        """For each dropped column, the row that subtracts its fit by the kept ones from it."""
        rows = -self.solve(matrix[self.dropped])
        rows[np.arange(len(rows)), self.dropped] = 1.0
        return rows
