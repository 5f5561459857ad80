"""Turning a span of factors' codes into levels, and copying coded rows."""

from typing import Any

import numpy as np

from fastgd.kernels.layouts import NO_TERM, Coded, Factors, Scratch, Span
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.pack import find_runs, gather_column, pack


@inline
def levels_at(factor: int, scratch: Scratch) -> int:
    """Where in ``offsets`` ``fetch_levels`` leaves a factor's level for each row of the span."""
    return int(scratch.offsets.size - (factor + 1) * scratch.pitch)


@inline
def term_of(level: int) -> tuple[Any, float]:
    """A level's place and value, without a branch: NO_TERM is a zero in the first place."""
    return np.uintp(max(level, 0)), np.float64(level != NO_TERM)


@inline
def fetch_levels(factors: Factors, span: Span, scratch: Scratch) -> None:
    """Look up each row's levels. This overwrites ``residuals``, and the start of ``offsets``."""
    runs, codes = scratch.offsets, scratch.residuals
    one_column = Scratch(scratch.rows, 0, codes, runs, codes, codes, codes)
    find_runs(span, runs)
    for f in range(factors.codes.width):
        gather_column(factors.codes, f, span, runs, factors.lowest, one_column)
        lookup = factors.lookup[factors.slots[f] :]
        levels = scratch.offsets[levels_at(f, scratch) :]
        empty = np.float64(factors.slots[f + 1] - factors.slots[f] - 1)
        for k in range(span.count):
            levels[k] = np.int64(codes[k] if (codes[k] >= 0.0) & (codes[k] < empty) else empty)
        for k in range(span.count):
            levels[k] = lookup[np.uintp(levels[k])]


@kernel
def unpack_levels(
    factors: Factors, order: Indices, start: int, stop: int, scratch: Scratch, out: Array
) -> None:
    """Write the levels of positions ``start`` to ``stop`` to a row of ``out`` for each factor."""
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch_levels(factors, span, scratch)
        for f in range(len(out)):
            levels, row = scratch.offsets[levels_at(f, scratch) :], out[f][first - start :]
            for k in range(span.count):
                row[k] = levels[k]


@kernel
def unpack_entries(
    X: Coded,
    zeros: Floats,
    order: Indices,
    start: int,
    stop: int,
    scratch: Scratch,
    values: Floats,
    terms: Array,
) -> None:
    """Write each row as its numbers and then its levels, with the term and the value of each."""
    d = X.numbers.width
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        fetch_levels(X.factors, span, scratch)
        pack(X.numbers, span, zeros, scratch)
        some_values, some_terms = values[first - start :], terms[first - start :]
        for j in range(d):
            column = scratch.tile[j * scratch.pitch :]
            for k in range(span.count):
                some_terms[k, j], some_values[k, j] = j, column[k]
        for f in range(X.factors.codes.width):
            levels, place = scratch.offsets[levels_at(f, scratch) :], np.uintp(d + f)
            own = np.uintp(d + X.factors.firsts[f])
            for k in range(span.count):
                level, some_values[k, place] = term_of(levels[k])
                some_terms[k, place] = own + level
