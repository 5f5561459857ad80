"""Rows in memory, as a ``Source``. Streams and Dask hand each of their blocks to one of these."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastgd.data.cells import LARGEST, all_finite, check_finite, place
from fastgd.data.containers import (
    FLOATS,
    as_dense,
    as_matrix,
    as_values,
    as_weights,
    check_targets,
)
from fastgd.data.features import BLOCK_VALUES, NO_ROWS, Features, left_to_center, uncentered
from fastgd.data.moments import Moments, surveyed
from fastgd.data.polynomial import Basis
from fastgd.data.source import Bend, View, costs_on_cpu, is_mostly_empty, product_work
from fastgd.data.views import viewed_moments
from fastgd.data.workspace import (
    Pass,
    Tiling,
    center_for,
    make_scratch,
    tiling_for_moments,
    tiling_for_sums,
)
from fastgd.kernels import exact, gradient, moments
from fastgd.kernels.arrays import Array, Floats, Indices, padded
from fastgd.kernels.covariance import FAR
from fastgd.kernels.losses import Loss
from fastgd.kernels.rows import IN_ORDER, Columns, Data, Dense, Rows, Sparse
from fastgd.kernels.simd import LANES
from fastgd.lazy import lazy


@dataclass(eq=False)
class Table:
    """Features, a matrix of targets and weights; all of their rows, or those in ``rows``."""

    features: Features
    y: Array
    weights: Floats
    flat: bool = True  # whether the user's y was 1-D
    rows: Indices = field(default_factory=lambda: IN_ORDER)
    repeatable = True
    costs = property(costs_on_cpu)

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        weights: Any = None,
        n_jobs: int | None = 1,
        *,
        allow_flat: bool = False,
    ) -> Self:
        """Check the shapes and types of the user's arguments. There may be no rows."""
        matrix = as_matrix(X, n_jobs, allow_flat=allow_flat)
        y = y if y is None else as_values(y, "y")
        check_targets(y, matrix.n_rows)
        targets = y[:, None] if y.ndim == 1 else y
        if targets.dtype not in FLOATS or as_dense(targets) is None:
            targets = np.require(targets, np.float64, ["C", "A"])
        weights = as_weights(weights, len(y))
        table = cls(Features(matrix, None, n_jobs), targets, weights, y.ndim == 1)
        if weights.size and not (table._least_weight >= 0 and table.weight < LARGEST):
            for row in np.flatnonzero(~((weights >= 0) & (weights < LARGEST)))[:1].tolist():
                cell = place("sample_weight", row)
                raise ValueError(f"{cell} is {weights[row]}. It must be finite and not negative.")
        return table

    def require_rows(self) -> Self:
        """Refuse a table with nothing to learn from."""
        if self.n_rows == 0:
            raise ValueError(NO_ROWS)
        if self.weight == 0:
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
        return self

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.features.width

    @property
    def n_targets(self) -> int:
        """The number of targets."""
        return int(self.y.shape[1])

    @property
    def n_features(self) -> int:
        """The number of the user's columns."""
        return self.features.matrix.layout.width

    @property
    def labels(self) -> list[Any] | None:
        """The names of the user's columns, if they have any."""
        return self.features.matrix.labels

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.rows.size or len(self.y)

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""
        return self.features.row_entries

    @property
    def row_work(self) -> float:
        """The cost of reading a row, in dense values."""
        return self.features.row_work

    @lazy
    def counted(self) -> Indices | None:
        """The rows whose weight is not zero, or None if that is all of them."""
        if self._least_weight > 0:
            return None
        kept = np.flatnonzero(self._weights_in_use)
        return self.rows[kept] if self.rows.size else kept

    @lazy
    def _least_weight(self) -> float:
        return float(self._weights_in_use.min()) if self.weights.size else 1.0

    @lazy
    def weight(self) -> float:
        """The sum of the weights."""
        if not self.weights.size:
            return float(self.n_rows)
        with np.errstate(all="ignore"):  # this sum is also how unusable weights are found
            return float(self._weights_in_use.sum())

    @property
    def effective_rows(self) -> float:
        """The number of equal weights that would be as informative as these (Kish, 1965)."""
        shares = self._weights_in_use / self.weight
        return float(1.0 / shares.dot(shares)) if shares.size else self.n_rows

    @property
    def _weights_in_use(self) -> Floats:
        return self.weights[self.rows] if self.weights.size and self.rows.size else self.weights

    def for_each(self, function: Callable[["Table"], None]) -> None:
        """Call a function on this table, as the only chunk of a stream."""
        function(self)

    def subset(self, rows: Indices) -> Self:
        """Only these rows, of which there must be some. Nothing is copied."""
        return type(self)(self.features, self.y, self.weights, self.flat, rows)

    def without_targets(self) -> Self:
        """The same rows with y = 0, whose gradient is a product with the Hessian."""
        return replace(self, y=np.zeros((len(self.y), 1)))

    def reweighted(self, factors: Floats) -> Self:
        """The same rows, with each weight multiplied by a factor."""
        weights = factors * self.weights if self.weights.size else factors
        return replace(self, weights=as_weights(weights, len(weights)))

    def spread(self, count: int, run: int = 1) -> Self:
        """About ``count`` rows that carry weight: a ``run`` at random from each stretch of rows.

        Runs make a poorer sample, but one that is many times quicker to read from columns.
        """
        pool = self.rows if self.counted is None else self.counted
        total = pool.size or self.n_rows
        if total <= count:
            return self
        picks = _spread(total, count, run).copy()
        return self.subset(pool[picks] if pool.size else picks)

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""
        if basis is self.features.basis:
            return self
        return replace(self, features=Features(self.features.matrix, basis, self.features.n_jobs))

    def expanded(self, basis: Basis | None) -> Self:
        """The same rows, in a basis of this kind that suits them."""
        if basis is not None and basis.movable and self.weight:
            basis = self.spread(4096).moments(diagonal=True).standardizing(basis)
        return self.in_basis(basis)

    def data(self, X: Rows, target: int | None = None) -> Data:
        """What kernels read, with every target or one."""
        y = as_dense(self.y if target is None else self.y[:, target : target + 1])
        assert y is not None
        return Data(X, y, self.weights)

    def check_values(self) -> None:
        """Raise for the first unusable value in X or y."""
        self.features.check_values()
        check_finite(self.y[:, 0] if self.flat else self.y, "y")

    @lazy
    def origin(self) -> Floats:
        """A typical value of each term and target: the median of three rows."""
        pool = self.rows if self.counted is None else self.counted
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
        if self.features.matrix.duplicates:
            return None if X.width <= 1024 else X
        stored = X.columns[: X.starts[-1]]
        blocks = np.array_split(stored, 1 + stored.size // max(BLOCK_VALUES, X.width))
        counts = sum(np.bincount(block.astype(np.intp), minlength=X.width) for block in blocks)
        full = far[np.asarray(counts)[far] == len(self.y)]
        shift = np.zeros(X.width)
        shift[full] = origin[full]
        return X._replace(shift=shift) if full.size else X

    @property
    def fastest(self) -> Rows:
        """The layout for passes that can work on many rows at once."""
        X = self.features.rows
        return (self.sparse_rows or self.features.staged) if isinstance(X, Sparse) else X

    @lazy
    def _passes(self) -> dict[bool, tuple[Data, Pass]]:
        return {}

    def _pass_for_sums(self, twice: bool) -> tuple[Data, Pass]:
        """A pass that is kept, since a descent makes many."""
        if twice not in self._passes:
            X = self.fastest
            if type(X) in (Dense, Columns) and X.width <= 64 and self.n_targets > 3:
                X = self.features.staged  # packing is soon repaid
            tiling = tiling_for_sums(X, not self.rows.size, twice)
            self._passes[twice] = self.data(X), self.features.make_pass(X, tiling, self.rows)
        return self._passes[twice]

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[Loss], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the sums of ``kernels.gradient``."""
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
        """The mean squared error's gradients, as ``kernels.exact`` takes them. For small tables."""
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
            labels = self.features.matrix.labels or range(self.width)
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
        fitted = self.features.predict(center, thetas, self.rows)
        fitted -= self.y[self.rows] if self.rows.size else self.y
        if not np.isfinite(fitted).all():
            self.check_values()
        return fitted

    def longest_row(self, center: Floats, gain: Floats) -> float:
        """The largest value of sum(gain * (x - center) ** 2) over the rows."""
        X: Rows = self.sparse_rows or self.features.staged
        left = left_to_center(X, center)
        empty = 0.0 if left is None else float(gain @ left**2)
        arguments = X, np.array(center if left is None else left), np.array(gain), empty
        rows = self.features.make_pass(X, tiling_for_moments(X, 0, True, "f8"), self.rows)
        return float(rows.total(moments.longest_row, arguments, (1,), self.row_work, np.maximum)[0])

    @lazy
    def dense(self) -> "Table":
        """A copy of all the rows, kept for the epochs to come. For small tables."""
        return self.copy_rows(0, self.n_rows, parts=1 + self.n_rows * self.width // 2**18)

    def copy_rows(self, start: int, stop: int, **options: Any) -> "Table":
        """A range of this table's rows as a dense table of terms, by ``Features.take``."""
        terms = self.features.take(self.rows, start, stop, **options)
        return self.with_terms(
            terms, self.rows[start:stop] if self.rows.size else slice(start, stop)
        )

    def with_terms(self, terms: Any, rows: Indices | slice) -> "Table":
        """A table of the given terms, with the targets and weights of these rows."""
        matrix = as_matrix(terms, 1)
        weights = as_weights(self.weights[rows] if self.weights.size else None, matrix.n_rows)
        return Table(Features(matrix, None, self.features.n_jobs), self.y[rows], weights, self.flat)


@functools.lru_cache(maxsize=4)
def _spread(total: int, count: int, run: int) -> Indices:
    total, count = total // run, count // run
    places = (np.arange(count) + np.random.default_rng(0).random(count)) * (total / count)
    picks = np.minimum(places.astype(np.int64), total - 1)
    return (run * picks[np.diff(picks, prepend=-1) > 0, None] + np.arange(run)).ravel()
