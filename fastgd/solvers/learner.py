"""A stochastic descent that can be stopped, stored and taken up again on any rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.data.table import Table
from fastgd.data.workspace import pad
from fastgd.kernels import online
from fastgd.kernels.losses import HUGE, Loss
from fastgd.kernels.online import CENTER, COUNTS, GAIN, OFFSET, ORIGIN, ROWS, VARIANCE, WEIGHT
from fastgd.kernels.rule import CLOCK, LAG, MASS, OWED, SHRUNK, STEPS, TOTAL, WEIGHTS, Rule, Scaling
from fastgd.kernels.simd import Floats, Indices, aligned, padded
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective
from fastgd.solvers.rates import largest_curvature
from fastgd.solvers.stepper import Stepper, new_state

_MEDIAN_SIZE = 0.6745  # of a standard normal value


@dataclass(frozen=True)
class Settings:
    """The fixed settings of a stochastic descent."""

    objective: Objective
    schedule: str
    eta0: float | None  # None draws it from the data
    power_t: float
    alpha: float
    average: int | None  # the row at which a plain average starts, 0 for none, None for automatic
    batch_size: int
    momentum: float
    nesterov: bool
    standardize: bool
    shuffle: bool

    @property
    def guarded(self) -> bool:
        """Whether steps are kept stable. Otherwise the rule is scikit-learn's, to the letter."""
        return self.standardize or (self.eta0 is None and self.schedule != "optimal")

    @property
    def passive(self) -> bool:
        """Whether the steps are passive-aggressive ones."""
        return self.schedule in ("pa1", "pa2")

    @property
    def needs_scale(self) -> bool:
        """Whether epsilon or the step follows the size of the residuals."""
        objective = self.objective
        follows = objective.uses_epsilon and objective.epsilon is None
        return follows or (objective.has_corner and self.eta0 is None)


