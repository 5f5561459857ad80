"""Frames with text and categories, against tools that take factors without one-hot columns."""

from functools import partial

import numpy as np
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

from benchmarks import peers, tables, workloads
from benchmarks.contests import group
from benchmarks.race import OURS, Contest, clock, peak_bytes
from fastgd import GDRegressor, SGDRegressor

ROUTES = "carrier", "origin", "dest"
GLUM_LEVELS = 5000  # beyond this, its dense matrix takes minutes


def frames(share):
    """Each table's label, X and y."""
    if tables.folder():
        yield "flights, 3 text columns", *tables.raw_flights(*ROUTES)
        yield "flights, with tailnum", *tables.raw_flights(*ROUTES, "tailnum")
    for panel in workloads.PANELS:
        yield str(panel.scaled(share)), *panel.scaled(share).make()


def split(X):
    """The names of the numeric columns, and of the factors."""
    numbers = list(X.select_dtypes("number"))
    return numbers, [name for name in X if name not in numbers]


def with_categories(X):
    """The frame as glum needs it."""
    return X.astype(dict.fromkeys(split(X)[1], "category"))


def fit_glum(X, y):
    """Exact least squares."""
    options = {"family": "normal", "alpha": 0, "drop_first": True}
    return peers.optional("glum").GeneralizedLinearRegressor(**options).fit(X, y)


def within_residuals(X, y):
    """Take the factors out of y and of the numbers, and regress what is left."""
    numbers, factors = split(X)
    codes = np.empty((len(X), len(factors)), np.uint32, order="F")
    for f, name in enumerate(factors):
        codes[:, f] = X[name].cat.codes if X[name].dtype == "category" else X[name].factorize()[0]
    columns = np.asfortranarray(np.column_stack([X[numbers].to_numpy(float), y]))
    left = peers.optional("within").solve_batch(codes, columns).demeaned
    products = left.T @ left
    return left @ np.append(-np.linalg.solve(products[:-1, :-1], products[:-1, -1]), 1.0)


def pyfixest_residuals(X, y):
    """The same by pyfixest, with its cheapest standard errors."""
    formula = "y ~ {} | {}".format(*map(" + ".join, split(X)))
    options = {"vcov": "iid", "fixef_rm": "none", "copy_data": False, "store_data": False}
    return peers.optional("pyfixest").feols(formula, X.assign(y=y), **options).resid()


def has_few_levels(X):
    """Whether glum is installed, and can take this table."""
    return peers.optional("glum") and X[split(X)[1]].nunique().sum() <= GLUM_LEVELS


@group("Least squares on frames with factors", mean=5, least=3, quick=True)
def factor_fits(share):
    """From the frame to the fit. glum is handed category types, whose making is not timed."""
    for label, X, y in frames(share):
        categories = with_categories(X)
        calls = {OURS: partial(GDRegressor().fit, X, y)}
        if has_few_levels(X):
            calls["glum"] = partial(fit_glum, categories, y)
        if peers.optional("within"):
            calls["within-py"] = partial(within_residuals, X, y)
        if peers.optional("pyfixest"):
            calls["pyfixest"] = partial(pyfixest_residuals, X, y)

        def loss(result, X=categories, y=y):
            return np.mean((result.predict(X) - y if hasattr(result, "predict") else result) ** 2)

        yield Contest(label, calls, loss)


@group("Predicting from frames with factors, against glum", least=5)
def factor_predictions(share):
    """Both are given the same frame, which has category types because glum needs them."""
    for label, X, y in frames(share):
        if has_few_levels(X):
            X = with_categories(X)
            models = {OURS: GDRegressor().fit(X, y), "glum": fit_glum(X, y)}
            calls = {name: partial(model.predict, X) for name, model in models.items()}
            yield Contest(label, calls, lambda fitted, y=y: np.mean((fitted - y) ** 2))


@group("SGDRegressor, one shuffled epoch on a frame of categories", least=5)
def factor_epochs(share):
    """Three epochs of the same rule. scikit-learn is handed one-hot CSR, which is not timed."""
    options = {"alpha": 1e-6, "eta0": 0.02, "max_iter": 3, "tol": None, "random_state": 0}
    for panel in workloads.PANELS:
        X, y = panel.scaled(share).make()
        encoder = make_column_transformer(
            (OneHotEncoder(), split(X)[1]), remainder="passthrough", sparse_threshold=1
        )
        one_hot = encoder.fit_transform(X)
        calls = {
            OURS: partial(SGDRegressor(standardize=False, **options).fit, X, y),
            "scikit-learn": partial(linear_model.SGDRegressor(**options).fit, one_hot, y),
        }

        def loss(model, X=X, one_hot=one_hot, y=y):
            rows = X if isinstance(model, SGDRegressor) else one_hot
            return np.mean((model.predict(rows) - y) ** 2)

        yield Contest(str(panel.scaled(share)), calls, loss, 0.1, ("scikit-learn",), epochs=3)


def best_time(call):
    """The least of three, after a first that may compile; and the result."""
    timed = [clock(call) for _ in range(4)][1:]
    return min(seconds for seconds, _ in timed), timed[0][1]


@group("Factors: robust losses, memory and growth")
def factor_costs(share):
    """Robust fits are to take at most 15 and 60 times the time of least squares."""
    if tables.folder():
        X, y = tables.raw_flights(*ROUTES, "tailnum")
        least = best_time(partial(GDRegressor().fit, X, y))[0]
        for name, model in {
            "Huber": GDRegressor("huber"),
            "The 5% quantile": GDRegressor("quantile", quantile=0.05),
        }.items():
            seconds = best_time(partial(model.fit, X, y))[0]
            yield (
                f"{name} on flights with tailnum: {model.stop_reason_} in {seconds:.2f} s, "
                f"{seconds / least:.0f} times the time of least squares."
            )
    for panel in workloads.PANELS:
        measured = []
        for part in panel.scaled(share / 10), panel.scaled(share):
            fit = partial(GDRegressor().fit, *part.make())
            measured.append((best_time(fit)[0], peak_bytes(fit)))
        (short, few), (long, many) = measured
        yield (
            f"{part}: {many / 1e6:.0f} MB beyond the frame. That is {many / few:.1f} times the "
            f"memory and {long / short:.1f} times the time of a tenth of its rows and large levels."
        )
