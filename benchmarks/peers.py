"""What fastgd is measured against. Optional peers are left out where they are not installed."""

import functools
import importlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from scipy import sparse
from scipy.sparse import linalg
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
logging.disable(logging.INFO)  # one peer turns it on for all, and others then log every call
_pool = ThreadPoolExecutor(THREADS)


@functools.cache
def optional(module: str) -> Any:
    """A module, or None."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


@numba.njit(nogil=True, fastmath=True)
def _total(values):
    total = values.dtype.type(0)
    for k in range(values.size):
        total += values[k]
    return total


def bare_read(arrays: list[Any], passes: int = 1, threads: int = THREADS) -> None:
    """The floor: add up every value, and nothing else."""
    shares = zip(*(np.array_split(array.ravel("K"), threads) for array in arrays), strict=True)
    list(_pool.map(lambda share: [_total(part) for _ in range(passes) for part in share], shares))


def jax_epochs(X: Any, y: Any, rate: float, epochs: int, size: int, shuffle: bool) -> Any:
    """A call that takes jitted epochs of batches. Placing the data is not timed."""
    jax = optional("jax")
    jax.config.update("jax_enable_x64", True)
    whole, rng = len(y) - len(y) % size, np.random.default_rng(0)

    def step(theta, batch):
        r = batch[0] @ theta[1] + theta[0] - batch[1]
        return (theta[0] - rate * r.mean(), theta[1] - rate * (r @ batch[0]) / len(r)), None

    @jax.jit
    def epoch(theta, X, y, order):
        if size == len(y):
            return step(theta, (X, y))[0]
        if order is None:
            batches = X[:whole].reshape(-1, size, X.shape[1]), y[:whole].reshape(-1, size)
            cut = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=size)
            theta = jax.lax.fori_loop(
                0,
                len(batches[1]),
                lambda k, t: step(t, (cut(X, k * size), cut(y, k * size)))[0],
                theta,
            )
            rest = X[whole:], y[whole:]
        else:
            batches = order[:whole].reshape(-1, size)
            theta = jax.lax.scan(lambda t, rows: step(t, (X[rows], y[rows])), theta, batches)[0]
            rest = X[order[whole:]], y[order[whole:]]
        return step(theta, rest)[0] if whole < len(y) else theta

    placed = jax.device_put((X, y))

    def run():
        theta = np.zeros(()), np.zeros(X.shape[1])
        for _ in range(epochs):
            theta = epoch(theta, *placed, rng.permutation(len(y)) if shuffle else None)
        return SimpleNamespace(theta=np.append(*map(np.asarray, theta)))

    return run


def fitted(coef: Any, intercept: Any) -> Any:
    """Coefficients, dressed as an estimator."""
    return SimpleNamespace(coef_=coef, intercept_=intercept)


def normal_equations(X: Any, y: Any) -> Any:
    """NumPy's quickest least squares: no copy, no centring and no checks."""
    ones, m = np.ones(len(X), X.dtype), len(X)
    mean, level = ones @ X / m, y.mean(axis=0)
    coef = np.linalg.solve(
        X.T @ X - m * np.outer(mean, mean), (y.T @ X).T - m * np.multiply.outer(mean, level)
    )
    return fitted(coef.T, level - mean @ coef)


def exact_solvers(X: Any, y: Any) -> dict[str, Any]:
    """The direct least-squares solvers."""
    calls = {
        "NumPy normal equations": lambda: normal_equations(X, y),
        "Ridge": lambda: linear_model.Ridge(0.0).fit(X, y),
    }
    if intelex := optional("sklearnex.linear_model"):
        calls["scikit-learn-intelex"] = lambda: intelex.LinearRegression().fit(X, y)
    if glum := optional("glum"):
        calls["glum"] = lambda: glum.GeneralizedLinearRegressor(alpha=0).fit(X, y)
    return calls


def jacobi_cg(X: Any, y: Any, l2: float, tol: float) -> Any:
    """Sparse ridge by SciPy's conjugate gradients, with a diagonal and implicit centring."""
    (m, d), mean = X.shape, np.asarray(X.mean(axis=0)).ravel()
    diagonal = np.bincount(X.indices, X.data**2, d) / m - mean**2 + l2

    def times(w):
        fitted_values = X @ w
        return X.T @ (fitted_values - fitted_values.mean()) / m + l2 * w

    hessian, slopes = linalg.LinearOperator((d, d), times, dtype=float), X.T @ (y - y.mean()) / m
    coef = linalg.cg(hessian, slopes, rtol=tol, M=sparse.diags(1 / diagonal))[0]
    return fitted(coef, y.mean() - mean @ coef)


def on_scaled(estimator: Any, X: Any, y: Any) -> Any:
    """Fit after a ``StandardScaler``, and return the model in X's own units."""
    scaler, model = make_pipeline(StandardScaler(with_mean=not sparse.issparse(X)), estimator).fit(
        X, y
    )
    coef = model.coef_ / scaler.scale_
    return fitted(coef, model.intercept_ - scaler.mean_ @ coef * scaler.with_mean)


