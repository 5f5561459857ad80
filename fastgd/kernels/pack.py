"""Packing a span of rows into a centred, column-major tile, and unpacking it into plain rows."""

from typing import Any

import numpy as np

from fastgd.kernels.arrays import Array, Floats, Indices
from fastgd.kernels.jit import generic, inline, kernel
from fastgd.kernels.lanes import deinterleave, transpose
from fastgd.kernels.memory import peek, pointer_to
from fastgd.kernels.rows import (
    Columns,
    Dense,
    Scratch,
    Span,
    Sparse,
    Staged,
    Terms,
    entries,
    locate,
    row_at,
)
from fastgd.kernels.simd import LANES, load, load_first, plus, prefetch, read, steps, store

# A chunk's kind is its type's place here, plus SWAPPED if its bytes are in the other order.
KINDS = ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
SWAPPED = 16


@generic
def _pack(X: Dense | Sparse | Columns, span: Span, center: Floats, scratch: Scratch) -> None:
    """Write x - center. The last vector of each column is filled up with finite numbers."""


@inline
def _pack_short(X: Dense, span: Span, center: Floats, scratch: Scratch) -> None:
    """Whole vectors of rows of up to four values that lie end to end."""
    tile, pitch, middle = scratch.tile, scratch.pitch, read(center, 0, 4)
    for k in range(0, span.count, LANES):
        first = (span.start + k) * X.width
        if X.width == 1:
            prefetch(X.values, first + 512)
            store(tile, k, load_first(X.values, first, LANES) - middle[0])
            continue
        prefetch(X.values, steps(first + 1024, LANES * X.width // 4, 4))
        if X.width == 2:
            two = deinterleave(load_first(X.values, steps(first, LANES, 2), LANES))
            store(tile, steps(k, pitch, 2), two - read(center, 0, 2))
        elif X.width == 3:
            three = deinterleave(load_first(X.values, steps(first, LANES, 3), LANES))
            store(tile, steps(k, pitch, 3), three - read(center, 0, 3))
        else:
            four = deinterleave(load_first(X.values, steps(first, LANES, 4), LANES))
            store(tile, steps(k, pitch, 4), four - middle)


@_pack.register(Dense)
def _pack_dense(X: Dense, span: Span, center: Floats, scratch: Scratch) -> None:
    if X.stride == X.width <= 4 and span.order.size == 0 and span.count % LANES == 0:
        _pack_short(X, span, center, scratch)
        return
    ahead = locate(X, span, scratch.offsets)
    for k in range(0, span.count, LANES):
        rows, later = read(scratch.offsets, k, LANES), read(scratch.offsets, k + ahead, LANES)
        pace = 1 if ahead else LANES
        if not ahead:  # as in ``request``
            later = steps(rows[0] + LANES * X.width + 6144 // X.values.itemsize, LANES, LANES)
        for j in range(0, X.width, LANES):
            prefetch(X.values, plus(later, pace * j))
            x = load_first(X.values, plus(rows, j), X.width - j) - load(center, j)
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
def _convert(
    address: int,
    stride: int,
    kind: int,
    count: int,
    later: int,
    center: float,
    tile: Array,
    place: int,
) -> None:
    """Read a run of one chunk, and prefetch the run that starts ``later`` rows on."""
    if kind == 0 and stride == 8:
        _copy(pointer_to(address, np.float64), count, later, center, tile, place)
    elif kind == 1 and stride == 4:
        _copy(pointer_to(address, np.float32), count, later, center, tile, place)
    elif kind == 2 and stride == 8:
        _copy(pointer_to(address, np.int64), count, later, center, tile, place)
    elif kind == 3 and stride == 4:
        _copy(pointer_to(address, np.int32), count, later, center, tile, place)
    elif kind == 9 and stride == 1:
        _copy(pointer_to(address, np.uint8), count, later, center, tile, place)
    else:
        for k in range(count):
            tile[np.uintp(place + k)] = _number(address + k * stride, kind) - center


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


@_pack.register(Columns)
def _pack_columns(X: Columns, span: Span, center: Floats, scratch: Scratch) -> None:
    k = 0
    while k < span.count:
        # Consecutive rows are copied together, one column after another.
        first = np.int64(row_at(span.order, span.start + k))
        run = 1 if span.order.size else span.count
        while k + run < span.count and span.order[span.start + k + run] == first + run:
            run += 1
        later = np.int64(row_at(span.order, span.start + k + run)) - first
        for j in range(X.width):
            done = 0
            while done < run:
                row = first + done
                start, stop, base, stride, kind = read(X.chunks, 5 * _find_chunk(X, j, row), 5)
                count = min(run - done, stop - row)
                address, place = base + (row - start) * stride, j * scratch.pitch + k + done
                _convert(address, stride, kind, count, later, center[j], scratch.tile, place)
                done += count
        k += run
    for j in range(X.width):
        for k in range(span.count, span.count + -span.count % LANES):
            scratch.tile[j * scratch.pitch + k] = 0.0


@generic
def _stage(terms: Terms | None, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    """Pack, and expand if there are terms."""


@_stage.register(type(None))
def _stage_plain(terms: None, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    _pack(X.source, span, center, scratch)


@_stage.register(Terms)
def _stage_terms(terms: Terms, X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    _pack(X.source, span, terms.shift, scratch)
    tile, pitch = scratch.tile, scratch.pitch
    for j in range(X.source.width):
        for k in range(j * pitch, j * pitch + span.count, LANES):
            store(tile, k, load(tile, k) * terms.scale[j])
    for t in range(X.source.width, X.width):
        parent, factor = terms.parent[t] * pitch, terms.factor[t] * pitch
        for k in range(0, span.count, LANES):
            store(tile, t * pitch + k, load(tile, parent + k) * load(tile, factor + k))
    for t in range(X.width):
        if center[t] != 0.0:
            for k in range(t * pitch, t * pitch + span.count, LANES):
                store(tile, k, load(tile, k) - center[t])


@inline
def pack(X: Staged, span: Span, center: Floats, scratch: Scratch) -> None:
    """Fill the tile with a span's terms, less their centre."""
    _stage(X.terms, X, span, center, scratch)


@kernel
def unpack(
    X: Staged, order: Indices, start: int, stop: int, center: Floats, scratch: Scratch, out: Floats
) -> None:
    """Write positions ``start`` to ``stop`` as the rows of ``out``, which is padded both ways."""
    stride = out.shape[1]
    for first in range(start, stop, scratch.rows):
        span = Span(order, first, min(scratch.rows, stop - first))
        pack(X, span, center, scratch)
        for k in range(0, span.count, LANES):
            for j in range(0, X.width, LANES):
                columns = load(scratch.tile, steps(j * scratch.pitch + k, scratch.pitch, LANES))
                places = steps((first - start + k) * stride + j, stride, LANES)
                store(out, places, transpose(columns))
