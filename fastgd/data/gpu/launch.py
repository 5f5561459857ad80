"""Launching the GPU kernels on CuPy arrays, in order with whatever else CuPy has queued."""

from typing import Any

import numpy as np

from fastgd.extras import require
from fastgd.kernels.losses import SQUARED, LossShape
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUMS

BLOCKS = 132, 792  # of threads, at least and at most: multiples of what a large card runs at once
MOST_PRODUCT_COLUMNS = 44  # beyond this, a sample and a few gradient passes are quicker


def get_cupy() -> Any:
    """CuPy, or an error that says how to install it."""
    return require("cupy", "cuda13")


def _wrapped(*arrays: Any) -> tuple[Any, list[Any]]:
    """CuPy's stream and these arrays, as Numba's."""
    cuda = require("numba.cuda", "cuda13")
    stream = cuda.external_stream(get_cupy().cuda.get_current_stream().ptr)
    return stream, [cuda.as_cuda_array(array, sync=False) for array in arrays]


class Gradient:
    """The gradient kernel on some rows. Handing arrays to Numba costs more than a launch."""

    def __init__(self, X: Any, y: Any, weights: Any) -> None:
        from fastgd.kernels.sums import cuda

        cupy, (m, d) = get_cupy(), X.shape
        X = X if X.dtype.itemsize > 2 else X.astype(np.float32)
        self.kernel, self.shape = cuda.gradient_kernel, cuda.shape_for(d, X.itemsize, True)
        groups = cuda.BLOCK // self.shape.group
        blocks = int(np.clip(m // (groups * self.shape.rows), *BLOCKS))
        self.numbers, self.ones = cupy.empty(2 * d + 5), cupy.ones(blocks * groups)
        self.sums = cupy.empty((blocks * groups, d + SUMS))
        stream, self.arrays = _wrapped(X, weights, self.numbers, self.sums, *y.T)
        self.grid = blocks, cuda.BLOCK, stream

    def __call__(self, target: int, center: Floats, theta: Floats, loss: LossShape) -> Floats:
        """The summed gradient, and then the kernel's ``SUMS``."""
        X, weights, numbers, sums, *targets = self.arrays
        self.numbers.set(np.concatenate([center, theta, loss]))
        kernel = self.kernel(self.shape._replace(plain=loss == SQUARED and not weights.size))
        kernel[self.grid](X, targets[min(target, len(targets) - 1)], weights, numbers, sums)
        return (self.ones @ self.sums).get()


def sum_products(X: Any, y: Any, weights: Any, origin: Floats) -> Floats:
    """The weighted sums of products of [x - origin, y - origin, 1], in a padded matrix."""
    from fastgd.kernels.sums import cuda

    cupy, quarter, blocks = get_cupy(), len(origin) // 4 + 1, BLOCKS[0]
    size, count = 4 * quarter, blocks * cuda.product_teams(quarter)
    sums, padded = cupy.empty((count, size, size)), np.pad(origin, (0, size - len(origin)))
    stream, arrays = _wrapped(X, y, weights, cupy.asarray(padded), sums)
    cuda.products_kernel(quarter, weights.size > 0)[blocks, cuda.PRODUCT_BLOCK, stream](*arrays)
    return (cupy.ones(count) @ sums.reshape(count, -1)).get().reshape(size, size)
