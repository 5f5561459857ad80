"""Which terms an L1 method should work on. A pass over all of them checks the choice afterwards."""

import numpy as np

from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.point import Point

_NEAR_ENTERING = 0.8  # share of l1; a zero with a gentler slope is taken to stay zero for now


def in_play(point: Point, l1: float) -> Indices:
    """The terms that are not zero, or that violate the KKT conditions or come near to it."""
    is_steep = np.abs(point.gradient[:-1]) > _NEAR_ENTERING * l1
    return np.flatnonzero(is_steep | (point.theta[:-1] != 0))


def working_set(point: Point, l1: float, inverse_diagonal: Floats, size: int) -> Indices:
    """At most ``size`` of those: the support, and the others that would gain the most alone."""
    terms = in_play(point, l1)
    if len(terms) <= size:
        return terms
    scores = (np.abs(point.gradient[terms]) - l1) * np.sqrt(inverse_diagonal[terms])
    scores[point.theta[terms] != 0] = np.inf
    return np.sort(terms[np.argpartition(-scores, size - 1)[:size]])
