"""The exact minimum of a quadratic plus an L1 penalty.

Coordinate descent is quick to find which coefficients are zero and the signs of the rest, but slow
to finish on correlated columns. With the signs known, one linear solve finishes.
"""

from typing import Literal

import numpy as np
from scipy.linalg import lapack

from fastgd.kernels.coordinates import is_minimum, sweep_coordinates
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.preconditioners.factor import solve_factored, unit_diagonal

_RIDGE = 1e-13  # lets a solve on collinear columns run on until a coefficient reaches zero
_SWEEPS = 4, 50  # in a round: at least and at most
_SWEEP_WORK = 2**26  # products that a round may spend on sweeps
_SOLVE_WORK = 2**30  # and on factorisations
_MAX_INVERSE = 1e7  # a larger diagonal entry of the inverse would cost a downdate half its digits
_MAX_HELD = 64  # downdates, or a quarter of the columns, after which a new factor is cheaper
_LEAST_SOLVES = 3  # in a round: to find that columns are collinear, to drop some, and to finish
# With more coefficients than rows, many must go. This ridge lets one factorisation drop them all.
_WALKING_RIDGE = 10 / _MAX_INVERSE
_Ending = Literal["arrived", "collinear", "unfinished"]


class Lasso:
    """Minimises g . p + p . H p / 2 + l1 |w + p| for one H."""

    def __init__(self, hessian: Floats) -> None:
        self.hessian, self.scale = unit_diagonal(hessian)
        self.root = np.sqrt(np.maximum(hessian.diagonal(), 0.0))

    def solve(self, start: Floats, gradient: Floats, l1: float, max_rounds: int) -> Floats:
        """The best w + p for w = ``start``, or where so many rounds of sweeps and a solve end.

        The work is done on H scaled to a unit diagonal.
        """
        limits = l1 * self.scale
        start = start * self.root
        gradient = gradient * self.scale
        w, g = start.copy(), gradient.copy()
        fewest, most = _SWEEPS
        sweeps = max(fewest, min(most, _SWEEP_WORK // max(1, self.hessian.size)))
        for _ in range(max_rounds):
            sweep_coordinates(self.hessian, limits, sweeps, w, g)
            self._solve_for_signs(w, g, limits)
            if is_minimum(self.hessian, limits, start, gradient, w, g):
                break
        return w * self.scale

    def _solve_for_signs(self, w: Floats, g: Floats, limits: Floats) -> None:
        """Go to the minimum for the present signs, dropping coefficients that reach zero."""
        (active,) = w.nonzero()
        block = self.hessian.take(active, 0).take(active, 1)
        slope = (g + np.copysign(limits, w))[active]
        ridge = _RIDGE
        for _ in range(max(_LEAST_SOLVES, _SOLVE_WORK // max(1, len(active)) ** 3)):
            if not active.size:
                return
            shifted, start = block.copy(), w[active]
            shifted.flat[:: len(active) + 1] += ridge
            lower, step, failed = lapack.dposv(shifted.T, -slope, lower=1, overwrite_a=1)
            if failed:
                return
            w[active], ending = _walk(start, step, lower)
            if ending == "arrived" and ridge == _RIDGE:
                return
            if ending != "unfinished":
                ridge = _WALKING_RIDGE if ending == "collinear" else _RIDGE
            stay, slope = w[active] != 0, slope + block @ (w[active] - start)
            active, slope, block = active[stay], slope[stay], block[stay].compress(stay, 1)


def _walk(w: Floats, step: Floats, lower: Floats) -> tuple[Floats, _Ending]:
    """Follow a Newton step, holding each coefficient that reaches zero there. Say how it ended.

    To hold one is to subtract a column of the inverse, which spares a new factorisation. Nearly
    collinear columns would lose too many digits that way, so their walk ends at the first zero.
    """
    held = np.empty((max(_MAX_HELD, len(w) // 4), len(w)))  # the inverse has lost held.T @ held
    for count in range(len(held)):
        (crossing,) = ((w + step) * w < 0).nonzero()
        if not crossing.size:
            return w + step, "arrived"
        shares = -w[crossing] / step[crossing]
        j, share = crossing[shares.argmin()], shares.min()
        moved = w + share * step
        moved[j] = 0.0
        w, step = moved * (moved * w > 0), (1.0 - share) * step
        column = solve_factored(lower, 1.0 * (np.arange(len(w)) == j))
        if column[j] > _MAX_INVERSE:
            return w, "collinear"
        column -= held[:count, j] @ held[:count]
        held[count] = column / np.sqrt(column[j])
        step = (step - column * (step[j] / column[j])) * (w != 0)
    return w, "unfinished"
