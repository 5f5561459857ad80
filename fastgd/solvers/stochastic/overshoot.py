"""The plain rule's overshoots: which a decaying step will undo, and which are divergence."""

from typing import NamedTuple

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.divergence import misses_a_column
from fastgd.solvers.model import Model
from fastgd.solvers.objective import mean_losses
from fastgd.solvers.results import DescentResult, DivergenceError
from fastgd.solvers.stochastic.learner import Learner
from fastgd.solvers.stochastic.settings import Settings

_SAMPLE_ROWS, _SAMPLE_RUN = 256, 8


@np.errstate(invalid="ignore", over="ignore")
def overshoot(
    learner: Learner,
    settings: Settings,
    table: Table,
    met: Floats | float,
    start: Model | None,
    is_last: bool,
    multiple: float,
) -> float:
    """The worse of the losses ``met`` and the model's, over their limit; or 0 if within it.

    The limit is a ``multiple`` of the loss of zero, or of the ``start``. A sample raises suspicion,
    and a pass confirms it. The result is NaN after an overflow.
    """
    model, losses = learner.model(settings), learner.losses(settings)
    references = [model._replace(thetas=np.zeros_like(model.thetas))]
    if start is not None and start.thetas.any() and not learner.idle:
        references.append(start)
    for rows in table.spread(_SAMPLE_ROWS, _SAMPLE_RUN), table:
        worst = float(np.maximum(met, mean_losses(rows, rows.weight, model, losses)).max())
        if not worst < multiple * learner.idle:
            for reference in references:
                loss = mean_losses(rows, rows.weight, reference, losses).max()
                learner.idle = max(learner.idle, float(loss))
        if worst <= multiple * learner.idle:
            # What a sample misses shows in the next epoch's losses, if there is one.
            is_sample = rows is not table
            if not (is_last and is_sample and misses_a_column(rows, model.center, model.thetas)):
                return 0.0
    return worst / max(multiple * learner.idle, 1e-300)


class Horizon(NamedTuple):
    """How far a run can be expected to go."""

    steps: float
    rate: float  # at the last of them
    is_checked: bool  # whether the run ends in this call, and raises if it has not recovered


def _largest_curvature(table: Table) -> float:
    """The largest weighted squared length of a row with its 1, or a bound on it."""
    longest = 1.0 + table.longest_row(np.zeros(table.width), np.ones(table.width))
    return longest * float(table.weights.max(initial=1.0))


def can_recover(
    learner: Learner, settings: Settings, table: Table, ratio: float, horizon: Horizon
) -> bool:
    """Whether the step decays enough, within the horizon, to undo an ``overshoot`` of this size."""
    if not np.isfinite(ratio):
        return False
    # An overshoot's part in the average falls as 1 / steps, and its loss as the square of that.
    if learner.is_averaging and ratio * (learner.steps / horizon.steps) ** 2 > 1.0:
        return False
    loss = learner.losses(settings)[0]
    if loss.is_lipschitz:  # bounded steps wander by an amount in proportion to the rate
        return ratio * horizon.rate <= learner.rate_at(settings, learner.steps)
    # Steps are stable below 2 / curvature, and a row's curvature is its squared length. A run that
    # will be checked need only be stable on average. Any other must be stable on every row.
    if horizon.is_checked:
        length = 1.0 + float(np.sum(table.moments(diagonal=True).magnitudes ** 2))
        length *= table.weight / table.n_rows
    else:
        length = _largest_curvature(table)
    curvature = loss.slope * length / min(settings.batch_size, table.width + 1)
    return horizon.rate * (1.0 - settings.momentum) * curvature < 2.0


def divergence_error(
    learner: Learner, settings: Settings, table: Table, costs: list[float]
) -> DivergenceError:
    """The error for a descent that diverged on these rows, with a step that is safe on them."""
    safe = (1 - settings.momentum) / (2 * _largest_curvature(table))
    theta = np.roll(learner.model(settings).powers()[0], 1)
    return DivergenceError(
        f"The descent diverged in epoch {len(costs)}: the step is too large for this data. "
        f'eta0={safe:.3g} with learning_rate="invscaling" works, and so does standardize=True.',
        DescentResult(theta, np.array(costs), len(costs), False, learner.rules(settings)[0].eta),
    )
