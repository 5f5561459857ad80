"""Least squares with fewer rows than terms, whose solution is a combination of the rows."""

import numpy as np
from scipy.linalg import qr

from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.factor import Factor
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

_REFINEMENTS = 3  # solves, each of which gains the digits that the matrix has kept


def _centered_rows(hessian: Hessian) -> Table:
    table = hessian.source.in_memory
    assert table is not None
    return table.copy_rows(0, table.n_rows, center=hessian.coordinates.center)


def _gains(hessian: Hessian) -> Floats:
    """G in w = G X' a. It makes w the shortest solution: by the ridge, or else in its units."""
    coordinates = hessian.coordinates
    free = coordinates.free[:-1]
    if hessian.ridge:
        return free.astype(np.float64)
    return reciprocals(coordinates.units[:-1] ** 2 * free)


def dual_solutions(hessian: Hessian, moments: Moments) -> Floats:
    """Each target's theta, from (X G X' + ridge) a = y on centred and weighted rows."""
    coordinates = hessian.coordinates
    rows = _centered_rows(hessian)
    X, m, d = rows.features.matrix.whole, rows.n_rows, rows.width
    root = np.sqrt(rows.explicit_weights / coordinates.weight)
    gains = _gains(hessian)
    if not gains.any():
        gains = gains + 1.0  # all the centred rows are zero
    across = Table.read(X.T, np.zeros(d), gains, rows.features.n_jobs).moments()
    products = across.covariance[:m, :m] + np.outer(across.mean[:m], across.mean[:m])
    products *= across.weight * np.outer(root, root)
    if coordinates.fit_intercept:  # centring made the rows add up to zero, and y has no part there
        products += np.outer(root, root) * products.trace() / m
    products.flat[:: m + 1] += hessian.ridge
    factor = Factor(products, 0.0, hessian.entry_error(d), hessian.n_jobs)
    levels = moments.mean[d:] * coordinates.fit_intercept
    duals, w = np.zeros((rows.n_targets, m)), np.zeros((rows.n_targets, d))
    for _ in range(_REFINEMENTS):
        residuals = root * ((rows.y - levels).T - w @ X.T) - hessian.ridge * duals
        step = factor.solve(residuals)
        duals += step
        w += gains * ((root * step) @ X)
    return np.column_stack([w, levels]) * coordinates.free


def orthonormal_rows(hessian: Hessian) -> Floats:
    """Directions that span the same solutions, and the intercept, without squaring any rounding."""
    coordinates = hessian.coordinates
    rows = _centered_rows(hessian)
    X = rows.features.matrix.whole
    X = X if rows.counted is None else X[rows.counted]
    roots = np.sqrt(_gains(hessian))
    # Householder's QR keeps the digits of small terms if the large ones come first.
    order = np.argsort(-roots * coordinates.spread[:-1])
    scaled = (X[coordinates.fit_intercept :] * roots)[:, order]  # centring made one row redundant
    directions = np.zeros((len(X), len(coordinates.free)))
    directions[: len(scaled), order] = qr(scaled.T, mode="economic")[0].T * roots[order]
    directions[len(scaled) :, -1] = 1.0
    return directions
