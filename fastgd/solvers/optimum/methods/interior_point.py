"""Mehrotra's primal-dual interior-point method: the last resort, for rows that are in memory.

It takes tens of iterations on any problem, however degenerate, but each factors a Hessian, and it
keeps a few dozen numbers for every row. In the terms of pieces.py, with slacks
s = (u - low, high - u) and their multipliers z, it solves these for a falling mu::

    t - shift - softness * u + z[0] - z[1] = 0
    B' u + l2 * w = 0
    s * z = mu
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.methods.pieces import SIGNS, Pieces
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.stopping import Gap
from fastgd.solvers.optimum.target import Estimate, Target

_MAX_ITERATIONS = 150
_TO_BOUNDARY = 0.995  # the share of the way to the nearest bound that a step may go
_DIVERGED = 1e6  # times the first sum of s * z, which grows only if the start was too infeasible
_EXHAUSTED = 1e-5  # share of the allowed gap; a sum of s * z below it leaves only rounding to blame


@dataclass
class _Iterate:
    """theta, and for each piece u, s and z. The last two have a row for each bound."""

    theta: Floats
    duals: Floats
    slacks: Floats
    multipliers: Floats

    @property
    def complementarity(self) -> float:
        """The sum of s * z."""
        return float(np.vdot(self.slacks, self.multipliers))

    def moved(self, step: "_Iterate", dual_share: float, primal_share: float) -> "_Iterate":
        """The iterate after these shares of a step."""
        return _Iterate(
            self.theta + primal_share * step.theta,
            self.duals + dual_share * step.duals,
            self.slacks + dual_share * step.slacks,
            self.multipliers + primal_share * step.multipliers,
        )


class _Linearization(NamedTuple):
    """Newton's equations at an iterate, with all but theta eliminated."""

    arguments: Floats
    weights: Floats  # how u responds to t
    inverse: Preconditioner


def _longest_share(values: Floats, changes: Floats) -> float:
    """The share of a step that takes the first of some positive values to zero."""
    fastest = -float((changes / values).min())
    return 1 / fastest if fastest > 0 else math.inf


