"""Least squares without descent: the steps that need no pass beyond the one for their matrix."""

import math

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.solvers.objective import Point
from fastgd.solvers.optimum.factor import Factor
from fastgd.solvers.optimum.metrics import Metric
from fastgd.solvers.optimum.track import Track


def from_moments(tracks: list[Track], metric: Metric, tol: float, final: bool) -> bool:
    """Move to the minimum of the metric's moments. Return whether it needs no checking.

    If this is ``final`` and no pass can follow, it is accepted unless shown to be short of ``tol``.
    """
    objective, moments, center = metric.objective, metric.moments, metric.center
    d, falls = moments.width, (0.0,) * len(tracks)
    if objective.l1:  # a start helps to find the zeros, but leaves its rounding in the first step
        thetas = np.array([track.theta for track in tracks])
        for _ in range(2 if np.count_nonzero(thetas[:, :d]) else 1):
            points = objective.from_moments(thetas, moments, center)
            steps, falls = zip(*map(metric.newton, points), strict=True)
            thetas += steps
    else:
        thetas = np.zeros((len(tracks), d + 1))
        thetas[:, d] = moments.mean[d:] if objective.fit_intercept else 0.0
        gradients = moments.gradient(center, thetas)[:, : d + 1]
        thetas -= metric.solve(objective.completed(thetas, gradients))
    points = objective.from_moments(thetas, moments, center)
    sound = [_accept(*end, metric, tol, final) for end in zip(tracks, points, falls, strict=True)]
    return all(sound)


def _accept(
    track: Track, point: Point, fall: float, metric: Metric, tol: float, final: bool
) -> bool:
    track.theta, track.value, track.scale = point.theta, point.value, math.sqrt(point.pull)
    # The moments are good to about 1e-15, and the model's error follows from that.
    d = metric.moments.width
    terms = (point.theta * track.spread)[:d]
    square = float(terms.dot(terms) + metric.moments.variance[d + track.target])
    if metric.objective.l1:
        active = terms.nonzero()[0] if np.count_nonzero(terms) else np.zeros(1, int)
        factor = Factor(metric.hessian[active[:, None], active])
    else:
        factor = metric.factor
    track.gap = math.inf if fall == math.inf else 1e-30 * d * square / factor.smallest
    if not final:
        regular = factor.smallest > 1e-7 and not factor.null.size
        return regular and point.value >= 1e-9 * square and track.gap <= tol * point.value
    if metric.is_blind(point, math.sqrt(square)):
        track.gap = math.inf
    return track.gap <= tol * point.value + 1e-15 * square


def from_rows(tracks: list[Track], table: Table, diagonal: Metric) -> None:
    """With fewer rows than columns, solve with the products of the rows instead."""
    objective, m, d = diagonal.objective, table.n_rows, table.width
    dense = table.copy_rows(0, m, center=diagonal.center)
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
