"""Orthant-wise L-BFGS (Andrew and Gao, 2007), for an L1 penalty with only a diagonal."""

from collections.abc import Sequence

import numpy as np

from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.methods.lbfgs import LBFGS, Pair, two_loop
from fastgd.solvers.optimum.methods.line_search import MAX_TRIALS, value_rounding, within
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.target import Evaluating

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant
_BACKTRACK = 0.05, 0.5  # the least and the most that a failed trial keeps of its step


class OrthantWise(LBFGS):
    """L-BFGS on the coefficients that are not zero or want to move. None may change its sign."""

    preconditioner: Diagonal
    _subgradient: Floats
    _active: Indices = np.empty(0, np.int64)
    _gathered: Sequence[tuple[Pair, Pair]] = ()  # each pair, and its entries at ``_active``

    def propose(self) -> float:
        """Choose the quasi-Newton step on the active coefficients."""
        theta = self.point.theta
        self._subgradient = self.target.penalty.least_subgradient(theta, self.point.gradient)
        active = np.flatnonzero((self._subgradient != 0) | (theta != 0))
        slopes = self._subgradient[active]
        inverse = self.scale * self.preconditioner.inverse[active]
        moves = two_loop(slopes, self._pairs_on(active), lambda v: inverse * v)
        moves[(theta[active] == 0) & (moves * slopes > 0)] = 0.0  # zeros leave only downhill
        self._step = np.zeros_like(theta)
        self._step[active] = moves
        return 0.5 * float(slopes.dot(inverse * slopes))

    @property
    def next_iterate(self) -> Floats:
        """The present point, since the proposed step may cross zeros."""
        return self.point.theta

    def _pairs_on(self, active: Indices) -> list[Pair]:
        """The active entries of the pairs. Late in a descent, only the newest needs gathering."""
        known = self._gathered if np.array_equal(active, self._active) else []
        earlier = {id(whole): part for whole, part in known}
        self._active = active
        self._gathered = [
            (pair, earlier.get(id(pair)) or (pair[0][active], pair[1][active]))
            for pair in self.pairs
        ]
        return [part for _, part in self._gathered]

    def step(self) -> Evaluating[float]:
        """Backtrack along the step, stopping at zero any coefficient that would cross it."""
        start = self.point
        rounding = value_rounding(start)
        share = 1.0
        for _ in range(MAX_TRIALS):
            theta = start.theta + share * self._step
            theta[:-1][theta[:-1] * start.theta[:-1] < 0] = 0.0
            trial = yield from self.target.evaluate(theta, start.shape)
            predicted = float(self._subgradient.dot(theta - start.theta))
            change = trial.value - start.value
            if change <= _SUFFICIENT_DECREASE * min(predicted, 0.0) + rounding:
                self.move_to(trial, share)
                return share
            share *= within(0.5 * predicted / (predicted - change), *_BACKTRACK)
        self.pairs.clear()
        return 0.0
