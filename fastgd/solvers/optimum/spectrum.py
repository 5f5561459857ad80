"""A guess at the Hessian's condition number from a few rows, which takes no pass."""

import math

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import EPS
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.stopping import ASSUMED_EIGENVALUE

_ROWS = 128
_OUTLIERS = 8  # large eigenvalues, each of which costs conjugate gradients only a step or two
REDUCTION = 1e-12  # of the gap, from a best constant to the default tolerance


def diagonal_passes(table: Table, ridge: float, fit_intercept: bool) -> float:
    """About the passes that conjugate gradients take on dense rows with a diagonal."""
    m, d = table.n_rows, table.width
    sample = table.spread(_ROWS, 8)
    if sample.n_rows <= 2 * _OUTLIERS:
        return 2.0 * sample.n_rows
    moments = sample.moments(diagonal=True)  # which also refuses unusable values
    rows = sample.dense_terms() - moments.mean[:d] * fit_intercept
    squares = moments.variance[:d] if fit_intercept else moments.magnitudes**2
    gains = reciprocals(squares + ridge)
    rows *= np.sqrt(gains)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    bulk = slice(1, -_OUTLIERS)  # centring made the least eigenvalue zero
    rows = vectors[:, bulk] * np.sqrt(np.maximum(values[bulk], 0.0))
    rows *= np.sqrt(reciprocals((rows * rows).sum(axis=1)))[:, None]  # heavy tails do not count
    products = rows.T @ rows
    if not products.trace() > 0:
        return 2.0 * _OUTLIERS

    # n rows of k independent terms have eigenvalues with a relative variance of n / k. Terms that
    # act as d / q independent ones are taken as an AR(1) series, whose condition number is known.
    n = len(products)
    variance = n * np.vdot(products, products) / products.trace() ** 2 - 1
    q = max(1.0, float(variance) * d / n)
    correlation = (q + math.sqrt(q * q - 1)) ** 2
    # Marchenko and Pastur's law says how much further m rows spread the eigenvalues.
    root = math.sqrt(d / m)
    largest = math.sqrt(correlation) * (1 + root) ** 2
    least = (1 - root) ** 2 / math.sqrt(correlation)
    shift = float(np.median(ridge * reciprocals(squares)))
    condition = (largest + shift) / max(least + shift, EPS)
    # A proof by the ridge takes the gap for that of the flattest direction that there could be.
    reduction = REDUCTION * min(1.0, max(shift, ASSUMED_EIGENVALUE))
    rate = (math.sqrt(condition) - 1) / (math.sqrt(condition) + 1)
    return _OUTLIERS + math.log(reduction) / (2 * math.log(max(rate, EPS)))
