"""A CountSketch of the rows: fewer rows S, with E[S'S] = A'A for the weighted rows A.

Each row of A is added, with a random sign, to one row of S. Unlike a sample, a sketch misses no
far-out row or rare term. Each chunk is sketched by itself, and the results are stacked.
"""

import math
import zlib
from functools import partial

import numpy as np

from fastgd.data.fixed_point import FixedPoint
from fastgd.data.memory.containers import as_dense
from fastgd.data.memory.table import Table
from fastgd.data.source import Chunk, Source
from fastgd.kernels.fixed_point import RUN, combine_rows
from fastgd.kernels.layouts import Dense
from fastgd.kernels.machine.arrays import Floats, Indices, aligned
from fastgd.kernels.machine.threads import in_parallel

_TASK_VALUES = 2**20  # of A, for one thread at a time. Rows that are not ``Dense`` are copied.
_LEAST_TASK = 8  # rows of S, so that columns are read by whole cache lines


def sketch(source: Source, share: float, center: Floats, gains: Floats) -> FixedPoint:
    """The rows sqrt(weight) * gains * (x - center), combined into this share of their number.

    This is one pass. With a share of 1, the result is the rows that have weight, in their order.
    """
    blocks = source.reduce(partial(_sketch_chunk, share, center, gains))
    blocks = blocks or [FixedPoint.zeros(1, len(gains), source.n_jobs)]
    return FixedPoint.stacked(blocks, source.n_jobs)


def _sketch_chunk(share: float, center: Floats, gains: Floats, chunk: Chunk) -> list[FixedPoint]:
    table = chunk.collect()
    if not table.weight:
        return []
    wanted = share * table.n_rows
    table = table.counted_only()
    m = table.n_rows
    factors = np.sqrt(table.explicit_weights)

    # Chunks must not share their random numbers, and have only their contents to tell them apart.
    rng = np.random.default_rng(zlib.crc32(table.origin.tobytes() + table.y.tobytes()))
    size = min(m, math.floor(wanted + rng.random()))
    if not size:
        return []
    factors /= math.sqrt(min(1.0, wanted))  # for the chance that so short a chunk is left out
    if size < m:
        factors *= rng.choice([-1.0, 1.0], m)

    # Row i goes to row i % size of S, since neighbours may be alike. Spare places get no weight.
    places = np.arange(m + -m % size).reshape(-1, size)
    members = places % m
    factors = factors[members] * (places < m)
    members = table.rows[members] if table.rows.size else members
    return [_combined(table, members, factors, center, gains).trimmed()]


def _combined(
    table: Table, members: Indices, factors: Floats, center: Floats, gains: Floats
) -> FixedPoint:
    """Row i is the sum over t of ``factors[t, i] * gains * (x[members[t, i]] - center)``."""
    features, (depth, size) = table.features, members.shape
    out = FixedPoint.zeros(size, table.width, features.n_jobs)
    step = max(_LEAST_TASK, _TASK_VALUES // (depth * table.width))
    at = np.array(center), np.array(gains)

    def task(part: int) -> None:
        own = slice(part * step, (part + 1) * step)
        X, rows = features.rows, members[:, own].copy()
        if type(X) is not Dense:
            copied = as_dense(features.take(rows.ravel(), 0, rows.size))
            assert copied is not None
            X, rows = copied, np.arange(rows.size).reshape(rows.shape)
        outputs = aligned(RUN), out.values[own], out.scales[own]
        combine_rows(X, rows, factors[:, own].copy(), *at, *outputs)

    in_parallel(task, -(-size // step), features.n_jobs)
    return out
