"""The fixed settings of a stochastic descent, and the kernels' rule that they come to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fastgd.kernels.losses import HUGE
from fastgd.kernels.steps.online import GainRule
from fastgd.kernels.steps.rule import Rule
from fastgd.solvers.objective import Objective

# Ending a run of steps touches every term, so a run has at least a row for every few of them.
_TERMS_PER_ROW, _SHORTEST_RUN = 8, 4
# A term's outlying values lie at about z ** 2 = its kurtosis. Once that nears the inverse of a
# row's rate, which is in proportion to width + batch size, their steps are truncated. They then
# count for less than their due, and the fit is biased. A Laplace's 6 is always allowed.
_TAIL_SHARE, _ORDINARY_KURTOSIS = 0.5, 6.0


class Terrain(NamedTuple):
    """What is known of the data."""

    width: int
    scale: float  # a robust standard deviation of the residuals, or 0 if it is not followed
    length: float  # the mean squared length of a scaled row
    steepest: float  # the largest curvature, which limits the step of a large batch
    mean_weight: float


@dataclass(frozen=True)
class Settings:
    """The parameters of ``SGDRegressor`` that shape its steps."""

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
    max_derivative: float = HUGE  # of the loss, for one row

    @property
    def guarded(self) -> bool:
        """Whether steps are kept stable. Otherwise the rule is scikit-learn's, to the letter."""
        return self.standardize or (self.eta0 is None and self.schedule != "optimal")

    @property
    def decays(self) -> bool:
        """Whether the rate falls with each step."""
        return self.schedule == "optimal" or (self.schedule == "invscaling" and self.power_t > 0)

    @property
    def passive(self) -> bool:
        """Whether the steps are passive-aggressive ones."""
        return self.schedule in ("pa1", "pa2")

    @property
    def follows_tails(self) -> bool:
        """Whether gains allow for heavy tails. A bounded derivative already shortens such steps."""
        return self.standardize and not self.objective.loss.shape(1.0).is_lipschitz

    @property
    def needs_scale(self) -> bool:
        """Whether epsilon or the step follows the size of the residuals."""
        bounded = self.objective.loss.shape(1.0).high < HUGE
        return self.objective.loss.follows_residuals or (bounded and self.eta0 is None)

    @property
    def fingerprint(self) -> dict[str, object]:
        """The settings that an average, a lag or a scaling is only good for. Pickles hold these."""
        loss, penalty, fit_intercept = self.objective
        return {
            "loss": loss.name,
            "epsilon": loss.epsilon,
            "quantile": loss.quantile,
            "l1": penalty.l1,
            "l2": penalty.l2,
            "fit_intercept": fit_intercept,
            "average": self.average,
            "momentum": self.momentum,
            "standardize": self.standardize,
            "guarded": self.guarded,
        }

    def unit_rate(self, scale: float) -> float:
        """The rate that moves a row of unit length by about its own residual."""
        loss = self.objective.loss.shape(self.objective.loss.epsilon_for(scale))
        unit = 1.0 / loss.slope
        if scale > 0:  # with no residuals, Huber's automatic epsilon is 0
            unit = max(unit, scale / (1.0 if loss.has_kink else loss.high))
        return unit if unit > 1.0 / HUGE else 1.0

    def gain_rule(self, width: int, scale: float) -> GainRule:
        """How the terms are scaled, given a robust standard deviation of the residuals."""
        # The L2 penalty is applied once in a run of steps, whose length grows with the width.
        # Counting it for the whole run keeps one run's decay small, or the average is biased.
        run = max(1.0, width / (_TERMS_PER_ROW * _SHORTEST_RUN))
        ridge = self.objective.penalty.l2 * run * self.unit_rate(scale)
        most_kurtosis = math.inf
        if self.follows_tails:
            most_kurtosis = max(_ORDINARY_KURTOSIS, _TAIL_SHARE * (width + self.batch_size))
        return GainRule(self.standardize, self.objective.fit_intercept, ridge, most_kurtosis)

    def _schedule(self, terrain: Terrain) -> tuple[float, float, float]:
        """The rule's eta, power and delay."""
        if self.schedule == "optimal":  # Bottou's, whose first step is alpha ** -0.25
            return 1.0 / self.alpha, 1.0, self.alpha**-0.75 - 1.0
        power, size = self.power_t if self.schedule == "invscaling" else 0.0, self.batch_size
        if self.eta0 is not None:
            return self.eta0 / (1.0 - self.momentum), power, 0.0
        # A bold step is noisy, so it is only taken where something will remove the noise.
        bold = self.average != 0 or self.schedule == "adaptive" or self.passive
        curvature = terrain.length / size * (1 if bold else 20)
        curvature += terrain.steepest * (1.0 - self.momentum) if size > 1 else 0.0
        after_10000_rows = 0.4 * self.unit_rate(terrain.scale) / curvature
        return after_10000_rows * max(1.0, 1e4 / size) ** min(power, 1.0), power, 0.0

    def _runs(self, terrain: Terrain, penalized: bool) -> tuple[int, int, float]:
        """The rule's shortest, longest and stride. Settling costs d, so runs grow with d."""
        d, size = terrain.width, self.batch_size
        longest = math.ceil(max(256, d // 2) / (size if size < d else 1))
        if self.momentum:  # the lag's common factor must not underflow
            longest = max(1, min(longest, int(-200 / math.log(self.momentum))))
        least_rows = max(_SHORTEST_RUN if self.standardize else 16, d // _TERMS_PER_ROW)
        shortest = min(longest, math.ceil(least_rows / size))
        stride = 0.05 * self.unit_rate(terrain.scale) if self.standardize else 0.0
        return shortest, longest, stride if penalized else math.inf

    def rule(self, terrain: Terrain, slowdown: float) -> Rule:
        """The rule for one target."""
        objective, automatic = self.objective, self.average is None and self.guarded
        loss = objective.loss.shape(objective.loss.epsilon_for(terrain.scale))
        limit = self.max_derivative
        loss = loss._replace(low=max(loss.low, -limit), high=min(loss.high, limit))
        eta, power, delay = self._schedule(terrain)
        slack = float(objective.fit_intercept) if self.guarded else 0.0 if self.passive else -1.0
        if self.schedule == "pa2":
            loss, slack = loss._replace(low=-HUGE, high=HUGE), slack + 0.5 / eta
        # Scaled columns each decay at their own rate, which one common factor cannot express.
        decay, l2 = (0.0, objective.penalty.l2) if self.standardize else (objective.penalty.l2, 0.0)
        shortest, longest, stride = self._runs(terrain, bool(l2 or objective.penalty.l1))
        first_averaged = math.ceil(self.average / self.batch_size) if self.average else math.inf
        return Rule(
            eta=eta * slowdown,
            power=power,
            delay=delay,
            loss=loss,
            intercept=float(objective.fit_intercept),
            slack=slack,
            decay=decay,
            l2=l2,
            l1=objective.penalty.l1,
            momentum=self.momentum,
            lookahead=self.momentum if self.nesterov else 1.0,
            average_from=1.0 if automatic else float(first_averaged),
            favor_recent=automatic,
            per_weight=1.0 / terrain.mean_weight if self.guarded else 1.0,
            shortest=shortest,
            longest=longest,
            stride=stride,
        )
