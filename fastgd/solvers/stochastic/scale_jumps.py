"""What becomes of a coefficient when its term starts to vary far more than it has.

A term that has hardly varied takes a large coefficient from mere noise, which gives large errors
once the term does vary. But the coefficient may also be right, so it is tested on the new rows.
"""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.steps import online
from fastgd.kernels.steps.online import CENTER, COUNTS, WEIGHT
from fastgd.kernels.steps.rule import CLOCK, LAG, MASS, TOTAL, WEIGHTS
from fastgd.solvers.model import Model
from fastgd.solvers.objective import mean_losses

_MEASURABLE = 1e-200  # a factor below this is a jump so large that its losses could overflow


def shrink_noise(
    table: Table,
    chunk: Floats,
    running: Floats,
    states: Floats,
    losses: list[LossShape],
    scales: Floats,
) -> None:
    """Shrink the coefficients of terms whose scale jumps, if that lowers the loss over all rows.

    Each is multiplied by its term's old mean square over its new one, as least squares would if the
    new rows showed no effect. The table and its statistics are in the basis of the states.
    """
    d = table.width
    factors, squares = np.ones(d + 1), np.empty(d)
    if not online.find_jumps(d, chunk, running, states, factors, squares):
        return
    mass = np.maximum(states[:, CLOCK, MASS, None], 1e-300)
    iterates = states[:, WEIGHTS, : d + 1] + states[:, LAG, : d + 1]
    for rows, thetas in ([WEIGHTS, LAG], iterates), ([TOTAL], states[:, TOTAL, : d + 1] / mass):
        helps = np.full(len(states), True)
        if factors.min() > _MEASURABLE:
            model = Model(table.features.basis, running[CENTER, :d], thetas)
            shrunk = model._replace(thetas=thetas * factors)
            before, after = (mean_losses(table, 1.0, each, losses) for each in (model, shrunk))
            # The root mean square change in the old rows' predictions, if terms are uncorrelated.
            changes = np.sqrt((thetas - shrunk.thetas)[:, :d] ** 2 @ squares)
            costs = np.array(list(map(_cost, losses, changes, scales)))
            # An outlier may favour either side, so a robust fit keeps only what halves the loss.
            before *= 2.0 if losses[0].is_lipschitz else 1.0
            helps = before - after > running[COUNTS, WEIGHT] * costs
        for row in rows:
            states[helps, row, : d + 1] *= factors


def _cost(loss: LossShape, change: float, scale: float) -> float:
    """The rise in the mean loss of well-fitted rows whose predictions move by ``change``."""
    # A robust loss gains little on a far row, so a change within the noise is not counted.
    return 0.5 * loss.upper_bound(max(0.0, change - scale) if loss.is_lipschitz else change)
