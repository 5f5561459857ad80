"""Kernels for NVIDIA GPUs, each one read of X: the gradient, and the moments of narrow rows.

For the gradient, a group of threads shares each row, and each thread keeps a few columns of it in
registers, with their coefficients and running sums. Groups write their sums separately, and no
atomic operation is used, so a result is the same on every run. All arithmetic is float64.
"""

import functools
import math
from typing import Any, NamedTuple

from numba import cuda, float64, uint64

from fastgd.kernels.losses import LossShape, derive
from fastgd.kernels.sums.gradient import SUM_CURVED, SUM_SMOOTHING_GAP, SUM_U, SUM_UU, SUM_UZ

BLOCK = 256  # threads
WARP = 32
_MOST_COLUMNS = 8
_IN_FLIGHT = 128  # bytes that a thread asks for before it uses any
_REGISTERS = 128  # to a thread, so that 512 of them fit a multiprocessor


class Shape(NamedTuple):
    """How threads divide the work."""

    group: int  # threads to a row
    columns: int  # to a thread
    rows: int  # that a thread asks for at once, to keep enough reads in flight
    plain: bool  # the squared loss without weights, which needs fewer registers


def shape_for(width: int, itemsize: int, plain: bool) -> Shape:
    """The smallest group that leaves each thread a few columns."""
    group = min(BLOCK, 1 << (-(-width // _MOST_COLUMNS) - 1).bit_length())
    columns = -(-width // group)
    return Shape(group, columns, max(1, min(8, _IN_FLIGHT // (columns * itemsize))), plain)


def gradient_source(shape: Shape) -> Any:
    """The kernel for one shape, as a Python function."""
    group, columns, rows, plain = shape
    groups, warps = BLOCK // group, max(1, group // WARP)
    stages = min(group, WARP).bit_length() - 1

    def gradient(X: Any, y: Any, weights: Any, numbers: Any, out: Any) -> None:
        # ``numbers`` holds the centre, the coefficients, the intercept and the loss.
        m, d = X.shape
        thread = cuda.threadIdx.x
        lane, team = thread % group, thread // group
        intercept = numbers[2 * d]
        loss = LossShape(
            numbers[2 * d + 1], numbers[2 * d + 2], numbers[2 * d + 3], numbers[2 * d + 4]
        )
        center, w = cuda.local.array(columns, float64), cuda.local.array(columns, float64)
        total, x = cuda.local.array(columns, float64), cuda.local.array((rows, columns), X.dtype)
        r, weight = cuda.local.array(rows, float64), cuda.local.array(rows, float64)
        target, shared = cuda.local.array(rows, y.dtype), cuda.shared.array((rows, 8), float64)
        for k in range(columns):
            # A thread past the last column reads that one again, and gives it no coefficient.
            j = lane + k * group
            center[k], w[k], total[k] = (
                numbers[min(j, d - 1)],
                numbers[d + j] if j < d else 0.0,
                0.0,
            )
        last = uint64(min(lane + (columns - 1) * group, d - 1))
        u_sum = uz = uu = curved = gap = 0.0

        for first in range(cuda.blockIdx.x * groups * rows, m, cuda.gridDim.x * groups * rows):
            for n in range(rows):
                wanted = first + n * groups + team
                i = uint64(min(wanted, m - 1))
                for k in range(columns):
                    x[n, k] = X[i, uint64(lane + k * group) if k < columns - 1 else last]
                target[n] = y[i]
                weight[n] = 0.0 if wanted >= m else 1.0 if plain or not weights.size else weights[i]
            for n in range(rows):
                r[n] = 0.0
                for k in range(columns):
                    r[n] += (x[n, k] - center[k]) * w[k]
                for stage in range(stages):
                    r[n] += cuda.shfl_xor_sync(0xFFFFFFFF, r[n], 1 << stage)
            if warps > 1:
                cuda.syncthreads()
                for n in range(rows):
                    shared[n, thread // WARP] = r[n]
                cuda.syncthreads()
                for n in range(rows):
                    r[n] = 0.0
                    for warp in range(warps):
                        r[n] += shared[n, team * warps + warp]
            for n in range(rows):
                z = u = r[n] + (intercept - target[n])
                if not plain:
                    z, u = derive(z, loss)
                    bent = u == z * loss.slope and (z != 0.0 or loss.dead == 0.0)
                    curved += weight[n] if bent else 0.0
                    gap += weight[n] * max(z * (loss.low - u), z * (loss.high - u))
                pull = weight[n] * u
                u_sum, uz = u_sum + pull, uz + pull * z
                uu = uz if plain else uu + pull * u
                for k in range(columns):
                    total[k] += pull * (x[n, k] - center[k])

        mine = out[cuda.blockIdx.x * groups + team]
        for k in range(columns):
            if lane + k * group < d:
                mine[lane + k * group] = total[k]
        if lane == 0:
            mine[d + SUM_U], mine[d + SUM_UZ], mine[d + SUM_UU] = u_sum, uz, uu
            mine[d + SUM_CURVED], mine[d + SUM_SMOOTHING_GAP] = curved, gap

    return gradient


@functools.cache
def gradient_kernel(shape: Shape) -> Any:
    """The compiled kernel. ``out`` has a row for each group of each block."""
    return cuda.jit(gradient_source(shape), max_registers=_REGISTERS)


PRODUCT_BLOCK = 512  # threads
_TILE = 8  # values that each thread stages at a time


def product_teams(quarter: int) -> int:
    """The teams of a block, each of which forms all the products of its own rows."""
    return PRODUCT_BLOCK // (quarter * (quarter + 1) // 2)


def products_source(quarter: int, weighted: bool) -> Any:
    """The kernel for sums of products of [x - origin, y - origin, 1], in ``4 * quarter`` columns.

    On narrow rows, the library's matrix products need several reads of X and a centred copy. Here
    a block stages a tile of rows in shared memory, and each thread keeps 4 x 4 of the sums.
    """
    size, teams, threads = 4 * quarter, product_teams(quarter), PRODUCT_BLOCK
    squares, height = quarter * (quarter + 1) // 2, threads // size
    rows, room = height * _TILE, threads * _TILE

    def products(X: Any, y: Any, weights: Any, origin: Any, out: Any) -> None:
        (m, d), thread, stride = X.shape, cuda.threadIdx.x, cuda.gridDim.x * rows
        team, left, right = thread // squares, 0, thread % squares
        while right > left:  # the thread's square in the lower triangle
            left += 1
            right -= left
        down, j = thread // size, thread % size  # and the column that it stages
        in_X, in_y = uint64(min(j, d - 1)), uint64(max(0, min(j - d, y.shape[1] - 1)))
        is_x, is_y, zero = j < d, j < d + y.shape[1], origin[j]
        tile, sums = cuda.shared.array(room, float64), cuda.local.array((4, 4), float64)
        xs, ys = cuda.local.array(_TILE, X.dtype), cuda.local.array(_TILE, y.dtype)
        for a in range(4):
            for b in range(4):
                sums[a, b] = 0.0
        # Each turn stages the rows that the last one read, and reads on while it multiplies.
        for first in range(cuda.blockIdx.x * rows - stride, m, stride):
            cuda.syncthreads()
            if first >= 0 and down < height:
                for n in range(_TILE):
                    row = first + down + n * height
                    value = (float64(xs[n]) if is_x else float64(ys[n]) if is_y else 1.0) - zero
                    if weighted:
                        value *= math.sqrt(weights[uint64(min(row, m - 1))])
                    tile[uint64(thread + n * height * size)] = value if row < m else 0.0
            cuda.syncthreads()
            for n in range(_TILE):
                i = uint64(min(first + stride + down + n * height, m - 1))
                xs[n], ys[n] = X[i, in_X], y[i, in_y]
            # A thread's columns are a quarter apart, so that neighbours read neighbouring values.
            if first >= 0 and team < teams:
                for n in range(-(-rows // teams)):
                    if rows % teams == 0 or team + n * teams < rows:
                        start = (team + n * teams) * size
                        for a in range(4):
                            for b in range(4):
                                x = tile[uint64(start + left + a * quarter)]
                                sums[a, b] += x * tile[uint64(start + right + b * quarter)]
        if team < teams:
            mine = out[cuda.blockIdx.x * teams + team]
            for a in range(4):
                for b in range(4):
                    p, q = left + a * quarter, right + b * quarter
                    mine[p, q] = mine[q, p] = sums[a, b]

    return products


@functools.cache
def products_kernel(quarter: int, weighted: bool) -> Any:
    """The compiled kernel. ``out`` has a matrix for each team of each block."""
    return cuda.jit(products_source(quarter, weighted), max_registers=_REGISTERS)
