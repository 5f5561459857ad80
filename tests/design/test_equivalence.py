"""A raw table is the same model as its explicit dummies and imputed numbers."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from fastgd import GDRegressor, SGDRegressor, scan
from fastgd.solvers.losses import LOSSES
from tests.design.explicit import CONTAINERS, chunks, explicit
from tests.oracles import objective

PENALTIES = {
    "none": {},
    "ridge": {"alpha": 0.01},
    "lasso": {"penalty": "l1", "alpha": 0.003},
    "net": {"penalty": "elasticnet", "alpha": 0.01},
}
SHAPES = [
    {},
    {"drop_first": True},
    {"fit_intercept": False},
    {"degree": 2},
    {"degree": 2, "drop_first": True},
    {"fit_intercept": False, "drop_first": True},
]


def terms_for(X, weights, options):
    return explicit(X, weights, options.get("drop_first", False), options.get("degree", 1))


def plain(options):
    return {name: options[name] for name in options if name not in ("drop_first", "degree")}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_ridges_coefficients(trips, container):
    X, y, weights = trips
    expected = Ridge(0.01 * weights.sum()).fit(explicit(X, weights), y, weights)
    model = GDRegressor(alpha=0.01, missing="impute").fit(container(X), y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)
    assert_allclose(model.predict(container(X)), expected.predict(explicit(X, weights)))
    assert_allclose(model.predict(X[::7]), expected.predict(explicit(X, weights))[::7])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_objective_reaches_the_optimum_of_dummies(trips, loss, penalty, shape):
    X, y, weights = trips
    options = {"loss": loss, "epsilon": 0.5, **penalty, **shape}
    terms = terms_for(X, weights, options)
    expected = GDRegressor(**plain(options)).fit(terms, y, weights)
    model = GDRegressor(missing="impute", **options).fit(X, y, weights)
    assert model.converged_
    assert_allclose(model.predict(X), terms @ model.coef_ + model.intercept_, atol=1e-7)
    lowest = objective(expected, terms, y, weights)
    expected.coef_, expected.intercept_ = model.coef_, model.intercept_
    rtol = 5e-5 if LOSSES[loss]().has_kink else 2e-9
    assert objective(expected, terms, y, weights) == pytest.approx(lowest, rel=rtol)


def by_partial_fit(model, parts):
    for chunk in parts:
        model = pickle.loads(pickle.dumps(model.partial_fit(*chunk)))
    return model


def by_dask(model, parts):
    frames = [X.assign(y=y, w=w, driver=X["driver"].astype("str")) for X, y, w in parts]
    frame = dd.from_map(lambda part: part, frames, meta=frames[0][:0])
    return model.fit(frame.drop(columns=["y", "w"]), frame["y"], sample_weight=frame["w"])


ROUTES = {
    "list": lambda model, parts: model.fit_stream(parts),
    "generator": lambda model, parts: model.fit_stream(iter(parts)),
    "partial_fit": by_partial_fit,
    "dask": by_dask,
}


def sorted_chunks(trips, size):
    """Levels and gaps arrive late, the first level last of all, in chunks with own dictionaries."""
    X, y, weights = trips
    order = X.reset_index().sort_values(["city", "wait"], ascending=False)["index"].to_numpy()
    return [
        (X.assign(driver=X["driver"].cat.remove_unused_categories()), y, w)
        for X, y, w in chunks(size, X.iloc[order], y[order], weights[order])
    ]


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
@pytest.mark.parametrize("penalty", PENALTIES.values(), ids=PENALTIES)
def test_every_chunking_gives_the_same_fit(trips, route, shape, penalty):
    whole = GDRegressor(missing="impute", **shape, **penalty).fit(*trips)
    model = route(GDRegressor(**whole.get_params()), sorted_chunks(trips, 45))
    assert model.converged_
    assert list(model.term_names_) == list(whole.term_names_)
    if penalty.get("penalty") != "l1":  # whose coefficients are not unique
        assert model.n_iter_ == 1
        assert_allclose(model.coef_, whole.coef_, atol=1e-8)
    assert_allclose(model.predict(trips[0]), whole.predict(trips[0]))


@pytest.mark.parametrize("route", ["list", "dask"])
@pytest.mark.parametrize(
    "options", [{"loss": "huber"}, {"loss": "quantile"}, {"degree": 3}], ids=str
)
def test_fits_of_several_passes_on_chunks(trips, route, options):
    whole = GDRegressor(missing="impute", **options).fit(*trips)
    model = ROUTES[route](GDRegressor(**whole.get_params()), sorted_chunks(trips, 400))
    assert model.converged_
    assert model.loss_history_[-1] == pytest.approx(whole.loss_history_[-1], rel=1e-4)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_polynomials_beside_factors_on_chunks_without_their_gaps(trips, route):
    X, y, weights = trips
    kept = X["wait"].notna().to_numpy()
    terms = explicit(X[kept], degree=2)
    expected = GDRegressor().fit(terms, y[kept], weights[kept]).predict(terms)
    model = route(GDRegressor(missing="drop", degree=2), sorted_chunks(trips, 30))
    assert (model.n_samples_seen_, model.n_dropped_) == (kept.sum(), (~kept).sum())
    assert_allclose(model.predict(X)[kept], expected)
    assert np.isnan(model.predict(X)[~kept]).all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "huber"}, {"alpha": 0.01}, {"batch_size": 16, "momentum": 0.5}],
    ids=str,
)
def test_stochastic_steps_are_those_on_dummies(trips, shape, options):
    X, y, weights = trips
    options = {"max_iter": 30, "tol": None, "random_state": 0, **options, **shape}
    model = SGDRegressor(missing="impute", **options).fit(X, y, sample_weight=weights)
    terms = terms_for(X, weights, options)
    assert_allclose(model.predict(X), terms @ model.coef_ + model.intercept_, atol=1e-7)
    if "degree" in shape:  # whose steps are on standardised powers
        expected = GDRegressor(missing="impute", **shape).fit(X, y, weights)
        assert model.score(X, y) > expected.score(X, y) - 0.1
    else:
        expected = SGDRegressor(**plain(options)).fit(terms, y, sample_weight=weights)
        assert_allclose(model.predict(X), expected.predict(terms), atol=0.02)


@pytest.mark.parametrize("route", ROUTES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stochastic_fits_discover_levels_as_they_go(trips, route, shape):
    X, y, weights = trips
    X = X.assign(wait=(X["wait"] + 1e3 * ("fit_intercept" not in shape)).mask(X.index < 30))
    many = [np.tile(values, 8) for values in (y, weights)]
    parts = chunks(25 if route != "dask" else 2000, pd.concat([X] * 8, ignore_index=True), *many)
    best = GDRegressor(missing="impute", **shape).fit(X, y, weights)
    model = SGDRegressor(missing="impute", max_iter=1, tol=None, random_state=0, **shape)
    model = ROUTES[route](model, parts)
    assert list(model.term_names_) == list(best.term_names_)
    assert model.score(X, y, weights) > best.score(X, y, weights) - 0.03


def test_a_stochastic_fit_whose_reference_arrives_late(rng):
    X = pd.DataFrame({"f": np.repeat(["b", "a"], 1000), "x": rng.standard_normal(2000)})
    y = X["x"] + 4 * (X["f"] == "b") + 0.3 * rng.standard_normal(2000)
    model = by_partial_fit(SGDRegressor(drop_first=True, random_state=0), chunks(100, X, y))
    assert model.score(X, y) > 0.95


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
def test_several_targets(trips, estimator):
    X, y, _ = trips
    both = estimator(missing="impute", random_state=0).fit(X, np.c_[y, y**2])
    for k, target in enumerate([y, y**2]):
        alone = GDRegressor(missing="impute").fit(X, target)
        error = np.mean((both.predict(X)[:, k] - target) ** 2)
        assert error <= 1.01 * np.mean((alone.predict(X) - target) ** 2)


@pytest.mark.parametrize("dtype", [float, object, np.float32])
@pytest.mark.parametrize("step", [1, 0.5, 2.0**40])
def test_codes_in_arrays(rng, dtype, step):
    ids, x = rng.integers(-3, 4, 300), rng.integers(0, 9, (300, 2))
    X = np.c_[x[:, 0], ids * step, x[:, 1]].astype(dtype)
    y = x @ [1, 2] + ids**2
    for rows in X, X.tolist(), da.from_array(X, (70, -1)):
        model = GDRegressor(categorical_features=[1], drop_first=True).fit(rows, y)
        assert_allclose(model.coef_, [1, -5, -8, -9, -8, -5, 0, 2], atol=1e-9)
        assert_allclose(model.predict(X[:5]), y[:5], atol=1e-9)
    assert model.categories_[1].tolist() == (np.arange(-3, 4) * step).tolist()


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
def test_factors_alone(trips, estimator):
    X, y = trips[0][["city"]], trips[1]
    means = pd.Series(y).groupby(X["city"], dropna=False).transform("mean")
    model = estimator(degree=2, random_state=0).fit(X, y)
    share = 1e-18 if estimator is GDRegressor else 0.01
    assert np.mean((model.predict(X) - means) ** 2) < share * np.mean((y - means) ** 2)


def test_a_scan_is_fitted_scored_and_predicted(trips, tmp_path):
    X, y, _ = trips
    y = np.where(np.arange(len(y)) % 10, y, np.nan)
    for k, (rows, targets) in enumerate(chunks(500, X, y)):
        rows.assign(y=targets).to_parquet(tmp_path / f"{k}.parquet")
    whole = GDRegressor(missing="impute").fit(X, y)
    model = GDRegressor(missing="impute").fit_stream(iter(scan(tmp_path, "y")))
    assert model.n_dropped_ == whole.n_dropped_ == 150
    assert model.score(iter(scan(tmp_path, "y"))) == pytest.approx(whole.score(X, y))
    for rows in scan(tmp_path, None, list(X)), scan(tmp_path, "y"):
        assert_allclose(np.concatenate(list(model.predict_stream(rows))), whole.predict(X))
