"""Coordinate descent on a quadratic model with an L1 penalty."""

from fastgd.kernels.arrays import Floats
from fastgd.kernels.jit import kernel
from fastgd.kernels.losses import soft_threshold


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
