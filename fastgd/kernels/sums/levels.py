"""Sums by level, and by pair of levels: the parts of the Gram matrix that factors contribute."""

from typing import Any

import numpy as np

from fastgd.kernels.codes import fetch_levels, levels_at
from fastgd.kernels.layouts import NO_TERM, Data, Factors, Scratch, Span
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.lanes import transpose
from fastgd.kernels.machine.simd import LANES, load, prefetch, read, steps, store
from fastgd.kernels.pack import pack
from fastgd.kernels.rows import gather, gather_weights

_AHEAD = 16  # rows between asking for a level's sums and adding to them; within a pitch's padding


@inline
def _place(level: int, first: int, stride: int) -> Any:
    """Where a level's sums start. Each factor has a spare row before its levels, for NO_TERM."""
    return np.uintp((first + level - NO_TERM) * stride)


@kernel
def tally(
    factors: Factors,
    weights: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add up each level's weight. Factor f's spare entry is at ``firsts[f] + f``."""
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch_levels(factors, span, scratch)
        gather_weights(weights, span, scratch.weights)
        for f in range(factors.codes.width):
            levels, spare = scratch.offsets[levels_at(f, scratch) :], factors.firsts[f] + f
            for k in range(span.count):
                out[_place(levels[k], spare, 1)] += scratch.weights[k]


@inline
def _stage_columns(data: Data, span: Span, origin: Floats, scratch: Scratch) -> None:
    """Fill the tile with the columns [x - origin, y - origin, 1]."""
    X, tile, pitch = data.X.numbers, scratch.tile, scratch.pitch  # type: ignore[union-attr]
    pack(X, span, origin, scratch)
    for t in range(data.y.width):
        gather(data.y, t, span, scratch.targets)
        for k in range(0, span.count, LANES):
            store(tile, (X.width + t) * pitch + k, load(scratch.targets, k) - origin[X.width + t])
    ones = tile[origin.size * pitch :]
    for k in range(span.count):
        ones[k] = 1.0


@inline
def _add_sums(factors: Factors, count: int, stride: int, scratch: Scratch, out: Floats) -> None:
    """Add each row of the tile, times its weight, to its levels: a vector of columns at a time."""
    tile, pitch = scratch.tile, scratch.pitch
    rows = tile[stride * pitch :]
    for j in range(0, stride, LANES):
        for k in range(0, count, LANES):
            columns = load(tile, steps(j * pitch + k, pitch, LANES)) * load(scratch.weights, k)
            store(rows, steps(k * LANES, LANES, LANES), transpose(columns))
        for f in range(factors.codes.width):
            levels = scratch.offsets[levels_at(f, scratch) :]
            spare = factors.firsts[f] + f
            sums = out[j:]
            for k in range(count):
                prefetch(sums, _place(levels[k + _AHEAD - 1], spare, stride))
                place = _place(levels[k], spare, stride)
                store(sums, place, load(sums, place) + load(rows, k * LANES))


@kernel
def level_sums(
    data: Data,
    origin: Floats,
    stride: int,
    tables: Indices,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add up each level's weighted [x - origin, y - origin, 1], and some pairs of levels' weights.

    ``out`` starts with ``stride`` values for each entry of a ``tally``. Each row of ``tables`` has
    two factors, where their table starts in ``out``, and the length of its rows. A table has a
    spare first row and column.
    """
    factors = data.X.factors  # type: ignore[union-attr]
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch_levels(factors, span, scratch)
        gather_weights(data.weights, span, scratch.weights)
        _stage_columns(data, span, origin, scratch)
        _add_sums(factors, span.count, stride, scratch, out)
        for pair in range(len(tables)):
            a, b, place, length = read(tables, 4 * pair, 4)
            rows = scratch.offsets[levels_at(a, scratch) :]
            columns = scratch.offsets[levels_at(b, scratch) :]
            table = out[place:]
            for k in range(span.count):
                table[_place(rows[k], 0, length) + _place(columns[k], 0, 1)] += scratch.weights[k]


@kernel
def place_pairs(
    pair: Factors,
    weights: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    cursors: Array,
    indices: Array,
    values: Floats,
) -> None:
    """A counting sort of rows by their first factor, which keeps the second's level and the weight.

    Each row with weight advances its level's cursor. If ``indices`` is empty, that is all.
    """
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch_levels(pair, span, scratch)
        gather_weights(weights, span, scratch.weights)
        rows = scratch.offsets[levels_at(0, scratch) :]
        columns = scratch.offsets[levels_at(1, scratch) :]
        for k in range(span.count):
            if rows[k] == NO_TERM or columns[k] == NO_TERM or scratch.weights[k] == 0.0:
                continue
            place = np.uintp(cursors[np.uintp(rows[k])])
            cursors[np.uintp(rows[k])] += 1
            if indices.size:
                indices[place] = columns[k]
            if indices.size and weights.size:
                values[place] = scratch.weights[k]


@kernel
def merge_pairs(
    indptr: Array, indices: Array, is_weighted: bool, values: Floats, latest: Array
) -> None:
    """Add up CSR's duplicates in place, without sorting. Unweighted entries each count as 1.

    ``latest`` has a -1 for each column, and keeps the place at which it was last stored.
    """
    kept = start = 0
    for row in range(indptr.size - 1):
        first, stop = kept, indptr[row + 1]
        for place in range(np.uintp(start), np.uintp(stop)):
            column, value = np.uintp(indices[place]), values[place] if is_weighted else 1.0
            if latest[column] >= first:
                values[np.uintp(latest[column])] += value
            else:
                latest[column] = kept
                indices[np.uintp(kept)], values[np.uintp(kept)] = column, value
                kept += 1
        indptr[row + 1], start = kept, stop
