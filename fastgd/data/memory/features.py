"""The terms of a matrix in memory: how kernels should read them, predictions, and what is wrong."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastgd.data.cells import LARGEST, check_finite, describe, place
from fastgd.data.memory.containers import Matrix, as_matrix
from fastgd.data.memory.parts import Pass
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows, tiling_for_sums
from fastgd.data.polynomial import Basis
from fastgd.kernels.layouts import IN_ORDER, NARROW, Coded, Rows, Sparse, Staged
from fastgd.kernels.machine.arrays import EPS, Array, Floats, Indices, aligned, padded
from fastgd.kernels.machine.simd import LANES
from fastgd.kernels.machine.threads import in_parallel
from fastgd.kernels.pack import unpack
from fastgd.kernels.sums.products import predict

BLOCK_VALUES = 2**19
_SPARSE_TERMS = 2**26  # the most stored products of sparse columns: 800 MB
NO_ROWS = "X has no rows (0 samples), and at least 1 is required."


def no_rows(n_dropped: int) -> str:
    """The message for a fit or a score that has no rows."""
    return f"All {n_dropped:,} rows were left out for a missing value." if n_dropped else NO_ROWS


def has_sparse_powers(matrix: Matrix, basis: Basis) -> bool:
    """Whether the plain powers of these rows are so mostly zeros that they are best kept as CSR."""
    if not isinstance(matrix.layout, Sparse) or basis.degree > 3 or basis.width < 256:
        return False
    counts = np.bincount(np.diff(matrix.layout.starts.astype(np.int64)))
    powers = (
        math.comb(k + basis.degree, k) * int(counts[k]) for k in np.flatnonzero(counts).tolist()
    )
    return sum(powers) < min(0.1 * basis.width * matrix.n_rows, _SPARSE_TERMS)


def _sparse_terms(matrix: Matrix, basis: Basis, n_jobs: int | None) -> Matrix | None:
    if not (basis.is_plain and has_sparse_powers(matrix, basis)):
        return None
    from sklearn.preprocessing import PolynomialFeatures

    Features(matrix, None, n_jobs).check_values()
    tidy = matrix.whole.astype(np.float64)
    tidy.sum_duplicates()
    options = {"interaction_only": basis.interaction_only, "include_bias": False}
    expansion = PolynomialFeatures(basis.degree, **options).set_output(transform="default")
    return as_matrix(expansion.fit_transform(tidy), n_jobs)


class Features:
    """A matrix, expanded into polynomial terms if there is a basis.

    ``rows`` is the layout for gradients and predictions, and ``staged`` that for all else, which
    leaves out any levels. ``row_entries`` counts the values stored in a typical row, and
    ``row_work`` is the cost of reading one, in dense values.
    """

    def __init__(self, matrix: Matrix, basis: Basis | None, n_jobs: int | None) -> None:
        encoded = matrix.encoded
        gaps, factors = (encoded.gaps, encoded.factors) if encoded else (None, None)
        n_gaps, n_levels = gaps.n_terms if gaps else 0, int(factors.firsts[-1]) if factors else 0
        if basis is not None and basis.n_extra != n_gaps + n_levels:
            basis = replace(basis, n_extra=n_gaps + n_levels)
        self.matrix, self.basis, self.n_jobs = matrix, basis, n_jobs
        self.terms: Matrix | None = None  # the matrix of the terms themselves, where there is one
        if not (gaps or factors):
            self.terms = matrix if basis is None else _sparse_terms(matrix, basis, n_jobs)
        if self.terms is not None:
            self.rows: Rows = self.terms.layout
            self.staged = Staged(self.terms.layout, None, None, self.rows.width)
        else:
            width = (matrix.layout.width if basis is None else basis.n_monomials) + n_gaps
            self.staged = Staged(matrix.layout, basis.terms() if basis else None, gaps, width)
            self.rows = Coded(self.staged, factors, width + n_levels) if factors else self.staged
        self.width = self.rows.width
        self.row_entries, effort = float(self.width), 2 if self.terms is None else 1
        if isinstance(self.rows, Sparse):
            self.row_entries, effort = float(self.rows.starts[-1]) / max(1, matrix.n_rows), 8
        elif factors:
            self.row_entries, effort = float(self.staged.width + factors.codes.width), 4
        self.row_work = 4 + effort * self.row_entries

    def precisions(self) -> Floats | float:
        """The relative spacing of the values in each of ``Moments``' columns."""
        precisions = self.matrix.precisions()
        if self.basis is not None or self.staged.gaps is None:
            return precisions
        return np.append(precisions, np.full(self.staged.gaps.n_terms, EPS))

    def make_pass(self, X: Rows, tiling: Tiling, order: Indices) -> Pass:
        """A pass over the rows in an order, in one of the layouts."""
        return Pass(X, tiling, order, order.size or self.matrix.n_rows, self.n_jobs)

    def room_for(self, count: int) -> Floats:
        """Memory that ``take`` can put this many rows in."""
        width = self.staged.width
        stride = width if width <= NARROW else width + -width % LANES
        return aligned(count + -count % LANES, stride, make=np.empty)

    def take(
        self,
        order: Indices,
        start: int,
        stop: int,
        center: Floats | None = None,
        *,
        parts: int = 1,
        room: Floats | None = None,
    ) -> Floats:
        """Positions ``start`` to ``stop`` of an order as float64 rows, less ``center``."""
        X, count = self.staged, stop - start
        out = self.room_for(count) if room is None else room
        center = np.zeros(X.width) if center is None else np.array(center)
        share = padded(math.ceil(count / parts))

        def fill(part: int) -> None:
            first, scratch = start + part * share, make_scratch(X, Tiling(tile_rows(X)), share)
            unpack(X, center, order, first, min(stop, first + share), scratch, out[part * share :])

        in_parallel(fill, parts, self.n_jobs)
        return out[:count, : X.width]

    def few(self, rows: Indices) -> Array:
        """A few rows of terms, in any type."""
        whole = self.terms.whole if self.terms else None
        if isinstance(whole, np.ndarray):
            return whole[rows]
        if whole is None:
            return self.take(rows, 0, len(rows))
        stored = (slice(whole.indptr[row], whole.indptr[row + 1]) for row in rows)
        return np.array(
            [np.bincount(whole.indices[at], whole.data[at], self.width) for at in stored]
        )

    def ranges(self, n_rows: int) -> Iterator[tuple[int, int]]:
        """Cut positions into blocks that are small enough to hold dense."""
        size = max(1, BLOCK_VALUES // max(1, self.staged.width))
        return ((start, min(start + size, n_rows)) for start in range(0, n_rows, size))

    def predict(
        self, center: Floats, thetas: Floats, order: Indices = IN_ORDER, layout: Rows | None = None
    ) -> Floats:
        """(x - center) . w + b, with a column for each row (w, b) of ``thetas``."""
        X, n_rows = layout or self.rows, order.size or self.matrix.n_rows
        if n_rows == 0:
            raise ValueError(NO_ROWS)
        fitted = np.empty((len(thetas), n_rows))
        arguments = X, center_for(X, center), uncentered(X, center, thetas), fitted
        rows = self.make_pass(X, tiling_for_sums(X, not order.size, len(thetas) > 1), order)
        if rows.total(predict, arguments, (1,), self.row_work * len(thetas))[0]:
            self.check_values()
        return fitted.T

    def check_values(self) -> None:
        """Raise for the first unusable value. Passes call this when a sum comes out not finite."""
        layout, n_rows = self.matrix.layout, self.matrix.n_rows
        if isinstance(layout, Sparse):
            for start in range(0, int(layout.starts[-1]), BLOCK_VALUES):
                values = layout.values[start : min(start + BLOCK_VALUES, int(layout.starts[-1]))]
                for at in start + np.flatnonzero(~(np.abs(values) <= np.float64(LARGEST))):
                    row = int(np.searchsorted(layout.starts, at, side="right")) - 1
                    labels = self.matrix.labels or range(layout.width)
                    cell = place("X", row, labels[int(layout.columns[at])])
                    raise ValueError(f"{cell} {describe(layout.values[at])}")
        else:
            encoded = self.matrix.encoded
            columns = Features(self.matrix._replace(encoded=None), None, self.n_jobs)
            for start, stop in columns.ranges(n_rows):
                block = columns.take(IN_ORDER, start, stop)
                if encoded is not None and encoded.design.missing != "raise":
                    block[np.isnan(block)] = 0.0
                check_finite(block, "X", start, self.matrix.labels)
        if self.basis is not None:
            for start, stop in self.ranges(n_rows):
                usable = ~(np.abs(self.take(IN_ORDER, start, stop)) > LARGEST).any(axis=1)
                if not usable.all():
                    raise ValueError(
                        f"{place('X', start + int(usable.argmin()))} is too large for degree="
                        f"{self.basis.degree}: its powers overflow. Rescale, or lower degree."
                    )


def left_to_center(X: Rows, center: Floats) -> Floats | None:
    """The part of the centre that kernels do not subtract. None for rows that do it all."""
    if isinstance(X, Coded):
        return np.append(np.zeros(X.numbers.width), center[X.numbers.width :])
    if not isinstance(X, Sparse):
        return None
    return center if X.shift is None else center - X.shift


def uncentered(X: Rows, center: Floats, thetas: Floats) -> Floats:
    """A copy of thetas, whose intercepts take over whatever centring the rows leave undone."""
    thetas, left = np.array(thetas, order="C"), left_to_center(X, center)
    if left is not None:
        thetas[..., -1] -= thetas[..., :-1] @ left
    return thetas


def center_for(X: Rows, center: Floats) -> Floats:
    """A centre for the gradient kernels. Zeros are left out, which spares subtracting them."""
    if isinstance(X, Coded):
        return np.array(center[: X.numbers.width])
    return np.array(center) if isinstance(X, Staged) or np.count_nonzero(center) else np.empty(0)
