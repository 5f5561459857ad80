"""How a pass over rows in memory is cut into tiles for the cache and parts for the threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.kernels.arrays import Floats, aligned, padded
from fastgd.kernels.rows import AHEAD, Columns, Dense, Rows, Scratch, Sparse, Staged
from fastgd.kernels.threads import MAX_PARTS, in_parallel

# Work is counted in dense values read, each about a quarter of a nanosecond.
PART_WORK = 2**19  # less than this is not worth waking a thread for
CALL_WORK = 2**26  # the most in one compiled call, which Ctrl-C has to wait for
_TILE_VALUES = 2**20


def tile_rows(X: Rows, products: bool = False) -> int:
    """Rows to a tile, so that it is still in a near cache when it is read the second time."""
    if isinstance(X, Sparse):
        return 32
    if isinstance(X, Dense):
        return 256 if X.width <= 64 else 64 if X.width <= 512 else 32
    # Separate columns are separate streams from memory, and each needs a long run to be quick.
    wanted = max(64, min(512, 2**16 // X.width)) if isinstance(X.source, Columns) else 256
    wanted = 256 if products else wanted  # long enough to repay adding up each product's lanes
    return max(16, min(wanted, _TILE_VALUES // X.width) // 32 * 32)


def make_scratch(X: Rows, rows: int, *, extra: int = 0, dtype: Any = np.float64) -> Scratch:
    """Working space for tiles of ``rows`` rows, with room for ``extra`` columns beside X's."""
    length, size = padded(rows) + 48, padded(X.width + extra)
    # A pitch just off a power of two keeps the columns from competing for one cache set.
    pitch = padded(rows) + 16
    staged, merging = isinstance(X, Staged), isinstance(X, Sparse) and extra > 0
    tile_size = size * pitch + 48 if staged else 2 * size if merging else 0
    space = aligned(3 * length + tile_size)
    space[length : 2 * length] = 1.0
    offsets = np.empty(max(length + AHEAD, size if merging else 0), np.int64)
    vectors = space[:length], space[length : 2 * length], space[2 * length : 3 * length]
    return Scratch(rows, pitch, space[3 * length :].view(dtype), offsets, *vectors)


def pad(values: Floats, length: int) -> Floats:
    """A copy of vectors, aligned and followed by zeros, so that kernels can read whole vectors."""
    out = aligned(*values.shape[:-1], padded(length))
    out[..., : values.shape[-1]] = values
    return out


def pad_center(X: Rows, center: Floats) -> Floats:
    """A centre for the gradient kernels. Zeros are left out, to leave the cache to long rows."""
    return np.empty(0) if isinstance(X, Dense) and not center.any() else pad(center, X.width)


def over_parts(
    run: Callable[[int, int, Floats], Any],
    n_rows: int,
    row_work: float,
    shape: tuple[int, ...],
    n_jobs: int | None,
) -> list[Floats]:
    """Call ``run(start, stop, out)`` on ranges that cover the rows, and return each ``out``."""
    work, size = n_rows * row_work, max(1, math.prod(shape))
    if work < 2 * PART_WORK:
        out = aligned(*shape)
        run(0, n_rows, out)
        return [out]
    # Each part has sums of its own, which must stay small beside both the work and memory.
    affordable = max(2, min(work // (256 * size), 2**25 // size))
    parts = 1 << int(min(MAX_PARTS, work // PART_WORK, affordable)).bit_length() - 1
    pieces = parts * int(1 + work // (parts * CALL_WORK))
    outs = [aligned(*shape) for _ in range(parts)]
    for first in range(0, pieces, parts):

        def task(part: int, first: int = first) -> None:
            piece = first + part
            run(n_rows * piece // pieces, n_rows * (piece + 1) // pieces, outs[part])

        in_parallel(task, parts, n_jobs)
    return outs


def add_up(parts: list[Floats]) -> Floats:
    """Add in a fixed order, into the first."""
    for part in parts[1:]:
        parts[0] += part
    return parts[0]
