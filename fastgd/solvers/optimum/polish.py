"""The last digits of a small least-squares fit.

A loss within 1e-9 of its minimum still leaves small coefficients uncertain, and converting to plain
powers cancels more. So the user's own coefficients are corrected, with the gradient taken in twice
the working precision.
"""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.optimum.metrics import Metric

MAX_VALUES = 2**15  # rows times terms


def polished(table: Table, model: Model, metric: Metric) -> Floats:
    """The model's plain coefficients, corrected if rounding may have cost them their 12th digit."""
    powers, d, objective = model.powers(), table.width, metric.objective
    if table.n_rows * d > MAX_VALUES or metric.factor.null.size:
        return powers
    units = np.ones(d + 1)
    units[:d] = metric.magnitudes

    sizes = abs(powers) * units
    total = sizes.sum(axis=1) + np.sqrt(metric.moments.variance[d:])
    smallest = np.maximum(sizes[:, : d + objective.fit_intercept].min(axis=1), 1e-16 * total)

    def is_exact(rounding: Floats) -> bool:
        """Whether a solve with this rounding spares the 12th digit of every coefficient."""
        if model.basis is not None or metric.view is not None:
            return False
        error = rounding * (1e12 / metric.factor.smallest)
        return not np.count_nonzero(error >= smallest)

    if is_exact(1e-16 * total):
        return powers
    before = np.full(len(powers), np.inf)
    for _ in range(4):
        gradients = objective.completed(powers, table.exact_gradient(model.center, powers))
        steps = Model(model.basis, model.center, metric.solve(gradients)).powers()
        change = (abs(steps) / np.maximum(abs(powers), 1e-300)).max(axis=1)
        helps = change < before
        np.subtract(powers, steps, out=powers, where=helps[:, None])
        before = np.where(helps, change, 0.0)
        if is_exact(abs(steps).dot(units) * (1e-15 * d)) or before.max() < 1e-13:
            break
    return powers
