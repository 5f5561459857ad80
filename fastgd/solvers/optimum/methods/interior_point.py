"""Mehrotra's primal-dual interior-point method: the last resort, for rows that are in memory.

It takes tens of iterations on any problem, however degenerate, but each factors a Hessian, and it
keeps a dozen numbers for every row. The loss of a row and the L1 penalty of a coefficient are both
sums of pieces of the form::

    f(t) = max of u * (t - shift) - softness * u ** 2 / 2, over low <= u <= high

where t is the residual or the coefficient. With t = B theta - y, slacks s = (u - low, high - u)
and their multipliers z, the method follows the solutions of these as mu goes to zero::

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
from fastgd.kernels.losses import HUGE, derive, value
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.stopping import Gap
from fastgd.solvers.optimum.target import Estimate, Target

_MAX_ITERATIONS = 150
_TO_BOUNDARY = 0.995  # the share of the way to the nearest bound that a step may go
_EXHAUSTED = 1e-5  # share of the allowed gap; a sum of s * z below it leaves only rounding to blame
_SIGNS = np.array([[1.0], [-1.0]])  # how each of the two slacks moves with u


class _Pieces:
    """The pieces of one target's objective: those of the rows that have weight, then the L1's."""

    def __init__(self, target: Target, table: Table, start_value: float) -> None:
        self.target = target
        self.table = table if table.counted is None else table.subset(table.counted)
        coordinates, shape, l1 = target.coordinates, target.shape, target.penalty.l1
        weights = self.table.row_weights
        self.shares = (weights if weights.size else np.ones(self.table.n_rows)) / coordinates.weight
        self.terms = np.flatnonzero(coordinates.free[:-1] & (l1 > 0))
        # No row's loss at the optimum exceeds the whole objective now, which bounds its derivative.
        largest = 2 * np.sqrt(2 * shape.slope * start_value * self.shares)
        low = np.maximum(shape.low * self.shares, -largest)
        high = np.minimum(shape.high * self.shares, largest)
        # A dead zone leaves a piece on either side of it.
        sides = [(0 * low, high, shape.dead), (low, 0 * high, -shape.dead)]
        sides = sides if shape.dead else [(low, high, 0.0)]
        self.n_sides = len(sides)
        bounds = np.full(len(self.terms), l1)
        self.low = np.concatenate([*(side[0] for side in sides), -bounds])
        self.high = np.concatenate([*(side[1] for side in sides), bounds])
        self.shift = np.concatenate([*(np.full(len(low), side[2]) for side in sides), 0 * bounds])
        softness = 0 * low if shape.has_kink else 1 / (shape.slope * self.shares)
        self.softness = np.concatenate([*[softness] * len(sides), 0 * bounds])
        self.n_row_pieces = len(sides) * len(low)
        self._untargeted = self.table.without_targets()

    def _stacked(self, table: Table, theta: Floats) -> Floats:
        rows = table.residuals(self.target.coordinates.center, theta[None])[:, 0]
        return np.concatenate([*[rows] * self.n_sides, theta[self.terms]])

    def arguments(self, theta: Floats) -> Floats:
        """The argument t of each piece."""
        return self._stacked(self.table, theta)

    def times(self, step: Floats) -> Floats:
        """B step."""
        return self._stacked(self._untargeted, step)

    def by_row(self, values: Floats) -> Floats:
        """Values for the pieces, added up for each row."""
        return values[: self.n_row_pieces].reshape(self.n_sides, -1).sum(axis=0)

    def gradient(self, theta: Floats, duals: Floats) -> Floats:
        """B' duals + l2 * w."""
        coordinates = self.target.coordinates
        gradient = self.table.row_sum(coordinates.center, self.by_row(duals))
        gradient[self.terms] += duals[self.n_row_pieces :]
        gradient[:-1] += self.target.penalty.l2 * theta[:-1]
        return gradient * coordinates.free

    def hessian(self, weights: Floats) -> Hessian:
        """B' diag(weights) B + l2."""
        ridge = np.full(self.table.width, self.target.penalty.l2)
        ridge[self.terms] += weights[self.n_row_pieces :]
        rows = self.table.with_weights(self.by_row(weights))
        return Hessian(rows, self.target.coordinates, 1.0, ridge)

    def objective(self, theta: Floats, arguments: Floats) -> float:
        """The objective at theta, whose arguments these are."""
        shape = self.target.shape
        z, u = derive(arguments[: len(self.shares)], shape)
        return float(self.shares.dot(value(u * z, u * u, shape))) + self.target.penalty.value(
            theta[:-1]
        )

    def fenchel_gap(
        self, arguments: Floats, duals: Floats, slacks: Floats, error: float = 0.0
    ) -> float:
        """The sum of f(t) less its lower bound by u, at worst if residuals are off by ``error``.

        No term of it can cancel another.
        """
        slope = arguments - self.shift - self.softness * duals
        if error:
            slope = slope + _SIGNS * error * (np.arange(len(slope)) < self.n_row_pieces)
        move = np.clip(slope / np.maximum(self.softness, 1 / HUGE), -slacks[0], slacks[1])
        gaps = move * (slope - 0.5 * self.softness * move)
        return float((gaps.max(axis=0) if error else gaps).sum())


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
    """One target's fit. ``invert`` gives the exact inverse of a Hessian."""

    def __init__(
        self, target: Target, table: Table, invert: Callable[[Hessian], Preconditioner]
    ) -> None:
        self.target = target
        self._table = table.for_target(target.index)
        self._invert = invert

    def run(self, before_iteration: Callable[[], None], on_arrival: Callable[[], None]) -> None:
        """Improve the target's estimate until it has converged, or only rounding is left.

        ``on_arrival`` is called when the fit is near its end, and may tighten the tolerance.
        """
        target = self.target
        with np.errstate(over="ignore", under="ignore"):
            pieces = self._pieces = _Pieces(target, self._table, target.estimate.value)
            iterate = self._start(target.estimate.theta)
            for _ in range(_MAX_ITERATIONS):
                before_iteration()
                system = self._linearize(iterate)
                objective = pieces.objective(iterate.theta, system.arguments)
                gap = pieces.fenchel_gap(system.arguments, iterate.duals, iterate.slacks)
                is_near = gap <= target.allowed_gap(iterate.theta, objective)
                if (is_near or objective < target.estimate.value) and not target.has_converged:
                    target.estimate = Estimate(iterate.theta, objective)
                    if is_near:
                        on_arrival()
                allowed = target.allowed_gap(iterate.theta, objective)
                if gap <= allowed and self._conclude(iterate, system):
                    return
                if not iterate.complementarity > _EXHAUSTED * allowed:
                    return
                iterate = self._step(iterate, system)

    def _start(self, theta: Floats) -> _Iterate:
        """A start with B' u = 0, and with products s * z of like size."""
        pieces = self._pieces
        low, high = pieces.low, pieces.high
        duals = np.zeros(len(low))
        if (
            pieces.n_sides == 2
        ):  # each side of a dead zone has a bound at 0, and the two must cancel
            rows = len(pieces.shares)
            duals[:rows] = 0.5 * np.minimum(high[:rows], -low[rows : 2 * rows])
            duals[rows : 2 * rows] = -duals[:rows]
        slacks = np.array([duals - low, high - duals])
        slope = pieces.arguments(theta) - pieces.shift - pieces.softness * duals
        multipliers = np.maximum(-_SIGNS * slope, 0.0)
        mu = max(float(np.vdot(slacks, multipliers)), self.target.estimate.value) / len(low)
        return _Iterate(theta, duals, slacks, multipliers + mu / slacks)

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
        slacks = _SIGNS * duals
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
        slacks = iterate.slacks + _SIGNS * change
        dual_theta = iterate.theta + correction
        size = math.sqrt((pieces.by_row(duals) ** 2 / pieces.shares).sum())
        error = target.coordinates.summation_error * size
        size += math.sqrt(2 * target.penalty.value(iterate.theta[:-1]))
        left = system.inverse.newton_decrement(pieces.gradient(dual_theta, duals), error, size)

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
            bound = (math.sqrt(gap) + left) ** 2
            estimate = Estimate(theta, pieces.objective(theta, arguments), Gap(bound))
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
