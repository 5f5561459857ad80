"""What ``SGDRegressor`` reaches, and claims, on rows in awkward orders and at awkward scales."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats
from sklearn import datasets, linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

from benchmarks import tables
from fastgd import DivergenceError, GDRegressor, SGDRegressor
from fastgd.data.memory.table import Table
from fastgd.solvers.losses import LOSSES
from fastgd.solvers.stochastic import judge
from tests.oracles import correlated, dense, excess, objective


def chunks(X, y, size):
    return [(X[k : k + size], y[k : k + size]) for k in range(0, len(y), size)]


def replayed(X, y, size, **options):
    """The mean squared error after one pass of ``partial_fit``."""
    model = SGDRegressor(random_state=0, **options)
    for chunk in chunks(X, y, size):
        model.partial_fit(*chunk)
    return np.mean((model.predict(X) - y) ** 2)


def idling_sensor(rng, amplitudes):
    """A least error of 1, and 10 for a constant."""
    X = rng.standard_normal((len(amplitudes), 3))
    X[:, 1] = 20 + X[:, 1] * amplitudes
    return X, 3 * X[:, 0] + X[:, 1] + rng.standard_normal(len(X))


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (500, {}),
        (20, {"degree": 2}),
        (500, {"degree": 3}),
        (50, {"loss": "huber"}),
        (50, {"penalty": "l1", "alpha": 1e-3}),
        (50, {"momentum": 0.9, "batch_size": 10}),
        (50, {"average": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("idle_rows", [1000, 3990])
def test_a_sensor_that_idles_and_then_moves(rng, idle_rows, size, options):
    X, y = idling_sensor(rng, np.where(np.arange(4000) < idle_rows, 1e-6, 1.0))
    assert replayed(X, y, size, **options) < 1.2


@given(
    knots=st.lists(st.floats(-12, 0), min_size=2, max_size=6),
    size=st.sampled_from([7, 50, 300]),
    degree=st.integers(1, 3),
)
def test_no_history_of_a_scale_ends_far_worse_than_a_constant(knots, size, degree):
    exponents = np.interp(np.linspace(0, len(knots) - 1, 900), range(len(knots)), knots)
    X, y = idling_sensor(np.random.default_rng(size), 10**exponents)
    assert replayed(X, y, size, degree=degree) < 3 * y.var()


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("outlier", [100, 1000])
def test_an_outlying_target_does_not_hide_a_jump(rng, outlier, size):
    X, y = idling_sensor(rng, np.where(np.arange(3000) < 1000, 1e-6, 1.0))
    model, spoiled = SGDRegressor("huber", random_state=0), y + 1e6 * (np.arange(3000) == outlier)
    for chunk in chunks(X, spoiled, size):
        model.partial_fit(*chunk)
    assert np.mean((model.predict(X) - y) ** 2) < 1.2


def test_a_change_of_settings_does_not_hide_a_jump(rng):
    X, y = idling_sensor(rng, np.where(np.arange(3000) < 1000, 1e-6, 1.0))
    model = SGDRegressor(random_state=0).partial_fit(X[:1000], y[:1000]).set_params(loss="huber")
    assert np.mean((model.partial_fit(X[1000:], y[1000:]).predict(X) - y) ** 2) < 1.2


@pytest.mark.parametrize("degree", [1, 2])
def test_trends_that_cancel_on_the_latest_rows(degree):
    t = np.arange(1500.0)
    X, y = np.c_[t, t**2, np.sqrt(t), t // 500], np.sin(t / 4) + np.sin(t / 60)
    assert replayed(X, y * (1 + (t > 1400)), 1, degree=degree) < 3 * y.var()


def test_a_model_that_extrapolates_well_is_kept():
    t = np.arange(2000.0)
    assert replayed(t[:, None], t**2, 20, degree=2) < 1e-10 * np.var(t**2)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_robust_fit_outlasts_one_wild_value_and_finds_a_rare_level(base, loss):
    (X, y), rare = base, np.arange(1000) % 333 == 7
    X, y = np.c_[X, rare], y + 50 * rare
    assert SGDRegressor(loss, max_iter=20, random_state=0).fit(X, y).converged_
    X[800, 2] = 99
    model = SGDRegressor(loss, random_state=0)
    for chunk in chunks(X, y, 50):
        model.partial_fit(*chunk)
    assert_allclose(model.coef_[:3], [1, 2, 3], atol=0.2)


def test_large_coefficients_that_are_needed_are_kept(rng):
    X = rng.standard_normal((10_000, 2))
    y = X[:, 1] + 0.1 * rng.standard_normal(len(X))
    X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
    assert replayed(X, y, 1) < 1.1 * 0.1**2


def real_table(name, count):
    X, y = tables.load(name)
    return dense(X[:count]), y[:count]


REAL = ["portland", "housing-numeric", "hour", "cpusmall", "flights"]


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(
    ("degree", "size", "count"), [(1, 1, 20_000), (2, 1, 600), (2, 200, 20_000), (3, 200, 6000)]
)
def test_real_tables_in_their_own_order(data_folder, name, degree, size, count):
    X, y = real_table(name, count)
    assert replayed(X, y, size, degree=degree) < 3 * y.var()


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("degree", [1, 2])
def test_shuffled_real_tables_match_a_running_scaler(data_folder, rng, name, degree):
    X, y = real_table(name, 20_000)
    order = rng.permutation(len(y))
    X, y = X[order], y[order]
    terms = PolynomialFeatures(degree, include_bias=False).fit_transform(X)
    scaler, peer = StandardScaler(), linear_model.SGDRegressor(random_state=0)
    for rows, targets in chunks(terms, y, 100):
        peer.partial_fit(scaler.partial_fit(rows).transform(rows), targets)
    theirs = np.mean((peer.predict(scaler.transform(terms)) - y) ** 2)
    assert replayed(X, y, 100, degree=degree) < 1.03 * theirs  # their own spread over seeds


@pytest.mark.parametrize("form", [np.array, np.asfortranarray, sparse.csr_array])
def test_kurtosis(rng, form):
    X = rng.lognormal(size=(701, 5)) * (rng.random((701, 5)) < 0.5) + [1e6, 0, 0, 0, 0]
    counts = rng.integers(0, 3, 701)
    table, repeated = Table.read(form(X), X[:, 0], counts), np.repeat(X, counts, axis=0)
    found = table.kurtosis(repeated.mean(axis=0), repeated.var(axis=0))
    assert_allclose(found, stats.kurtosis(repeated, fisher=False), rtol=1e-8)


@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_can_start_from_one_row(loss):
    model = SGDRegressor(loss).partial_fit([[1.0, 2.0]], [3.0]).partial_fit([[2.0, 2.0]], [3.0])
    assert_allclose(model.predict([[1.0, 2.0]]), 3, atol=0.01)


@pytest.mark.parametrize(
    ("units", "options"),
    [
        (1, {"alpha": 0.1}),
        (1, {"alpha": 10.0}),
        (1, {"alpha": 0.1, "loss": "huber"}),
        (100, {"alpha": 0.001, "loss": "quantile"}),
    ],
    ids=str,
)
def test_ridge_on_word_counts(rng, units, options):
    (m, d), frequencies = (2000, 3000), 1 / np.arange(1, 3001)
    words = rng.choice(d, 30 * m, p=frequencies / frequencies.sum())
    X = sparse.csr_array((rng.random(30 * m) / 4, (np.repeat(np.arange(m), 30), words)), (m, d))
    y = units * (X @ rng.standard_normal(d) + 0.3 * rng.standard_normal(m))
    model = SGDRegressor(max_iter=30, random_state=0, **options).fit(X, y)
    exact = GDRegressor(epsilon=model.epsilon_ or "auto", **options).fit(X, y)
    assert objective(model, X, y) < 1.01 * objective(exact, X, y)


def test_an_optimum_that_was_not_reached_is_no_yardstick(rng, monkeypatch):
    """Three passes cannot pay for so large a matrix, and end far above where SGD does."""
    X = sparse.random_array((20_000, 4200), density=0.002, rng=rng, format="csr")
    y = X @ rng.standard_normal(4200) + rng.standard_normal(20_000)
    monkeypatch.setattr(judge, "_MAX_PASSES", 3)
    with pytest.warns(ConvergenceWarning):
        model = SGDRegressor(max_iter=20, random_state=0).fit(X, y)
    assert not model.converged_


@pytest.mark.parametrize("options", [{"early_stopping": True}, {"tol": 1e-3}], ids=str)
def test_a_plateau_on_sorted_rows_is_not_convergence(rng, options):
    X, y = correlated(rng, 20_000, 3)
    model, held = SGDRegressor(random_state=0, **options), {"X_val": X[:500], "y_val": y[:500]}
    assert model.fit_stream(chunks(X, y, 1000), **held).converged_
    X, y = X[np.argsort(y)], np.sort(y)
    with pytest.warns(ConvergenceWarning, match="may be sorted"):
        model.fit_stream(chunks(X, y, 1000), **held)
    assert (model.converged_, model.stop_reason_) == (False, "stalled")
    with pytest.warns(ConvergenceWarning, match="may be sorted"):
        model.set_params(shuffle=False).fit(X, y, **held)


def test_early_stopping_short_of_an_optimum_that_overfits_is_convergence(rng):
    X, y = correlated(rng, 160, 50, noise=8.0)
    model = SGDRegressor(early_stopping=True, eta0=0.005, random_state=0)
    assert model.fit_stream(chunks(X[:60], y[:60], 20), X_val=X[60:], y_val=y[60:]).converged_
    assert excess(model, X[:60], y[:60]) > 1


@pytest.fixture
def regression():
    return datasets.make_regression(500, 5, noise=5, random_state=0)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": "optimal", "alpha": 0.01},
        {"learning_rate": "optimal", "alpha": 1e-4},  # overflows without the limit on derivatives
        {"learning_rate": "invscaling", "alpha": 1e-4, "eta0": 1.0},
        {"learning_rate": "adaptive", "alpha": 1e-4, "eta0": 3.0, "tol": 1e-3},
    ],
    ids=str,
)
def test_a_decaying_step_recovers_from_an_overshoot(regression, options):
    shared = {"shuffle": False, "max_iter": 300, "tol": None} | options
    ours = SGDRegressor(standardize=False, **shared).fit(*regression)
    assert_allclose(
        ours.coef_, linear_model.SGDRegressor(**shared).fit(*regression).coef_, atol=0.05
    )
    assert ours.score(*regression) > 0.99


@pytest.mark.parametrize(
    ("options", "epoch"),
    [({"alpha": 1e-8}, "1"), ({"alpha": 1e-4, "max_iter": 3}, "3"), ({"average": True}, "1")],
    ids=str,
)
def test_an_overshoot_that_is_not_undone_is_a_divergence(regression, options, epoch):
    model = SGDRegressor(learning_rate="optimal", alpha=0.01, standardize=False, tol=1e-3)
    with pytest.raises(DivergenceError, match=f"epoch {epoch}:"):
        model.set_params(random_state=0, **options).fit(*regression)


def test_an_average_that_took_in_an_overshoot_is_not_convergence(regression):
    model = SGDRegressor(standardize=False, eta0=1.0, average=True, tol=1e-3, random_state=1)
    with pytest.raises(DivergenceError):
        model.fit(*regression)


def test_partial_fit_warns_until_it_has_recovered(regression):
    model = SGDRegressor(learning_rate="optimal", alpha=0.01, standardize=False, random_state=0)
    with pytest.warns(ConvergenceWarning, match="may recover"):
        model.partial_fit(*regression)
    assert model.partial_fit(*regression).score(*regression) > 0.99


def test_partial_fit_says_that_it_does_not_adapt(base):
    with pytest.warns(UserWarning, match="does not adapt under partial_fit"):
        SGDRegressor(learning_rate="adaptive").partial_fit(*base)
