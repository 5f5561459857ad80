"""The orders in which an epoch meets the rows, handed out in pieces of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastgd.data.features import BLOCK_VALUES
from fastgd.data.table import Table
from fastgd.kernels.arrays import Indices
from fastgd.kernels.rows import IN_ORDER, Columns, Dense
from fastgd.kernels.shuffle import permute, preload, shuffle_windows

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


def _piece(table: Table, positions: Indices) -> Piece:
    return Piece(table, table.rows[positions] if table.rows.size else positions, 0, len(positions))


def in_order(table: Table, size: int) -> Iterator[Piece]:
    """The rows as they lie."""
    for start in range(0, table.n_rows, size):
        yield Piece(table, table.rows, start, min(start + size, table.n_rows))


def window_rows(table: Table) -> int:
    """The most rows that are shuffled as one."""
    values = _DISK_VALUES if is_on_disk(table) else BLOCK_VALUES
    return max(512, min(values // 8, values // table.width))


def shuffled(
    table: Table, size: int, key: int, multiple: int = 1, alone: bool = False
) -> Iterator[Piece]:
    """Every row once, in windows that fit a cache, with each piece a multiple of ``multiple``.

    The table is cut into equal stretches. A window takes one short run of rows, at random, from
    each stretch, and is then shuffled. So memory is read in runs, and every window represents the
    whole table even if that is sorted. The order depends on the shape alone, not on the layout.
    ``alone`` says that the calling thread will do all the reading.
    """
    n_rows, window = table.n_rows, window_rows(table)
    windows = -(-n_rows // window)
    if windows == 1:
        yield _piece(table, permutations(n_rows, key, 1)[0])
        return
    stretches = min(64 if is_on_disk(table) else 256, window // 16)
    key = int(permutations(2**61, key, 1, 1)[0, 0])  # clear of the keys of neighbouring epochs
    runs = (permutations(windows, key, stretches) + windows * np.arange(stretches)[:, None]).T
    # Short rows met at random each wait for memory, unless their window was just read in order.
    short = alone and table.width <= 32
    together, left = 1 if short else max(1, size // window), IN_ORDER
    X = table.features.by_row
    preloaded = table.data(X)[:2] if short and isinstance(X, Dense) and not table.rows.size else ()
    for first in range(0, windows, together):
        some = np.ascontiguousarray(runs[first : first + together])
        starts, stops = some * n_rows // runs.size, (some + 1) * n_rows // runs.size
        order = np.empty(left.size + int((stops - starts).sum()), np.int64)
        order[: left.size], rows = left, np.empty(window + stretches, np.int64)
        shuffle_windows(starts, stops, key + stretches + first, rows, order[left.size :])
        for rows_of in preloaded:
            preload(rows_of, starts[0], stops[0])
        usable = order.size - (order.size % multiple if first + together < windows else 0)
        order, left = order[:usable], order[usable:]
        if usable:
            yield _piece(table, order)


def copied(piece: Piece) -> Piece:
    """The same rows in the same order, from a dense copy of just those rows."""
    table, order, start, stop = piece
    scattered = isinstance(table.features.matrix.layout, Columns) or is_on_disk(table)
    if not (order.size and scattered):
        return Piece(table.subset(order).copy_rows(start, stop), IN_ORDER, 0, stop - start)
    # Columns and disks are read front to back, and the copy is then visited in the order wanted.
    ascending = np.argsort(order[start:stop])
    visits = np.empty_like(ascending)
    visits[ascending] = np.arange(stop - start)
    copy = table.subset(order[start:stop][ascending]).copy_rows(0, stop - start)
    return Piece(copy, visits, 0, stop - start)
