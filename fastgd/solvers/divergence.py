"""What counts as divergence, and when a sample of the rows cannot be trusted to show it."""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_U

BLOW_UP = 100.0  # stochastic costs wander; this many times the cost of doing nothing is no wander


def misses_a_column(sample: Table, center: Floats, thetas: Floats) -> bool:
    """Whether a coefficient belongs to a column that is all zeros in the sample, and so unseen."""
    sums, d = sample.gradient(center, thetas, [SQUARED] * len(thetas)), sample.width
    of_zeros = -center * sums[:, d + SUM_U, None]
    unseen = abs(sums[:, :d] - of_zeros) <= 1e-12 * abs(of_zeros)
    return bool(np.count_nonzero(unseen * thetas[:, :d]))
