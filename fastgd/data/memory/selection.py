"""Rows in memory with their targets and weights, and ways to pick, reweight and copy them."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fastgd.data.cells import LARGEST, check_finite, place
from fastgd.data.memory.containers import (
    Matrix,
    as_matrix,
    as_targets,
    as_values,
    as_weights,
    check_targets,
    is_sparse,
)
from fastgd.data.memory.features import Features, no_rows
from fastgd.data.memory.frames import labels_of
from fastgd.data.polynomial import Basis
from fastgd.data.source import WithoutDesign
from fastgd.kernels.layouts import IN_ORDER, Data, Rows
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.lazy import lazy


@dataclass(eq=False)
class Selection(WithoutDesign):
    """Features, a matrix of targets and weights; all of their rows, or those in ``rows``."""

    features: Features
    y: Array
    weights: Floats
    flat: bool = True  # whether the user's y was 1-D
    rows: Indices = field(default_factory=lambda: IN_ORDER)
    target_labels: list[Any] | None = None  # if the user's y was a table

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
        return cls.with_targets(as_matrix(X, n_jobs, allow_flat=allow_flat), y, weights, n_jobs)

    @classmethod
    def with_targets(cls, matrix: Matrix, y: Any, weights: Any, n_jobs: int | None) -> Self:
        """``read``, for an X that has been described."""
        target_labels = labels_of(y, "y")
        y = y if y is None else as_values(y, "y")
        check_targets(y, matrix.n_rows)
        targets = y[:, None] if y.ndim == 1 else y
        if as_targets(targets) is None:
            targets = np.require(targets, np.float64, ["C", "A"])
        weights = as_weights(weights, len(y))
        table = cls(
            Features(matrix, None, n_jobs), targets, weights, y.ndim == 1, IN_ORDER, target_labels
        )
        if weights.size and not (table._least_weight >= 0 and table.weight < LARGEST):
            for row in np.flatnonzero(~((weights >= 0) & (weights < LARGEST)))[:1].tolist():
                cell = place("sample_weight", row)
                raise ValueError(f"{cell} is {weights[row]}. It must be finite and not negative.")
        return table

    def require_rows(self) -> Self:
        """Refuse a table with nothing to learn from."""
        if self.n_rows == 0:
            raise ValueError(no_rows(self.n_dropped))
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
    def n_jobs(self) -> int | None:
        """The threads that work on these rows may use."""
        return self.features.n_jobs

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
    def copied_width(self) -> int:
        """The values in a row of ``copy_rows``."""
        return int(self.row_entries) if self.has_factors else self.width

    @property
    def row_work(self) -> float:
        """The cost of reading a row, in dense values."""
        return self.features.row_work

    @lazy
    def counted(self) -> Indices | None:
        """The rows whose weight is not zero, or None if that is all of them."""
        if self._least_weight > 0:
            return None
        kept = np.flatnonzero(self.row_weights > 0)
        return self.rows[kept] if self.rows.size else kept

    @lazy
    def _least_weight(self) -> float:
        return float(self.row_weights.min()) if self.weights.size else 1.0

    @lazy
    def weight(self) -> float:
        """The sum of the weights."""
        if not self.weights.size:
            return float(self.n_rows)
        with np.errstate(all="ignore"):  # this sum is also how unusable weights are found
            return float(self.row_weights.sum())

    @property
    def row_weights(self) -> Floats:
        """The weight of each row, or an empty array if all are 1."""
        return self.weights[self.rows] if self.weights.size and self.rows.size else self.weights

    @property
    def explicit_weights(self) -> Floats:
        """The weight of each row, even if all are 1."""
        return self.row_weights if self.weights.size else np.ones(self.n_rows)

    def counted_only(self) -> Self:
        """Only the rows whose weight is not zero."""
        return self if self.counted is None else self.subset(self.counted)

    def _with(self, **changes: Any) -> Self:
        """A selection of the same features."""
        return replace(self, **changes)

    def _for_all_rows(self, values: Floats) -> Floats:
        """Values for the selected rows, placed among zeros for the others."""
        if not self.rows.size:
            return values
        placed = np.zeros(len(self.y))
        placed[self.rows] = values
        return placed

    def subset(self, rows: Indices) -> Self:
        """Only these rows, of which there must be some. Nothing is copied."""
        return type(self)(self.features, self.y, self.weights, self.flat, rows, self.target_labels)

    def for_target(self, target: int) -> Self:
        """The same rows with only one of the targets."""
        return self if self.n_targets == 1 else self._with(y=self.y[:, target : target + 1])

    def without_targets(self) -> Self:
        """The same rows with y = 0, whose gradient is a product with the Hessian."""
        return self._with(y=np.zeros((len(self.y), 1)))

    def with_weights(self, weights: Floats) -> Self:
        """The same rows with other weights. If most of those are zero, their rows are left out."""
        rows, counted = self.rows, weights > 0
        if 0 < 2 * np.count_nonzero(counted) < len(weights):
            rows = rows[counted] if rows.size else np.flatnonzero(counted)
        return self._with(weights=as_weights(self._for_all_rows(weights), len(self.y)), rows=rows)

    def spread(self, count: int, run: int = 1) -> Self:
        """About ``count`` rows that carry weight: a ``run`` at random from each stretch of rows.

        Runs make a poorer sample, but one that is many times quicker to read from columns.
        """
        pool = self.rows if self.counted is None else self.counted
        total = pool.size or self.n_rows
        if total <= count:
            return self
        picks = spread_rows(total, count, run).copy()
        return self.subset(pool[picks] if pool.size else picks)

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""
        if basis == self.features.basis:
            return self
        return replace(self, features=Features(self.features.matrix, basis, self.features.n_jobs))

    def data(self, X: Rows, target: int | None = None) -> Data:
        """What kernels read, with every target or one."""
        y = as_targets(self.y if target is None else self.y[:, target : target + 1])
        assert y is not None
        return Data(X, y, self.weights)

    def check_values(self) -> None:
        """Raise for the first unusable value in X or y."""
        self.features.check_values()
        check_finite(self.y[:, 0] if self.flat else self.y, "y")

    @lazy
    def dense(self) -> Self:
        """A copy of all the rows, kept for the epochs to come. For small tables."""
        return self.copy_rows(0, self.n_rows, parts=1 + self.n_rows * self.width // 2**18)

    def copy_rows(self, start: int, stop: int, **options: Any) -> Self:
        """A range of this table's rows as a dense table of terms, by ``Features.take``."""
        terms = self.features.take(self.rows, start, stop, **options)
        return self.with_terms(
            terms, self.rows[start:stop] if self.rows.size else slice(start, stop)
        )

    def dense_terms(self) -> Floats:
        """The terms as an array. For a few rows."""
        return self.features.take(self.rows, 0, self.n_rows)

    def copy_terms(self) -> Self:
        """A copy with the terms as its columns. Sparse terms stay sparse."""
        rows = self.rows if self.rows.size else np.arange(self.n_rows)
        whole = self.features.terms.whole if self.features.terms else None
        terms = self.features.take(self.rows, 0, self.n_rows) if whole is None else whole[rows]
        return self.with_terms(terms, rows)

    def stack(self, others: list[Self]) -> Self:
        """These rows, followed by those of other results of ``copy_terms``."""
        from scipy import sparse

        parts = [copy.features.matrix.whole for copy in (self, *others)]
        if any(map(is_sparse, parts)):
            terms = sparse.vstack([sparse.csr_array(part) for part in parts], format="csr")
        else:
            terms = np.concatenate(parts)
        return self.read(terms, *self._stacked_targets(others), self.features.n_jobs)

    def _stacked_targets(self, others: list[Self]) -> tuple[Array, Floats | None]:
        """The targets and the weights for ``stack``."""
        copies = self, *others
        y = np.concatenate([copy.y for copy in copies])
        if not any(copy.weights.size for copy in copies):
            return y, None
        each = [copy.weights if copy.weights.size else np.ones(len(copy.y)) for copy in copies]
        return y, np.concatenate(each)

    def with_terms(self, terms: Any, rows: Indices | slice) -> Self:
        """A table of the given terms, with the targets and weights of these rows."""
        matrix = as_matrix(terms, 1)
        weights = as_weights(self.weights[rows] if self.weights.size else None, matrix.n_rows)
        return type(self)(
            Features(matrix, None, self.features.n_jobs), self.y[rows], weights, self.flat
        )


@functools.lru_cache(maxsize=4)
def spread_rows(total: int, count: int, run: int) -> Indices:
    """The rows of ``Selection.spread``, which must not be changed."""
    total, count = total // run, count // run
    places = (np.arange(count) + np.random.default_rng(0).random(count)) * (total / count)
    picks = np.minimum(places.astype(np.int64), total - 1)
    return (run * picks[np.diff(picks, prepend=-1) > 0, None] + np.arange(run)).ravel()
