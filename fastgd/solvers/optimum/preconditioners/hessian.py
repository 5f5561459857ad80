"""A Hessian as an operator on rows, from which a preconditioner takes what it needs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import NamedTuple, Self

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import Chunk, Source
from fastgd.kernels.losses import SQUARED, hessian_weights
from fastgd.kernels.machine.arrays import EPS, Floats, Indices
from fastgd.kernels.sums.gradient import SUM_UZ
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.point import Point


def _uncounted() -> None:
    """For rows whose reading is no pass: a sample, or a part of some larger step."""


class Weighting(NamedTuple):
    """Weights rows by the loss's second derivative at a point, as ``hessian_weights`` does."""

    target: int
    point: Point
    damping: float = 0.0
    margin: float = 0.0


def _reweighted(center: Floats, weighting: Weighting, chunk: Chunk) -> Chunk:
    target, point, damping, margin = weighting
    chunk = chunk.for_target(target)
    values = np.ascontiguousarray(chunk.residuals(center, point.theta[None])[:, 0])
    weights = chunk.row_weights.view()
    weights.setflags(write=False)  # Numba would compile again for a writable array
    hessian_weights(values, weights, point.shape, damping, margin)
    return chunk.with_weights(values)


@dataclass(frozen=True)
class Hessian:
    """H = A' diag(weights) A / divisor + diag(ridge, 0), where A has the rows (x - center, 1)."""

    source: Source
    coordinates: Coordinates
    divisor: float
    ridge: Floats | float = 0.0
    before_pass: Callable[[], None] = _uncounted
    can_read: bool = True  # False if only the moments of the rows are left
    share: float = 1.0  # if the source is a sample, the Hessian of all rows is at least share * H
    precision: float = EPS  # of the products in its moments
    # The share of its diagonal that linked.py adds. It is well above the rounding there, and below
    # the curvature of a chain of 10^5 levels. A longer chain takes a few more steps of descent.
    regularization: float = 1e-10
    n_jobs: int | None = 1  # the threads that may factor it

    def weighted(self, weighting: Weighting) -> Self:
        """The Hessian of another loss than the squared error."""
        transform = functools.partial(_reweighted, self.coordinates.center, weighting)
        return replace(self, source=self.source.map(transform))

    def on_sample(self, sample: Chunk) -> Self:
        """The part of H that these rows contribute, which lies below H."""
        return replace(self, source=sample, before_pass=_uncounted)

    def moments(self, *, diagonal: bool = False) -> Moments:
        """One pass for the moments of the weighted rows."""
        self.before_pass()
        return self.source.moments(diagonal=diagonal)

    def term_moments(self, terms: Indices) -> Moments:
        """One pass for the moments of only these terms."""
        self.before_pass()
        return self.source.reduce(methodcaller("term_moments", terms))

    def entry_error(self, n_rows: int) -> float:
        """The relative error of a covariance of this many rows.

        Each tile's products are good to a few units of their precision, and the tiles' sums are
        added in float64, with errors that grow as the root of their count.
        """
        return 2 * self.precision + EPS * math.sqrt(n_rows) / 16

    def times(self, directions: Floats) -> tuple[Floats, Floats]:
        """H v and v . H v for each row v, in one pass.

        The second is a sum of squares, so it stays accurate where A v nearly vanishes.
        """
        self.before_pass()
        rows = self.source.map(methodcaller("without_targets"))
        center = self.coordinates.center
        sums = rows.gradient(center, directions, [SQUARED] * len(directions)) / self.divisor
        images = sums[:, : len(center) + 1] * self.coordinates.free
        pulled = self.ridge * directions[:, :-1]
        images[:, :-1] += pulled
        squares = sums[:, len(center) + SUM_UZ] + (pulled * directions[:, :-1]).sum(axis=1)
        return images, squares
