"""Tables that were read through a design: their gaps are filled, and their factors are codes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastgd.data.cells import check_finite
from fastgd.data.coded_moments import with_levels
from fastgd.data.memory import level_sums
from fastgd.data.memory.containers import Encoded, Matrix, as_matrix, as_weights, from_columns
from fastgd.data.memory.features import BLOCK_VALUES, Features
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.kernels.codes import unpack_entries, unpack_levels
from fastgd.kernels.covariance import SPARSE_FAR
from fastgd.kernels.layouts import NO_TERM, Coded, Factors, Sparse
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.lazy import lazy

if TYPE_CHECKING:
    from fastgd.data.design.design import Design

_MAX_LEVEL_SUMS = 2**28  # levels times other terms, 2 GB; with more, only variances are taken


class EncodedTable(Table):
    """Its matrix is that of the numeric columns, with the rest in ``Matrix.encoded``."""

    @property
    def _encoded(self) -> Encoded:
        encoded = self.features.matrix.encoded
        assert encoded is not None
        return encoded

    @property
    def design(self) -> "Design":
        """The map from the user's columns to these terms."""
        return self._encoded.design

    @property
    def n_features(self) -> int:
        """The number of the user's columns."""
        return len(self.design.is_factor)

    @property
    def labels(self) -> list[Any] | None:
        """The names of the user's columns, if they have any."""
        return self._encoded.labels

    @property
    def n_dropped(self) -> int:
        """The user's rows that were left out for a gap."""
        return self._encoded.n_dropped

    def in_design(self, design: "Design") -> Self:
        """These rows in another design. Only the levels that have a term in theirs carry over."""
        encoded = self._encoded._replace(design=design)
        if encoded.gaps is not None or design.gappy.size:
            encoded = encoded._replace(gaps=design.gaps())
        if (factors := encoded.factors) is not None:
            lookups = np.split(factors.lookup, factors.slots[1:-1])
            places = design.places_of(self.design)
            moved = [np.append(new, NO_TERM)[old] for new, old in zip(places, lookups, strict=True)]
            lookup = np.concatenate(moved, dtype=np.int32)
            encoded = encoded._replace(
                factors=factors._replace(lookup=lookup, firsts=design.firsts)
            )
        matrix = self.features.matrix._replace(encoded=encoded)
        return replace(self, features=Features(matrix, self.features.basis, self.features.n_jobs))

    def check_values(self) -> None:
        """Raise for the first unusable value in X or y."""
        self.features.check_values()
        y = self.y[:, 0] if self.flat else self.y
        check_finite(y if self.design.missing == "raise" else np.where(np.isnan(y), 0.0, y), "y")

    def with_terms(self, terms: Any, rows: Indices | slice) -> Table:  # type: ignore[override]
        """A plain table of the given terms, with the targets and weights of these rows."""
        return Table(self.features, self.y, self.weights, self.flat).with_terms(terms, rows)

    def _columns(self) -> tuple[Floats, Array]:
        """A copy of the numeric columns as they were given, and of each factor's levels."""
        plain = Features(self.features.matrix._replace(encoded=None), None, self.features.n_jobs)
        levels = np.empty((len(self.design.factors), self.n_rows), np.int32)
        if isinstance(X := self.features.rows, Coded):
            scratch = make_scratch(X, Tiling(tile_rows(X)))
            unpack_levels(X.factors, self.rows, 0, self.n_rows, scratch, levels)
        return plain.take(self.rows, 0, self.n_rows), levels

    def _like(self, numbers: Floats, levels: Array, y: Array, weights: Floats | None) -> Self:
        """A table in the same design and basis, of copies that ``_columns`` made."""
        encoded, firsts = self._encoded, self.design.firsts
        if encoded.factors is not None:
            lookups = [np.append(np.arange(size), NO_TERM) for size in np.diff(firsts)]
            codes = from_columns([[row] for row in levels])
            slots, lookup = firsts + np.arange(len(firsts)), np.concatenate(lookups, dtype=np.int32)
            factors = Factors(codes, np.zeros(len(levels)), slots, lookup, firsts)
            encoded = encoded._replace(factors=factors)
        layout = as_matrix(numbers, 1).layout if numbers.size else from_columns([])
        labels = self.features.matrix.labels
        matrix = Matrix(layout, len(y), [numbers, levels], labels=labels, encoded=encoded)
        features = Features(matrix, self.features.basis, self.features.n_jobs)
        return type(self)(features, y, as_weights(weights, len(y)), self.flat)

    def copy_terms(self) -> Self:
        """A copy of these rows alone, which is still numbers and codes."""
        rows = self.rows if self.rows.size else np.arange(self.n_rows)
        weights = self.weights[rows] if self.weights.size else None
        return self._like(*self._columns(), self.y[rows], weights)

    def stack(self, others: list[Self]) -> Self:
        """These rows, followed by those of other results of ``copy_terms``."""
        numbers, levels = zip(*(copy._columns() for copy in (self, *others)), strict=True)
        return self._like(np.vstack(numbers), np.hstack(levels), *self._stacked_targets(others))


