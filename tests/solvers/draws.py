"""Seeded problems for the differential test: well-conditioned ones, in disguise.

``python -m tests.solvers.draws FIRST LAST`` runs a range of seeds, and prints what went wrong.
With ``large`` after those, they take the routes of large tables.
"""

import itertools
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from fastgd import GDRegressor
from fastgd.solvers.losses import LOSSES
from fastgd.solvers.optimum import sketch_sizes, strategy
from tests.gpu import stand_in
from tests.oracles import derivative_range, has_kink, penalties
from tests.solvers.exact import LONG, Case, optimum

SHAPES = [(12, 3), (40, 2), (60, 25), (200, 6), (700, 4), (2500, 8), (20, 45), (25, 270)]
CONTAINERS = ["array", "Fortran", "pandas", "Polars", "CSR", "stream", "Dask", "GPU", "one pass"]
# Large tables take the next three routes. The last two lack a last resort, as the largest do.
ROUTES = ["as chosen", "sample", "diagonal", "smoothing", "no interior point", "no matrix"]
# What only tables with thousands of terms or rows would take.
LARGE_ROUTES = ["sketches", "rounded rows", "sparse sets", "frequent block", "row reduction"]
FILL = 9.96921e36  # what NetCDF writes for a missing value


class Draw(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    noise: float
    parameters: dict
    container: str
    route: str
    disguises: list

    @property
    def is_limited(self):
        """Whether the fit lacks something that it may need, so that a warning is to be expected."""
        return self.route.startswith("no ") or self.container == "one pass"


def disguise(rng, name, X, y, noise):
    """Other columns, whose signal goes into y."""
    m, d = X.shape
    hidden = rng.standard_normal(m)
    if name == "shifts":
        return X + X.std(axis=0) * 10 ** rng.uniform(0, 7, d) * (rng.random(d) < 0.5), y
    if name == "scales":
        return X * 10 ** rng.uniform(-6, 6, d), y
    if name == "twins":
        column = X[:, rng.integers(d)]
        twin = column + column.std() * 10 ** rng.uniform(-8, -2) * hidden
        return np.c_[X, twin], y + noise * hidden * rng.choice([0, 1, 5])
    if name == "copies":
        return np.c_[X, X[:, 0], X[:, 0] + X[:, -1]], y
    if name == "powers":
        year = rng.integers(2010, 2025, m) * 1.0
        powers = year[:, None] ** np.arange(1, rng.integers(2, 5) + 1)
        return np.c_[X, powers], y + noise * ((year - 2017) / 4.3) ** powers.shape[1]
    if name == "rare dummies":
        rows = rng.integers(0, m, (rng.integers(1, 4), 2))
        dummies = (np.arange(m)[:, None, None] == rows).any(axis=1)
        return np.c_[X, dummies], y + 10 * noise * dummies[:, 0]
    assert name == "levels"
    codes = rng.integers(0, min(m // 3, rng.choice([3, 20, 300])), m)
    return np.c_[X, np.eye(codes.max() + 1)[codes]], y + noise * hidden[codes]


def draw(seed):
    rng = np.random.default_rng(seed)
    m, d = SHAPES[rng.choice(len(SHAPES), p=[0.15, 0.15, 0.12, 0.22, 0.18, 0.07, 0.07, 0.04])]
    X = rng.standard_normal((m, d)) + rng.choice([0, 0.7]) * rng.standard_normal((m, 1))
    noise = 10 ** rng.uniform(-2, 0.5)
    y = (
        3
        + X[:, :5] @ rng.standard_normal(min(d, 5))
        + noise * rng.standard_t(rng.choice([2, 30]), m)
    )
    loss = str(rng.choice(list(LOSSES)))
    names = ["levels", "rare dummies", "twins", "copies", "shifts", "scales", "powers"]
    disguises = [name for name in names if rng.random() < 0.22]
    for name in disguises:
        X, y = disguise(rng, name, X, y, noise)

    parameters = {"loss": loss, "fit_intercept": rng.random() < 0.85}
    if rng.random() < 0.12 and not {"shifts", "powers"} & set(disguises):
        disguises.append("float32")
        X = X.astype(np.float32)
    elif rng.random() < 0.15 and X.shape[1] <= 4 and not {"twins", "copies"} & set(disguises):
        parameters["degree"] = int(rng.integers(2, 4))
    units = 10 ** rng.uniform(-4, 6) if rng.random() < 0.2 else 1.0
    y, noise = units * (y + 1e5 * (rng.random() < 0.1)), units * noise
    is_robust = derivative_range(loss, 1.0) < np.inf and m > 20 * X.shape[1]
    if is_robust and rng.random() < 0.2 and "rare dummies" not in disguises:
        disguises.append("fill values")
        y[rng.integers(0, m, 1 + m // 100)] = rng.choice([FILL, -1e12 * units])
    if rng.random() < 0.5:
        parameters["penalty"] = str(rng.choice(["l1", "l2", "elasticnet"]))
        parameters["alpha"] = 10 ** rng.uniform(-7, 0)
    quantiles = [0.5, 0.1, 0.9] if "fill values" in disguises else [0.5, 0.9, 0.05, 0.001, 0.9999]
    quantile = float(rng.choice(quantiles))
    parameters["quantile"] = quantile if parameters["loss"] == "quantile" else 0.5
    if rng.random() < 0.5:
        parameters["epsilon"] = noise * 10 ** rng.uniform(-2, 0.5)
    weights = [None, None, rng.integers(0, 4, m) + (np.arange(m) < 2), rng.lognormal(0, 3, m)]
    weights = weights[rng.integers(3 if "fill values" in disguises else 4)]
    container = str(rng.choice(CONTAINERS, p=[0.24, 0.06, 0.06, 0.04, 0.25, 0.15, 0.02, 0.08, 0.1]))
    if container == "one pass" and loss != "squared_error":
        container = "stream"
    route = str(rng.choice(ROUTES, p=[0.55, 0.1, 0.1, 0.15, 0.05, 0.05]))
    return Draw(X, y, weights, noise, parameters, container, route, disguises)


def large_draw(seed):
    """The same problems, changed as little as lets them take one of the ``LARGE_ROUTES``."""
    problem, route = draw(seed), LARGE_ROUTES[seed % len(LARGE_ROUTES)]
    changes, alpha = {}, problem.parameters.get("alpha", 1e-3)
    if route == "rounded rows":
        changes = {"loss": "squared_error", "quantile": 0.5, "penalty": "l2", "alpha": alpha}
    if route == "sparse sets":
        penalty = "l1" if seed % 3 else "elasticnet"
        changes = {"loss": "squared_error", "quantile": 0.5, "penalty": penalty, "alpha": alpha}
    if route == "row reduction" and not has_kink(problem.parameters["loss"]):
        changes = {"loss": "quantile"}
    if "fill values" in problem.disguises and changes.get("loss") == "squared_error":
        changes = {}
    container = "stream" if problem.container == "one pass" else problem.container
    container = "CSR" if route in ("sparse sets", "frequent block") else container
    parameters = problem.parameters | changes
    return problem._replace(route=route, container=container, parameters=parameters)


def on_large_route(plan, route, source, objective):
    table = source.in_memory
    descent = strategy.Strategy("diagonal", 50, is_short=plan.is_short)
    if route in ("sketches", "frequent block"):
        return descent
    if route == "rounded rows" and table is not None and objective.is_quadratic:
        return descent._replace(start="rounded rows") if table.n_rows < 1000 else plan
    if route == "sparse sets" and objective.loss.is_quadratic and table.sparse_pattern():
        return descent._replace(has_sparse_sets=True)
    return plan


def force_large_route(patch, route):
    def set_to(name, value):
        patch.setattr(f"fastgd.solvers.optimum.{name}", value)

    def sketches(source, n_rows):
        sizes = 1 + min(source.width, n_rows) // 2, 3 * source.width, n_rows
        return [sketch_sizes.Sketch(size, 15) for size in sizes]

    if route == "sketches":
        set_to("sketch_sizes.growing", sketches)
        set_to("rungs._PROOF_PASSES", 0)
        set_to("ladder.MAX_MOMENT_WIDTH", 0)
    if route == "frequent block":
        set_to("ladder.is_mostly_empty", lambda source: True)
        set_to("preconditioners.split.is_mostly_empty", lambda source: True)
        set_to("preconditioners.split._SPLIT_WIDTH", 0)
        set_to("preconditioners.split.is_worth_a_block", lambda terms, hessian: True)
    if route == "row reduction":
        set_to("methods.row_reduction._CURVED_ROWS", 4)
        set_to("target_fit._LEAST_REDUCTION", 2)


def force_route(patch, route):
    choose = strategy.choose

    def chosen(source, *arguments):
        plan, rows = choose(source, *arguments), source.resident
        if route == "sample" and rows is not None and rows.n_rows >= 12 * source.width:
            return plan._replace(start="sample", sample_rows=rows.n_rows // 3, sample_passes=20)
        if route == "diagonal" and source.repeatable:
            return plan._replace(start="diagonal", moment_passes=20)
        if route == "no matrix" and source.repeatable:
            return plan._replace(start="diagonal", moment_passes=np.inf)
        return on_large_route(plan, route, source, arguments[0])

    patch.setattr(strategy, "choose", chosen)
    force_large_route(patch, route)
    if route in ("smoothing", "no interior point"):
        patch.setattr("fastgd.solvers.optimum.target_fit._FEW_ROWS", 0)
    if route == "no interior point":
        patch.setattr("fastgd.solvers.optimum.ladder.Ladder.has_interior_point", False)
    if route in ("diagonal", "no matrix"):
        patch.setattr("fastgd.solvers.optimum.preconditioners.split._SPLIT_WIDTH", 0)
    if route == "no matrix":
        patch.setattr("fastgd.solvers.optimum.ladder.MAX_MOMENT_WIDTH", 0)


def fit(problem):
    X, y, weights, _, parameters, container, route, _ = problem
    model = GDRegressor(**parameters, n_jobs=1)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        force_route(patch, route)
        if container in ("stream", "one pass"):
            parts = [X, y] if weights is None else [X, y, weights]
            chunks = list(zip(*(np.array_split(part, 3) for part in parts), strict=True))
            model.fit_stream(chunks if container == "stream" else iter(chunks))
        elif container == "Dask":
            import dask
            import dask.array as da

            with dask.config.set(scheduler="synchronous"):
                model.fit(da.from_array(X, (1 + len(X) // 2, -1)), y, weights)
        elif container == "GPU":
            model.fit(stand_in.install(patch).asarray(X), y, weights)
        else:
            forms = {"Fortran": np.asfortranarray, "pandas": pd.DataFrame, "CSR": sparse.csr_array}
            forms |= {"Polars": lambda X: pl.DataFrame(X, orient="row"), "array": np.asarray}
            model.fit(forms[container](X), y, weights)
    expected = [] if model.converged_ else ["ConvergenceWarning"]
    assert [warning.category.__name__ for warning in caught] == expected, caught[0].message
    return model


def terms_of(model, X):
    """The terms that the model predicts from, in extended precision."""
    z, basis = X.astype(LONG), model._model.basis
    if basis is None:
        return z
    z = (z - basis.shift) * basis.scale
    products = itertools.chain.from_iterable(
        itertools.combinations_with_replacement(range(z.shape[1]), size)
        for size in range(1, basis.degree + 1)
    )
    return np.transpose([z[:, factors].prod(axis=1) for factors in products])


def faults(problem, model):
    """What is wrong with a fit, by the documented meaning of its attributes."""
    X, y, weights, noise, *_ = problem
    shares = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    terms, center, theta = terms_of(model, X), model._model.center, model._model.thetas[0]
    # A target far beyond the fit can be moved closer without moving the optimum.
    is_fill = np.abs(y - np.median(y)) > 1e9 * noise
    y = np.where(is_fill, np.median(y) + np.sign(y) * 1e3 * np.std(y[~is_fill]), y)
    settings = model.loss, model.epsilon_, model.quantile, *penalties(model), model.fit_intercept
    case = Case(terms, y, shares, *settings)
    best = optimum(case, noise)
    if best is None or np.any(
        (np.abs(best[0]) < 0.1 * np.abs(y - np.median(y)))[is_fill & (shares > 0)]
    ):
        return ["no independent answer"]

    residuals = (terms - center) @ theta[:-1] + (theta[-1] - y.astype(LONG))
    value = case.value(residuals, theta[:-1].astype(LONG))
    is_linear = has_kink(model.loss)
    tol = 2e-5 if is_linear else 1e-9

    def loss_of(size):
        return 2 * size if is_linear else 2 * size**2

    # The rounding of predictions, and what it does to a measured value.
    parts = np.sqrt(shares @ terms**2) @ np.abs(theta[:-1]) + abs(theta[-1])
    rounding = 2.2e-16 * float(parts)
    slope = 1.0 if is_linear else 2 * np.sqrt(float(value))
    spread = np.sqrt(np.cov(y, aweights=shares, bias=True))
    perfect = loss_of(min(16 * rounding, 1e-6 * spread + 1e-14 * abs(np.median(y))))
    if problem.container == "one pass":
        perfect = loss_of(1e-6 * spread)
    # Which of two copies a fit uses moves it by their rounding.
    theirs = 2.2e-16 * float(np.sqrt(shares @ terms**2) @ np.abs(best[2]))
    moved = rounding + theirs if "copies" in problem.disguises else 1e-2 * rounding
    moved += 1e-16 * np.abs(y).max()  # the independent residuals are rounded to float64
    unsure = moved * slope + 1e-12 * value + loss_of(1e-15 * np.abs(y).max())  # of this check
    excess = float(value - best[1] - unsure)

    scale = value
    if is_fill.any():  # the median size is rounded up to a power of two, and sampled
        typical = 3 * np.quantile(np.abs(residuals), 0.5, weights=shares, method="inverted_cdf")
        slope_range = derivative_range(model.loss, model.epsilon_)
        scale = 4 * typical * min(np.inf if is_linear else typical, slope_range)
        scale += case.value(0 * y, theta[:-1])

    found = []
    if not model.converged_:
        # The independent solver has succeeded only if float64 can hold its answer.
        w = best[2].astype(float)
        moved = (terms - center) @ (w - best[2])
        can_be_held = case.value(best[0] + moved, w) - best[1] <= tol * best[1] + perfect
        found.append("warned" if can_be_held else "warned, and float64 cannot hold the answer")
    if model.converged_ and excess > tol * scale + perfect:
        is_proved = not np.isnan(model.optimality_gap_)
        found.append("false convergence" if is_proved else "false estimate")
    if excess > model.optimality_gap_:
        found.append("gap too small")
    reported = model.loss_history_[-1]
    is_measured = abs(reported - value) <= 2e-9 * value + 2 * rounding * slope + loss_of(
        2 * rounding
    )
    if not (is_measured or is_fill.any() or problem.container == "one pass"):
        found.append("wrong loss")
    if best[1] - value > tol * scale + perfect + unsure:
        found.append("independent answer is worse")
    return found


if __name__ == "__main__":
    counts = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        problem = large_draw(seed) if "large" in sys.argv else draw(seed)
        try:
            model = fit(problem)
            found = faults(problem, model)
            outcome = f"{model.stop_reason_} {model.n_iter_}"
        except Exception as error:
            found, outcome = ["raised"], repr(error)
        group = "limited" if problem.is_limited else "ordinary"
        counts.update((group, name) for name in ["draws", *found])
        if any("independent" not in name for name in found):
            print(seed, group, found, outcome, problem.X.shape, *problem[4:], flush=True)
    for (group, name), count in sorted(counts.items()):
        print(f"{group:<10}{name:<30}{count}")
