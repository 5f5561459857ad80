"""The two ways for a descent to end: near a minimum by its own estimate, or with a proof."""

import math
from dataclasses import dataclass

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.descent import Descent, Verdict
from fastgd.solvers.optimum.kinds import WORKING_SET
from fastgd.solvers.optimum.local_bound import LocalBound
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.preconditioners.cholesky import on_terms
from fastgd.solvers.optimum.stopping import Gap

_EAGERNESS = 4.0  # a duality gap is computed this much sooner than it is expected to suffice
_LONGEST_WAIT = 1e-3  # and at the latest when the predicted decrease has fallen to this share
_LEAST_ROOM = 0.15  # share of the allowed gap that smoothing must leave for the descent
_MAX_FAILURES = 3  # of the local bound, on all the rows
_NEGLIGIBLE = 1e-12  # share of the allowed gap; with less left to gain, no step will help a proof


@dataclass
class DecreaseTest:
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
            smoothing_gap = max(point.smoothing_gap, target.tolerance.tol * scale)
            self.goal += self.of_smoothing_gap * smoothing_gap
        return Verdict.DONE if min(decrease, point.value) <= self.goal else Verdict.CONTINUE


class GapCertificate:
    """Ends a descent once a bound on the gap is within the tolerance.

    It also ends one whose smoothing of a kink takes up nearly all that the tolerance allows.
    """

    def __init__(self, descent: Descent) -> None:
        self.goal = 0.0
        self._local = LocalBound(descent.target, descent.ladder.hessian)
        self._next_try = math.inf  # the predicted decrease below which a duality gap may suffice

    def __call__(self, descent: Descent, method: Method, decrease: float) -> Verdict:
        """Judge the method's point, and record its gap in the target's estimate."""
        point, target = method.point, descent.target
        value = target.value_at(point)
        allowed = target.allowed_at(point)
        has_kink = target.shape.has_kink
        room = allowed - point.smoothing_gap if has_kink else allowed
        gap = Gap(stopping.value_bound(point, value, target.shape))
        self.goal = room if descent.rung.kind.can_prove else min(room, self._next_try)
        if gap.size > allowed and decrease <= self.goal:
            gap = min(gap, self._bound(descent, method, decrease, room))
        target.accept(point, gap)
        if gap.size <= allowed or room < _LEAST_ROOM * allowed:
            return Verdict.DONE
        if value < point.value_error:  # only the rows can tell how small the value has become
            return Verdict.STALLED
        is_futile = descent.rung.kind.is_exact and decrease <= _NEGLIGIBLE * room
        is_stalled = is_futile or self._local.failures >= _MAX_FAILURES
        return Verdict.STALLED if is_stalled else Verdict.CONTINUE

    def _bound(self, descent: Descent, method: Method, decrease: float, room: float) -> Gap:
        """The best bound that is worth its cost, cheapest first."""
        point, target = method.point, descent.target
        scale = target.scale_at(point)
        smoothing_gap = point.smoothing_gap if target.shape.has_kink else 0.0
        gap = stopping.duality_gap(point, scale, target.penalty, target.coordinates)
        best = Gap(gap + smoothing_gap)
        if gap <= room:
            return best
        if not (target.penalty or descent.ladder.has_matrix):
            estimate = stopping.estimated_gap(point, scale, method.preconditioner)
            return Gap(estimate + smoothing_gap, is_proved=False)
        kind, terms = descent.rung.kind, None
        if not kind.can_prove:
            # The duality gap falls no faster than the predicted decrease.
            self._next_try = decrease * max(_EAGERNESS * room / gap, _LONGEST_WAIT)
            if target.penalty.is_smooth:
                return best
            terms = stopping.unresolved_terms(point, target.penalty, target.coordinates, room)
            if not terms.size:
                return best
        elif kind is WORKING_SET and point.shape is not SQUARED:
            terms = np.union1d(np.flatnonzero(point.theta[:-1]), [0])  # a matrix needs some term

        if point.shape is SQUARED:  # whose Hessian is the same everywhere
            lower = (
                method.preconditioner if terms is None else on_terms(descent.ladder.hessian, terms)
            )
            return min(best, stopping.decrement_bound(point, target.penalty, lower)[0])
        local = self._local.attempt(kind, terms, point, decrease, room)
        self.goal = min(self.goal, self._local.goal)
        return min(best, local)
