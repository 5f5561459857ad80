"""Packing a span of rows into a centred, column-major tile, and unpacking it into plain rows."""

from typing import Any

import numpy as np

from fastgd.kernels.layouts import (
    NARROW,
    NO_TERM,
    Columns,
    Dense,
    Gaps,
    Narrow,
    Scratch,
    Span,
    Sparse,
    Staged,
    Terms,
)
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.jit import generic, inline, kernel
from fastgd.kernels.machine.lanes import transpose
from fastgd.kernels.machine.memory import itemsize, peek, pointer_to
from fastgd.kernels.machine.simd import LANES, load, load_first, plus, prefetch, read, steps, store
from fastgd.kernels.rows import (
    centered,
    entries,
    first_four,
    locate,
    locate_short,
    row_at,
    short_columns,
    upcoming,
)

# A chunk's kind is its type's place here, plus SWAPPED if its bytes are in the other order.
KINDS = ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
SWAPPED = 16


@generic
def _pack(X: Dense | Sparse | Columns, span: Span, center: Floats, scratch: Scratch) -> None:
    """Write x - center. The last vector of each column is filled up with finite numbers."""


@_pack.register(Narrow)
def _pack_narrow(X: Narrow, span: Span, center: Floats, scratch: Scratch) -> None:
    ahead, middle = locate_short(X, span, scratch.offsets), first_four(center, X.width)
    for k in range(0, span.count, LANES):
        columns = short_columns(X, span, k, ahead, scratch.offsets)
        store(scratch.tile, steps(k, scratch.pitch, 4), columns - middle)


@_pack.register(Dense)
def _pack_dense(X: Dense, span: Span, center: Floats, scratch: Scratch) -> None:
    ahead = locate(X, span, scratch.offsets)
    for k in range(0, span.count, LANES):
        rows = read(scratch.offsets, k, LANES)
        first, second, pace = upcoming(X, scratch.offsets, k, ahead, False)
        for j in range(0, X.width, LANES):
            prefetch(X.values, plus(first, pace * j))
            prefetch(X.values, plus(second, pace * j))
            x = centered(X, rows, j, X.width - j, center, True)
            store(scratch.tile, steps(j * scratch.pitch + k, scratch.pitch, LANES), transpose(x))


@_pack.register(Sparse)
def _pack_sparse(X: Sparse, span: Span, center: Floats, scratch: Scratch) -> None:
    for j in range(X.width):
        column = scratch.tile[j * scratch.pitch :]
        for k in range(span.count + LANES):
            column[k] = -center[j]
    for k in range(span.count):
        for place in entries(X, span, k):
            scratch.tile[np.int64(X.columns[place]) * scratch.pitch + k] += X.values[place]


@inline
def _number(address: int, kind: int) -> float:
    code, swapped = kind % SWAPPED, kind >= SWAPPED
    if code == 0:
        return peek(address, np.float64, swapped)
    if code == 1:
        return peek(address, np.float32, swapped)
    if code == 2:
        return peek(address, np.int64, swapped)
    if code == 3:
        return peek(address, np.int32, swapped)
    if code == 4:
        return peek(address, np.int16, swapped)
    if code == 5:
        return peek(address, np.int8, swapped)
    if code == 6:
        return peek(address, np.uint64, swapped)
    if code == 7:
        return peek(address, np.uint32, swapped)
    if code == 8:
        return peek(address, np.uint16, swapped)
    return peek(address, np.uint8, swapped)


@inline
def _copy(values: Any, count: int, later: int, center: float, tile: Array, place: int) -> None:
    for k in range(0, count, LANES):
        prefetch(values, later + k)
        store(tile, place + k, load_first(values, k, count - k) - center)
    prefetch(values, later + count - 1)


@inline
def _copy_run(address: int, stride: int, kind: int, rest: Any) -> bool:
    """``_copy``, if the values are of a common type and lie side by side. Return whether it did."""
    if kind == 0 and stride == 8:
        _copy(pointer_to(address, np.float64), *rest)
    elif kind == 1 and stride == 4:
        _copy(pointer_to(address, np.float32), *rest)
    elif kind == 2 and stride == 8:
        _copy(pointer_to(address, np.int64), *rest)
    elif kind == 3 and stride == 4:
        _copy(pointer_to(address, np.int32), *rest)
    elif kind == 4 and stride == 2:
        _copy(pointer_to(address, np.int16), *rest)
    elif kind == 5 and stride == 1:
        _copy(pointer_to(address, np.int8), *rest)
    elif kind == 8 and stride == 2:
        _copy(pointer_to(address, np.uint16), *rest)
    elif kind == 9 and stride == 1:
        _copy(pointer_to(address, np.uint8), *rest)
    else:
        return False
    return True


@inline
def _find_chunk(X: Columns, j: int, row: int) -> int:
    low, high = X.first[j], X.first[j + 1] - 1
    while low < high:
        middle = (low + high) >> 1
        if X.chunks[middle, 1] <= row:
            low = middle + 1
        else:
            high = middle
    return int(low)


@inline
def find_runs(span: Span, runs: Indices) -> None:
    """Count the consecutive rows that start at each position of a span that has an order."""
    order = span.order[span.start :][: span.count]
    for k in range(order.size - 1, -1, -1):
        runs[k] = runs[k + 1] + 1 if k + 1 < order.size and order[k + 1] == order[k] + 1 else 1


