"""Rows in memory, as a ``Source``. Streams and Dask hand each of their blocks to one of these."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np

from fastgd.data.cells import all_finite
from fastgd.data.memory.containers import as_matrix, as_targets, as_weights
from fastgd.data.memory.features import (
    BLOCK_VALUES,
    Features,
    center_for,
    has_sparse_powers,
    left_to_center,
    uncentered,
)
from fastgd.data.memory.parts import Pass
from fastgd.data.memory.selection import Selection
from fastgd.data.memory.tiles import Tiling, make_scratch, tiling_for_moments, tiling_for_sums
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments, surveyed
from fastgd.data.polynomial import Basis
from fastgd.data.source import Chunk, costs_on_cpu, is_mostly_empty, product_work
from fastgd.kernels.covariance import SPARSE_FAR
from fastgd.kernels.layouts import Columns, Data, Dense, Rows, Sparse
from fastgd.kernels.losses import SQUARED, LossShape
from fastgd.kernels.machine.arrays import Floats, Indices, padded
from fastgd.kernels.machine.simd import LANES
from fastgd.kernels.sums import exact, gradient, lengths, moments
from fastgd.lazy import lazy

T = TypeVar("T")
_ALL_TERMS: Indices = np.empty(0, np.int64)  # as a support
_PACKED_WIDTH = 512  # beyond it, a tile leaves the cache, and variances are quicker without one
_GATHERED_SHARE = 1 / 16  # of the terms; with fewer that are not zero, only those are multiplied


def _support(thetas: Floats) -> Indices:
    """The terms whose coefficients may not be zero, if they are few. Otherwise none are listed."""
    is_used = np.logical_or.reduce(thetas[:, :-1] != 0)
    is_used[0] = True  # so that the list is not empty
    is_few = np.count_nonzero(is_used) < _GATHERED_SHARE * len(is_used)
    return np.flatnonzero(is_used) if is_few else _ALL_TERMS


class Table(Selection):
    """A selection of rows, and the sums over them."""

    repeatable = True
    costs = property(costs_on_cpu)

    @property
    def resident(self) -> Self:
        """The table itself."""
        return self

    in_memory = resident

    def collect(self) -> Self:
        """The table itself, whatever its size."""
        return self

    def reduce(self, statistic: Callable[[Chunk], T]) -> T:
        """The statistic of this one chunk."""
        return statistic(self)

    def map(self, transform: Callable[[Chunk], Chunk]) -> Chunk:
        """The one chunk, transformed."""
        return transform(self)

    def _with(self, **changes: Any) -> Self:
        other = super()._with(**changes)
        other.sparse_rows = self.sparse_rows  # the shifts take a pass to find
        return other

    def for_each(self, function: Callable[["Table"], None], shuffle_key: int | None = None) -> None:
        """Call a function on this table, as the only chunk of a stream."""
        function(self)

    def expanded(self, basis: Basis | None) -> Self:
        """The same rows, in a basis of this kind that suits them."""
        if basis is not None and basis.movable and self.weight:
            columns = self.spread(4096).moments(diagonal=True)
            # Shifting would fill in sparse rows, and modest columns near zero can do without.
            mean, variance = columns.mean[: self.width], columns.variance[: self.width]
            modest = (variance == 0) | ((variance > 1e-30) & (variance < 1e30))
            plain = np.all(modest & (mean**2 <= 9 * variance))
            if not (plain and has_sparse_powers(self.features.matrix, basis)):
                basis = columns.standardizing(basis)
        return self.in_basis(basis)

    @lazy
    def origin(self) -> Floats:
        """A typical value of each term and target: the median of three rows."""
        pool = self.rows
        if self._least_weight == 0:  # listing all the rows that count would take longer than a pass
            step = 1 + self.n_rows // 64
            some = pool[::step] if pool.size else np.arange(0, self.n_rows, step)
            pool = some[self.weights[some] > 0]
            pool = pool if pool.size > 2 or self.counted is None else self.counted
        last = (pool.size or self.n_rows) - 1
        rows = np.array([0, last // 2, last], np.int64)
        rows = pool[rows] if pool.size else rows
        three = np.concatenate([self.features.few(rows), self.y[rows]], axis=1, dtype=np.float64)
        a, b, c = three
        return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))

    @lazy
    def sparse_rows(self) -> Sparse | None:
        """Sparse rows, with columns that lie far from zero shifted if every row stores them.

        Centring sparse sums afterwards cancels digits only in such columns, Unix times for one.
        """
        X = self.features.rows
        if not isinstance(X, Sparse):
            return None
        origin = self.origin[: X.width]
        if not origin.any():
            return X
        some = self.spread(64)._measure(X, np.zeros_like(self.origin), True)[0]
        far = np.flatnonzero((some.mean**2 > SPARSE_FAR * some.variance)[: X.width] & (origin != 0))
        if far.size == 0:
            return X
        if X.duplicates:
            return None if X.width <= 1024 else X
        stored = X.columns[: X.starts[-1]]
        blocks = np.array_split(stored, 1 + stored.size // max(BLOCK_VALUES, X.width))
        counts = sum(np.bincount(block.astype(np.intp), minlength=X.width) for block in blocks)
        full = far[np.asarray(counts)[far] == len(self.y)]
        shift = np.zeros(X.width)
        shift[full] = origin[full]
        return X._replace(shift=shift) if full.size else X

    @property
    def centerable(self) -> Rows:
        """The layout for sums about a centre, which sparse rows cannot always take in place."""
        X = self.features.rows
        return (self.sparse_rows or self.features.staged) if isinstance(X, Sparse) else X

    @lazy
    def _passes(self) -> dict[bool, tuple[Data, Pass]]:
        return {}

    def _pass_for_sums(self, twice: bool) -> tuple[Data, Pass]:
        """A pass that is kept, since a descent makes many."""
        if twice not in self._passes:
            X = self.centerable
            if type(X) in (Dense, Columns) and X.width <= 64 and self.n_targets > 3:
                X = self.features.staged  # packing is soon repaid
            tiling = tiling_for_sums(X, not self.rows.size, twice)
            self._passes[twice] = self.data(X), self.features.make_pass(X, tiling, self.rows)
        return self._passes[twice]

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[LossShape], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``."""
        data = self._pass_for_sums(slopes or len(thetas) > 3)[0]
        return self._gradient(data, center, thetas, losses, slopes)

    def _gradient(
        self, data: Data, center: Floats, thetas: Floats, losses: list[LossShape], slopes: bool
    ) -> Floats:
        rows, d = self._pass_for_sums(slopes or len(thetas) > 3)[1], self.width
        X, shape = data.X, (len(thetas), padded(d + gradient.SUMS))
        at = center_for(X, center), uncentered(X, center, thetas), np.array(losses), slopes
        # Without slopes, NaN would go unseen in the columns that a support leaves out.
        is_long = slopes and type(X) is Dense and d > _PACKED_WIDTH
        arguments = data, *at, _support(thetas) if is_long else _ALL_TERMS
        sums = rows.total(gradient.gradient, arguments, shape, self.row_work * len(thetas))
        if not all_finite(sums[:, : d + gradient.SUM_UZ + 1]):
            self.check_values()
        if slopes and (left := left_to_center(X, center)) is not None:
            sums[:, :d] -= sums[:, d + gradient.SUM_U, None] * left
        return sums[:, : d + gradient.SUMS]

    def exact_gradient(self, center: Floats, powers: Floats) -> Floats:
        """The squared error's gradients in twice the precision, for small tables."""
        columns, d = self.in_basis(None).features, self.width
        terms = (self.features.basis or Basis.plain(d, 1, False, False)).terms()
        work, out = np.zeros((3, d * exact.PAIR)), np.zeros((len(powers), d + 1, exact.PAIR))
        arguments = self.data(columns.staged), terms, np.array(center), powers, work
        scratch = make_scratch(columns.staged, Tiling(LANES))
        exact.exact_gradient(*arguments, self.rows, 0, self.n_rows, scratch, out)
        return out[..., 0] / self.weight

    def row_sum(self, center: Floats, factors: Floats) -> Floats:
        """The sum of (x - center, 1) times a factor for each row. Weights are not applied."""
        # This is the squared error's gradient at theta = 0, for the targets -factors.
        targets = as_targets(self._for_all_rows(-factors)[:, None])
        assert targets is not None
        data = self._unweighted._pass_for_sums(True)[0]._replace(y=targets)
        zero = np.zeros((1, self.width + 1))
        return self._unweighted._gradient(data, center, zero, [SQUARED], True)[0, : self.width + 1]

    @lazy
    def _unweighted(self) -> Self:
        """A table of its own, since kernels leave weights in the scratch that a table keeps."""
        return self._with(weights=as_weights(None, 0))

    def moments(self, *, diagonal: bool = False) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        d, size = self.width, self.width + self.n_targets
        if self.weight == 0:
            self.check_values()
            nothing = np.zeros(size), np.zeros(size), np.zeros(size if diagonal else (size, size))
            return Moments(0.0, self.n_rows, d, *nothing, self.features.basis)
        X: Rows = self.features.staged
        origin, fixed = self.origin, 0
        if self.sparse_rows is not None and (diagonal or is_mostly_empty(self)):
            X = self.sparse_rows
            origin = np.append(np.zeros(d) if X.shift is None else X.shift, origin[d:])
            fixed = d
        elif diagonal and type(self.features.rows) is Dense and d > _PACKED_WIDTH:
            X = self.features.rows
        found = surveyed(
            lambda at: self._measure(X, at, diagonal), origin, self.check_values, fixed
        )
        if found.variance.min() < 1e-290:
            self._refuse_underflow(found)
        found.find_steady(self.features.precisions, self._term_ranges)
        return found

    def _term_blocks(self, terms: Indices) -> Iterator[Self]:
        """Tables of only these terms, a block of rows at a time."""
        features = self.features
        whole = features.terms.whole if features.terms else None
        held = float(self.width)  # values for each row, while a block is made
        if isinstance(features.rows, Sparse):
            held = self.row_entries / 8
        elif whole is not None and not self.rows.size:
            held = len(terms)
        # Each block has a matrix of products to merge, and may as well be a few times its size.
        values = max(BLOCK_VALUES, min(4 * len(terms) ** 2, MAX_MOMENT_WIDTH**2))
        size = int(values // max(held, 0.125)) + 1
        for start in range(0, self.n_rows, size):
            stop = min(start + size, self.n_rows)
            rows = self.rows[start:stop] if self.rows.size else slice(start, stop)
            if whole is None:
                block = features.take(self.rows, start, stop)
            else:  # slicing CSR copies it, even whole
                block = whole if stop - start == len(self.y) and not self.rows.size else whole[rows]
            yield self.with_terms(block[:, terms], rows)

    def copy_of_terms(self, terms: Indices) -> Self:
        """A table of only these terms."""
        blocks = list(self._term_blocks(terms))
        return blocks[0] if len(blocks) == 1 else blocks[0].stack(blocks[1:])

    def weighted_columns(self, terms: Indices | None) -> Any:
        """These sparse terms, or all, as CSC. Each row is times sqrt(its share of the weight)."""
        assert self.features.terms is not None
        rows = self.features.terms.whole
        rows = rows if terms is None else rows[:, terms]
        columns = (rows[self.rows] if self.rows.size else rows).tocsc()
        columns = columns.astype(np.float64, copy=False)
        shares = (self.row_weights[columns.indices] if self.weights.size else 1.0) / self.weight
        columns.data *= np.sqrt(shares)
        return columns

    def term_moments(self, terms: Indices) -> Moments:
        """The moments of only these terms, and of the targets."""
        return functools.reduce(operator.add, map(Table.moments, self._term_blocks(terms)))

    def _term_ranges(self, terms: Indices) -> Floats:
        """The largest less the smallest value of these terms, among rows that carry weight."""
        extremes = []
        for block in self.counted_only()._term_blocks(terms):
            values = block.features.take(block.rows, 0, block.n_rows)
            extremes += [values.min(axis=0), values.max(axis=0)]
        return np.ptp(extremes, axis=0)

    def sparse_pattern(self) -> tuple[Indices, Indices] | None:
        """CSR's ``indptr`` and ``indices`` for the terms, if they are stored that way."""
        if self.features.terms is None or not isinstance(self.features.rows, Sparse):
            return None
        matrix = self.features.terms.whole
        return matrix.indptr, matrix.indices[: matrix.indptr[-1]]

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets, without reading X."""
        y = self.y if self.weight else np.zeros_like(self.y)  # rows that are left out may be NaN
        features = Features(as_matrix(y[:, :1], 1), None, self.features.n_jobs)
        targets = Table(features, y, self.weights, self.flat, self.rows)
        try:
            return targets.moments(diagonal=True)
        except ValueError:
            self.check_values()  # names y, where the stand-in would name X
            raise

    def _refuse_underflow(self, found: Moments) -> None:
        size = np.abs(found.origin) + np.abs(found.offset)
        for j in np.flatnonzero((found.variance < 1e-290) & (found.offset != 0) & (size < 1e-140)):
            labels = self.features.matrix.labels or range(self.features.matrix.layout.width)
            column = f"X, column {labels[j]!r}" if j < len(labels) else "y"
            if j < len(labels) or j >= self.width:
                raise ValueError(f"{column} is too small: its squares underflow. Rescale it.")

    def rough_moments(self) -> Moments | None:
        """Moments from products in float32, where those are quicker and do not overflow."""
        if self.features.basis is not None or self.sparse_rows is not None:
            return None
        found = self._measure(self.features.staged, self.origin, False, dtype="f4")[0]
        if not np.isfinite(found.variance).all():
            return None
        found.find_steady(self.features.precisions, self._term_ranges)
        return found

    def _measure(
        self, X: Rows, origin: Floats, diagonal: bool, dtype: str = "f8"
    ) -> tuple[Moments, bool]:
        """One pass for the moments about an origin, as ``Moments.from_sums`` gives them."""
        size = padded(len(origin) + 1)
        products = 0.0 if diagonal else product_work(self.row_entries, isinstance(X, Sparse))
        tiling = tiling_for_moments(X, self.n_targets, diagonal, dtype)
        rows = self.features.make_pass(X, tiling, self.rows)
        shape, work = (2 if diagonal else size, size), 2 * self.row_work + products
        sums = rows.total(moments.moments, (self.data(X), origin), shape, work)
        basis = self.features.basis
        return Moments.from_sums(sums, diagonal, origin, self.width, self.n_rows, basis)

    def residuals(self, center: Floats, thetas: Floats) -> Floats:
        """Prediction less target for each row, with a column for each target."""
        if thetas.any():
            fitted = self.features.predict(center, thetas, self.rows, self.centerable)
        else:  # as at the start of a fit, which is spared compiling one more kernel
            fitted = np.zeros((self.n_rows, len(thetas)))
        fitted -= self.y[self.rows] if self.rows.size else self.y
        if not all_finite(fitted):
            self.check_values()
        return fitted

    def longest_row(self, center: Floats, gain: Floats) -> float:
        """The largest value of sum(gain * (x - center) ** 2) over the rows."""
        X: Rows = self.sparse_rows or self.features.staged
        left = left_to_center(X, center)
        empty = 0.0 if left is None else float(gain @ left**2)
        arguments = X, np.array(center if left is None else left), np.array(gain), empty
        rows = self.features.make_pass(X, tiling_for_moments(X, 0, True, "f8"), self.rows)
        return float(rows.total(lengths.longest_row, arguments, (1,), self.row_work, np.maximum)[0])

    def kurtosis(self, mean: Floats, variance: Floats) -> Floats:
        """E[z ** 4] / E[z ** 2] of each term, for z standardised by this mean and variance.

        These rows may be a sample of those that the moments are of. The ratio then stays right if
        it holds too many or too few of a term's outliers.
        """
        X: Rows = self.sparse_rows or self.features.staged
        left = left_to_center(X, mean)
        scale = np.divide(1.0, np.sqrt(variance), out=np.zeros(self.width), where=variance > 0)
        arguments = X, self.weights, np.array(mean if left is None else left), scale
        rows = self.features.make_pass(X, tiling_for_moments(X, 0, True, "f8"), self.rows)
        second, fourth = rows.total(lengths.even_powers, arguments, (2, self.width), self.row_work)
        if left is not None:
            at_zero = (left * scale) ** 2
            second += self.weight * at_zero
            fourth += self.weight * at_zero**2
        return np.divide(fourth, second, out=np.zeros(self.width), where=second > 0)
