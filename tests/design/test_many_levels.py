"""Factors with too many levels for a matrix, in each way that they can be linked."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import mean_pinball_loss
from sklearn.preprocessing import OneHotEncoder

from fastgd import GDRegressor, SGDRegressor
from fastgd.data import coded_moments
from fastgd.solvers.optimum import recoding
from fastgd.solvers.optimum.preconditioners import level_blocks, linked
from tests.design.explicit import chunks
from tests.oracles import objective

M, WORKERS, FIRMS = 24_000, 6000, 1200


def near(rng, home, share):
    return np.clip(home + rng.integers(-2, 3, M) * (rng.random(M) < share), 0, FIRMS - 1)


LINKS = {
    "crossed": lambda rng, worker: {"firm": rng.integers(0, FIRMS, M)},
    "nested": lambda rng, worker: {"firm": worker // 5, "region": worker // 500},
    "chain": lambda rng, worker: {"firm": near(rng, worker // 5, 0.2)},
    "disconnected": lambda rng, worker: {"firm": worker // 50 * 10 + rng.integers(0, 10, M)},
    "mostly stayers": lambda rng, worker: {"firm": near(rng, worker // 5, 0.01)},
    "three": lambda rng, worker: {
        "firm": near(rng, worker // 5, 0.2),
        "job": rng.integers(0, 900, M),
        "year": rng.integers(0, 8, M),
    },
    "nested in a linked one": lambda rng, worker: {
        "firm": (firm := near(rng, worker // 5, 0.2)),
        "industry": firm % 7,
    },
}


def panel(rng, link):
    worker = rng.integers(0, WORKERS, M)
    codes = {"worker": worker} | LINKS[link](rng, worker)
    X = pd.DataFrame(codes).astype("category")
    effects = sum(rng.standard_normal(own.max() + 1)[own] for own in codes.values())
    X["x"] = rng.standard_normal(M) + effects
    return X, 2 * X["x"].to_numpy() + effects + rng.standard_normal(M)


def one_hot(X):
    dummies = OneHotEncoder().fit_transform(X.select_dtypes("category"))
    return sparse.hstack([dummies, X.select_dtypes("number")], format="csr")


def least_squares(X, y, weights=None, alpha=0.0):
    """Fitted values by sparse LU, with iterative refinement to remove its small shift."""
    weights = np.full(M, 1 / M) if weights is None else weights / weights.sum()
    A = sparse.hstack([one_hot(X), np.ones((M, 1))], format="csr")
    ridge = np.append(np.full(A.shape[1] - 1, alpha), 0.0)
    H = A.T @ sparse.diags_array(weights) @ A + sparse.diags_array(ridge)
    shifted = sparse.csc_array(H + sparse.diags_array(1e-10 * H.diagonal()))
    lu, theta = splu(shifted, "MMD_AT_PLUS_A", 0.0), np.zeros(A.shape[1])
    for _ in range(4):
        theta += lu.solve(A.T @ (weights * (y - A @ theta)) - ridge * theta)
    return A @ theta


@pytest.mark.parametrize("options", [{}, {"drop_first": True}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("link", LINKS)
def test_least_squares(rng, link, options):
    (X, y), weights = panel(rng, link), rng.uniform(0.1, 2, M)
    model = GDRegressor(**options).fit(X, y, weights)
    assert model.converged_
    assert model.n_iter_ <= 6
    assert_allclose(model.predict(X), least_squares(X, y, weights), atol=2e-4)


@pytest.mark.parametrize("alpha", [1e-12, 1e-5])
@pytest.mark.parametrize("link", LINKS)
def test_ridge(rng, link, alpha):
    X, y = panel(rng, link)
    model = GDRegressor(alpha=alpha).fit(X, y)
    assert model.converged_
    assert_allclose(model.predict(X), least_squares(X, y, alpha=alpha), atol=2e-4)


@pytest.mark.parametrize("link", LINKS)
def test_numbers_that_the_levels_explain(rng, link):
    X, y = panel(rng, link)
    of_firm, of_worker = (rng.normal(size=WORKERS)[X[f].cat.codes] for f in ("firm", "worker"))
    more = X.assign(size=of_firm, born=1970 + of_worker, twice=2 * X["x"], time=1.7e9 + X["x"] ** 2)
    model = GDRegressor().fit(more, y)
    assert model.converged_
    assert_allclose(
        model.predict(more), least_squares(X.assign(t=more["time"] - 1.7e9), y), atol=2e-4
    )


@pytest.mark.parametrize("link", ["crossed", "nested", "chain"])
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber", "epsilon": 1.0},
        {"loss": "quantile", "quantile": 0.2},
        {"loss": "squared_epsilon_insensitive", "epsilon": 0.2},
        {"loss": "quantile", "alpha": 1e-5},
        {"penalty": "l1", "alpha": 1e-4},
        {"loss": "huber", "epsilon": 1.0, "penalty": "elasticnet", "alpha": 1e-4},
    ],
    ids=str,
)
def test_other_objectives_converge(rng, link, options, monkeypatch):
    X, y = panel(rng, link)
    model = GDRegressor(**options).fit(X, y)
    assert model.converged_
    monkeypatch.setattr(recoding, "recode", lambda table: None)
    with warnings.catch_warnings(action="ignore"):
        other = GDRegressor(max_iter=200, **options).fit(one_hot(X), y)
    reached = objective(other, one_hot(X), y)
    other.coef_, other.intercept_ = model.coef_, model.intercept_
    assert objective(other, one_hot(X), y) <= reached * (1 + 2e-5)


@pytest.mark.parametrize("link", ["crossed", "chain", "three"])
def test_a_generator_is_enough(rng, link):
    X, y = panel(rng, link)
    model = GDRegressor().fit_stream(iter(chunks(5000, X, y)))
    assert_allclose(model.predict(X), least_squares(X, y), atol=2e-4)


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-7}, {"warm_start": True}], ids=str)
@pytest.mark.parametrize("drop", [None, "first"])
@pytest.mark.parametrize("link", ["chain", "three"])
def test_one_hot_csr_is_solved_on_its_factors(rng, link, drop, options):
    X, y = panel(rng, link)
    dummies = OneHotEncoder(drop=drop).fit_transform(X.select_dtypes("category"))
    rows = sparse.hstack([sparse.csr_array(X[["x"]].clip(lower=0)), dummies], format="csr")
    model = GDRegressor(**options).fit(rows, y).fit(rows, y)
    expected = GDRegressor(drop_first=bool(drop), **options).fit(
        X.assign(x=X["x"].clip(lower=0)), y
    )
    assert model.converged_
    assert model.n_iter_ <= 6
    assert_allclose(rows @ model.coef_ + model.intercept_, model.predict(rows), atol=1e-9)
    assert_allclose(
        model.predict(rows), expected.predict(X.assign(x=X["x"].clip(lower=0))), atol=2e-4
    )


def test_one_hot_csr_with_one_level_of_a_factor_in_use(rng):
    X, y = panel(rng, "chain")
    store = sparse.csr_array((np.ones(M), (np.arange(M), np.full(M, 7))), (M, 2100))
    rows = sparse.hstack([one_hot(X), store], format="csr")
    assert_allclose(GDRegressor().fit(rows, y).predict(rows), least_squares(X, y), atol=2e-4)


@pytest.mark.parametrize("link", ["chain", "crossed"])
def test_a_quantile_with_weights_over_six_decades_is_highs(rng, link, monkeypatch):
    monkeypatch.setattr(level_blocks, "_MAX_DENSE_LEVELS", 0)
    worker = rng.integers(0, 300, 900)
    firm = worker + rng.integers(0, 3, 900) if link == "chain" else rng.integers(0, 300, 900)
    X = pd.DataFrame({"worker": worker, "firm": firm}).astype("category").assign(x=rng.random(900))
    y, weights = rng.standard_normal(900), 10 ** rng.uniform(-3, 3, 900)
    model = GDRegressor("quantile", quantile=0.9).fit(X, y, weights)
    exact = QuantileRegressor(quantile=0.9, alpha=0).fit(one_hot(X), y, weights)
    reached, lowest = (
        mean_pinball_loss(y, fitted, sample_weight=weights, alpha=0.9)
        for fitted in (model.predict(X), exact.predict(one_hot(X)))
    )
    assert reached == pytest.approx(lowest, rel=2e-5)
    assert np.isnan(model.optimality_gap_)


def test_a_stream_with_too_many_pairs_takes_more_passes(rng, monkeypatch):
    monkeypatch.setattr(coded_moments, "_MAX_MERGED_PAIRS", 1000)
    X, y = panel(rng, "crossed")
    model = GDRegressor().fit_stream(chunks(5000, X, y))
    assert (model.converged_, model.n_iter_ > 10) == (True, True)
    assert_allclose(model.predict(X), least_squares(X, y), atol=1e-6)
    with pytest.raises(ValueError, match="several passes"):
        GDRegressor().fit_stream(iter(chunks(5000, X, y)))


def test_a_chain_too_wide_for_a_band_is_iterated_on(rng, monkeypatch):
    monkeypatch.setattr(linked, "_MAX_BAND", 0)
    X, y = panel(rng, "chain")
    assert_allclose(GDRegressor().fit(X, y).predict(X), least_squares(X, y), atol=2e-4)


def test_stochastic_steps_in_windows(rng):
    ids, x = rng.integers(0, 3000, 400_000), 1e9 + rng.standard_normal(400_000)
    y = rng.standard_normal(3000)[ids] + (x - 1e9) + rng.standard_normal(len(x))
    model = SGDRegressor(categorical_features=[0], random_state=0).fit(np.c_[ids, x], y)
    assert model.converged_
    assert np.mean((model.predict(np.c_[ids, x]) - y) ** 2) < 1.01
