"""Tiles of rows that fit a cache, and the working space that a thread needs for them."""

import sys
from typing import NamedTuple

import numpy as np

from fastgd.kernels.layouts import Coded, Columns, Dense, Rows, Scratch, Sparse, Staged
from fastgd.kernels.machine.arrays import aligned, padded
from fastgd.kernels.rows import AHEAD

_TILE_VALUES = 2**20
_NOTHING = np.empty(0)


class Tiling(NamedTuple):
    """The shape of a thread's working space."""

    rows: int
    extra: int = 0  # columns beside X's
    dtype: str = "f8"
    copied: bool = True  # False if ``Columns`` will be read where they lie, but for a few last rows


def tile_rows(X: Rows) -> int:
    """Rows to a tile, so that it is still in a near cache when it is read the second time."""
    if isinstance(X, Coded):
        return tile_rows(X.numbers._replace(width=X.numbers.width + X.factors.codes.width))
    if isinstance(X, Sparse):
        wanted = max(32, min(512, 1024 * len(X.starts) // max(1, int(X.starts[-1]))))
    elif isinstance(X, Dense):
        wanted = max(32, min(512, 2**15 // X.width))
    else:
        # Separate columns are separate streams from memory, and each needs a long run to be quick.
        width = max(1, X.width)
        separate = isinstance(X.source if isinstance(X, Staged) else X, Columns)
        wanted = max(64, min(512, 2**14 // width)) if separate else 256
        wanted = min(wanted, _TILE_VALUES // width)
    return max(16, wanted // 32 * 32)


def tiling_for_sums(X: Rows, in_order: bool, twice: bool) -> Tiling:
    """For predictions and losses, and for gradients, which read a tile ``twice``."""
    if not (isinstance(X, Columns) and X.plain and in_order):
        return Tiling(tile_rows(X))
    rows = max(256, min(2048, 2**16 // X.width // 32 * 32)) if twice else 2048
    return Tiling(rows, copied=False)


def tiling_for_moments(X: Rows, n_targets: int, diagonal: bool, dtype: str) -> Tiling:
    """For products, tiles are long enough to repay adding up each product's lanes."""
    rows = tile_rows(X)
    if not (diagonal or isinstance(X, Sparse)):
        rows = max(16, min(384, 2 * _TILE_VALUES // max(1, X.width)) // 32 * 32)
    return Tiling(rows * (2 if dtype == "f4" else 1), n_targets + 1, dtype)


def make_scratch(X: Rows, tiling: Tiling, most: int = sys.maxsize) -> Scratch:
    """Working space for tiles, of no more rows than the ``most`` that there are."""
    X, n_factors = (X.numbers, X.factors.codes.width) if isinstance(X, Coded) else (X, 0)
    rows, size, tile = min(tiling.rows, most), padded(X.width + tiling.extra), _NOTHING
    # A pitch just off a power of two keeps the columns from competing for one cache set.
    pitch, length = padded(rows * tiling.copied) + 16, padded(rows) + 48
    if isinstance(X, Staged):
        tile = aligned(size * pitch + 48, dtype=tiling.dtype)
    elif isinstance(X, Columns):
        tile = aligned(size * pitch, dtype=f"f{X.plain or 8}", make=np.empty)
    elif isinstance(X, Sparse) and tiling.extra:
        tile = np.zeros(size)  # a row spread out, to find its duplicates
    vectors = aligned(3, length)
    vectors[1] = 1.0
    offsets = np.empty(length + AHEAD + (size if tile.size else 0) + n_factors * pitch, np.int64)
    return Scratch(rows, pitch, tile, offsets, vectors[0], vectors[1], vectors[2])
