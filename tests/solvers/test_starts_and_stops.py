"""Fits that begin from an earlier one, or end before they have converged."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastgd import GDRegressor
from fastgd.solvers.losses import LOSSES
from tests.oracles import correlated, objective, scattered


@pytest.mark.parametrize("penalty", [None, "l1", "l2"])
def test_a_warm_start_sees_that_a_constant_column_has_begun_to_vary(base, penalty):
    (X, y), model = base, GDRegressor(penalty=penalty, alpha=1e-3, warm_start=True)
    assert_allclose(model.fit(X * [1, 1, 0], y).fit(X, y).coef_, [1, 2, 3], atol=0.02)


def test_the_gap_covers_an_optimum_that_follows_the_outliers(rng):
    X = 1.0 * (np.arange(2000) % 10 == 0)[:, None]
    y = rng.normal(size=2000) + 1e9 * X[:, 0]
    model = GDRegressor("quantile", penalty="l1", alpha=1.0, fit_intercept=False, warm_start=True)
    model.fit(X, y).set_params(alpha=0.05 * (1 - 1e-6)).fit(X, y)
    far = np.array([1e9 - 10])
    gain = objective(model, X, y) - objective(model, X, y, coef=far, fitted=X @ far)
    assert gain <= model.optimality_gap_ + 1e-6


def table(rng, kind):
    if kind == "sparse":
        X = scattered(rng, 3000, 900, 0.005)
        return X, X @ rng.normal(size=900) + rng.normal(size=3000)
    X, y = correlated(rng, *{"twins": (200, 3), "short": (30, 300), "sampled": (20_000, 300)}[kind])
    X[:, 0] = X[:, 1] if kind == "twins" else np.arange(len(X)) == 7
    return X, y


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("kind", ["twins", "short", "sampled", "sparse"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("penalty", [None, "l1"])
def test_a_fit_that_is_cut_short_reports_the_objective_of_its_model(rng, kind, loss, penalty):
    X, y = table(rng, kind)
    for max_iter in 1, 2, 3, 5, 8:
        model = GDRegressor(loss, penalty=penalty, alpha=0.01, max_iter=max_iter).fit(X, y)
        assert model.n_iter_ <= max_iter
        if max_iter > 1:  # one pass may give only the start, whose objective is then unknown
            assert model.loss_history_[-1] == pytest.approx(objective(model, X, y), 1e-8, 1e-9)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_columns_and_targets_in_extreme_units(base, loss, unit):
    X, y = base[0][:200] * unit, base[1][:200] / unit
    assert_allclose(GDRegressor(loss).fit(X, y).coef_ * unit * unit, [1, 2, 3], atol=0.05)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize("penalty", [None, "l1", "l2", "elasticnet"])
def test_thousands_of_dummies_beside_a_column_of_times(rng, loss, penalty):
    levels, z = rng.integers(5000, size=12_000), rng.normal(size=12_000)
    dummies = sparse.csr_array((np.ones(12_000), levels, np.arange(12_001)), (12_000, 5000))
    X = sparse.hstack([dummies, 1.7e9 + 1e7 * z[:, None]], "csr")
    y = rng.normal(size=5000)[levels] + z + rng.normal(size=12_000)
    model = GDRegressor(loss, penalty=penalty, alpha=1e-4).fit(X, y)
    assert model.optimality_gap_ <= 1e-9 * objective(model, X, y)
    assert model.coef_[-1] == pytest.approx(1e-7, rel=0.05)
