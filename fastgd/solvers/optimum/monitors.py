"""The two ways for a descent to end: near a minimum by its own estimate, or with a proof."""

import math
from dataclasses import dataclass

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.descent import Descent, Verdict
from fastgd.solvers.optimum.ladder import DIAGONAL, SHRINKING, WORKING_SET
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.working_set import on_terms
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.hessian import Hessian, Weighting
from fastgd.solvers.optimum.stopping import NO_BOUND, Gap
from fastgd.solvers.optimum.strategy import pass_cost

# A row counts as curved in a proof if it lies this share of the way to the middle of its range.
_MARGIN = 0.5
_SAMPLE_COST = 0.25  # passes that a proof's sample may cost before one more step is cheaper
_CURVED_ROWS_PER_TERM = 3  # the fewest in a sample, beside a fixed number for narrow tables
_CURVED_ROWS = 256
_COPIED_VALUES = 2**22  # a sample up to this size is copied, which spares scattering its weights
_SAMPLE_GROWTH = 8.0  # after a sample has missed some direction altogether
_EAGERNESS = 4.0  # a bound is tried this much sooner than it is expected to hold
_LONGEST_WAIT = (
    1e-3  # and again once the predicted decrease has fallen to this share, at the latest
)
_LEAST_ROOM = 0.15  # share of the allowed gap that smoothing must leave for the descent
_MAX_FAILURES = 3  # of proofs on all the rows
_NEGLIGIBLE = (
    1e-6  # share of the allowed gap; with less left to gain, descent will not help a proof
)


@dataclass
class Approach:
    """Ends a descent once it predicts a decrease within these shares of the objective's parts."""

    of_objective: float
    of_smoothing_gap: float = 0.0
    goal: float = 0.0

    def __call__(self, descent: Descent, method: Method, decrease: float) -> Verdict:
        """Judge the method's point."""
        point, target = method.point, descent.target
        scale = target.tolerance.scale(point.value, point.penalty, point.shape)
        self.goal = point.shape.upper_bound(point.residual_error) + self.of_objective * scale
        if self.of_smoothing_gap:
            self.goal += self.of_smoothing_gap * max(
                point.smoothing_gap, target.tolerance.tol * scale
            )
        return Verdict.DONE if min(decrease, point.value) <= self.goal else Verdict.CONTINUE


