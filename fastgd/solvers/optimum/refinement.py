"""Iterative refinement of a small least-squares fit, for the last digits of its coefficients.

A gap of 1e-9 still leaves small coefficients uncertain, and converting to plain powers cancels
more. So the user's own coefficients are corrected, with the gradient taken in twice the precision.
"""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import EPS, Floats
from fastgd.solvers.model import Model
from fastgd.solvers.optimum.preconditioners.base import Preconditioner

MAX_VALUES = 2**15  # rows times terms
_ACCURACY = 1e-12  # of each coefficient, relatively
_MAX_STEPS = 4


def refined_powers(table: Table, model: Model, inverse: Preconditioner) -> Floats:
    """The model's plain coefficients, corrected if rounding may have cost them their 12th digit."""
    powers, hessian = model.powers(), inverse.hessian
    coordinates = hessian.coordinates
    if table.n_rows * table.width > MAX_VALUES or len(inverse.null) or not inverse.error < 1:
        return powers
    # Errors are compared as parts of the prediction.
    parts = abs(powers) * coordinates.magnitudes
    total = parts.sum(axis=1) + np.sqrt(inverse.moments.variance[table.width :])
    smallest = parts.min(axis=1, where=coordinates.free, initial=np.inf)
    limit = _ACCURACY * np.maximum(smallest, EPS * total)

    def is_accurate(solved: Floats) -> bool:
        """Whether the error of solving for parts of this size is within the limit."""
        return model.basis is None and not np.count_nonzero(inverse.error * solved > limit)

    if is_accurate(total / len(coordinates.free)):
        return powers
    last_change = np.full(len(powers), np.inf)
    for _ in range(_MAX_STEPS):
        gradients = table.exact_gradient(model.center, powers)
        gradients[:, :-1] += hessian.ridge * powers[:, :-1]
        steps = model._replace(thetas=inverse.solve(gradients * coordinates.free)).powers()
        change = (abs(steps) / np.maximum(abs(powers), np.finfo(float).tiny ** 0.5)).max(axis=1)
        helps = change < last_change
        np.subtract(powers, steps, out=powers, where=helps[:, None])
        last_change = np.where(helps, change, 0.0)
        if (
            is_accurate(abs(steps).dot(coordinates.magnitudes))
            or last_change.max() < _ACCURACY / 10
        ):
            break
    return powers
