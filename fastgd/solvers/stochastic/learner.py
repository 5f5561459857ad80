"""A stochastic descent that can be stopped, stored and taken up again on any rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastgd.data.design.change import Change
from fastgd.data.design.design import Design
from fastgd.data.memory.table import Table
from fastgd.data.moments import CONSTANT_ULPS, Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats, Indices, aligned, pad, padded
from fastgd.kernels.steps import online
from fastgd.kernels.steps.online import (
    CENTER,
    COUNTS,
    GAIN,
    KURTOSIS,
    OFFSET,
    ORIGIN,
    RESOLUTION,
    ROWS,
    VARIANCE,
    WEIGHT,
    GainRule,
)
from fastgd.kernels.steps.rule import (
    CLOCK,
    LAG,
    MASS,
    OWED,
    SHRUNK,
    STEPS,
    TOTAL,
    WEIGHTS,
    Rule,
    Scaling,
)
from fastgd.solvers.model import Model
from fastgd.solvers.rates import largest_curvature
from fastgd.solvers.stepper import Stepper, new_state
from fastgd.solvers.stochastic.scale_jumps import shrink_noise
from fastgd.solvers.stochastic.settings import Settings, Terrain

_MEDIAN_SIZE = 0.6745  # of a standard normal value
# The median of fewer rows may be an outlier, and counts as no more than this multiple of the scale.
_MEDIAN_ROWS, _MOST_RISE = 8, 4.0
_TAIL_ROWS = 2048  # enough to meet the outliers of any term whose kurtosis is in the hundreds
SAMPLE_RUN = 8  # consecutive rows in a sample; lone ones are many times slower to read from columns


def _some(table: Table) -> Table:
    """A sample of the rows, in a form that is cheap to read many times."""
    some = table.spread(2048)
    return some if some.features.terms else some.dense


def _statistics(table: Table, moments: Moments) -> Floats:
    """A table's counts, means and variances, as ``kernels.steps.online`` takes them."""
    d, chunk = moments.width, online.new_chunk(moments.width)
    chunk[:3, :d] = moments.origin[:d], moments.offset[:d], moments.variance[:d]
    chunk[COUNTS, WEIGHT] = moments.weight
    chunk[COUNTS, ROWS] = table.n_rows if table.counted is None else table.counted.size
    return chunk