def lasso_solvers(X: Any, y: Any, alpha: float, l1_ratio: float) -> dict[str, Any]:
    """Coordinate descent, at several tolerances so that the loosest that is accurate counts."""
    calls, shared = {}, {"alpha": alpha, "l1_ratio": l1_ratio}
    # On larger dense tables, solvers that sweep the rows are 30 to 200 times behind the others.
    sweeping = sparse.issparse(X) or X.size <= 10**7
    for tol in 1e-4, 1e-6:
        for precompute in [False] * sweeping + [True] * (not sparse.issparse(X)):
            model = linear_model.ElasticNet(
                **shared, tol=tol, precompute=precompute, max_iter=10**4
            )
            calls[f"ElasticNet{' precompute' * precompute} tol={tol:g}"] = model
    if sweeping and (skglm := optional("skglm")):
        for tol in [1e-4, 1e-6] if sparse.issparse(X) else [1e-2]:
            calls[f"skglm tol={tol:g}"] = skglm.ElasticNet(**shared, tol=tol)
    if (glum := optional("glum")) and X.shape[1] < 5000:  # it forms the whole Hessian
        calls["glum"] = glum.GeneralizedLinearRegressor(**shared)
    return {name: functools.partial(model.fit, X, y) for name, model in calls.items()}


def working_set_solvers(X: Any, y: Any, alpha: float, is_hard: bool) -> dict[str, Any]:
    """Lassos for many columns, each at tolerances on either side of what is accurate enough.

    Where the support nears the number of rows, a fit ``is_hard``. All but skglm then take many
    times as long, and are given one tolerance; and celer, which takes minutes on CSR, none.
    """
    models = {}
    for tol in [1e-5] if is_hard else [1e-4, 1e-5, 1e-6]:
        if not is_hard or sparse.issparse(X):
            models[f"Lasso tol={tol:g}"] = linear_model.Lasso(alpha, tol=tol, max_iter=10**4)
        if (celer := optional("celer")) and not (is_hard and sparse.issparse(X)):
            models[f"celer tol={tol:g}"] = celer.Lasso(alpha, tol=tol)
    for share in [1e-2, 1e-3, 1e-4, 1e-5] if (skglm := optional("skglm")) else []:
        models[f"skglm tol={share:g} alpha"] = skglm.Lasso(alpha, tol=share * alpha)
    return {name: functools.partial(model.fit, X, y) for name, model in models.items()}


def huber_solvers(X: Any, y: Any, epsilon: float) -> dict[str, Any]:
    """Huber fits. They need scaled columns to converge at all."""
    models = {
        "HuberRegressor": linear_model.HuberRegressor(epsilon=1.345, alpha=0.0, max_iter=1000)
    }
    if skglm := optional("skglm"):
        solver = skglm.solvers.AndersonCD(tol=1e-3)
        parts = skglm.datafits.Huber(epsilon), skglm.penalties.L1(0.0), solver
        models["skglm"] = skglm.GeneralizedLinearEstimator(*parts)
    return {name: functools.partial(on_scaled, model, X, y) for name, model in models.items()}


def quantile_solvers(X: Any, y: Any, quantile: float) -> dict[str, Any]:
    """Quantile fits. The linear program and IRLS are left out where they would take minutes."""
    calls = {}
    if len(y) <= 5000:
        calls["QuantileRegressor"] = lambda: linear_model.QuantileRegressor(
            quantile=quantile, alpha=0
        ).fit(X, y)
    if pyqreg := optional("pyqreg"):  # which is pyqreg2's module

        def interior_point(method, eps):
            model = pyqreg.QuantReg(y, np.c_[np.ones(len(y)), X])
            if method == "ipm":
                theta = model.fit_ipm(quantile, eps)
            else:
                theta = model.fit_preproc_ipm(quantile, np.random.default_rng(0), eps)
            return fitted(theta[1:], theta[0])

        # Its eps bounds the gap of the summed loss. This one is about fastgd's tolerance.
        for method in ["ipm"] * (X.size <= 3 * 10**7) + ["preprocessed"] * (len(y) >= 10**4):
            calls[f"pyqreg2 {method}"] = functools.partial(interior_point, method, 4e-6 * len(y))
    if (statsmodels := optional("statsmodels.api")) and X.shape[1] <= 100:

        def irls():
            theta = (
                statsmodels.QuantReg(y, np.c_[np.ones(len(y)), X]).fit(quantile, p_tol=1e-3).params
            )
            return fitted(theta[1:], theta[0])

        calls["statsmodels QuantReg"] = irls
    return calls


def objective(
    X: Any, y: Any, loss="squared_error", l1=0.0, l2=0.0, epsilon=0.1, quantile=0.5, weights=None
):
    """The function that scores a fitted model, in NumPy alone."""

    def score(model):
        coef, intercept = (
            (model.theta[1:], model.theta[0])
            if hasattr(model, "theta")
            else (model.coef_, model.intercept_)
        )
        coef = np.asarray(coef, float)
        r = np.asarray(X @ coef.T) + intercept - y
        beyond = np.maximum(abs(r) - epsilon, 0)
        each = {
            "squared_error": lambda: r**2 / 2,
            "huber": lambda: (r**2 - beyond**2) / 2,
            "quantile": lambda: np.maximum(-quantile * r, (1 - quantile) * r),
            "epsilon_insensitive": lambda: beyond,
            "squared_epsilon_insensitive": lambda: beyond**2,
        }[loss]()
        return np.average(each, weights=weights) + l1 * abs(coef).sum() + l2 * (coef**2).sum() / 2

    return score
