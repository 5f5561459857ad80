"""Passes over coded rows for their sums by level, and by pair of levels."""

import itertools
from typing import Any

import numpy as np

from fastgd.data.coded_moments import MAX_DENSE_CELLS, CodedMoments, CrossTable, LevelSums
from fastgd.data.memory.parts import Pass
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows
from fastgd.data.moments import Moments
from fastgd.kernels.layouts import NO_TERM, Coded, Columns, Factors
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.simd import LANES
from fastgd.kernels.sums import levels as kernels

_CODE_WORK = 8  # of adding to a level's sums, in dense values read
# A cross table is an array if it is small, or has few cells for each row. Otherwise most are empty.
_SMALL_CELLS, _CELLS_PER_ROW = 2**16, 4


def _without_spares(values: Floats, firsts: Indices) -> Floats:
    """Leave out the entry before each factor's levels, in which kernels add up NO_TERM."""
    return np.delete(values, firsts[:-1] + np.arange(len(firsts) - 1), axis=0)


def tally(X: Coded, weights: Floats, order: Indices, n_rows: int, n_jobs: int | None) -> Floats:
    """The weight of each level."""
    factors, n_factors = X.factors, X.factors.codes.width
    rows = Pass(X, Tiling(tile_rows(X)), order, n_rows, n_jobs)
    shape = (int(factors.firsts[-1]) + n_factors,)
    totals = rows.total(kernels.tally, (factors, weights), shape, _CODE_WORK * n_factors)
    return _without_spares(totals, factors.firsts)


def _chosen(factors: Factors, a: int, b: int) -> Factors:
    """Only these two factors, in this order."""

    def parts(values: Any, edges: Indices) -> tuple[Any, Indices]:
        both = [values[edges[f] : edges[f + 1]] for f in (a, b)]
        return np.concatenate(both), np.cumsum([0, *map(len, both)])

    codes = Columns(*parts(factors.codes.chunks, factors.codes.first), 0, 2)
    lookup, slots = parts(factors.lookup, factors.slots)
    firsts = np.cumsum([0, *np.diff(factors.firsts)[[a, b]]])
    return Factors(codes, factors.lowest[[a, b]], slots, lookup, firsts)


def _sparse_table(table: Table, X: Coded, a: int, b: int) -> CrossTable:
    """The cross table of two factors, stored by the levels of the larger."""
    from scipy import sparse

    sizes = np.diff(X.factors.firsts)
    if sizes[a] < sizes[b]:
        return _sparse_table(table, X, b, a).T
    index = np.int32 if table.n_rows < 2**31 else np.int64
    scratch = make_scratch(X, Tiling(tile_rows(X)))
    rows = _chosen(X.factors, a, b), table.weights, table.rows, 0, table.n_rows, scratch
    counts = np.zeros(sizes[a], index)
    kernels.place_pairs(*rows, counts, np.empty(0, index), np.empty(0))
    indptr = np.zeros(sizes[a] + 1, index)
    np.cumsum(counts, out=indptr[1:])
    indices, values = np.empty(indptr[-1], index), np.empty(indptr[-1])
    kernels.place_pairs(*rows, indptr[:-1].copy(), indices, values)
    kernels.merge_pairs(
        indptr, indices, table.weights.size > 0, values, np.full(sizes[b], -1, index)
    )
    return sparse.csr_array((values, indices, indptr), (sizes[a], sizes[b]))


def _level_sums(table: Table, X: Coded, origin: Floats, is_complete: bool) -> LevelSums:
    firsts, n_factors = X.factors.firsts, X.factors.codes.width
    sizes = (np.diff(firsts) + 1).tolist()
    stride = -(-(len(origin) + 1) // LANES) * LANES
    pairs = list(itertools.combinations(range(n_factors), 2))
    most = min(MAX_DENSE_CELLS, max(_SMALL_CELLS, _CELLS_PER_ROW * table.n_rows))
    places, end = {}, sum(sizes) * stride
    for a, b in pairs:
        if sizes[a] * sizes[b] <= most:
            places[a, b] = end
            end += sizes[a] * sizes[b]
    listed = np.array([(a, b, at, sizes[b]) for (a, b), at in places.items()], np.int64)
    tiling = Tiling(tile_rows(X), extra=stride - X.numbers.width + LANES)
    arguments = table.data(X), origin, stride, listed.reshape(-1, 4)
    work = _CODE_WORK * (n_factors * stride // LANES + len(places)) + stride
    out = table.features.make_pass(X, tiling, table.rows).total(
        kernels.level_sums, arguments, (end,), work
    )

    def cross_table(a: int, b: int) -> CrossTable:
        if (a, b) not in places:
            return _sparse_table(table, X, a, b)
        return out[places[a, b] :][: sizes[a] * sizes[b]].reshape(sizes[a], -1)[1:, 1:].copy()

    by_level = out[: sum(sizes) * stride].reshape(-1, stride)
    weights = _without_spares(by_level[:, len(origin)], firsts)
    sums = _without_spares(by_level[:, : len(origin)], firsts)
    return LevelSums(
        firsts, weights, sums, list(itertools.starmap(cross_table, pairs)), is_complete
    )


def coded_moments(table: Table, numbers: Moments, is_complete: bool) -> CodedMoments:
    """The moments of coded rows, given those of their terms that are not levels."""
    X = table.features.rows
    assert isinstance(X, Coded)
    return CodedMoments.join(numbers, _level_sums(table, X, numbers.origin, is_complete))


def term_moments(table: Table, numbers: Moments, terms: Indices) -> Moments:
    """The whole matrix of only some terms, which are in order, and of the targets."""
    X, d = table.features.rows, numbers.width
    assert isinstance(X, Coded)
    # Each factor keeps its chosen levels, and one that is empty in case it has none.
    factors, chosen = X.factors, terms[terms >= d] - d
    owners = np.searchsorted(factors.firsts, chosen, side="right") - 1
    starts = np.searchsorted(chosen, factors.firsts)
    renumbered = np.full(factors.firsts[-1] + 1, NO_TERM, np.int32)
    renumbered[chosen] = np.arange(len(chosen)) - starts[owners]
    levels = factors.lookup + np.repeat(factors.firsts[:-1], np.diff(factors.slots))
    lookup = renumbered[np.where(factors.lookup == NO_TERM, NO_TERM, levels)]
    fewer = factors._replace(lookup=lookup, firsts=starts + np.arange(len(starts)))
    sums = _level_sums(table, X._replace(factors=fewer), numbers.origin, False)
    kept = np.append(terms[terms < d], d + np.arange(len(chosen)) + owners)
    return CodedMoments.join(numbers, sums).with_matrix().of_terms(kept)