@dataclass
class Learner:
    """Everything that changes."""

    width: int
    basis: Basis | None
    states: Floats  # one of ``kernels.steps.rule`` for each target
    running: Floats  # the statistics of ``kernels.steps.online``
    scales: Floats  # a robust standard deviation of each target's residuals
    key: int  # of the last shuffle
    length: float = 1.0  # the mean squared length of a scaled row
    steepest: float = 0.0  # the largest curvature, which limits the step of a large batch
    slowdown: float = 1.0  # what the adaptive schedule has left of the step
    idle: float = 0.0  # the largest loss met so far of a model that learns nothing
    sketch: Floats | None = None  # of ``kernels.steps.sketch``, if it has met every row

    @classmethod
    def start(cls, width: int, n_targets: int, key: int) -> Self:
        """A descent from zero."""
        states = aligned(n_targets, *new_state(width).shape)
        running = aligned(online.STATISTICS, padded(width))
        running[GAIN, :width] = 1.0
        return cls(width, None, states, running, np.zeros(n_targets), key)

    def copy(self) -> Self:
        """A copy that can learn without changing this one."""
        states, running = (pad(a, a.shape[-1]) for a in (self.states, self.running))
        sketch = None if self.sketch is None else np.array(self.sketch)
        scales = np.array(self.scales)
        return replace(self, states=states, running=running, scales=scales, sketch=sketch)

    @property
    def steps(self) -> float:
        """The updates so far."""
        return float(self.states[0, CLOCK, STEPS])

    @property
    def is_averaging(self) -> bool:
        """Whether the model is an average of iterates."""
        return bool(self.states[0, CLOCK, MASS] > 0)

    @property
    def constant(self) -> Indices:
        """The terms that have not varied."""
        variance, gain = self.running[[VARIANCE, GAIN], : self.width]
        return np.flatnonzero((variance == 0) | (gain == 0))

    def model(self, settings: Settings) -> Model:
        """The model as it stands."""
        d, center = self.width, self.running[CENTER]
        thetas = np.empty((len(self.states), d + 2))
        for state, theta in zip(self.states, thetas, strict=True):
            online.current_theta(d, state, settings.objective.penalty.l1 > 0, center, theta)
        return Model(self.basis, center[:d].copy(), thetas[:, :-1])

    def place(self, model: Model) -> None:
        """Go on from this model, forgetting the average and the momentum but not the schedule."""
        d, self.basis = self.width, self.basis or model.basis
        self.states[:, [LAG, TOTAL, SHRUNK]] = self.states[:, CLOCK, [MASS, OWED]] = 0.0
        self.states[:, WEIGHTS, : d + 1] = model.moved(self.basis, self.running[CENTER, :d]).thetas

    def grow(self, old: Design, new: Design, kind: Basis | None) -> None:
        """Go on in another design, as if the rows so far had been read in it."""
        change, d = Change(old, new, self.basis or kind), self.width
        self.basis = self.basis and change.basis
        if change.is_identity:
            return
        grown, width = self.start(change.width, len(self.states), self.key), change.width
        states, running = grown.states, grown.running
        states[:, : TOTAL + 1, :width] = change.of_coefficients(self.states[:, : TOTAL + 1, :d])
        states[:, : TOTAL + 1, width] = self.states[:, : TOTAL + 1, d]
        states[:, SHRUNK, :width] = change.placed(self.states[:, SHRUNK, :d])
        states[:, CLOCK, : OWED + 1] = self.states[:, CLOCK, : OWED + 1]
        for row, ones in (ORIGIN, 1.0), (OFFSET, 0.0), (CENTER, 0.0):
            running[row, :width] = change.of_terms(self.running[row, :d], ones)
        for row, blank in (VARIANCE, 0.0), (KURTOSIS, 0.0), (GAIN, 1.0):
            running[row, :width] = change.placed(self.running[row, :d], blank)
        for term, _ in change.restored:
            share = running[ORIGIN, term] + running[OFFSET, term]
            running[VARIANCE, term] = max(0.0, share * (1.0 - share))
        running[COUNTS, [WEIGHT, ROWS]] = self.running[COUNTS, [WEIGHT, ROWS]]
        if self.sketch is not None:
            terms = change.of_terms(self.sketch[:, :d], self.sketch[:, -1])
            self.sketch = np.hstack([terms, self.sketch[:, d:]])
        self.width, self.states, self.running = width, states, running

    def slow_down(self, factor: float) -> None:
        """Divide the step, and start the average afresh."""
        self.slowdown /= factor
        self.states[:, TOTAL] = self.states[:, CLOCK, MASS] = 0.0

    def rate_at(self, settings: Settings, step: float) -> float:
        """The schedule's rate at a step, counted from 1."""
        rule = self.rules(settings)[0]
        return float(rule.eta / (step + rule.delay) ** rule.power)

    def reach(self, settings: Settings) -> float:
        """The share of its residual that a row of unit length would now be moved by."""
        rate = self.rate_at(settings, self.steps)
        return rate / settings.unit_rate(float(self.scales[0])) / settings.batch_size

    def forget_statistics(self) -> None:
        """Let the next rows alone decide the scaling."""
        self.running[[OFFSET, VARIANCE, COUNTS, KURTOSIS]] = 0.0
        self.steepest = self.idle = 0.0
        self.sketch = None

    def gain_rule(self, settings: Settings) -> GainRule:
        """How the terms are scaled. Targets share their gains, and the least scale slows none."""
        return settings.gain_rule(self.width, float(self.scales.min()))

    def observe(self, table: Table, moments: Moments, settings: Settings) -> None:
        """Let the scaling follow a table, whose moments these are."""
        d, seen = self.width, self.running[COUNTS, ROWS]
        moments, kurtosis = moments.diagonal(), np.zeros(d)
        if settings.follows_tails and table.n_rows > 1:
            some = table.spread(_TAIL_ROWS, SAMPLE_RUN)
            kurtosis = some.kurtosis(moments.mean[:d], moments.variance[:d])
        if seen:
            with np.errstate(over="ignore", invalid="ignore"):  # a jump may be of any size
                chunk = _statistics(table, moments.in_basis(self.basis))
            rows, losses = table.in_basis(self.basis), self.losses(settings)
            shrink_noise(rows, chunk, self.running, self.states, losses, self.scales)

        moments = self._share_basis(moments)
        chunk = _statistics(table, moments)
        rounding = moments.term_rounding(CONSTANT_ULPS * moments.precision)
        chunk[RESOLUTION, :d] = np.where(moments.constant, rounding, -1.0)
        chunk[KURTOSIS, :d] = kurtosis
        rule = self.gain_rule(settings)
        self.length = online.follow(d, chunk, rule, self.running, self.states) or 1.0
        doubled = int(self.running[COUNTS, ROWS]).bit_length() > int(seen).bit_length()
        if settings.batch_size > 1 and settings.eta0 is None and (doubled or not self.steepest):
            some = _some(table.in_basis(self.basis))
            self.steepest = largest_curvature(some, moments, self.scaling)

    def _share_basis(self, moments: Moments) -> Moments:
        """Move the model, the statistics and a chunk's moments into one basis that suits all."""
        d, run, old = self.width, self.running, self.basis
        if old is None or old == moments.basis:
            self.basis = moments.basis
            return moments
        origin, offset, variance = np.pad(run[:3, :d], ((0, 0), (0, len(self.states))))
        steady = run[GAIN, : old.n_features] == 0
        mine = Moments(run[COUNTS, WEIGHT], 0, d, origin, offset, variance, old, steady=steady)
        self.basis = (mine + moments).basis
        if self.basis != old:
            mine, center = mine.in_basis(self.basis), run[CENTER, :d]
            run[:3, :d] = mine.origin[:d], mine.offset[:d], mine.variance[:d]
            for vectors in self.states[:, : TOTAL + 1, : d + 1]:
                vectors[:] = Model(old, center, vectors).moved(self.basis, center).thetas
            if self.sketch is not None and self.basis is not None:
                old_terms = np.column_stack([self.sketch[:, -1], self.sketch[:, :d]])
                self.sketch[:, :d] = (self.basis.in_terms_of(old) @ old_terms.T)[1:].T
        return moments.in_basis(self.basis)

    @property
    def scaling(self) -> Scaling:
        """The centre and gain of each term."""
        return Scaling(self.running[CENTER, : self.width], self.running[GAIN, : self.width])

    def epsilons(self, settings: Settings) -> list[float]:
        """Each target's epsilon as it stands."""
        return [settings.objective.loss.epsilon_for(scale) for scale in self.scales.tolist()]

    def losses(self, settings: Settings) -> list[LossShape]:
        """Each target's loss."""
        return [settings.objective.loss.shape(epsilon) for epsilon in self.epsilons(settings)]

    def rules(self, settings: Settings) -> list[Rule]:
        """Each target's rule."""
        weight, rows = self.running[COUNTS, [WEIGHT, ROWS]].tolist()
        shared = self.length, self.steepest, weight / rows if rows else 1.0
        terrains = (Terrain(self.width, scale, *shared) for scale in self.scales.tolist())
        return [settings.rule(terrain, self.slowdown) for terrain in terrains]

    def _follow_residuals(self, table: Table, settings: Settings, recenter: bool) -> None:
        """Move each scale toward the median size of the residuals on some of these rows."""
        model, objective = self.model(settings), settings.objective
        residuals = _some(table).residuals(model.center, model.thetas)
        if recenter:  # bounded steps would crawl all the way from zero to y
            share = 1 - objective.loss.constant_quantile
            middle = np.sort(residuals, axis=0)[int(share * (len(residuals) - 1))]
            self.states[:, WEIGHTS, self.width] -= middle
            residuals -= middle
        sizes = np.sort(np.abs(residuals), axis=0)
        median = sizes[len(sizes) // 2] / _MEDIAN_SIZE
        found = np.where(median > 0, median, sizes.mean(axis=0))
        if len(sizes) < _MEDIAN_ROWS:
            found = np.where(self.scales > 0, np.minimum(found, _MOST_RISE * self.scales), found)
        trust = np.where(self.scales > 0, min(1.0, len(sizes) / min(64.0, 1.0 + self.steps)), 1.0)
        self.scales += trust * (np.where(found > 0, found, self.scales) - self.scales)

    def learn(self, table: Table, settings: Settings) -> Floats:
        """Take one epoch over a table, and return each target's weighted sum of the losses met."""
        table = table.in_basis(self.basis)
        if settings.guarded and table.counted is not None:
            table = table.subset(table.counted)
        blank = not self.steps and not self.states[:, WEIGHTS].any()
        recenter = blank and settings.guarded and settings.objective.fit_intercept
        if settings.needs_scale or recenter:
            self._follow_residuals(table, settings, recenter)
        if settings.needs_scale and settings.standardize and settings.objective.penalty.l2:
            rule = self.gain_rule(settings)  # whose ridge follows the scale
            self.length = online.set_gains(self.width, rule, self.running, self.states) or 1.0
        scaled = settings.guarded or settings.passive
        stepper = Stepper(table, settings.batch_size, self.scaling if scaled else None)
        self.key += 1
        return stepper.epoch(
            self.key if settings.shuffle else None, self.rules(settings), self.states
        )
