"""``partial_fit`` on a single row, where the general path's set-up would be nearly all the cost.

It runs the same kernels on the same state, with their arguments built once and kept.
"""

from typing import Any

import numpy as np

from fastgd.data.cells import precision_of
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, make_scratch
from fastgd.data.moments import CONSTANT_ULPS
from fastgd.kernels.machine.arrays import Floats, aligned
from fastgd.kernels.steps import online
from fastgd.kernels.steps.epochs import PerSample, stochastic_epochs
from fastgd.kernels.steps.one_row import after_step, before_step
from fastgd.kernels.steps.online import CENTER, COUNTS, GAIN, ORIGIN, PRECISION, ROWS, WEIGHT
from fastgd.kernels.steps.rule import PLAN_ROWS, Scaling
from fastgd.solvers.divergence import BLOW_UP
from fastgd.solvers.model import Model
from fastgd.solvers.stochastic.learner import Learner
from fastgd.solvers.stochastic.safeguard import LEAST_ROWS, is_safeguarded
from fastgd.solvers.stochastic.settings import Settings


class RowFeeder:
    """Feeds unweighted rows of one target to a learner, in place."""

    @staticmethod
    def suits(learner: Learner, settings: Settings) -> bool:
        """Whether one row is all that a step needs."""
        simple = settings.batch_size == 1 and not (settings.momentum or settings.needs_scale)
        counts = learner.running[COUNTS]
        unweighted = counts[WEIGHT] == counts[ROWS]
        return simple and unweighted and learner.basis is None and len(learner.states) == 1

    def __init__(self, learner: Learner, settings: Settings, dtype: np.dtype[Any]) -> None:
        d, objective = learner.width, settings.objective
        self.learner, self.settings, self.guarded = learner, settings, settings.guarded
        self.chunk, self.sketched = online.new_chunk(d), np.ones((1, d + 2))
        self.target = self.sketched[0, d:-1]
        self.dtype = dtype  # of the rows that it takes
        self.chunk[COUNTS, [WEIGHT, ROWS]] = 1.0
        self.chunk[COUNTS, PRECISION] = CONSTANT_ULPS * precision_of(dtype)
        self.row, self.met = self.chunk[ORIGIN : ORIGIN + 1, :d], np.zeros((1, 1))
        table, running, state = (
            Table.read(self.row, self.target),
            learner.running,
            learner.states[0],
        )
        X = table.features.rows
        scaled = settings.guarded or settings.passive
        scaling = Scaling(running[CENTER], running[GAIN]) if scaled else None
        gain_rule = tuple(learner.gain_rule(settings))  # Numba is slow to type a named tuple
        self.following = d, self.chunk, gain_rule, running, learner.states, np.empty((2, d))
        self.before = PerSample(), table.data(X), np.empty((1, 0), np.int64), 0, 1
        self.after = scaling, aligned(PLAN_ROWS, 8), state, make_scratch(X, Tiling(1)), self.met
        self.rule, self.size, self.origin = learner.rules(settings)[0], d + 2, np.zeros(d)
        least_rows = float(LEAST_ROWS) if is_safeguarded(settings) else np.inf
        sketch = np.empty((0, 0)) if learner.sketch is None else learner.sketch
        options = objective.penalty.l1 > 0, objective.fit_intercept, least_rows
        self.reading = self.chunk, running, state, *options, self.sketched, sketch, self.origin

    def feed(self, X: Floats, y: float) -> Model | None:
        """Take the step and return the model; or None, with nothing changed."""
        learner = self.learner
        self.row[...], self.target[0], self.met[0, 0] = X, y, 0.0
        saved, thetas = (learner.running.copy(), learner.states.copy()), np.empty((1, self.size))
        length, idle, done = learner.length, max(learner.idle, y * y, abs(y)), False
        try:
            # Anything odd is left to the general path, which can tell what is wrong.
            if self.guarded:
                learner.length = before_step(*self.following) or 1.0
                if learner.length < 0:
                    return None
                if abs(learner.length - length) > 1e-12 * length:
                    self.rule = learner.rules(self.settings)[0]
            stochastic_epochs(*self.before, self.rule, *self.after)
            done = self.met[0, 0] <= (1e299 if self.guarded else BLOW_UP * idle)
        finally:
            if done:
                learner.key, learner.idle = learner.key + 1, idle
            else:
                (learner.running[...], learner.states[...]), learner.length = saved, length
        if not done:
            return None
        after_step(*self.reading, thetas)
        return Model(None, self.origin, thetas[:, :-1])
