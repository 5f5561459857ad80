"""Batch, stochastic and mini-batch gradient descent, by the rules exactly as they are taught."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastgd import parameters
from fastgd.data.cells import check_finite
from fastgd.data.gpu import device
from fastgd.data.memory.containers import as_matrix, as_values
from fastgd.data.memory.features import Features
from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats
from fastgd.progress import progress_bar
from fastgd.solvers.classic.epochs import Limits, costs_at
from fastgd.solvers.classic.run import Request, descend
from fastgd.solvers.results import DescentResult

Rate = float | Literal["auto"]
Start = ArrayLike | Literal["random"] | None
Update = Literal["simultaneous", "sequential"]
Backend = Literal["numba", "literal", "python", "numpy"]
Seed = int | np.random.Generator | np.random.RandomState | None
F = TypeVar("F", bound=Callable[..., DescentResult])

_SECTIONS = """
    Parameters
    ----------
    X : array-like, data frame or CSR matrix of shape (m, d) or (m,)
        The rows, without a column of ones.
    y : array-like of shape (m,) or (m, 1)
        The targets.
    learning_rate : float or "auto", default="auto"
        The step size. "auto" draws one from the data that cannot diverge.
    max_iter : int, default=1000
        The most epochs to run. An epoch visits every row once.{own}
    tol : float, optional
        Stop once the cost changes between epochs by less than this share of its value.
    theta0 : array-like of shape (d + 1,) or "random", optional
        The start, intercept first: zeros by default, or standard normal draws.
    update : {{"simultaneous", "sequential"}}, default="simultaneous"
        Whether all of theta moves at once, or each entry in turn with the residuals refreshed.
    standardize : bool, default=False
        Descend on columns of zero mean and unit variance, which raw data nearly always needs.
        ``theta0`` and the results stay in the columns' own units.
    record_path : bool, default=False
        Keep theta after every epoch.
    backend : {{"numba", "literal", "python", "numpy"}}, default="numba"
        The tuned kernels, or a reference: the classroom loops compiled or interpreted, or NumPy.
    n_jobs : int or None, default=-1
        Threads: -1 for all that the process may use, None for one. It never changes the result.
    random_state : int, Generator or RandomState, optional
        The seed for shuffling and for a random start.
    verbose : bool, default=False
        Show a progress bar.

    Returns
    -------
    DescentResult
        theta, the history of the cost, and why the run ended.

    Raises
    ------
    DivergenceError
        If the learning rate is too large. The message gives one that works.
