"""How a pass over rows in memory is cut into tiles for the cache and parts for the threads."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.arrays import Floats, Indices, aligned, padded
from fastgd.kernels.rows import AHEAD, Columns, Dense, Rows, Scratch, Sparse, Staged
from fastgd.kernels.threads import MAX_PARTS, in_parallel

# Work is counted in dense values read, each about a quarter of a nanosecond.
PART_WORK = 2**19  # less than this is not worth waking a thread for
CALL_WORK = 2**26  # the most in one compiled call, which Ctrl-C has to wait for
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
    if isinstance(X, Sparse):
        wanted = max(32, min(512, 1024 * len(X.starts) // max(1, int(X.starts[-1]))))
    elif isinstance(X, Dense):
        wanted = max(32, min(512, 2**15 // X.width))
    else:
        # Separate columns are separate streams from memory, and each needs a long run to be quick.
        separate = isinstance(X.source if isinstance(X, Staged) else X, Columns)
        wanted = max(64, min(512, 2**14 // X.width)) if separate else 256
        wanted = min(wanted, _TILE_VALUES // X.width)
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
        rows = max(16, min(384, 2 * _TILE_VALUES // X.width) // 32 * 32)
    return Tiling(rows * (2 if dtype == "f4" else 1), n_targets + 1, dtype)


def make_scratch(X: Rows, tiling: Tiling, most: int = sys.maxsize) -> Scratch:
    """Working space for tiles, of no more rows than the ``most`` that there are."""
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
    offsets = np.empty(length + AHEAD + (size if tile.size else 0), np.int64)
    return Scratch(rows, pitch, tile, offsets, vectors[0], vectors[1], vectors[2])


def pad(values: Floats, length: int) -> Floats:
    """A copy of vectors, aligned and followed by zeros, so that kernels can read whole vectors."""
    out = aligned(*values.shape[:-1], padded(length))
    out[..., : values.shape[-1]] = values
    return out


def center_for(X: Rows, center: Floats) -> Floats:
    """A centre for the gradient kernels. Zeros are left out, which spares subtracting them."""
    return np.array(center) if isinstance(X, Staged) or np.count_nonzero(center) else _NOTHING


class Pass:
    """Takes kernels over the rows in ``order``, or over all, and keeps their scratch for reuse."""

    def __init__(
        self, X: Rows, tiling: Tiling, order: Indices, n_rows: int, n_jobs: int | None
    ) -> None:
        self._order, self._n_rows, self._n_jobs = order, n_rows, n_jobs
        self._space = X, tiling, padded(n_rows)
        self._spare: list[Scratch] = []

    def _run(self, kernel: Any, arguments: Any, start: int, stop: int, out: Floats) -> None:
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = make_scratch(*self._space)
        kernel(*arguments, self._order, start, stop, scratch, out)
        self._spare.append(scratch)

    def total(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        shape: tuple[int, ...],
        row_work: float,
        merge: np.ufunc = np.add,
    ) -> Floats:
        """Call ``kernel(*arguments, order, start, stop, scratch, out)``, and merge the outs."""
        n_rows, work = self._n_rows, self._n_rows * row_work
        if work < 2 * PART_WORK:
            out = aligned(*shape)
            self._run(kernel, arguments, 0, n_rows, out)
            return out
        # Each part has sums of its own, which must stay small beside both the work and memory.
        size = math.prod(shape)
        affordable = max(2, min(work // (256 * size), 2**25 // size))
        parts = 1 << int(min(MAX_PARTS, work // PART_WORK, affordable)).bit_length() - 1
        pieces = parts * int(1 + work // (parts * CALL_WORK))
        outs = [aligned(*shape) for _ in range(parts)]
        for first in range(0, pieces, parts):

            def task(part: int, first: int = first) -> None:
                start, stop = (n_rows * (first + part + end) // pieces for end in (0, 1))
                self._run(kernel, arguments, start, stop, outs[part])

            in_parallel(task, parts, self._n_jobs)
        for out in outs[1:]:
            merge(outs[0], out, out=outs[0])
        return outs[0]
