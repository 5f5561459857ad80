"""The gradient kernel for NVIDIA GPUs: one read of X for both the residuals and the gradient.

A group of threads shares each row, and each thread keeps a few columns of it in registers, with
their coefficients and running sums. Groups write their sums separately, and no atomic operation
is used, so a result is the same on every run. As on the CPU, all arithmetic is float64.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda, float64, uint64

from fastgd.kernels.gradient import SUM_CORNER, SUM_CURVED, SUM_U, SUM_UU, SUM_UZ
from fastgd.kernels.losses import Loss, derive

BLOCK = 256  # threads
WARP = 32
_MOST_COLUMNS = 8
_IN_FLIGHT = 128  # bytes that a thread asks for before it uses any
_REGISTERS = 128  # to a thread, so that two blocks share a multiprocessor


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
        loss = Loss(numbers[2 * d + 1], numbers[2 * d + 2], numbers[2 * d + 3], numbers[2 * d + 4])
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
        u_sum = uz = uu = curved = corner = 0.0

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
                    corner += weight[n] * max(z * loss.low, z * loss.high)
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
            mine[d + SUM_CURVED], mine[d + SUM_CORNER] = curved, corner

    return gradient


@functools.cache
def gradient_kernel(shape: Shape) -> Any:
    """The compiled kernel. ``out`` has a row for each group of each block."""
    return cuda.jit(gradient_source(shape), max_registers=_REGISTERS)
