"""The orders in which an epoch meets the rows, handed out in pieces of bounded size."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastgd.data.memory.features import BLOCK_VALUES
from fastgd.data.memory.table import Table
from fastgd.kernels.layouts import IN_ORDER, Dense
from fastgd.kernels.machine.arrays import Indices
from fastgd.kernels.machine.threads import one_ahead
from fastgd.kernels.steps.shuffle import permute, preload, shuffle_windows

_PIECE_ROWS = 2**16  # shuffled at a time: enough to repay handing the work to another thread
_DISK_BYTES = 2**28
_DISK_VALUES = 2**22  # a window of a table that large


class Piece(NamedTuple):
    """Positions ``start`` to ``stop`` of ``order``, whose entries are rows of ``table``."""

    table: Table
    order: Indices
    start: int
    stop: int


def permutations(n_rows: int, key: int, count: int, length: int | None = None) -> Indices:
    """The start, by default all, of each of ``count`` permutations, with keys from ``key`` on."""
    out = np.empty((count, length or n_rows), np.int64)
    permute(n_rows, key, out)
    return out


def is_on_disk(table: Table) -> bool:
    """Whether the rows are memory-mapped, and too many to count on the page cache."""
    return any(
        isinstance(a, np.memmap) and a.nbytes > _DISK_BYTES for a in table.features.matrix.arrays
    )


class _Copier:
    """Copies pieces to two buffers in turn, so that one can be filled while the other is in use.

    Fresh memory for each piece would cost several times as much as the copying.
    """

    def __init__(self) -> None:
        self.rooms = deque([np.empty(0), np.empty(0)])

    def __call__(self, table: Table, start: int, stop: int) -> Table:
        self.rooms.rotate()
        if len(self.rooms[0]) < stop - start:
            self.rooms[0] = table.features.room_for((stop - start) * 65 // 64)
        return table.copy_rows(start, stop, room=self.rooms[0])


def _piece(table: Table, positions: Indices) -> Piece:
    return Piece(table, table.rows[positions] if table.rows.size else positions, 0, len(positions))


def in_order(table: Table, size: int, copy: bool) -> Iterator[Piece]:
    """The rows as they lie, or a dense ``copy`` of each piece."""
    ranges = [(start, min(start + size, table.n_rows)) for start in range(0, table.n_rows, size)]
    if not copy:
        return (Piece(table, table.rows, start, stop) for start, stop in ranges)
    copier = _Copier()
    copies = (Piece(copier(table, a, b), IN_ORDER, 0, b - a) for a, b in ranges)
    return one_ahead(copies, table.features.n_jobs)


def window_rows(table: Table) -> int:
    """The most rows that are shuffled as one."""
    values = _DISK_VALUES if is_on_disk(table) else BLOCK_VALUES
    return max(512, min(values // 8, values // table.copied_width))


def epoch_order(table: Table, key: int) -> Indices:
    """The whole order of a shuffled epoch."""
    pieces = shuffled(table, table.n_rows, key, alone=False)
    return np.concatenate([piece.order for piece in pieces])


def _windows(table: Table, key: int, size: int) -> Iterator[tuple[Indices, Indices, int]]:
    """The starts and stops of the runs of about ``size`` rows' windows at a time, and their key.

    The table is cut into equal stretches. A window takes one short run of rows, at random, from
    each stretch, and is then shuffled. So memory is read in runs, and every window represents the
    whole table even if that is sorted. The order depends on the shape alone, not on the layout.
    """
    n_rows, window = table.n_rows, window_rows(table)
    windows, stretches = -(-n_rows // window), min(64 if is_on_disk(table) else 256, window // 16)
    key = int(permutations(2**61, key, 1, 1)[0, 0])  # clear of the keys of neighbouring epochs
    runs = (permutations(windows, key, stretches) + windows * np.arange(stretches)[:, None]).T
    together = max(1, size // window)
    for first in range(0, windows, together):
        some = np.ascontiguousarray(runs[first : first + together])
        starts, stops = some * n_rows // runs.size, (some + 1) * n_rows // runs.size
        yield starts, stops, key + stretches + first


def _shuffle(
    table: Table, size: int, key: int, multiple: int, copy: bool
) -> Iterator[tuple[Piece, Indices, Indices]]:
    """Pieces of a few windows each, with the starts and stops of their runs."""
    left, waiting, copier = IN_ORDER, table.n_rows, _Copier()  # rows left over from the last piece
    for starts, stops, secret in _windows(table, key, size):
        count = left.size + int((stops - starts).sum())
        order = np.empty(count, np.int64)
        rows = np.empty(count if copy else left.size + window_rows(table) + starts.size, np.int64)
        rows[: left.size], order[: left.size] = left, np.arange(left.size) if copy else left
        new = rows[left.size :], order[left.size :], left.size if copy else -1
        shuffle_windows(starts, stops, secret, *new)
        usable = count if count == waiting else count - count % multiple
        left, waiting = rows[order[usable:]] if copy else order[usable:], waiting - usable
        if usable and copy:
            dense = copier(table.subset(_piece(table, rows).order), 0, count)
            yield Piece(dense, order, 0, usable), starts, stops
        elif usable:
            yield _piece(table, order[:usable]), starts, stops


def _warmed(piece: Piece, starts: Indices, stops: Indices, multiple: int) -> Iterator[Piece]:
    """A piece, a window at a time. Each is first read in order, which brings it into the cache."""
    table, order, start, stop = piece
    X, y, _ = table.data(table.features.rows)
    both = Dense._make(X), Dense(y.values, y.stride, min(y.stride, y.width))
    ends = np.cumsum((stops - starts).sum(axis=1)) // multiple * multiple
    for window, end in enumerate([*np.minimum(ends[:-1], stop).tolist(), stop]):
        for values in both:
            preload(values, starts[window], stops[window])
        if end > start:
            yield Piece(table, order, start, end)
        start = end


def shuffled(
    table: Table, size: int, key: int, multiple: int = 1, *, copy: bool = False, alone: bool = True
) -> Iterator[Piece]:
    """Every row once, in windows that fit a cache, with each piece a multiple of ``multiple``.

    A ``copy`` of a piece is read front to back, and then visited in the same order as ever.
    ``alone`` says that the calling thread will do all the reading.
    """
    if table.n_rows <= window_rows(table):
        yield _piece(table.dense if copy else table, permutations(table.n_rows, key, 1)[0])
        return
    pieces = _shuffle(table, min(size, _PIECE_ROWS), key, multiple, copy)
    if table.n_rows > min(size, _PIECE_ROWS):
        pieces = one_ahead(pieces, table.features.n_jobs)
    # Short rows met at random would each wait for memory.
    short = table.width <= 32 and isinstance(table.features.rows, Dense)
    warm = alone and short and not (table.rows.size or copy)
    for piece, starts, stops in pieces:
        yield from _warmed(piece, starts, stops, multiple) if warm else [piece]
