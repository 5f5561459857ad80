"""Orthant-wise L-BFGS (Andrew and Gao, 2007), for an L1 penalty with only a diagonal."""

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.methods.lbfgs import LBFGS, two_loop
from fastgd.solvers.optimum.methods.line_search import MAX_TRIALS, value_rounding, within
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.target import Evaluating

_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant
_BACKTRACK = 0.05, 0.5  # the least and the most that a failed trial keeps of its step


class OrthantWise(LBFGS):
    """L-BFGS on the coefficients that are not zero or want to move. None may change its sign."""

    preconditioner: Diagonal
    _subgradient: Floats

    def propose(self) -> float:
        """Choose the quasi-Newton step on the active coefficients."""
        theta = self.point.theta
        self._subgradient = self.target.penalty.least_subgradient(theta, self.point.gradient)
        active = np.flatnonzero((self._subgradient != 0) | (theta != 0))
        slopes = self._subgradient[active]
        inverse = self.scale * self.preconditioner.inverse[active]
        pairs = [(s[active], y[active]) for s, y in self.pairs]
        moves = two_loop(slopes, pairs, lambda v: inverse * v)
        moves[(theta[active] == 0) & (moves * slopes > 0)] = 0.0  # zeros leave only downhill
        self._step = np.zeros_like(theta)
        self._step[active] = moves
        return 0.5 * float(slopes.dot(inverse * slopes))

    def step(self) -> Evaluating[float]:
        """Backtrack along the step, stopping at zero any coefficient that would cross it."""
        start = self.point
        rounding = value_rounding(self.target, start)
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
