"""Coordinate descent on a quadratic model with an L1 penalty."""

import math

from fastgd.kernels.losses import soft_threshold
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import kernel


@kernel
def sweep_coordinates(hessian: Floats, limits: Floats, sweeps: int, w: Floats, g: Floats) -> None:
    """Minimise over each coefficient in turn, keeping the model's gradient ``g`` up to date.

    The Hessian has a unit diagonal, and coefficient j is penalised by ``limits[j] * |w[j]|``.
    """
    for _ in range(sweeps):
        flipped = False
        for j in range(w.size):
            new = soft_threshold(w[j] - g[j], limits[j])
            if new != w[j]:
                flipped |= new * w[j] <= 0.0
                move, row = new - w[j], hessian[j]
                w[j] = new
                for i in range(w.size):
                    g[i] += move * row[i]
        if not flipped:  # the signs have settled, and a linear solve is now quicker
            return


@kernel
def is_minimum(
    hessian: Floats, limits: Floats, start: Floats, first: Floats, w: Floats, g: Floats
) -> bool:
    """Work out ``g`` afresh from the ``first`` gradient, at ``start``, and say if w is the best."""
    moved = largest = 0.0
    for j in range(w.size):
        g[j] = first[j]
    for j in range(w.size):
        move, row = w[j] - start[j], hessian[j]
        moved, largest = moved + abs(move), max(largest, abs(first[j]) + abs(w[j]))
        for i in range(w.size if move != 0.0 else 0):
            g[i] += move * row[i]
    for j in range(w.size):
        excess = abs(g[j] + math.copysign(limits[j], w[j])) if w[j] else abs(g[j]) - limits[j]
        if not excess <= 1e-11 * limits[j] + 1e-14 * (moved + largest):
            return False
    return True
