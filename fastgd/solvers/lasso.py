"""The exact minimum of a quadratic plus an L1 penalty.

Coordinate descent is quick to find which coefficients are zero and the signs of the rest, but slow
to finish on correlated columns. With the signs known, one linear solve finishes.
"""

import numpy as np
from scipy.linalg import lapack

from fastgd.kernels.arrays import Floats
from fastgd.kernels.coordinates import is_minimum, sweep_coordinates
from fastgd.solvers.factor import unit_diagonal

_RIDGE = 1e-13  # lets a solve on collinear columns run off until a coefficient reaches zero


class Lasso:
    """Minimises g . p + p . H p / 2 + l1 |w + p| for one H."""

    def __init__(self, hessian: Floats) -> None:
        self.hessian, self.scale = unit_diagonal(hessian)
        self.root = np.sqrt(np.maximum(hessian.diagonal(), 0.0))

    def solve(self, start: Floats, gradient: Floats, l1: float) -> tuple[Floats, bool]:
        """The best w + p, and whether it was shown to be the best."""
        limits, start, first = l1 * self.scale, start * self.root, gradient * self.scale
        w, g, sweeps = start.copy(), first.copy(), max(4, min(50, 2**26 // len(start) ** 2))
        for _ in range(200):
            sweep_coordinates(self.hessian, limits, sweeps, w, g)
            self._solve_for_signs(w, g, limits)
            if is_minimum(self.hessian, limits, start, first, w, g):
                return w * self.scale, True
        return w * self.scale, False

    def _solve_for_signs(self, w: Floats, g: Floats, limits: Floats) -> None:
        """Go to the minimum for the present signs, dropping coefficients that reach zero."""
        (active,) = w.nonzero()
        block = self.hessian.take(active, 0).take(active, 1)
        slope = (g + np.copysign(limits, w))[active]
        for _ in range(max(1, min(50, 2**30 // max(1, len(active)) ** 3))):
            if not active.size:
                return
            shifted = block.copy()
            shifted.flat[:: len(active) + 1] += _RIDGE
            _, step, failed = lapack.dposv(shifted.T, -slope, overwrite_a=1)
            if failed:
                return
            now = w[active]
            (crossing,) = ((now + step) * now <= 0).nonzero()
            if not crossing.size:
                w[active] = now + step
                return
            shares = -now[crossing] / step[crossing]
            nearest = shares.argmin()
            step *= shares[nearest]
            step[crossing[nearest]] = -now[crossing[nearest]]
            stay = (now + step) * now > 0
            w[active] = (now + step) * stay
            active, slope, block = (
                active[stay],
                (slope + block @ step)[stay],
                block.compress(stay, 0).compress(stay, 1),
            )