class Prove:
    """Ends a descent once a bound on the gap is within the tolerance.

    The squared error's Hessian is the same everywhere, so its preconditioner gives the bound. For
    another loss, take the rows that are curved and will stay so for any step s with
    s . H s <= 2 * budget. Their Hessian H lies below the true one that far. So if the gap under H
    is within the budget, it holds. Any sample of those rows will do.
    """

    def __init__(self) -> None:
        self._pessimism = 3.0  # the gap under H, over the method's own prediction
        self._least_share = 0.0  # of the rows, in a sample
        self._failures = 0
        self._next_try = math.inf  # the predicted decrease below which a bound may hold
        self.goal = 0.0

    def __call__(self, descent: Descent, method: Method, decrease: float) -> Verdict:
        """Judge the method's point, and record its gap in the target's estimate."""
        point, target = method.point, descent.target
        value = target.value_at(point)
        allowed = target.allowed_at(point)
        has_kink = target.shape.has_kink
        room = allowed - point.smoothing_gap if has_kink else allowed
        gap = Gap(stopping.value_bound(point, value, target.shape))
        self.goal = min(room, self._next_try)
        if gap.size > allowed and decrease <= self.goal:
            gap = min(gap, self._bound(descent, method, decrease, room))
        target.accept(point, gap)
        if gap.size <= allowed or room < _LEAST_ROOM * allowed:  # which asks for less smoothing
            return Verdict.DONE
        if value < point.value_error:  # only the rows can tell how small the value has become
            return Verdict.STALLED
        is_exact = descent.rung.kind.is_exact
        if self._failures >= _MAX_FAILURES or (is_exact and decrease <= _NEGLIGIBLE**2 * room):
            return Verdict.STALLED
        return Verdict.CONTINUE

    def _bound(self, descent: Descent, method: Method, decrease: float, room: float) -> Gap:
        """The best bound that is worth its cost, cheapest first."""
        point, target = method.point, descent.target
        scale = target.tolerance.scale(target.value_at(point), point.penalty, target.shape)
        smoothing_gap = point.smoothing_gap if target.shape.has_kink else 0.0
        gap = stopping.duality_gap(point, scale, target.penalty, target.coordinates)
        best = Gap(gap + smoothing_gap)
        if gap <= room:
            return best
        if not (target.penalty or descent.ladder.has_matrix):
            return Gap(stopping.estimated_gap(decrease) + smoothing_gap, is_proved=False)
        if descent.rung.kind in (DIAGONAL, SHRINKING):
            # The duality gap falls no faster than the predicted decrease.
            self._next_try = decrease * max(_EAGERNESS * room / gap, _LONGEST_WAIT)
            return best
        if point.shape is SQUARED:
            below = method.preconditioner
            return min(best, stopping.decrement_bound(point, scale, target.penalty, below)[0])
        return min(best, self._local_bound(descent, point, scale, decrease, room))

    def _local_bound(
        self, descent: Descent, point: Point, scale: float, decrease: float, room: float
    ) -> Gap:
        """The bound from the rows that stay curved, once the prediction says that it will hold."""
        target, hessian = descent.target, descent.ladder.hessian
        coordinates, slope = target.coordinates, point.shape.slope
        # Row i moves by at most sqrt(2 * budget * total weight / (slope * its weight)).
        distance = _MARGIN * _half_width(point)
        budget = min(room, 0.5 * slope * distance**2 / coordinates.n_rows)
        weighting = Weighting(
            target.index, point, margin=math.sqrt(2 * budget * coordinates.weight / slope)
        )
        least, affordable = _sample_shares(descent, point)
        while budget > 0:
            needed = self._pessimism * decrease / budget
            share = min(1.0, max(needed, least, self._least_share))
            largest = min(1.0, max(affordable, least, self._least_share))
            if needed > largest:
                self.goal = decrease * largest / needed
                break
            below = _curved_part(descent, _sampled(hessian, share).weighted(weighting), point)
            gap, decrement = NO_BOUND, math.inf
            if below is not None:
                gap, decrement = stopping.decrement_bound(point, scale, target.penalty, below)
            if 0.5 * decrement**2 <= budget and gap.size <= room:
                if target.shape.has_kink:
                    return Gap(stopping.with_smoothing_gap(gap.size, decrement, point))
                return gap
            if share == 1.0:
                self._failures += 1
                self._pessimism = 30 * budget / max(decrease, _NEGLIGIBLE**2 * budget)
                break
            self._least_share = _SAMPLE_GROWTH * share
        return NO_BOUND


def _half_width(point: Point) -> float:
    """Half the length of a curved range; or, if it has no end, a typical residual within it."""
    shape = point.shape
    if not shape.is_lipschitz:
        return point.derivative_size / shape.slope
    return shape.curved_width / (4 if shape.dead else 2)  # a dead zone cuts the range in two


def _sample_shares(descent: Descent, point: Point) -> tuple[float, float]:
    """The least share of the rows that can show every direction, and the most that is cheap."""
    rows = descent.ladder.hessian.source.resident
    if rows is None or rows.row_entries < rows.width or not point.curved > 0:
        return 1.0, 1.0
    m, costs = rows.n_rows, rows.costs
    curved = _MARGIN * point.curved if descent.target.shape.has_kink else point.curved
    least = (_CURVED_ROWS_PER_TERM * rows.width + _CURVED_ROWS) / (curved * m)
    whole = m * (4 * costs.read + curved * costs.products)  # scattered rows are slow to read
    return least, _SAMPLE_COST * pass_cost(rows, m) / whole


def _sampled(hessian: Hessian, share: float) -> Hessian:
    rows = hessian.source.resident
    if rows is None or share == 1.0:
        return hessian
    sample = rows.spread(math.ceil(share * rows.n_rows))
    is_small = sample.n_rows * sample.width <= _COPIED_VALUES
    return hessian.on_sample(sample.copy_terms() if is_small else sample)


def _curved_part(descent: Descent, hessian: Hessian, point: Point) -> Preconditioner | None:
    """The Hessian of the curved rows, of the descent's present kind. None if there are no rows."""
    kind = descent.rung.kind
    if kind is WORKING_SET:
        support = np.flatnonzero(point.theta[:-1])
        below: Preconditioner = on_terms(hessian, support if support.size else np.arange(1))
        return below if below.curvature > 0 else None
    moments = hessian.moments(diagonal=kind.is_diagonal)
    return kind.construct(hessian, moments) if moments.weight else None
