"""A run of one of the three classic rules: its scaling, its rate, its back end and its result."""

from typing import NamedTuple

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.blas import serial_blas
from fastgd.kernels.steps.rule import Scaling
from fastgd.progress import Report
from fastgd.solvers import rates
from fastgd.solvers.classic import backends
from fastgd.solvers.classic.backends import Recipe
from fastgd.solvers.classic.epochs import Limits, Watch, drive
from fastgd.solvers.results import DescentResult, DivergenceError


class Request(NamedTuple):
    """The rule that the user asked for."""

    rate: float | None  # None draws one from the data
    summed: bool  # whether a batch's gradient is a sum, not a mean
    batch_size: int
    sequential: bool
    key: int | None  # of the first epoch's permutation, if rows are shuffled
    standardize: bool
    backend: str


def _route(table: Table, request: Request, max_iter: int) -> str:
    """The name of the back end, or of the way in which the tuned one runs."""
    route = request.backend
    if route == "numba" and request.batch_size == table.n_rows:
        if backends.prefers_moments(table, max_iter, request.sequential):
            return "moments"
        if not request.sequential:
            return "passes"
    if not isinstance(table, Table):
        raise ValueError('X is on a GPU, where only batch descent with backend="numba" runs.')
    return "steps" if route == "numba" else route


def _published(thetas: Floats, center: Floats) -> Floats:
    """The solvers' thetas with the intercept first, for uncentred columns."""
    w, intercept = thetas[..., :-1], thetas[..., -1:]
    if np.count_nonzero(center):
        intercept = intercept - w @ center[:, None]
    return np.concatenate([intercept, w], -1)


def descend(
    table: Table, theta: Floats, request: Request, limits: Limits, report: Report
) -> DescentResult:
    """Run from theta, which has its intercept last."""
    m, d, size = table.n_rows, table.width, request.batch_size
    route = _route(table, request, limits.max_iter)
    per_mean = m if request.summed else 1  # the sum rule is the mean rule at m times the rate

    moments: Moments | None = None

    def survey() -> Moments:
        nonlocal moments
        moments = moments or table.moments(diagonal=route != "moments" and d > rates.EXACT_WIDTH)
        return moments

    def safe_rate() -> float:
        return rates.stable_rate(table, survey(), scaling, size) / per_mean

    width = d if request.backend == "numba" else 0  # the references keep NumPy's own threads
    with (
        serial_blas(width, matrices=request.rate is None),
        np.errstate(over="ignore", invalid="ignore"),
    ):
        scaling = Scaling(np.zeros(d), np.ones(d))
        if request.standardize:
            scaling = rates.standardizing(survey())
            theta[d] += theta[:d] @ scaling.center
        rate, center = request.rate or safe_rate(), scaling.center
        options = request.sequential, request.key, request.standardize
        recipe = Recipe(rate * per_mean, size, *options, scaling)
        if route == "moments":
            epochs = backends.on_moments(table, survey(), recipe)
        elif route == "passes":
            epochs = backends.on_passes(table, recipe)
        elif route == "steps":
            epochs = backends.on_steps(table, recipe)
        else:
            epochs = backends.on_reference(table, recipe, route)
        # A rate that was drawn from the data cannot diverge.
        watch = Watch(table, center, theta, monotone=size == m) if request.rate else None
        run = drive(epochs, theta, limits, watch, report)
        path = None if run.path is None else _published(run.path, center)
        theta = _published(run.theta, center) if path is None else path[-1].copy()
        result = DescentResult(theta, run.costs, len(run.costs), run.converged, rate, path)
        if run.diverged:
            table.check_values()
            advice = "" if request.standardize else " If that is too slow, add standardize=True."
            raise DivergenceError(
                f"The descent diverged in epoch {result.n_iter}: learning_rate={rate:g} is too "
                f"large for this data. learning_rate={safe_rate():.3g} works.{advice}",
                result,
            )
    return result
