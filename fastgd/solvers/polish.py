"""The last digits of a small least-squares fit.

A loss within 1e-9 of its minimum still leaves small coefficients uncertain, and converting to plain
powers cancels more. So the user's own coefficients are corrected, with the gradient taken in twice
the working precision.
"""

import numpy as np

from fastgd.data.polynomial import Basis
from fastgd.data.table import Table
from fastgd.kernels.arrays import Floats
from fastgd.kernels.exact import exact_gradient
from fastgd.solvers.metrics import Metric
from fastgd.solvers.model import Model

MAX_VALUES = 2**15  # rows times terms; a correction costs about 10 ns for each


def polished(table: Table, model: Model, metric: Metric) -> Floats:
    """The model's plain coefficients, corrected if rounding may have cost them their 12th digit."""
    powers, d, m = model.powers(), table.width, table.n_rows
    if m * d > MAX_VALUES or metric.factor.null.size:
        return powers
    if model.basis is None:
        sizes = np.abs(powers) * np.append(metric.magnitudes, 1.0)
        spread = np.sqrt(metric.moments.variance[d:])
        error = 1e-16 * (sizes.sum(axis=1) + spread) / metric.factor.smallest
        if metric.view is None and np.all(
            error < 1e-12 * sizes[:, : d + metric.objective.fit_intercept].min(axis=1)
        ):
            return powers
    terms = (model.basis or Basis.plain(d, 1, False, False)).terms()
    plain = table.in_basis(None).copy_rows(0, m)
    X = np.array(plain.features.matrix.whole, order="C")
    weights = (plain.weights if plain.weights.size else np.ones(m)).copy()
    work, before = np.empty((2, d, 2)), np.inf
    for theta, y in zip(powers, np.array(plain.y.T, np.float64, order="C"), strict=True):
        for attempt in range(4):
            sums = np.zeros((d + 1, 2))
            exact_gradient(X, y, weights, theta, terms, model.center, work, sums)
            gradient = metric.objective.completed(theta, sums[:, 0] / table.weight)
            step = Model(model.basis, model.center, metric.solve(gradient)[None]).powers()[0]
            change = np.max(np.abs(step) / np.maximum(np.abs(theta), 1e-300))
            if not np.isfinite(change) or (attempt and change > before):
                break
            theta -= step
            before = change
            if change < 1e-13:
                break
    return powers
