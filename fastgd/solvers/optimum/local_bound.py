"""A bound on the gap for a loss whose Hessian changes from point to point.

Take the rows that are curved, and will stay so for any step s with s . H s <= 2 * budget, where H
is their own Hessian. That far, H lies below the true Hessian. So if the gap under H is within the
budget, it is a true bound. Any sample of those rows will do, though a smaller one proves less.
"""

import math

from fastgd.kernels.machine.arrays import Indices
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.costs import pass_cost
from fastgd.solvers.optimum.kinds import Kind
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import on_terms
from fastgd.solvers.optimum.preconditioners.hessian import Hessian, Weighting
from fastgd.solvers.optimum.stopping import NO_BOUND, Gap
from fastgd.solvers.optimum.target import Target

# A row of average weight must lie this share of the way to the middle of its curved range.
_MARGIN = 0.5
# The gap under H of all the rows, over a method's predicted decrease: 2 for the rows that the
# margin leaves out, and the rest for the error of the prediction.
_FIRST_RATIO = 3.0
_RETRY = 30.0  # the factor by which the prediction must fall after all the rows have failed
_SAMPLE_COST = 0.25  # passes that a sample may cost before one more step is cheaper
_CURVED_ROWS_PER_TERM = 3  # the fewest in a sample, beside a fixed number for narrow tables
_CURVED_ROWS = 256
_SCATTERED_READ = 4  # the cost of a sampled row, in rows that are read in order
_COPIED_VALUES = 2**22  # a sample up to this size is copied, which spares scattering its weights
_SAMPLE_GROWTH = 8.0  # after a sample has failed, as when it misses a rare term


class LocalBound:
    """Attempts at the bound for one target and one loss. Each learns from those before it."""

    def __init__(self, target: Target, hessian: Hessian) -> None:
        self.target = target
        self.hessian = hessian  # of least squares
        self.failures = 0  # attempts on all the rows in which the step was too long for H to hold
        self.goal = math.inf  # the predicted decrease at which to try next
        self._ceiling = math.inf  # on the goal
        self._least_share = 0.0  # of the rows, in a sample

    def attempt(
        self, kind: Kind, terms: Indices | None, point: Point, decrease: float, room: float
    ) -> Gap:
        """The bound, if the predicted ``decrease`` says that it will be within ``room``.

        H is of this ``kind``; or, with an L1 penalty, the matrix of these ``terms``.
        """
        target, coordinates = self.target, self.target.coordinates
        slope = point.shape.slope
        # Row i moves by at most sqrt(2 * budget * total weight / (slope * its weight)).
        distance = _MARGIN * _half_width(point)
        budget = min(room, 0.5 * slope * distance**2 / coordinates.n_rows)
        margin = math.sqrt(2 * budget * coordinates.weight / slope)
        weighting = Weighting(target.index, point, margin=margin)
        least, affordable = self._sample_shares(point)
        while budget > 0:
            least = max(least, self._least_share)
            self.goal = min(self._ceiling, budget / _FIRST_RATIO * min(1.0, max(least, affordable)))
            if decrease > self.goal:
                break
            share = min(1.0, max(least, _FIRST_RATIO * decrease / budget))
            lower = _curved_part(kind, terms, _sampled(self.hessian, share).weighted(weighting))
            gap, decrement = NO_BOUND, math.inf
            if lower is not None:
                gap, decrement = stopping.decrement_bound(point, target.penalty, lower)
            if 0.5 * decrement**2 <= budget and gap.size <= room:
                if target.shape.has_kink:
                    return Gap(stopping.with_smoothing_gap(gap.size, decrement, point))
                return gap
            if share == 1.0:
                self.failures += 0.5 * decrement**2 > budget
                self._ceiling = decrease / _RETRY
                break
            self._least_share = _SAMPLE_GROWTH * share
        return NO_BOUND

    def _sample_shares(self, point: Point) -> tuple[float, float]:
        """The least share of the rows that can show every direction, and the most that is cheap."""
        rows = self.hessian.source.resident
        if rows is None or rows.row_entries < rows.width or not point.curved > 0:
            return 1.0, 1.0
        m, costs = rows.n_rows, rows.costs
        curved = (1 - _MARGIN) * point.curved if self.target.shape.has_kink else point.curved
        least = (_CURVED_ROWS_PER_TERM * rows.width + _CURVED_ROWS) / (curved * m)
        whole = m * (_SCATTERED_READ * costs.read + curved * costs.products)
        return least, _SAMPLE_COST * pass_cost(rows, m) / whole


def _half_width(point: Point) -> float:
    """Half the length of a curved range; or, if it has no end, a typical residual within it."""
    shape = point.shape
    if not shape.is_lipschitz:
        return point.derivative_size / shape.slope
    return shape.curved_width / (4 if shape.dead else 2)  # a dead zone cuts the range in two


def _sampled(hessian: Hessian, share: float) -> Hessian:
    rows = hessian.source.resident
    if rows is None or share == 1.0:
        return hessian
    sample = rows.spread(math.ceil(share * rows.n_rows))
    is_small = sample.n_rows * sample.width <= _COPIED_VALUES
    return hessian.on_sample(sample.copy_terms() if is_small else sample)


def _curved_part(kind: Kind, terms: Indices | None, hessian: Hessian) -> Preconditioner | None:
    """The Hessian of the curved rows, or None if there are no such rows."""
    if terms is not None:
        lower = on_terms(hessian, terms)
        return lower if lower.curvature > 0 else None
    moments = hessian.moments(diagonal=kind.is_diagonal)
    return kind.construct(hessian, moments) if moments.weight else None
