"""How a pass over rows in memory is cut into tiles for the cache and parts for the threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.kernels.arrays import Floats, Indices, aligned, padded
from fastgd.kernels.rows import AHEAD, Columns, Dense, Rows, Scratch, Sparse, Staged
from fastgd.kernels.threads import MAX_PARTS, in_parallel

# Work is counted in dense values read, each about a quarter of a nanosecond.
PART_WORK = 2**19  # less than this is not worth waking a thread for
CALL_WORK = 2**26  # the most in one compiled call, which Ctrl-C has to wait for
_TILE_VALUES = 2**20
_NOTHING = np.empty(0)


def tile_rows(X: Rows, products: bool = False) -> int:
    """Rows to a tile, so that it is still in a near cache when it is read the second time."""
    if isinstance(X, Sparse):
        return 32
    if isinstance(X, Dense):
        return max(32, min(512, 2**15 // X.width) // 32 * 32)
    wanted = 256  # long enough to repay adding up each product's lanes
    if not products and isinstance(X.source if isinstance(X, Staged) else X, Columns):
        # Separate columns are separate streams from memory, and each needs a long run to be quick.
        copied = isinstance(X, Staged) or X.kind not in (0, 1)
        wanted = min(max(2**16 // X.width, 64 if copied else 256), 512 if copied else 2048)
    return max(16, min(wanted, _TILE_VALUES // X.width) // 32 * 32)


def make_scratch(X: Rows, rows: int, *, extra: int = 0, dtype: Any = np.float64) -> Scratch:
    """Working space for tiles of ``rows`` rows, with room for ``extra`` columns beside X's."""
    # A pitch just off a power of two keeps the columns from competing for one cache set.
    pitch, size, tile = padded(rows) + 16, padded(X.width + extra), _NOTHING
    if isinstance(X, Staged):
        tile = aligned(size * pitch + 48, dtype=dtype)
    elif isinstance(X, Columns):  # most of it is never touched, and so never backed by memory
        tile = aligned(size * pitch, dtype=np.float32 if X.kind == 1 else dtype, make=np.empty)
    elif extra:
        tile = np.zeros(2 * size)
    vectors = aligned(3, pitch + 32)
    vectors[1] = 1.0
    offsets = np.empty(pitch + 32 + AHEAD + (size if tile.size else 0), np.int64)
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
        self, order: Indices, n_rows: int, n_jobs: int | None, scratch: Callable[[], Scratch]
    ) -> None:
        self._order, self._n_rows, self._n_jobs = order, n_rows, n_jobs
        self._new_scratch = scratch
        self._spare: list[Scratch] = []

    def _run(self, kernel: Any, arguments: Any, start: int, stop: int, out: Floats) -> None:
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = self._new_scratch()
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
