"""One target's progress, and how the descents on it ask for passes.

A descent is a generator that yields a theta and is sent the ``Point`` there. That lets several
targets, each at its own stage, share every pass over the data.
"""

from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fastgd.kernels.losses import SQUARED, Loss
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Point

DAMPING = 0.03  # as in kernels.losses.curvature
T = TypeVar("T")
Evaluating = Generator[Floats, Point, T]
Memory = deque[tuple[Floats, Floats]]  # recent changes of theta and of the gradient


@dataclass
class Track:
    """One target's progress. It is valid at every moment, since passes can run out at any."""

    target: int
    theta: Floats
    spread: Floats  # the typical size of each centred term, and 1 for the intercept
    loss: Loss = SQUARED
    point: Point | None = None  # at theta, for this loss
    value: float = np.nan
    gap: float = np.inf  # how far the value may be above its minimum
    epsilon: float | None = None
    scale: float = np.nan  # the root mean square of the residuals at the start, if it is known
    final: bool = False  # whether the loss is the one asked for, or its smoothing
    smoothed: bool = False  # whether the loss stands in for one with a corner
    ceiling: float = np.inf  # a generous loss for a typical row
    reach: float = 1.0  # how much longer steps have to be than the preconditioner says
    damping: float = DAMPING
    memory: Memory = field(default_factory=lambda: deque(maxlen=8))

    @property
    def noise(self) -> float:
        """The rounding error of a residual."""
        return 4e-15 * float(abs(self.theta).dot(self.spread))

    @property
    def yardstick(self) -> float:
        """What tolerances are relative to: the value, but not as wild targets inflate it."""
        return min(self.value, self.ceiling)

    @property
    def shortfall(self) -> float:
        """How far the value may be above the minimum of the problem as it was asked."""
        if not (self.final or self.loss is SQUARED):
            return np.inf
        return min(
            self.gap + (self.point.unmatched if self.smoothed and self.point else 0.0), self.value
        )

    @property
    def curvature(self) -> float:
        """The loss's mean second derivative; or, if few rows have any, that of reweighting."""
        point = self.point
        assert point is not None
        reweighted = point.pull / (2 * point.value) if point.value > 0 else 0.0
        return max(self.loss.slope * point.curved, reweighted) or self.loss.slope

    def move_to(self, point: Point) -> None:
        """Accept an evaluated point."""
        self.theta, self.point = point.theta, point
        self.value = point.corner if self.smoothed else point.value

    def use(self, loss: Loss) -> None:
        """Change the loss, which outdates the point."""
        if loss != self.loss:
            self.loss, self.point = loss, None
            self.memory.clear()
