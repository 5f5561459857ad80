"""The moments of rows with factors, in blocks, since a matrix of all the levels is mostly zeros."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.layouts import NO_TERM
from fastgd.kernels.machine.arrays import EPS, Floats, Indices
from fastgd.kernels.sums.gradient import SUM_U, SUM_UZ, SUMS

CrossTable: TypeAlias = Any  # the weight of each pair of two factors' levels: an array, or CSR
MAX_DENSE_CELLS = 2**22  # of an array that holds one, 34 MB
_MAX_MERGED_PAIRS = 2**24  # that occur in a stream, 200 MB; with more, only variances are kept
_SUM_RTOL = 1e-12  # by which rounding may part two sums of the same weights, in different orders


def as_csr(table: CrossTable) -> Any:
    """A cross table, or the transpose of one, as CSR."""
    from scipy import sparse

    return sparse.csr_array(table)


def as_array(table: CrossTable) -> Floats:
    """A cross table as an array."""
    return table if isinstance(table, np.ndarray) else table.toarray()


def _renumbered(table: CrossTable, rows: Indices, columns: Indices, shape: tuple[int, int]) -> Any:
    if isinstance(table, np.ndarray) and shape[0] * shape[1] <= MAX_DENSE_CELLS:
        moved = np.zeros((shape[0] + 1, shape[1] + 1))  # NO_TERM lands in the spare last places
        moved[np.ix_(rows, columns)] = table
        return moved[:-1, :-1]
    from scipy import sparse

    cells = sparse.coo_array(table)
    rows, columns = rows[cells.row], columns[cells.col]
    kept = (rows != NO_TERM) & (columns != NO_TERM)
    places = rows[kept].astype(np.int32), columns[kept].astype(np.int32)
    return sparse.csr_array((cells.data[kept], places), shape)


class LevelSums(NamedTuple):
    """Weighted sums over the rows of each level, and of each pair of levels."""

    firsts: Indices  # where each factor's levels start, and where the last end
    weights: Floats
    sums: Floats  # a row for each level, of the other terms and the targets, less their origin
    tables: list[CrossTable]  # for the factors in the order of ``pairs``
    is_complete: bool  # whether every row has a level of every factor: none is a reference

    @property
    def spans(self) -> list[slice]:
        """Each factor's levels."""
        return list(itertools.starmap(slice, itertools.pairwise(self.firsts.tolist())))

    def pairs(self) -> Iterator[tuple[int, int]]:
        """The two factors of each table."""
        return itertools.combinations(range(len(self.firsts) - 1), 2)

    def table(self, rows: int, columns: int) -> CrossTable:
        """The cross table of two factors."""
        if rows > columns:
            return self.table(columns, rows).T
        return self.tables[rows * (2 * len(self.firsts) - rows - 3) // 2 + columns - rows - 1]

    @property
    def n_values(self) -> int:
        """The values that are stored."""
        return self.sums.size + sum(table.size for table in self.tables)

    def times(self, w: Floats) -> Floats:
        """Z' diag(row weights) Z w, for the one-hot columns Z of all the factors."""
        spans, product = self.spans, self.weights * w
        for (a, b), table in zip(self.pairs(), self.tables if w.any() else [], strict=False):
            product[spans[a]] += table @ w[spans[b]]
            product[spans[b]] += table.T @ w[spans[a]]
        return product

    def mapped(self, matrix: Any) -> Self:
        """The sums of linear combinations of the other terms and the targets."""
        return self._replace(sums=self.sums @ matrix.T)

    def renumbered(self, places: list[Indices], firsts: Indices) -> Self:
        """The same sums among other levels, given each factor's new places, or NO_TERM."""
        sizes = np.diff(firsts).tolist()
        is_same = [np.array_equal(p, np.arange(n)) for p, n in zip(places, sizes, strict=True)]
        tables = [
            table
            if is_same[a] and is_same[b]
            else _renumbered(table, places[a], places[b], (sizes[a], sizes[b]))
            for (a, b), table in zip(self.pairs(), self.tables, strict=True)
        ]
        starts = np.repeat(firsts[:-1], np.diff(self.firsts))
        own = np.concatenate(places)
        rows = np.where(own == NO_TERM, NO_TERM, own + starts)
        weights, sums = np.zeros(firsts[-1] + 1), np.zeros((firsts[-1] + 1, self.sums.shape[1]))
        weights[rows], sums[rows] = self.weights, self.sums
        return self._replace(firsts=firsts, weights=weights[:-1], sums=sums[:-1], tables=tables)


def with_levels(numbers: Moments, weights: Floats, firsts: Indices) -> Moments:
    """Diagonal moments of some terms, then of levels with these weights, then of the targets."""
    totals = np.repeat(np.add.reduceat(weights, firsts[:-1]), np.diff(firsts))
    # A level that holds every row must be exactly constant, whatever the order of the sums.
    is_alone = (weights == totals) & np.isclose(totals, numbers.weight, rtol=_SUM_RTOL, atol=0)
    shares = np.where(is_alone, 1.0, np.minimum(weights / (numbers.weight or 1.0), 1.0))
    d, basis, precision = numbers.width, numbers.basis, numbers.precision
    if basis is not None:
        basis = replace(basis, n_extra=basis.n_extra + len(weights))
    elif isinstance(precision, np.ndarray):
        precision = np.append(precision, np.full(len(weights), EPS))

    def inserted(values: Floats, of_levels: Floats) -> Floats:
        return np.concatenate([values[:d], of_levels, values[d:]])

    return Moments(
        weight=numbers.weight,
        n_rows=numbers.n_rows,
        width=d + len(weights),
        origin=inserted(numbers.origin, np.zeros(len(weights))),
        offset=inserted(numbers.offset, shares),
        covariance=inserted(numbers.variance, shares * (1.0 - shares)),
        basis=basis,
        precision=precision,
        steady=numbers.steady,
    )


@dataclass(eq=False, kw_only=True)
class CodedMoments(Moments):
    """``covariance`` is only the diagonal, and the rest of the matrix follows from the blocks."""

    numbers: Moments  # the whole matrix of the terms that are not levels, and of the targets
    levels: LevelSums

    @classmethod
    def join(cls, numbers: Moments, levels: LevelSums) -> Self:
        """From the blocks."""
        diagonal = with_levels(numbers, levels.weights, levels.firsts)
        return cls(**vars(diagonal), numbers=numbers, levels=levels)

    @property
    def has_products(self) -> bool:
        """The blocks hold them all."""
        return True

    @property
    def n_values(self) -> int:
        """The values that are stored."""
        return self.numbers.n_values + self.levels.n_values

    def diagonal(self) -> Moments:
        """The same moments without the blocks."""
        return Moments(**{field.name: getattr(self, field.name) for field in fields(Moments)})

    def _level_covariance(self) -> Floats:
        """The covariance of each level with the other terms and the targets."""
        levels = self.levels
        return (levels.sums - np.outer(levels.weights, self.numbers.offset)) / self.weight

    def with_matrix(self) -> Moments:
        """The same moments with the whole covariance matrix."""
        d, width, levels = self.numbers.width, self.width, self.levels
        others = np.r_[:d, width : len(self.origin)]
        matrix = np.zeros((len(self.origin), len(self.origin)))
        matrix[np.ix_(others, others)] = self.numbers.covariance
        matrix[d:width, others] = self._level_covariance()
        matrix[others, d:width] = matrix[d:width, others].T
        block, spans, shares = matrix[d:width, d:width], levels.spans, self.offset[d:width]
        for (a, b), table in zip(levels.pairs(), levels.tables, strict=True):
            block[spans[a], spans[b]] = as_array(table) / self.weight
            block[spans[b], spans[a]] = block[spans[a], spans[b]].T
        block -= np.outer(shares, shares)
        np.fill_diagonal(matrix, self.variance)
        return replace(self.diagonal(), covariance=matrix)

    def gradient(self, center: Floats, thetas: Floats) -> Floats:
        """``Source.gradient`` for the squared error, per unit of weight, without reading a row."""
        d, width, levels, numbers = self.numbers.width, self.width, self.levels, self.numbers
        means, apart = np.zeros((len(thetas), width + SUMS)), self.mean_from(center)
        for t, (theta, out) in enumerate(zip(thetas, means, strict=True)):
            # Less its mean, the residual is the other columns times v plus the levels times w.
            v, w = np.zeros(len(numbers.origin)), theta[d:width]
            v[:d], v[d + t] = theta[:d], -1.0
            mean = v.dot(numbers.offset) + w.dot(levels.weights) / self.weight
            with_others = numbers.covariance @ v
            with_others += (w @ levels.sums - w.dot(levels.weights) * numbers.offset) / self.weight
            with_levels = (levels.sums @ v + levels.times(w) - mean * levels.weights) / self.weight
            miss = (theta[width] - self.origin[width + t]) - self.offset[width + t]
            miss += apart.dot(theta[:width])
            out[:width] = np.append(with_others[:d], with_levels) + apart * miss
            out[width + SUM_U] = miss
            out[width + SUM_UZ] = max(0.0, v.dot(with_others) + w.dot(with_levels)) + miss * miss
        return means

    def _sums_about(self, origin: Floats) -> Floats:
        return self.levels.sums + np.outer(self.levels.weights, self.numbers.origin - origin)

    def __add__(self, other: Moments) -> Moments:
        """Merge with the moments of other rows, in the same design."""
        if not isinstance(other, CodedMoments):
            return self.diagonal() + other
        numbers = self.numbers + other.numbers
        mine, theirs = (part.in_basis(numbers.basis) for part in (self, other))
        tables = [
            a + b if type(a) is type(b) is np.ndarray else as_csr(a) + as_csr(b)
            for a, b in zip(mine.levels.tables, theirs.levels.tables, strict=True)
        ]
        levels = mine.levels._replace(
            weights=mine.levels.weights + theirs.levels.weights,
            sums=mine._sums_about(numbers.origin) + theirs._sums_about(numbers.origin),
            tables=tables,
        )
        merged = self.join(numbers, levels)
        n_pairs = sum(table.size for table in tables if not isinstance(table, np.ndarray))
        return merged if n_pairs <= _MAX_MERGED_PAIRS else merged.diagonal()

    def compact(self) -> Self:
        """A copy to keep, whose origin is the mean."""
        numbers = self.numbers.compact()
        tables = [table.copy() for table in self.levels.tables]
        weights, sums = self.levels.weights.copy(), self._sums_about(numbers.origin)
        return self.join(numbers, self.levels._replace(weights=weights, sums=sums, tables=tables))

    def in_basis(self, basis: Basis | None) -> Self:
        """The moments of the same rows in another basis."""
        own = self.numbers.basis
        if own is None or basis is None or (basis := replace(basis, n_extra=own.n_extra)) == own:
            return self
        matrix = self.numbers.change_to(basis)[0]
        return self.join(self.numbers.in_basis(basis), self.levels.mapped(matrix))
