"""Learning rates that cannot diverge, drawn from the curvature of the cost."""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.steps.rule import Scaling

EXACT_WIDTH = 128  # up to here, the whole covariance matrix costs only a few passes
_NOISE = 0.01  # rate * trace: a constant rate leaves the cost about half this share too high


def standardizing(moments: Moments) -> Scaling:
    """The scaling to zero mean and unit variance. Constant columns are left out of the descent."""
    variance = moments.variance[: moments.width] * ~moments.constant
    gain = np.divide(1.0, variance, out=np.zeros_like(variance), where=variance > 0)
    return Scaling(moments.mean[: moments.width], gain)


def _curvatures(moments: Moments, scaling: Scaling) -> Floats:
    """Eigenvalues of the Hessian, ones column included; or its diagonal, if only that is known."""
    d, root = moments.width, np.sqrt(scaling.gain)
    mean = np.append(moments.mean_from(scaling.center) * root, 1.0)
    if moments.covariance.ndim == 1:
        return np.append(moments.variance[:d] * scaling.gain, 0.0) + mean**2
    hessian = np.outer(mean, mean)
    hessian[:d, :d] += moments.covariance[:d, :d] * np.outer(root, root)
    return np.linalg.eigvalsh(hessian)


def largest_curvature(table: Table, moments: Moments, scaling: Scaling) -> float:
    """The largest eigenvalue: exactly when narrow, otherwise by power iteration.

    Fifteen products from a random start fall short by half only if the start is within 1e-4 of
    orthogonal to the eigenvector, and a rate of 1 / estimate is stable up to that factor.
    """
    d = table.width
    if moments.covariance.ndim == 2 and d <= EXACT_WIDTH:
        return float(_curvatures(moments, scaling)[-1])
    root, mean = np.append(np.sqrt(scaling.gain), 1.0), moments.mean_from(scaling.center)

    def multiply(v: Floats) -> Floats:
        if moments.covariance.ndim == 2:
            level = v[d] + mean @ v[:d]
            return np.append(moments.covariance[:d, :d] @ v[:d] + mean * level, level)
        return without_y.gradient(scaling.center, v[None], [SQUARED])[0, : d + 1] / table.weight

    without_y = table.without_targets()
    v, largest = np.random.default_rng(0).standard_normal(d + 1), 1.0
    for _ in range(16):
        v = root * multiply(root * (v / largest))
        largest = float(np.hypot.reduce(v))
    return largest


def stable_rate(table: Table, moments: Moments, scaling: Scaling, batch_size: int) -> float:
    """A constant rate for the mean rule on batches of this size, stable in any order of rows."""
    m = table.n_rows
    if batch_size >= m:
        return 1.0 / largest_curvature(table, moments, scaling)
    # No batch curves more than its longest row does, nor more than all the rows put together.
    curvatures = _curvatures(moments, scaling)
    trace, smallest_batch = curvatures.sum(), m % batch_size or batch_size
    steepest = curvatures.max() if moments.covariance.ndim == 2 else trace
    bound = min(1.0 + table.longest_row(*scaling), steepest * m / smallest_batch)
    # Below that, as slow as the flattest direction allows: a smaller rate ends with less noise.
    flattest = curvatures[curvatures > 1e-13 * curvatures.max()].min()
    quiet = min(_NOISE * batch_size, np.sqrt(_NOISE * smallest_batch)) / trace
    brisk = 0.1 * min(batch_size, 4 * smallest_batch) / (m * flattest)
    return float(min(0.5 / bound, max(quiet, brisk)))
