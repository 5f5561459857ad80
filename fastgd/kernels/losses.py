"""Every loss, as one formula with four numbers.

With r = prediction - target::

    z = r - clip(r, -dead, dead)        the part of r outside the dead zone
    u = clip(slope * z, low, high)      the derivative
    loss = u * (z - u / (2 * slope))

A loss with a corner is the limit of a steep slope, and a finite slope is its Moreau smoothing.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastgd.kernels.machine.jit import inline
from fastgd.kernels.machine.simd import at_least, at_most, equals

HUGE = 1e200  # stands for infinity, but gives zero when multiplied by zero


class Loss(NamedTuple):
    """The four numbers. The defaults are half the squared error."""

    dead: float = 0.0
    slope: float = 1.0
    low: float = -HUGE
    high: float = HUGE

    @property
    def depth(self) -> float:
        """The size of the loss across its curved part, which has no end if the limits have none."""
        return (self.high - self.low) ** 2 / self.slope if self.high < HUGE else HUGE

    def at_most(self, r: float) -> float:
        """A simple bound on the loss of residuals of this size."""
        return r * min(r * self.slope, self.high - self.low)


SQUARED = Loss()

# From epsilon and the quantile. The definitions are those of scikit-learn's SGDRegressor.
LOSSES: dict[str, Callable[[float, float], Loss]] = {
    "squared_error": lambda epsilon, q: SQUARED,
    "huber": lambda epsilon, q: Loss(low=-epsilon, high=epsilon),
    "quantile": lambda epsilon, q: Loss(slope=HUGE, low=-q, high=1.0 - q),
    "epsilon_insensitive": lambda epsilon, q: Loss(epsilon, HUGE, -1.0, 1.0),
    "squared_epsilon_insensitive": lambda epsilon, q: Loss(epsilon, 2.0),
}


@inline
def is_squared(loss: Loss) -> bool:
    """Whether the derivative is the residual itself."""
    return loss.high == HUGE and loss.dead == 0.0 and loss.slope == 1.0


@inline
def clip(x: Any, low: Any, high: Any) -> Any:
    """Hold numbers or Blocks within limits."""
    return at_most(at_least(x, low), high)


@inline
def derive(r: Any, loss: Loss) -> tuple[Any, Any]:
    """Z and u, for numbers, Blocks or NumPy arrays."""
    z = r - clip(r, -loss.dead, loss.dead)
    return z, clip(z * loss.slope, loss.low, loss.high)


@inline
def value(uz: Any, uu: Any, loss: Loss) -> Any:
    """The loss from u z and u u. It is linear in both, so they may be sums over rows."""
    return uz - uu * (0.5 / loss.slope)


@inline
def curvature(r: Any, loss: Loss, damping: float) -> Any:
    """The second derivative, with a share of it lent to rows near the curved part of the loss.

    Without ``damping`` a Newton step is blind to the rows that it is about to carry across a
    corner. The loan falls with distance, as the weights of iteratively reweighted least squares do.
    """
    z, u = derive(r, loss)
    reach = min(loss.high / loss.slope, 0.1 * loss.dead)
    dead = equals(z, 0.0) * (loss.dead > 0.0)
    curved = equals(u, z * loss.slope) * (1.0 - dead)
    inside = loss.slope * reach / (reach + abs(loss.dead - abs(r)) + 1e-300)
    outside = u / (z + equals(z, 0.0))
    return curved * loss.slope + damping * (dead * inside + (1.0 - curved) * outside)


@inline
def soft_threshold(x: float, limit: float) -> float:
    """The proximal step of the L1 penalty."""
    return x - clip(x, -limit, limit)
