"""What is minimised, and what one evaluation of it tells."""

from typing import NamedTuple

from fastgd.data.moments import Moments
from fastgd.kernels.losses import HUGE, LOSSES, SQUARED, Loss, is_squared, value
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_CURVED, SUM_UNMATCHED, SUM_UU, SUM_UZ

HUBER_WIDTH = 1.345  # in robust standard deviations: 95% efficient on normal noise
TUBE_WIDTH = 0.1  # likewise, for the two epsilon-insensitive losses


class Point(NamedTuple):
    """The objective at theta: coefficients of the centred terms, and then the intercept."""

    theta: Floats
    value: float  # with the loss as it was evaluated, which may be smoothed
    gradient: Floats  # of all but the L1 penalty
    pull: float  # the mean squared derivative of the loss
    curved: float = 1.0  # the share of the weight where the loss is curved
    corner: float = 0.0  # the value, were the loss's slope infinite
    unmatched: float = 0.0  # the part of the corner's duality gap that is due to smoothing


class Objective(NamedTuple):
    """The weighted mean loss, plus l1 |w| + l2 |w| ** 2 / 2."""

    loss: str = "squared_error"
    epsilon: float | None = None  # None follows a robust scale of the residuals
    quantile: float = 0.5
    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True

    @property
    def quadratic(self) -> bool:
        """Whether the loss is the squared error, which moments describe completely."""
        return self.loss == "squared_error"

    @property
    def penalized(self) -> bool:
        """Whether there is any penalty."""
        return bool(self.l1 or self.l2)

    @property
    def has_corner(self) -> bool:
        """Whether the loss's derivative jumps."""
        return self.loss_with(1.0).slope == HUGE

    @property
    def uses_epsilon(self) -> bool:
        """Whether the loss depends on epsilon."""
        return self.loss_with(1.0) != self.loss_with(2.0)

    @property
    def follows_residuals(self) -> bool:
        """Whether the loss has an epsilon that is left to the data."""
        return self.epsilon is None and self.uses_epsilon

    def loss_with(self, epsilon: float) -> Loss:
        """The loss, for a given epsilon."""
        return LOSSES[self.loss](float(epsilon), float(self.quantile))

    def epsilon_for(self, scale: float) -> float:
        """Epsilon, given a robust standard deviation of the residuals."""
        if self.epsilon is not None:
            return self.epsilon
        return scale * (HUBER_WIDTH if self.loss == "huber" else TUBE_WIDTH)

    def penalty(self, w: Floats) -> float:
        """The penalty on these coefficients."""
        total = self.l1 * abs(w).sum() if self.l1 else 0.0
        return float(total + 0.5 * self.l2 * w.dot(w) if self.l2 else total)

    def completed(self, theta: Floats, gradient: Floats) -> Floats:
        """Turn gradients of the mean loss, in place, into those of all but the L1 penalty."""
        if self.l2:
            gradient[..., :-1] += self.l2 * theta[..., :-1]
        if not self.fit_intercept:
            gradient[..., -1] = 0.0
        return gradient

    def from_sums(self, theta: Floats, loss: Loss, means: Floats) -> Point:
        """The point, from a pass's sums divided by the total weight."""
        d, penalty = len(theta) - 1, self.penalty(theta[:-1])
        sums = means[d:].tolist()
        uz, gradient = sums[SUM_UZ], self.completed(theta, means[: d + 1])
        if is_squared(loss):
            return Point(theta, 0.5 * uz + penalty, gradient, uz)
        uu, curved, unmatched = sums[SUM_UU], sums[SUM_CURVED], sums[SUM_UNMATCHED]
        total, corner = value(uz, uu, loss) + penalty, uz + unmatched + penalty
        return Point(theta, total, gradient, uu, curved, corner, unmatched)

    def from_moments(self, thetas: Floats, moments: Moments, center: Floats) -> list[Point]:
        """Each target's point for the squared error, without reading any row."""
        means = moments.gradient(center, thetas)
        return [self.from_sums(thetas[k], SQUARED, means[k]) for k in range(len(thetas))]
