"""The arithmetic of every loss: one piecewise quadratic formula with four numbers.

With r = prediction - target::

    z = r - clip(r, -dead, dead)        the part of r outside the dead zone
    u = clip(slope * z, low, high)      the derivative
    loss = u * (z - u / (2 * slope))

A row is "curved" where u is neither clipped nor dead, so that the second derivative is ``slope``.
A loss with a kink is the limit of an infinite slope, and a finite slope is its Moreau smoothing.
"""

from typing import Any, NamedTuple

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.simd import at_least, at_most

HUGE = 1e200  # stands for infinity, but gives zero when multiplied by zero


class LossShape(NamedTuple):
    """The four numbers. The defaults are half the squared error."""

    dead: float = 0.0
    slope: float = 1.0
    low: float = -HUGE
    high: float = HUGE

    @property
    def has_kink(self) -> bool:
        """Whether the derivative jumps."""
        return self.slope == HUGE

    @property
    def is_lipschitz(self) -> bool:
        """Whether the derivative is bounded."""
        return self.low > -HUGE and self.high < HUGE

    @property
    def curved_width(self) -> float:
        """The length of the range of residuals over which the loss is curved."""
        return (self.high - self.low) / self.slope

    @property
    def middle(self) -> float:
        """The residual in the middle of that range."""
        return 0.5 * (self.low + self.high) / self.slope

    def smoothed(self, width: float) -> "LossShape":
        """The same loss with its curved range widened to at least ``width``."""
        return self._replace(slope=min(self.slope, (self.high - self.low) / width))

    def upper_bound(self, size: float) -> float:
        """A bound on the mean loss of residuals whose root mean square is ``size``."""
        return size * min(size * self.slope, self.high - self.low)


SQUARED = LossShape()


@inline
def is_squared(loss: LossShape) -> bool:
    """Whether the derivative is the residual itself."""
    return loss.high == HUGE and loss.low == -HUGE and loss.dead == 0.0 and loss.slope == 1.0


@inline
def clip(x: Any, low: Any, high: Any) -> Any:
    """Hold numbers or Blocks within limits."""
    return at_most(at_least(x, low), high)


@inline
def derive(r: Any, loss: LossShape) -> tuple[Any, Any]:
    """Z and u, for numbers, Blocks or NumPy arrays."""
    z = r - clip(r, -loss.dead, loss.dead)
    return z, clip(z * loss.slope, loss.low, loss.high)


@inline
def value(uz: Any, uu: Any, loss: LossShape) -> Any:
    """The loss from u z and u u. It is linear in both, so they may be sums over rows."""
    return uz - uu * (0.5 / loss.slope)


@inline
def _depth(r: float, loss: LossShape) -> float:
    """How far r lies inside the curved range. Outside it, minus the distance to that range."""
    lower = loss.low / loss.slope - loss.dead
    upper = loss.high / loss.slope + loss.dead
    depth = min(r - lower, upper - r)
    return min(depth, abs(r) - loss.dead) if loss.dead > 0.0 else depth


@kernel
def hessian_weights(
    residuals: Floats, weights: Floats, loss: LossShape, damping: float, margin: float
) -> None:
    """Overwrite each residual with its row's weight times a second derivative of the loss.

    A row counts as curved, and has ``slope``, if it lies at least ``margin / sqrt(weight)`` inside
    the curved range. Any other row has ``damping`` times a weight that falls with its distance from
    that range, as in iteratively reweighted least squares. Without that, a Newton step would ignore
    the rows that it is about to carry into the range. Empty ``weights`` stand for ones.
    """
    # The unit of distance is half the curved range or, if that has no end, part of the dead zone.
    length = 0.1 * loss.dead if loss.high == HUGE else 0.5 * (loss.high - loss.low) / loss.slope
    for i in range(residuals.size):
        weight = weights[i] if weights.size else 1.0
        depth = _depth(residuals[i], loss)
        is_curved = (depth >= 0.0) & (depth * depth * weight >= margin * margin)
        damped = damping * length / (length + abs(depth) + 1e-300)
        residuals[i] = weight * loss.slope * (1.0 if is_curved else damped)


@inline
def soft_threshold(x: float, limit: float) -> float:
    """The proximal step of the L1 penalty."""
    return x - clip(x, -limit, limit)