@inline
def gather_column(
    X: Columns, j: int, span: Span, runs: Indices, center: Floats, scratch: Scratch
) -> int:
    """One column of ``gather_columns``. Return its address."""
    tile, top, size = scratch.tile, j * scratch.pitch, itemsize(scratch.tile)
    k = start = stop = base = stride = kind = 0
    middle = center[j] if center.size else 0.0
    while k < span.count:
        row: Any = np.int64(row_at(span.order, span.start + k))
        if not start <= row < stop:
            start, stop, base, stride, kind = read(X.chunks, 5 * _find_chunk(X, j, row), 5)
        address = base + (row - start) * stride
        run = min(runs[np.uintp(k)] if span.order.size else span.count - k, stop - row)
        if run >= LANES:
            plain = kind == (1 if size == 4 else 0) and stride == size and address % size == 0
            if plain and run == span.count and center.size == 0:
                return int(address)
            later = np.int64(row_at(span.order, span.start + k + run)) - row
            if _copy_run(address, stride, kind, (run, later, middle, tile, top + k)):
                k += run
                continue
        for i in range(run if run >= LANES else 1):
            tile[np.uintp(top + k)] = _number(address + i * stride, kind) - middle
            k += 1
    return int(np.int64(tile.ctypes.data) + top * size)


@inline
def gather_columns(X: Columns, span: Span, center: Floats, scratch: Scratch) -> None:
    """Copy each column, less its centre, to the tile; and list its address in ``offsets``.

    With an empty centre, a column that already is a run of the tile's type is only listed.
    """
    runs = scratch.offsets[X.width :]
    find_runs(span, runs)
    for j in range(X.width):
        scratch.offsets[j] = gather_column(X, j, span, runs, center, scratch)


@_pack.register(Columns)
def _pack_columns(X: Columns, span: Span, center: Floats, scratch: Scratch) -> None:
    gather_columns(X, span, center, scratch)
    for j in range(X.width):
        for k in range(span.count, span.count + -span.count % LANES):
            scratch.tile[j * scratch.pitch + k] = 0.0


@inline
def _fill(
    gaps: Gaps | None, X: Staged, span: Span, shift: Floats, center: Floats, scratch: Scratch
) -> None:
    """Fill the gaps of columns that were packed less ``shift``, and mark them, less ``center``."""
    if gaps is None:
        return
    count = span.count + -span.count % LANES
    for j in range(X.source.width):
        column, fill = scratch.tile[j * scratch.pitch :], gaps.fills[j] - shift[j]
        if gaps.terms[j] != NO_TERM:
            term = X.width - gaps.n_terms + gaps.terms[j]
            marks, middle = scratch.tile[term * scratch.pitch :], center[term]
            for k in range(count):
                marks[k] = np.isnan(column[k]) - middle
        for k in range(count):
            column[k] = fill if np.isnan(column[k]) else column[k]


@generic
def _stage(terms: Terms | None, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    """Pack, and expand if there are terms."""


@_stage.register(type(None))
def _stage_plain(terms: None, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    _pack(X.source, span, center, scratch)
    _fill(X.gaps, X, span, center, center, scratch)


@_stage.register(Terms)
def _stage_terms(terms: Terms, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    _pack(X.source, span, terms.shift, scratch)
    _fill(X.gaps, X, span, terms.shift, center, scratch)
    tile, pitch = scratch.tile, scratch.pitch
    for j in range(X.source.width):
        for k in range(j * pitch, j * pitch + span.count, LANES):
            store(tile, k, load(tile, k) * terms.scale[j])
    for t in range(X.source.width, terms.parent.size):
        parent, factor = terms.parent[t] * pitch, terms.factor[t] * pitch
        for k in range(0, span.count, LANES):
            store(tile, t * pitch + k, load(tile, parent + k) * load(tile, factor + k))
    for t in range(terms.parent.size):
        if center[t] != 0.0:
            for k in range(t * pitch, t * pitch + span.count, LANES):
                store(tile, k, load(tile, k) - center[t])


@inline
def pack(X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    """Fill the tile with a span's terms, less their centre."""
    _stage(X.terms, X, span, center, scratch)


@kernel
def unpack(
    X: Staged, center: Floats, order: Indices, start: int, stop: int, scratch: Scratch, out: Floats
) -> None:
    """Write positions ``start`` to ``stop`` as the rows of ``out``.

    Unless it has four columns or fewer, it is padded both ways to whole vectors.
    """
    stride = out.shape[1]
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        pack(X, span, center, scratch)
        for j in range(X.width if X.width <= NARROW else 0):
            column, rows = scratch.tile[j * scratch.pitch :], out[first - start :]
            for k in range(span.count):
                rows[k, j] = column[k]
        for k in range(0, span.count if X.width > NARROW else 0, LANES):
            for j in range(0, X.width, LANES):
                columns = load(scratch.tile, steps(j * scratch.pitch + k, scratch.pitch, LANES))
                places = steps((first - start + k) * stride + j, stride, LANES)
                store(out, places, transpose(columns))
