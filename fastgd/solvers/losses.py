"""The losses that users choose by name. Each is a function of r = prediction - target.

The definitions are those of scikit-learn's ``SGDRegressor``. A loss states its ``LossShape``, from
which the kernels take its value, derivative and curvature.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fastgd.kernels.losses import HUGE, SQUARED, LossShape
from fastgd.lazy import lazy


@dataclass(frozen=True)
class Loss(ABC):
    """A loss with the user's parameters. An ``epsilon`` of None is left to the data."""

    epsilon: float | None = None
    quantile: float = 0.5

    name: ClassVar[str]
    # What epsilon="auto" means, in robust standard deviations of the residuals.
    # A loss that has no epsilon leaves this None.
    automatic_epsilon: ClassVar[float | None] = None
    uses_quantile: ClassVar[bool] = False

    @abstractmethod
    def shape(self, epsilon: float) -> LossShape:
        """The loss for a known epsilon, which is NaN if the loss has none."""

    @lazy
    def is_quadratic(self) -> bool:
        """Whether this is the squared error, which moments describe completely."""
        return self.shape(1.0) == SQUARED

    @property
    def has_kink(self) -> bool:
        """Whether the derivative jumps."""
        return self.shape(1.0).has_kink

    @property
    def uses_epsilon(self) -> bool:
        """Whether the loss has an epsilon."""
        return self.automatic_epsilon is not None

    @property
    def needs_positive_epsilon(self) -> bool:
        """Whether the loss would vanish with an epsilon of zero."""
        return self.shape(0.0).high == 0.0

    @property
    def follows_residuals(self) -> bool:
        """Whether the loss has an epsilon that is left to the data."""
        return self.uses_epsilon and self.epsilon is None

    @property
    def constant_quantile(self) -> float:
        """The quantile of y that is the best constant, once the curved range is narrow."""
        shape = self.shape(1.0)
        return shape.low / (shape.low - shape.high)

    def epsilon_for(self, scale: float) -> float:
        """Epsilon, given a robust standard deviation of the residuals. NaN if there is none."""
        if self.automatic_epsilon is None:
            return math.nan
        return self.automatic_epsilon * scale if self.epsilon is None else self.epsilon


class SquaredError(Loss):
    """r ** 2 / 2."""

    name = "squared_error"

    def shape(self, epsilon: float) -> LossShape:
        """The derivative is r."""
        return SQUARED


class Huber(Loss):
    """r ** 2 / 2 within epsilon of zero, and epsilon * (|r| - epsilon / 2) beyond."""

    name = "huber"
    automatic_epsilon = 1.345  # 95% as efficient as least squares on normal noise

    def shape(self, epsilon: float) -> LossShape:
        """The derivative is r, clipped at epsilon."""
        return LossShape(low=-epsilon, high=epsilon)


class Quantile(Loss):
    """(1 - quantile) * r above zero, and -quantile * r below."""

    name = "quantile"
    uses_quantile = True

    def shape(self, epsilon: float) -> LossShape:
        """The derivative jumps at zero."""
        return LossShape(slope=HUGE, low=-self.quantile, high=1.0 - self.quantile)


class EpsilonInsensitive(Loss):
    """max(0, |r| - epsilon)."""

    name = "epsilon_insensitive"
    automatic_epsilon = 0.1  # scikit-learn's default, for noise of unit size

    def shape(self, epsilon: float) -> LossShape:
        """The derivative is zero within epsilon, and the sign of r beyond."""
        return LossShape(dead=epsilon, slope=HUGE, low=-1.0, high=1.0)


class SquaredEpsilonInsensitive(Loss):
    """max(0, |r| - epsilon) ** 2."""

    name = "squared_epsilon_insensitive"
    automatic_epsilon = 0.1

    def shape(self, epsilon: float) -> LossShape:
        """The derivative is zero within epsilon, and grows with slope 2 beyond."""
        return LossShape(dead=epsilon, slope=2.0)


LOSSES: dict[str, type[Loss]] = {
    loss.name: loss
    for loss in (SquaredError, Huber, Quantile, EpsilonInsensitive, SquaredEpsilonInsensitive)
}
