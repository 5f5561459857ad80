"""The exact minimum of a quadratic plus an L1 penalty.

Coordinate descent is quick to find which coefficients are zero and the signs of the rest, but slow
to finish on correlated columns. With the signs known, one linear solve finishes.
"""

import numpy as np
from scipy.linalg import lapack

from fastgd.kernels.arrays import Floats
from fastgd.kernels.coordinates import sweep_coordinates

_RIDGE = 1e-13  # lets a solve on collinear columns run off until a coefficient reaches zero


class Lasso:
    """Minimises g . p + p . H p / 2 + l1 |w + p| for one H."""

    def __init__(self, hessian: Floats) -> None:
        diagonal = hessian.diagonal()
        self.live = diagonal > 0
        self.root = np.sqrt(np.where(self.live, diagonal, 1.0))
        self.hessian = hessian / self.root / self.root[:, None]
        np.fill_diagonal(self.hessian, 1.0)

    def solve(self, start: Floats, gradient: Floats, l1: float) -> tuple[Floats, bool]:
        """The best w + p, and whether it was shown to be the best."""
        limits, start = l1 / self.root, start * self.root * self.live
        w, first = start.copy(), gradient / self.root * self.live
        g, sweeps = first.copy(), int(np.clip(2**26 // len(w) ** 2, 4, 50))
        for _ in range(200):
            sweep_coordinates(self.hessian, limits, sweeps, w, g)
            self._solve_for_signs(w, g, limits)
            g = first + self.hessian @ (w - start)
            rounding = 1e-14 * (np.abs(w - start).sum() + np.abs(first).max() + np.abs(w).max())
            excess = np.where(w == 0, np.abs(g) - limits, np.abs(g + limits * np.sign(w)))
            if np.all(excess <= 1e-11 * limits + rounding):
                return w / self.root, True
        return w / self.root, False

    def _solve_for_signs(self, w: Floats, g: Floats, limits: Floats) -> None:
        """Go to the minimum for the present signs, dropping coefficients that reach zero."""
        active = np.flatnonzero(w)
        block, slope = self.hessian[np.ix_(active, active)], (g + limits * np.sign(w))[active]
        for _ in range(int(np.clip(2**30 // max(1, len(active)) ** 3, 1, 50))):
            if not active.size:
                return
            shifted = block + _RIDGE * np.eye(len(active))
            _, step, failed = lapack.dposv(shifted.T, -slope, overwrite_a=1)
            if failed:
                return
            now = w[active]
            crossing = np.flatnonzero((now + step) * now <= 0)
            if not crossing.size:
                w[active] += step
                return
            shares = -now[crossing] / step[crossing]
            step *= shares.min()
            step[crossing[shares.argmin()]] = -now[crossing[shares.argmin()]]
            w[active] += step
            stay = w[active] * now > 0
            w[active[~stay]] = 0.0
            active, slope, block = active[stay], (slope + block @ step)[stay], block[stay][:, stay]