class CodedTable(EncodedTable):
    """An encoded table that has factors."""

    _whole: "CodedTable | None" = None  # of which this is a subset

    @property
    def _coded(self) -> Coded:
        assert isinstance(self.features.rows, Coded)
        return self.features.rows

    @lazy
    def numbers(self) -> Table:
        """The same rows with only the terms that are not levels."""
        features, encoded = self.features, self._encoded._replace(factors=None)
        staged = Features(
            features.matrix._replace(encoded=encoded), features.basis, features.n_jobs
        )
        return EncodedTable(staged, self.y, self.weights, self.flat, self.rows)

    def moments(self, *, diagonal: bool = False) -> Moments:
        """The moments of the terms and targets: in blocks, or only their diagonal."""
        d, factors = self.numbers.width, self._coded.factors
        if diagonal or d > MAX_MOMENT_WIDTH or d * self.width > _MAX_LEVEL_SUMS:
            weights = level_sums.tally(
                self._coded, self.weights, self.rows, self.n_rows, self.features.n_jobs
            )
            return with_levels(self.numbers.moments(diagonal=True), weights, factors.firsts)
        return level_sums.coded_moments(self, self.numbers.moments(), not self.design.drop_first)

    @lazy
    def _shift(self) -> Floats | None:
        """As in ``sparse_rows``, for the numbers that lie far from zero."""
        if self._whole is not None:
            return self._whole._shift
        d, some = self.numbers.width, self.numbers.spread(64).moments(diagonal=True)
        is_far = (some.mean**2 > SPARSE_FAR * some.variance)[:d]
        if not is_far.any():
            return None
        return np.append(some.origin[:d] * is_far, np.zeros(self.width - d))

    def subset(self, rows: Indices) -> Self:
        """Only these rows, of which there must be some. Nothing is copied."""
        subset = super().subset(rows)
        subset._whole = self
        return subset

    def copy_rows(self, start: int, stop: int, **options: Any) -> Table:  # type: ignore[override]
        """A range of rows, each stored in one place as its terms and their values, for steps."""
        X, count = self._coded, stop - start
        length = X.numbers.width + X.factors.codes.width
        values, terms = np.empty((count, length)), np.empty((count, length), np.uint32)
        scratch = make_scratch(X, Tiling(tile_rows(X)))
        unpack_entries(X, np.zeros(length), self.rows, start, stop, scratch, values, terms)
        starts = np.arange(0, values.size + 1, length, dtype=np.uint32)
        arrays = [array.reshape(-1) for array in (values, terms, starts)]
        for array in arrays:
            array.setflags(write=False)  # as for a user's CSR, whose kernels are then the same
        layout = Sparse(arrays[0], arrays[1], arrays[2], False, None, self.width)
        rows = self.rows[start:stop] if self.rows.size else slice(start, stop)
        weights = as_weights(self.weights[rows] if self.weights.size else None, count)
        features = Features(Matrix(layout, count, arrays), None, self.features.n_jobs)
        copy = Table(features, self.y[rows], weights, self.flat)
        copy.sparse_rows = layout._replace(shift=self._shift)
        return copy

    def dense_terms(self) -> Floats:
        """The terms as an array. For a few rows."""
        return self.dense.dense_terms()

    def _pieces(self) -> Iterator[Table]:
        size = max(1, max(BLOCK_VALUES, self.width) // int(self.row_entries))
        edges = itertools.pairwise([*range(0, self.n_rows, size), self.n_rows])
        return itertools.starmap(self.copy_rows, edges)

    def longest_row(self, center: Floats, gain: Floats) -> float:
        """The largest value of sum(gain * (x - center) ** 2) over the rows."""
        return max(piece.longest_row(center, gain) for piece in self._pieces())

    def kurtosis(self, mean: Floats, variance: Floats) -> Floats:
        """As for any table. It is only asked of a sample."""
        return self.dense.kurtosis(mean, variance)

    def term_moments(self, terms: Indices) -> Moments:
        """The moments of only these terms, which are in order, and of the targets."""
        return level_sums.term_moments(self, self.numbers.moments(), terms)