"""
_SHUFFLE = """
    shuffle : bool, default=False
        Visit the rows in a new random order in each epoch."""


def _documented(own: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        function.__doc__ = f"{(function.__doc__ or '').rstrip()}\n{_SECTIONS.format(own=own)}"
        return function

    return decorate


@_documented("""
    reduction : {"mean", "sum"}, default="mean"
        Whether the gradient is averaged over the rows or summed.""")
def batch_gradient_descent(
    X: Any,
    y: Any,
    learning_rate: Rate = "auto",
    max_iter: int = 1000,
    *,
    reduction: Literal["mean", "sum"] = "mean",
    tol: float | None = None,
    theta0: Start = None,
    update: Update = "simultaneous",
    standardize: bool = False,
    record_path: bool = False,
    backend: Backend = "numba",
    n_jobs: int | None = -1,
    random_state: Seed = None,
    verbose: bool = False,
) -> DescentResult:
    """Fit a linear model with one step an epoch, along the gradient of all the rows."""
    return _descend(**locals())


@_documented(_SHUFFLE)
def stochastic_gradient_descent(
    X: Any,
    y: Any,
    learning_rate: Rate = "auto",
    max_iter: int = 1000,
    *,
    shuffle: bool = False,
    tol: float | None = None,
    theta0: Start = None,
    update: Update = "simultaneous",
    standardize: bool = False,
    record_path: bool = False,
    backend: Backend = "numba",
    n_jobs: int | None = -1,
    random_state: Seed = None,
    verbose: bool = False,
) -> DescentResult:
    """Fit a linear model with one step for each row: the least-mean-squares rule."""
    return _descend(**locals(), batch_size=1)


@_documented(f"""
    batch_size : int, default=32
        Rows to a step. A short last batch is averaged over its own rows.{_SHUFFLE}""")
def minibatch_gradient_descent(
    X: Any,
    y: Any,
    learning_rate: Rate = "auto",
    max_iter: int = 1000,
    *,
    batch_size: int = 32,
    shuffle: bool = False,
    tol: float | None = None,
    theta0: Start = None,
    update: Update = "simultaneous",
    standardize: bool = False,
    record_path: bool = False,
    backend: Backend = "numba",
    n_jobs: int | None = -1,
    random_state: Seed = None,
    verbose: bool = False,
) -> DescentResult:
    """Fit a linear model with one step for each batch of rows, along their mean gradient."""
    return _descend(**locals())


def cost(X: Any, y: Any, theta: ArrayLike) -> Any:
    """Compute J, half the mean squared residual.

    Parameters
    ----------
    X : array-like, data frame or CSR matrix of shape (m, d) or (m,)
        The rows, without a column of ones.
    y : array-like of shape (m,) or (m, 1)
        The targets.
    theta : array-like of shape (d + 1,) or (k, d + 1)
        The intercept and coefficients, or a stack of them.

    Returns
    -------
    float or ndarray of shape (k,)
        The cost, or one for each theta in a stack. A stack takes one pass over the rows.
    """
    table = _read(X, y, -1)
    thetas, stacked = _as_thetas(theta, "theta", table.width)
    costs = costs_at(table, np.zeros(table.width), thetas)
    return costs if stacked else float(costs[0])


def predict(X: Any, theta: ArrayLike) -> Floats:
    """Compute the hypothesis theta . (1, x) for each row.

    Parameters
    ----------
    X : array-like, data frame or CSR matrix of shape (m, d) or (m,)
        The rows, without a column of ones.
    theta : array-like of shape (d + 1,) or (k, d + 1)
        The intercept and coefficients, or a stack of them.

    Returns
    -------
    ndarray of shape (m,) or (m, k)
        The predictions, with a column for each theta in a stack.
    """
    if device.is_on_device(X):
        X = X[:, None] if X.ndim == 1 else X
        thetas, stacked = _as_thetas(theta, "theta", X.shape[1])
        predictions = device.predict(X, None, np.zeros(X.shape[1]), thetas)
    else:
        features = Features(as_matrix(X, -1, allow_flat=True), None, -1)
        thetas, stacked = _as_thetas(theta, "theta", features.width)
        predictions = features.predict(np.zeros(features.width), thetas)
    return predictions if stacked else predictions[:, 0]


def _read(X: Any, y: Any, n_jobs: int | None) -> Table:
    table: Any
    if device.is_on_device(X):
        table = device.DeviceTable.read(X, y, allow_flat=True)
    else:
        table = Table.read(X, y, None, n_jobs, allow_flat=True).require_rows()
    if table.n_targets != 1:
        raise ValueError(
            f"y must be one column, but has {table.n_targets}. GDRegressor fits several."
        )
    return table


def _as_thetas(theta: Any, name: str, d: int) -> tuple[Floats, bool]:
    """Rows with the intercept last, as the solvers hold it, and whether a stack was given."""
    values = as_values(theta, name).astype(np.float64)
    if values.shape == (d + 1, 1):
        values = values[:, 0]
    if values.ndim not in (1, 2) or values.shape[-1] != d + 1 or values.size == 0:
        raise ValueError(
            f"{name} has the shape {values.shape}, but X needs {d + 1} values: the intercept, then "
            "one for each column. X takes no column of ones."
        )
    check_finite(values, name)
    rows = np.atleast_2d(values)
    return np.concatenate([rows[:, 1:], rows[:, :1]], axis=1), values.ndim == 2


def _start(theta0: Start, d: int, generator: Any) -> Floats:
    if isinstance(theta0, str):
        parameters.check_choice("theta0", theta0, ["random"])
        theta0 = generator.standard_normal(d + 1)
    starts = np.zeros((1, d + 1)) if theta0 is None else _as_thetas(theta0, "theta0", d)[0]
    if len(starts) > 1:
        raise ValueError(f"theta0 must be one vector, but is a stack of {len(starts)}.")
    return starts[0]


def _descend(
    X: Any,
    y: Any,
    learning_rate: Rate,
    max_iter: int,
    tol: float | None,
    theta0: Start,
    update: Update,
    standardize: bool,
    record_path: bool,
    backend: Backend,
    n_jobs: int | None,
    random_state: Seed,
    verbose: bool,
    reduction: str = "mean",
    batch_size: int = 2**62,
    shuffle: bool = False,
) -> DescentResult:
    parameters.check_number("learning_rate", learning_rate, "(0, inf)", also=["auto"])
    parameters.check_integer("max_iter", max_iter, 1)
    parameters.check_integer("batch_size", batch_size, 1)
    parameters.check_number("tol", tol, "[0, inf)", also=[None])
    parameters.check_choice("reduction", reduction, ["mean", "sum"])
    parameters.check_choice("update", update, ["simultaneous", "sequential"])
    parameters.check_choice("backend", backend, ["numba", "literal", "python", "numpy"])
    parameters.check_flag("shuffle", shuffle)
    parameters.check_flag("standardize", standardize)
    parameters.check_flag("record_path", record_path)
    parameters.check_n_jobs(n_jobs)
    parameters.check_seed(random_state)
    table = _read(X, y, n_jobs)
    size = int(min(batch_size, table.n_rows))
    shuffle, drawn = shuffle and size < table.n_rows, isinstance(theta0, str)
    generator: Any = parameters.as_generator(random_state) if shuffle or drawn else None
    theta = _start(theta0, table.width, generator)
    request = Request(
        rate=None if learning_rate == "auto" else float(learning_rate),
        summed=reduction == "sum",
        batch_size=size,
        sequential=update == "sequential",
        key=parameters.draw_key(generator) if shuffle else None,
        standardize=bool(standardize),
        backend=backend,
    )
    with progress_bar(verbose, max_iter) as report:
        return descend(table, theta, request, Limits(int(max_iter), tol, record_path), report)
