"""The penalty on the coefficients w. The intercept has none."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.kernels.machine.arrays import Floats


class Penalty(NamedTuple):
    """The elastic net, l1 * |w| + l2 * |w| ** 2 / 2.

    The L2 part is smooth, so gradients and Hessians include it. The L1 part is left to the methods.
    """

    l1: float = 0.0
    l2: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.l1 or self.l2)

    @property
    def is_smooth(self) -> bool:
        """Whether the penalty has a gradient everywhere."""
        return not self.l1

    def value(self, w: Floats) -> float:
        """The penalty on these coefficients."""
        total = self.l1 * abs(w).sum() if self.l1 else 0.0
        return float(total + 0.5 * self.l2 * w.dot(w) if self.l2 else total)

    def least_subgradient(self, theta: Floats, gradient: Floats) -> Floats:
        """The objective's shortest subgradient, given the gradient of its smooth part.

        It is zero at the optimum, and elsewhere measures how far the KKT conditions are violated.
        """
        # The subdifferential of |w| is sign(w), or at zero whatever in [-1, 1] cancels the most.
        w = theta[:-1]
        pull = np.minimum(np.maximum(-gradient[:-1], -self.l1), self.l1)
        np.copysign(self.l1, w, out=pull, where=w != 0)
        least = gradient.copy()
        least[:-1] += pull
        return least

    def kink_slope(self, theta: Floats, step: Floats, side: float) -> float:
        """The L1 part's derivative along a step: from the right if ``side`` is 1, else the left."""
        if self.is_smooth:
            return 0.0
        w, move = theta[:-1], step[:-1]
        return self.l1 * float(np.where(w == 0, side * np.abs(move), np.sign(w) * move).sum())

    def dual_excess(self, largest: float) -> float:
        """The share by which a gradient with this largest entry must shrink to be within l1."""
        return 1.0 - self.l1 / largest if largest > self.l1 else 0.0

    def fenchel_gap(self, w: Floats, loss_gradient: Floats, errors: Floats) -> float:
        """R(w) + R*(-v) + v . w for the penalty R and a loss gradient v, known to ``errors``.

        Without an L2 part, v must lie within l1 for this to be finite, and the caller sees to that.
        """
        if not self:
            return math.inf
        balanced = np.clip(loss_gradient, -self.l1, self.l1)
        gap = self.l1 * np.abs(w).sum() + balanced.dot(w) if self.l1 else 0.0
        if not self.l2:
            return float(gap + errors.dot(np.abs(w)))
        unbalanced = np.abs(loss_gradient - balanced + self.l2 * w) + errors
        with np.errstate(over="ignore"):
            return float(gap + 0.5 * unbalanced.dot(unbalanced) / self.l2)