@dataclass
class Learner:
    """Everything that changes."""

    width: int
    basis: Basis | None
    states: Floats  # one of ``kernels.rule`` for each target
    running: Floats  # the statistics of ``kernels.online``
    scales: Floats  # a robust standard deviation of each target's residuals
    key: int  # of the last shuffle
    length: float = 1.0  # the mean squared length of a scaled row
    steepest: float = 0.0  # the largest curvature, which limits the step of a large batch
    slowdown: float = 1.0  # what the adaptive schedule has left of the step
    idle: float = 0.0  # the largest loss met so far of a model that learns nothing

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
        return replace(self, states=states, running=running, scales=np.array(self.scales))

    @property
    def steps(self) -> float:
        """The updates so far."""
        return float(self.states[0, CLOCK, STEPS])

    @property
    def constant(self) -> Indices:
        """The terms that have not varied."""
        return np.flatnonzero(self.running[VARIANCE, : self.width] == 0)

    def model(self, settings: Settings) -> Model:
        """The model as it stands."""
        d, center = self.width, self.running[CENTER]
        thetas = np.empty((len(self.states), d + 2))
        for state, theta in zip(self.states, thetas, strict=True):
            online.current_theta(d, state, settings.objective.l1 > 0, center, theta)
        return Model(self.basis, center[:d].copy(), thetas[:, :-1])

    def place(self, model: Model) -> None:
        """Go on from this model, forgetting the average and the momentum but not the schedule."""
        d, self.basis = self.width, self.basis or model.basis
        self.states[:, [LAG, TOTAL, SHRUNK]] = self.states[:, CLOCK, [MASS, OWED]] = 0.0
        self.states[:, WEIGHTS, : d + 1] = model.moved(self.basis, self.running[CENTER, :d]).thetas

    def slow_down(self, factor: float) -> None:
        """Divide the step, and start the average afresh."""
        self.slowdown /= factor
        self.states[:, TOTAL] = self.states[:, CLOCK, MASS] = 0.0

    def reach(self, settings: Settings) -> float:
        """The share of its residual that a row of unit length would now be moved by."""
        rule, scale = self.rules(settings)[0], self.scales[0] or 1.0
        slope = 1 / scale if settings.objective.has_corner else rule.loss.slope
        return float(
            slope * rule.eta / (self.steps + rule.delay) ** rule.power / settings.batch_size
        )

    def forget_statistics(self) -> None:
        """Let the next rows alone decide the scaling."""
        self.running[[OFFSET, VARIANCE, COUNTS]] = 0.0
        self.steepest = self.idle = 0.0

    def observe(self, table: Table, moments: Moments, settings: Settings) -> None:
        """Let the scaling follow a table, whose moments these are."""
        d, objective, seen = self.width, settings.objective, self.running[COUNTS, ROWS]
        moments = self._share_basis(moments.diagonal())
        chunk = np.zeros((online.STATISTICS, max(d, 2)))
        chunk[:3, :d] = moments.origin[:d], moments.offset[:d], moments.variance[:d]
        chunk[COUNTS, :2] = (
            moments.weight,
            table.n_rows if table.counted is None else table.counted.size,
        )
        options = settings.standardize, objective.fit_intercept, objective.l2
        self.length = online.follow(d, chunk, *options, self.running, self.states) or 1.0
        doubled = int(self.running[COUNTS, ROWS]).bit_length() > int(seen).bit_length()
        if settings.batch_size > 1 and settings.eta0 is None and (doubled or not self.steepest):
            some = table.in_basis(self.basis).spread(2048)
            some = some.copy_rows(0, some.n_rows) if some.features.in_place is None else some
            self.steepest = largest_curvature(some, moments, self.scaling)

    def _share_basis(self, moments: Moments) -> Moments:
        """Move the model, the statistics and a chunk's moments into one basis that suits all."""
        d, run, old = self.width, self.running, self.basis
        if old is None or old == moments.basis:
            self.basis = moments.basis
            return moments
        statistics = (
            np.append(run[row, :d], np.zeros(len(self.states)))
            for row in (ORIGIN, OFFSET, VARIANCE)
        )
        mine = Moments(run[COUNTS, WEIGHT], 0, d, *statistics, basis=old)
        self.basis = (mine + moments).basis
        if self.basis != old:
            mine, center = mine.in_basis(self.basis), run[CENTER, :d]
            run[:3, :d] = mine.origin[:d], mine.offset[:d], mine.variance[:d]
            for vectors in self.states[:, : TOTAL + 1, : d + 1]:
                vectors[:] = Model(old, center, vectors).moved(self.basis, center).thetas
        return moments.in_basis(self.basis)

    @property
    def scaling(self) -> Scaling:
        """The centre and gain of each term."""
        return Scaling(self.running[CENTER, : self.width], self.running[GAIN, : self.width])

    def losses(self, settings: Settings) -> list[Loss]:
        """Each target's loss, with epsilon as it stands."""
        objective = settings.objective
        return [objective.loss_with(objective.epsilon_for(scale)) for scale in self.scales.tolist()]

    def rules(self, settings: Settings) -> list[Rule]:
        """Each target's rule."""
        pairs = zip(self.losses(settings), self.scales.tolist(), strict=True)
        return [self._rule(settings, loss, scale) for loss, scale in pairs]

    def _rule(self, settings: Settings, loss: Loss, scale: float) -> Rule:
        objective, size, guarded, d = (
            settings.objective,
            settings.batch_size,
            settings.guarded,
            self.width,
        )
        automatic = settings.average is None and guarded
        power, delay = settings.power_t if settings.schedule == "invscaling" else 0.0, 0.0
        # The rate at which a step is one residual long; the derivative at a corner has no units.
        unit = (
            (scale or 1.0)
            if objective.has_corner and settings.eta0 is None
            else 1 / min(loss.slope, 2.0)
        )
        if settings.schedule == "optimal":  # Bottou's first step, alpha ** -0.25
            eta, power, delay = 1.0 / settings.alpha, 1.0, settings.alpha**-0.75 - 1.0
        elif settings.eta0 is not None:
            eta = settings.eta0 / (1.0 - settings.momentum)
        else:
            # The share of the stable step to take after 10,000 rows. Its noise has to be small
            # unless something removes it later.
            bold = (
                automatic or settings.average or settings.schedule == "adaptive" or settings.passive
            )
            curvature = self.length / size * (1 if bold else 20) + (size > 1) * self.steepest * (
                1 - settings.momentum
            )
            eta = unit * 0.4 * max(1.0, 1e4 / size) ** min(power, 1.0) / curvature
        eta, slack = eta * self.slowdown, float(objective.fit_intercept) if guarded else -1.0
        if settings.passive:
            slack = max(slack, 0.0) + (0.5 / eta if settings.schedule == "pa2" else 0.0)
            loss = loss._replace(low=-HUGE, high=HUGE) if settings.schedule == "pa2" else loss
        decay, l2 = (0.0, objective.l2) if settings.standardize else (objective.l2, 0.0)
        longest = -(-max(256, d // 2) // (size if size < d else 1))
        if settings.momentum:  # the lag's common factor must not underflow
            longest = max(1, min(longest, int(-200 / np.log(settings.momentum))))
        return Rule(
            eta=float(eta),
            power=float(power),
            delay=delay,
            loss=loss,
            intercept=float(objective.fit_intercept),
            slack=slack,
            decay=decay,
            l2=l2,
            l1=objective.l1,
            momentum=settings.momentum,
            lookahead=settings.momentum if settings.nesterov else 1.0,
            average_from=1.0
            if automatic
            else float(-(-settings.average // size))
            if settings.average
            else np.inf,
            favor_recent=automatic,
            per_weight=float(self.running[COUNTS, ROWS] / self.running[COUNTS, WEIGHT])
            if guarded
            else 1.0,
            shortest=min(longest, -(-max(4 if settings.standardize else 16, d // 8) // size)),
            longest=longest,
            stride=np.inf if not (l2 or objective.l1) else 0.05 * unit * settings.standardize,
        )

    def _follow_residuals(self, table: Table, settings: Settings) -> None:
        """Move each scale toward the median size of the residuals on some of these rows."""
        model, some = self.model(settings), table.spread(2048)
        some = some.copy_rows(0, some.n_rows) if some.features.in_place is None else some
        residuals = some.residuals(model.center, model.thetas)
        if not self.steps and settings.objective.fit_intercept and len(residuals) > 1:
            middle = np.quantile(
                residuals,
                1 - settings.objective.quantile if settings.objective.loss == "quantile" else 0.5,
                axis=0,
            )
            self.states[:, WEIGHTS, self.width] -= (
                middle * settings.guarded
            )  # bounded steps would crawl there
            residuals = residuals - middle
        sizes = np.abs(residuals)
        median = np.median(sizes, axis=0) / _MEDIAN_SIZE
        found = np.where(median > 0, median, sizes.mean(axis=0))
        trust = np.where(self.scales > 0, min(1.0, len(sizes) / min(64.0, 1.0 + self.steps)), 1.0)
        self.scales += trust * (np.where(found > 0, found, self.scales) - self.scales)

    def learn(self, table: Table, settings: Settings) -> Floats:
        """Take one epoch over a table, and return each target's weighted sum of the losses met."""
        table = table.in_basis(self.basis)
        if settings.guarded and table.counted is not None:
            table = table.subset(table.counted)
        if settings.needs_scale:
            self._follow_residuals(table, settings)
        scaled = settings.guarded or settings.passive
        stepper = Stepper(table, settings.batch_size, self.scaling if scaled else None)
        self.key += 1
        return stepper.epoch(
            self.key if settings.shuffle else None, self.rules(settings), self.states
        )
