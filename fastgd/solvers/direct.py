"""Least squares without descent: the steps that need no pass beyond the one for their matrix."""

import numpy as np

from fastgd.data.table import Table
from fastgd.solvers.accelerated import Track
from fastgd.solvers.factor import Factor
from fastgd.solvers.metrics import Metric


def from_moments(track: Track, metric: Metric, tol: float, final: bool) -> bool:
    """Move to the minimum of the metric's moments. Return whether it needs no checking.

    If this is ``final`` and no pass can follow, it is accepted unless shown to be short of ``tol``.
    """
    objective, moments, center = metric.objective, metric.moments, metric.center
    d, theta = moments.width, track.theta
    if not objective.l1:  # a start only helps to find the zeros
        theta = np.append(np.zeros(d), moments.mean[d + track.target] * objective.fit_intercept)
    point = objective.from_moments(theta, moments, center, track.target)
    for _ in range(2 if theta[:d].any() else 1):  # a far start leaves its rounding in one step
        step, fall = metric.newton(point)
        point = objective.from_moments(point.theta + step, moments, center, track.target)
    track.theta, track.value, track.scale = point.theta, point.value, np.sqrt(point.pull)

    # The moments are good to about 1e-15, and the model's error follows from that.
    terms = point.theta[:d] * track.spread[:d]
    square = float(terms @ terms + moments.variance[d + track.target])
    active = np.flatnonzero(terms) if terms.any() else np.zeros(1, int)
    factor = Factor(metric.hessian[np.ix_(active, active)]) if objective.l1 else metric.factor
    track.gap = np.inf if fall == np.inf else 1e-30 * d * square / factor.smallest
    if not final:
        regular = factor.smallest > 1e-7 and not factor.null.size
        return regular and point.value >= 1e-9 * square and track.gap <= tol * point.value
    if metric.is_blind(point, np.sqrt(square)):
        track.gap = np.inf
    return track.gap <= tol * point.value + 1e-15 * square


def from_rows(tracks: list[Track], table: Table, diagonal: Metric) -> None:
    """With fewer rows than columns, solve with the products of the rows instead."""
    objective, m, d = diagonal.objective, table.n_rows, table.width
    dense = table.copy_rows(0, m, diagonal.center)
    Z = dense.features.matrix.whole
    root = np.sqrt((dense.weights if dense.weights.size else np.ones(m)) / table.weight)
    # Of the many exact fits, take the shortest on standardised columns, as everywhere else.
    gain = np.ones(d) if objective.l2 else diagonal.inverse_diagonal[:-1]
    across = Table.read(Z.T, np.zeros(d), gain, table.features.n_jobs).moments()
    products = across.covariance[:m, :m] + np.outer(across.mean[:m], across.mean[:m])
    products *= across.weight * np.outer(root, root)
    if objective.fit_intercept:  # centring made the rows sum to zero, and y has no part there
        products += np.outer(root, root) * products.trace() / m
    products.flat[:: m + 1] += objective.l2
    factor = Factor(products)
    for track in tracks:
        level = diagonal.moments.mean[d + track.target] * objective.fit_intercept
        dual = root * factor.solve(root * (dense.y[:, track.target] - level))
        track.theta = np.append(gain * (dual @ Z), level)