class InteriorPoint:
    """One target's fit. ``invert`` gives the exact inverse of a Hessian.

    ``is_reduced`` says that the rows, but for outliers, were chosen for lying near a kink.
    """

    def __init__(
        self,
        target: Target,
        table: Table,
        invert: Callable[[Hessian], Preconditioner],
        is_reduced: bool = False,
    ) -> None:
        self._is_reduced = is_reduced
        self.target = target
        self._table = table.for_target(target.index)
        self._invert = invert

    def run(
        self, far: float, before_iteration: Callable[[], None], on_arrival: Callable[[], None]
    ) -> bool:
        """Improve the target's estimate until it has converged, or only rounding is left.

        Rows with residuals beyond ``far`` start as outliers; return whether there were any.
        ``on_arrival`` is called when the fit is near its end, and may tighten the tolerance.
        """
        target = self.target
        with np.errstate(over="ignore", under="ignore"):
            pieces = self._pieces = Pieces(target, self._table, target.estimate.value)
            iterate, has_outliers = self._start(target.estimate.theta, far)
            nullity = len(iterate.theta)
            ceiling = _DIVERGED * iterate.complementarity
            for _ in range(_MAX_ITERATIONS):
                before_iteration()
                system = self._linearize(iterate)
                # Late weights span many decades, and can make a faint direction look null.
                nullity = min(nullity, len(system.inverse.null))
                can_prove = len(system.inverse.null) == nullity
                objective = pieces.objective(iterate.theta, system.arguments)
                gap = pieces.fenchel_gap(system.arguments, iterate.duals, iterate.slacks)
                is_near = gap <= target.allowed_gap(iterate.theta, objective)
                if (is_near or objective < target.estimate.value) and not target.has_converged:
                    error = target.coordinates.residual_error(iterate.theta)
                    by_value = stopping.widened(objective, target.shape.upper_bound(error))
                    target.estimate = Estimate(iterate.theta, objective, Gap(by_value))
                    if is_near:
                        on_arrival()
                allowed = target.allowed_gap(iterate.theta, objective)
                if can_prove and gap <= allowed and self._conclude(iterate, system):
                    break
                if not _EXHAUSTED * allowed < iterate.complementarity < ceiling:
                    break
                iterate = self._step(iterate, system)
                if system.inverse.is_assumed and system.inverse.error == math.inf:
                    break  # its iterations have run out, and the next system is harder still
                del system  # so that two factorisations are never held at once
        return has_outliers

    def _start(self, theta: Floats, far: float) -> tuple[_Iterate, bool]:
        """A start with products s * z of like size, and with B' u = 0 unless there are outliers.

        Those start next to their bounds. From the middle, they would draw theta as far out as they
        lie, and it would come back with the rounding errors of that size.
        """
        pieces = self._pieces
        low, high = pieces.low, pieces.high
        duals = np.zeros(len(low))
        if self._is_reduced:  # such rows' derivatives are spread evenly between the bounds
            duals = 0.5 * (low + high)
        elif pieces.n_sides == 2:
            # Each side of a dead zone has a bound at 0, and the two must cancel.
            rows = len(pieces.shares)
            duals[:rows] = 0.5 * np.minimum(high[:rows], -low[rows : 2 * rows])
            duals[rows : 2 * rows] = -duals[:rows]
        slacks = np.array([duals - low, high - duals])
        slope = pieces.arguments(theta) - pieces.shift - pieces.softness * duals
        multipliers = np.maximum(-SIGNS * slope, 0.0)
        is_outlier = np.abs(slope) > far
        is_outlier[pieces.n_row_pieces :] = False
        products = (slacks * multipliers).sum(axis=0)
        scale = self.target.tolerance.scale(
            self.target.estimate.value, self.target.penalty.value(theta[:-1]), self.target.shape
        )
        least = self.target.tolerance.tol * scale if self._is_reduced else scale
        mu = max(float(products[~is_outlier].sum()), least) / len(low)
        if is_outlier.any():
            width = (high - low)[is_outlier]
            near = np.minimum(mu / np.abs(slope[is_outlier]), 0.5 * width)
            is_high = slope[is_outlier] > 0
            slacks[:, is_outlier] = np.where(is_high, [width - near, near], [near, width - near])
            duals[is_outlier] = (low + slacks[0])[is_outlier]
        return _Iterate(theta, duals, slacks, multipliers + mu / slacks), bool(is_outlier.any())

    def _linearize(self, iterate: _Iterate) -> _Linearization:
        pieces = self._pieces
        weights = 1 / (pieces.softness + (iterate.multipliers / iterate.slacks).sum(axis=0))
        inverse = self._invert(pieces.hessian(weights))
        return _Linearization(pieces.arguments(iterate.theta), weights, inverse)

    def _direction(self, iterate: _Iterate, system: _Linearization, aim: Floats) -> _Iterate:
        """Newton's step towards s * z = ``aim``."""
        pieces = self._pieces
        pushes = aim / iterate.slacks
        slope = system.arguments - pieces.shift - pieces.softness * iterate.duals
        slope += pushes[0] - pushes[1]
        gradient = pieces.gradient(iterate.theta, iterate.duals + system.weights * slope)
        theta = -system.inverse.solve(gradient)
        duals = system.weights * (slope + pieces.times(theta))
        slacks = SIGNS * duals
        multipliers = pushes - iterate.multipliers * (1 + slacks / iterate.slacks)
        return _Iterate(theta, duals, slacks, multipliers)

    def _advance(self, iterate: _Iterate, step: _Iterate, caution: float) -> _Iterate:
        dual_share = min(1.0, caution * _longest_share(iterate.slacks, step.slacks))
        primal_share = min(1.0, caution * _longest_share(iterate.multipliers, step.multipliers))
        if self.target.penalty.l2 or not self.target.shape.has_kink:  # not a linear programme
            dual_share = primal_share = min(dual_share, primal_share)
        return iterate.moved(step, dual_share, primal_share)

    def _step(self, iterate: _Iterate, system: _Linearization) -> _Iterate:
        """Predict with mu = 0, choose mu by how far that gets, and correct to second order."""
        predictor = self._direction(iterate, system, np.zeros((2, 1)))
        progress = self._advance(iterate, predictor, 1.0).complementarity / iterate.complementarity
        mu = min(1.0, progress) ** 3 * iterate.complementarity / iterate.slacks.size
        corrector = self._direction(iterate, system, mu - predictor.slacks * predictor.multipliers)
        return self._advance(iterate, corrector, _TO_BOUNDARY)

    def _conclude(self, iterate: _Iterate, system: _Linearization) -> bool:
        """Bound the gap with a dual point that is feasible. Return whether the fit is finished.

        An iterate has no exact zeros, so one that has converged is kept only until the same
        coefficients with their zeros have.
        """
        pieces, target = self._pieces, self.target
        # One more solve removes what is left of B' u + l2 * w.
        infeasibility = pieces.gradient(iterate.theta, iterate.duals)
        correction = -system.inverse.solve(infeasibility)
        change = system.weights * pieces.times(correction)
        if not (np.abs(change) <= 0.5 * iterate.slacks.min(axis=0)).all():
            return False
        duals = iterate.duals + change
        slacks = iterate.slacks + SIGNS * change
        dual_theta = iterate.theta + correction
        size = math.sqrt((pieces.by_row(duals) ** 2 / pieces.shares).sum())
        error = target.coordinates.summation_error * size
        size += math.sqrt(2 * target.penalty.value(iterate.theta[:-1]))
        infeasibility = pieces.gradient(dual_theta, duals)
        left = system.inverse.newton_decrement(infeasibility, error, size)
        # A regularised inverse misses flat directions, where theta may be off by its own size.
        is_proved = not system.inverse.is_assumed
        hidden = 0.0 if is_proved else float(np.abs(infeasibility).dot(np.abs(iterate.theta)))

        candidates = [iterate.theta]
        if pieces.terms.size:
            candidates.append(self._with_zeros(iterate, system))
        is_finished = False
        for theta in candidates:
            arguments = system.arguments if theta is iterate.theta else pieces.arguments(theta)
            apart = (theta - dual_theta)[:-1]
            rounding = target.coordinates.residual_error(theta)
            gap = pieces.fenchel_gap(arguments, duals, slacks, rounding)
            gap += 0.5 * target.penalty.l2 * apart.dot(apart)
            bound = stopping.widened(gap, left**2) + hidden
            estimate = Estimate(theta, pieces.objective(theta, arguments), Gap(bound, is_proved))
            is_finished = bound <= target.allowed_gap(theta, estimate.value)
            if is_finished or (bound < target.estimate.gap.size and not target.has_converged):
                target.estimate = estimate
        return is_finished

    def _with_zeros(self, iterate: _Iterate, system: _Linearization) -> Floats:
        """Zero each w that is nearer to 0 than its dual is to a bound, relatively."""
        pieces, l1 = self._pieces, self.target.penalty.l1
        own = slice(pieces.n_row_pieces, None)
        w = iterate.theta[pieces.terms]
        distance = iterate.slacks[:, own].min(axis=0) / l1
        is_zero = distance > l1 * np.abs(w) / self.target.penalty.value(iterate.theta[:-1])
        # Those have by far the largest curvature, so this step removes them and moves the others
        # to make up for it.
        pull = np.zeros_like(iterate.theta)
        pull[pieces.terms] = system.weights[own] * w * is_zero
        theta = iterate.theta - system.inverse.solve(pull)
        theta[pieces.terms[is_zero]] = 0.0
        return theta
