"""Orthant-wise L-BFGS on a copy of only the terms that matter, for sparse rows in memory.

This is LIBLINEAR's shrinking. Steps on the copy read a small share of the values, so they are not
counted as passes. A pass over all the terms follows each run of them.
"""

from dataclasses import replace

import numpy as np

from fastgd.kernels.machine.arrays import Indices
from fastgd.solvers.optimum.methods import screening
from fastgd.solvers.optimum.methods.orthant_wise import OrthantWise
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.target import Evaluating, Target

_MAX_SHARE = 0.4  # of the terms; copying more of them would not repay itself
_RUN_GAIN = 1e-3  # a run on the copy ends once its predicted decrease has fallen to this share
_RUN_STEPS = 40  # or after this many steps


class _Copy:
    """The problem on some of the terms, and a descent on it."""

    def __init__(self, outer: OrthantWise, terms: Indices) -> None:
        hessian, point = outer.preconditioner.hessian, outer.point
        table = hessian.source.in_memory
        assert table is not None
        self.terms = terms
        self.entries = np.append(terms, len(point.theta) - 1)
        self.rows = table.for_target(outer.target.index).copy_of_terms(terms)
        moments = hessian.coordinates.moments.of_terms(terms)
        self.coordinates = replace(hessian.coordinates, moments=moments)
        theta = point.theta[self.entries]
        target = Target(0, outer.target.objective, self.coordinates, 0.0, theta)
        diagonal = Diagonal(replace(hessian, coordinates=self.coordinates), moments)
        diagonal.inverse = outer.preconditioner.inverse[self.entries]
        start = point._replace(theta=theta, gradient=point.gradient[self.entries])
        self.method = OrthantWise(target, start, diagonal, outer.scale)

    def run(self) -> bool:
        """Take a run of steps. Return whether any succeeded."""
        goal = _RUN_GAIN * self.method.propose()
        for done in range(_RUN_STEPS):
            if not self._step():
                return done > 0
            if self.method.propose() <= goal:
                break
        return True

    def _step(self) -> float:
        """One step, whose requests are answered from the copy."""
        step = self.method.step()
        try:
            theta, shape = next(step)
            while True:
                sums = self.rows.gradient(self.coordinates.center, theta[None], [shape])
                theta, shape = step.send(sums[0] / self.coordinates.weight)
        except StopIteration as end:
            return float(end.value)


class Shrinking(OrthantWise):
    """It takes ordinary steps for as long as too many terms are in play."""

    _copy: _Copy | None = None

    def step(self) -> Evaluating[float]:
        """Take a run of steps on the copy, which is renewed if a term outside it wants to enter."""
        point, l1 = self.point, self.target.penalty.l1
        slopes = np.abs(point.gradient[:-1])
        if self._copy is not None:
            entering = slopes > l1
            entering[self._copy.terms] = False
            self._copy = None if entering.any() else self._copy
        if self._copy is None:
            terms = screening.in_play(point, l1)
            if not 0 < len(terms) <= _MAX_SHARE * len(slopes):
                return (yield from super().step())
            self._copy = _Copy(self, terms)
            self.pairs.clear()
        if not self._copy.run():
            return 0.0
        theta = np.zeros_like(point.theta)
        theta[self._copy.entries] = self._copy.method.point.theta
        self.point = yield from self.target.evaluate(theta, point.shape)
        self.scale = self._copy.method.scale
        return 1.0
