"""Rows in memory, as a ``Source``. Streams and Dask hand each of their blocks to one of these."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import numpy as np

from fastgd.data.cells import all_finite
from fastgd.data.memory.containers import as_matrix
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
from fastgd.data.memory.views import viewed_moments
from fastgd.data.moments import Moments, surveyed
from fastgd.data.polynomial import Basis
from fastgd.data.source import Bend, View, costs_on_cpu, is_mostly_empty, product_work
from fastgd.kernels.covariance import FAR
from fastgd.kernels.layouts import Columns, Data, Dense, Rows, Sparse
from fastgd.kernels.losses import Loss
from fastgd.kernels.machine.arrays import Floats, padded
from fastgd.kernels.machine.simd import LANES
from fastgd.kernels.sums import exact, gradient, lengths, moments
from fastgd.lazy import lazy


class Table(Selection):
    """A selection of rows, and the sums over them."""

    repeatable = True
    costs = property(costs_on_cpu)

    def for_each(self, function: Callable[["Table"], None]) -> None:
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
        three.sort(axis=0)
        return three[1]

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
        far = np.flatnonzero((some.mean**2 > FAR * some.variance)[: X.width] & (origin != 0))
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
        self, center: Floats, thetas: Floats, losses: list[Loss], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``."""
        (data, rows), d = self._pass_for_sums(slopes or len(thetas) > 3), self.width
        X, shape = data.X, (len(thetas), padded(d + gradient.SUMS))
        at = center_for(X, center), uncentered(X, center, thetas), np.array(losses), slopes
        sums = rows.total(gradient.gradient, (data, *at), shape, self.row_work * len(thetas))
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

    def moments(
        self, *, diagonal: bool = False, bend: Bend | None = None, view: View | None = None
    ) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        d, size = self.width, self.width + self.n_targets
        if view is not None:
            return viewed_moments(self, view, bend)
        if self.weight == 0:
            self.check_values()
            nothing = np.zeros(size), np.zeros(size), np.zeros(size if diagonal else (size, size))
            return Moments(0.0, self.n_rows, d, *nothing, self.features.basis)
        X: Rows = self.features.staged
        origin, fixed = self.origin, 0
        if bend is not None:  # the kernel takes residuals about the origin
            origin, fixed = np.append(bend.center, origin[d:]), size
        if self.sparse_rows is not None and (diagonal or is_mostly_empty(self)):
            X = self.sparse_rows
            origin = np.append(np.zeros(d) if X.shift is None else X.shift, origin[d:])
            fixed = max(fixed, d)
        found = surveyed(
            lambda at: self._measure(X, at, diagonal, bend), origin, self.check_values, fixed
        )
        if bend is None and found.variance.min() < 1e-290:
            self._refuse_underflow(found)
        return found

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets, without reading X."""
        stand_in = as_matrix(self.y[:, :1], 1)
        targets = replace(self, features=Features(stand_in, None, self.features.n_jobs))
        try:
            return targets.moments(diagonal=True)
        except ValueError:
            self.check_values()  # names y, where the stand-in would name X
            raise

    def _refuse_underflow(self, found: Moments) -> None:
        size = np.abs(found.origin) + np.abs(found.offset)
        for j in np.flatnonzero((found.variance < 1e-290) & (found.offset != 0) & (size < 1e-140)):
            labels = self.features.matrix.labels or range(self.n_features)
            column = f"X, column {labels[j]!r}" if j < len(labels) else "y"
            if j < len(labels) or j >= self.width:
                raise ValueError(f"{column} is too small: its squares underflow. Rescale it.")

    def sample(self, n_rows: int, rough: bool) -> tuple[Moments, float]:
        """Moments of some rows, ``rough`` ones in float32, and their share of all the weight."""
        some = self.spread(n_rows)
        if rough and self.features.basis is None and self.sparse_rows is None:
            found = some._measure(self.features.staged, some.origin, False, dtype="f4")[0]
            if np.isfinite(found.variance).all():
                return found, some.weight / self.weight
        return some.moments(), some.weight / self.weight

    def _measure(
        self, X: Rows, origin: Floats, diagonal: bool, bend: Bend | None = None, dtype: str = "f8"
    ) -> tuple[Moments, bool]:
        """One pass for the moments about an origin, as ``Moments.from_sums`` gives them."""
        size, at = padded(len(origin) + 1), None
        if bend is not None:
            theta = uncentered(X, bend.center, bend.theta)
            at = moments.Curvature(theta, bend.target, bend.loss, bend.damping)
        products = 0.0 if diagonal else product_work(self.row_entries, isinstance(X, Sparse))
        tiling = tiling_for_moments(X, self.n_targets, diagonal, dtype)
        rows = self.features.make_pass(X, tiling, self.rows)
        shape, work = (2 if diagonal else size, size), 2 * self.row_work + products
        sums = rows.total(moments.moments, (self.data(X), origin, at), shape, work)
        basis = self.features.basis
        return Moments.from_sums(sums, diagonal, origin, self.width, self.n_rows, basis)

    def residuals(self, center: Floats, thetas: Floats) -> Floats:
        """Prediction less target for each row, with a column for each target."""
        if thetas.any():
            fitted = self.features.predict(center, thetas, self.rows)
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
