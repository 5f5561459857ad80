import pickle

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from benchmarks import tables
from fastgd import DivergenceError, GDRegressor, SGDRegressor
from fastgd.solvers.losses import LOSSES
from tests.oracles import correlated, excess, objective

PLAIN = {"standardize": False, "shuffle": False, "tol": None}


def theta(model):
    return np.append(model.intercept_, model.coef_)


@pytest.mark.parametrize("loss", sorted(linear_model.SGDRegressor.loss_functions))
@pytest.mark.parametrize("schedule", ["constant", "invscaling"])
@pytest.mark.parametrize(
    "options",
    [{}, {"average": True}, {"average": 1500, "fit_intercept": False}, {"alpha": 200.0}],
    ids=str,
)
def test_the_plain_rule_is_scikit_learns(base, rng, loss, schedule, options):
    shared = {
        "eta0": 0.004,
        "alpha": 0.01,
        "epsilon": 0.3,
        "max_iter": 3,
        "learning_rate": schedule,
    }
    arguments = *base, np.ones(3), np.ones(1) * options.get("fit_intercept", 1), rng.random(1000)
    ours = SGDRegressor(loss, **PLAIN, **shared | options).fit(*arguments)
    theirs = linear_model.SGDRegressor(loss, shuffle=False, tol=None, **shared | options)
    theirs.fit(*(np.copy(argument) for argument in arguments))
    assert_allclose(theta(ours), theta(theirs), rtol=0, atol=1e-9)
    assert (ours.t_, ours.n_iter_, ours.intercept_.shape) == (theirs.t_, 3, (1,))


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": "optimal", "alpha": 2.0, "loss": "huber"},
        {"learning_rate": "pa1", "loss": "epsilon_insensitive"},
        {"learning_rate": "pa2", "loss": "epsilon_insensitive"},
        {"learning_rate": "adaptive", "tol": 1e-3, "max_iter": 200},
        {"tol": 1e-3, "max_iter": 200},
    ],
    ids=str,
)
def test_other_schedules_and_stopping_are_scikit_learns(base, options):
    shared = {
        "eta0": 0.01,
        "alpha": 1e-4,
        "epsilon": 0.1,
        "max_iter": 2,
        "tol": None,
        "shuffle": False,
    }
    ours = SGDRegressor(standardize=False, **shared | options).fit(*base)
    theirs = linear_model.SGDRegressor(**shared | options).fit(*base)
    assert_allclose(theta(ours), theta(theirs), rtol=0, atol=1e-9)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("size", [1, 16])
def test_momentum_is_the_textbook_rule(base, nesterov, size):
    (X, y), w, velocity = base, np.zeros(4), np.zeros(4)
    for rows in np.split(np.c_[np.ones(1000), X, y], range(size, 1000, size)):
        at = w + 0.6 * velocity * nesterov
        velocity = 0.6 * velocity - 0.01 * (rows[:, :4] @ at - rows[:, 4]) @ rows[:, :4] / len(rows)
        w = w + velocity
    model = SGDRegressor(**PLAIN, eta0=0.01, learning_rate="constant", max_iter=1, momentum=0.6)
    assert_allclose(theta(model.set_params(nesterov=nesterov, batch_size=size).fit(X, y)), w)


@given(
    options=st.fixed_dictionaries(
        {
            "loss": st.sampled_from(["squared_error", "huber", "squared_epsilon_insensitive"]),
            "penalty": st.sampled_from([None, "l2", "l1", "elasticnet"]),
            "batch_size": st.sampled_from([1, 1, 7]),
            "momentum": st.sampled_from([0.0, 0.0, 0.8]),
            "average": st.sampled_from(["auto", True, False]),
            "standardize": st.booleans(),
            "fit_intercept": st.booleans(),
        }
    ),
    d=st.sampled_from([3, 21, 600]),
)
def test_sparse_equals_dense(options, d):
    rng = np.random.default_rng(d)
    X = rng.random((700, d)) * (rng.random((700, d)) < 0.2)
    X[:, 0] += 1e4 * options["standardize"] * options["fit_intercept"]
    y, weights = 100 + X[:, 1] + rng.standard_normal(700), rng.random(700)
    model = SGDRegressor(**options, alpha=0.01, max_iter=2, tol=None, random_state=0)
    expected = model.fit(X, y, sample_weight=weights).predict(X)
    assert_allclose(
        model.fit(sparse.csr_array(X), y, sample_weight=weights).predict(X), expected, atol=1e-6
    )


@pytest.mark.parametrize("name", tables.NAMES[:-1])
def test_real_tables(name, data_folder):
    X, y = tables.load(name)
    assert excess(SGDRegressor(random_state=0).fit(X, y), X, y) < 0.01


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"alpha": 0.3},
        {"alpha": 0.3, "penalty": "l1"},
        {"alpha": 0.3, "penalty": "elasticnet", "batch_size": 32},
        {"batch_size": 500},
        {"momentum": 0.9, "nesterov": True},
        {"learning_rate": "adaptive", "average": False},
        {"degree": 2},
    ],
    ids=str,
)
def test_fits_end_near_the_optimum(rng, loss, options):
    X, y = correlated(rng, 3000, 6)
    model = SGDRegressor(
        loss, quantile=0.8 if loss == "quantile" else 0.5, random_state=0, **options
    ).fit(X, y)
    shared = {name: getattr(model, name) for name in ("alpha", "penalty", "degree", "quantile")}
    exact = GDRegressor(loss, epsilon=model.epsilon_ or "auto", **shared).fit(X, y)
    assert objective(model, X, y) < 1.01 * objective(exact, X, y)


def test_an_l1_penalty_gives_exact_zeros(base, rng):
    X = np.c_[base[0], rng.standard_normal((1000, 20))]
    model = SGDRegressor(penalty="l1", alpha=0.1, random_state=0).fit(X, base[1])
    assert_array_equal(np.flatnonzero(model.coef_), [0, 1, 2])


def test_a_fit_that_ends_far_off_says_so(base, rng):
    (X, y), hidden = base, rng.standard_normal(1000)
    with pytest.warns(ConvergenceWarning, match="above the optimal.*GDRegressor"):
        model = SGDRegressor(max_iter=50).fit(np.c_[X, X[:, 0] + 1e-7 * hidden], y + hidden)
    assert not model.converged_


def test_the_plain_rule_raises_when_it_diverges(base):
    with pytest.raises(DivergenceError, match=r"epoch 1.*eta0=\d"):
        SGDRegressor(standardize=False, eta0=0.01).fit(base[0] * 1000, base[1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "huber"},
        {"momentum": 0.5, "batch_size": 9},
        {"degree": 2},
        {"alpha": 0.1, "penalty": "l1"},
    ],
    ids=str,
)
def test_epochs_one_at_a_time_are_the_same_fit(base, options):
    whole = SGDRegressor(max_iter=10, tol=None, random_state=0, **options).fit(*base)
    model, warm = SGDRegressor(random_state=0, **options), SGDRegressor(**whole.get_params())
    for _ in range(10):
        model = pickle.loads(pickle.dumps(model.partial_fit(*base)))
        warm.set_params(max_iter=1, warm_start=True).fit(*base)
    assert_allclose(theta(model), theta(whole), atol=1e-10)
    assert_allclose(theta(warm), theta(whole), atol=1e-10)


@pytest.mark.parametrize(
    "options",
    [{}, {"alpha": 0.1, "penalty": "elasticnet"}, {"standardize": False, "eta0": 0.01}],
    ids=str,
)
def test_single_numpy_rows_match_the_general_path(base, options):
    (X, y), quick, general = base, *(SGDRegressor(random_state=0, **options) for _ in range(2))
    for i in range(200):
        if i == 100:
            quick.coef_[0] = general.coef_[0] = 7.0
        quick.partial_fit(X[i : i + 1], y[i : i + 1])
        general.partial_fit(X[i : i + 1].tolist(), y[i : i + 1])
    with pytest.raises(ValueError, match="NaN"):
        quick.partial_fit(X[:1], np.array([np.nan]))
    assert_allclose(theta(quick.partial_fit(X, y)), theta(general.partial_fit(X, y)), atol=1e-10)
    assert quick.t_ == general.t_ == 1201


@pytest.mark.parametrize("degree", [1, 2])
def test_the_scaling_follows_a_stream(rng, degree):
    model, errors = SGDRegressor(degree=degree, random_state=0), []
    for k in range(40):
        X = np.c_[rng.standard_normal(500) * (1 + 3 * (k > 20)), np.full(500, k >= 10)]
        y = 5 + X @ [1.0, 2.0] + 0.1 * rng.standard_normal(500)
        model.partial_fit(X, y).partial_fit(X, y * 9, np.zeros(500))
        errors.append(abs(model.predict(X) - y).max())
    assert max(errors) < 3
    assert errors[-1] < 0.5


def test_early_stopping_keeps_the_best_epoch(rng):
    X, y = correlated(rng, 160, 50, noise=8.0)
    model = SGDRegressor(early_stopping=True, eta0=0.005, random_state=0)
    history = model.fit(X[:60], y[:60], X_val=X[60:], y_val=y[60:]).validation_loss_history_
    assert (model.stop_reason_, len(history)) == ("early_stopping", model.n_iter_)
    assert history.argmin() < len(history) - 1
    assert objective(model, X[60:], y[60:]) == pytest.approx(history.min())
    assert model.fit(X, y).n_samples_seen_ == 144


def test_several_targets(base):
    X, y = base
    model = SGDRegressor(max_iter=3, tol=None, random_state=0)
    both = model.fit(X, np.c_[y, -1e3 * y]).predict(X)
    assert_allclose(both, np.outer(model.fit(X, y).predict(X), [1, -1e3]))


def test_sparsify_and_densify(base):
    model = SGDRegressor(random_state=0).fit(*base)
    coef, fitted = model.coef_.copy(), model.predict(base[0])
    assert sparse.issparse(model.sparsify().coef_)
    assert_allclose(model.predict(base[0]), fitted)
    assert_array_equal(model.densify().coef_, coef)


def test_a_memory_mapped_model_learns_on(base, tmp_path):
    model = SGDRegressor(random_state=0).partial_fit(*base)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_array_equal(loaded.partial_fit(*base).coef_, model.partial_fit(*base).coef_)


@pytest.mark.parametrize("size", [1, 3000])
def test_layout_and_threads_do_not_change_a_large_fit(rng, size):
    X, y = correlated(rng, 150_000, 12)
    model = SGDRegressor(max_iter=1, tol=None, batch_size=size, random_state=0)
    expected = model.fit(X, y).coef_
    assert_allclose(model.fit(np.asfortranarray(X), y).coef_, expected, rtol=1e-8)
    assert_array_equal(model.set_params(n_jobs=1).fit(X, y).coef_, expected)


@pytest.mark.parametrize("epsilon", [0.1, 1e4])
def test_huber_with_a_given_epsilon_on_far_targets(base, epsilon):
    X, y = base[0], 1e4 * base[1] + 1e6
    assert excess(SGDRegressor("huber", epsilon=epsilon, random_state=0).fit(X, y), X, y) < 0.01


@pytest.mark.parametrize(
    "options", [{}, {"tol": 1e-3}, {"learning_rate": "adaptive", "tol": 1e-3}], ids=str
)
def test_a_warm_start_follows_new_rows(base, options):
    (X, y), model = base, SGDRegressor(warm_start=True, random_state=0, **options)
    assert model.fit(X, y).fit(X[:300], 9 - y[:300]).score(X, 9 - y) > 0.99


def test_a_warm_start_drops_an_intercept_that_is_no_longer_fitted(base):
    model = SGDRegressor(warm_start=True, random_state=0).fit(*base)
    assert model.set_params(fit_intercept=False).fit(*base).intercept_ == 0


@pytest.mark.parametrize(
    "change", [{"average": False}, {"standardize": False, "eta0": 0.01}, {"alpha": 1.0}], ids=str
)
def test_partial_fit_follows_a_change_of_settings(base, change):
    (X, y), model = base, SGDRegressor(degree=2, random_state=0)
    model.partial_fit(X + 1, y).set_params(**change)
    for _ in range(30):
        model.partial_fit(X + 1, -y)
    exact = GDRegressor(degree=2, alpha=model.alpha).fit(X + 1, -y)
    assert objective(model, X + 1, -y) < 1.1 * objective(exact, X + 1, -y) + 0.05


def test_coefficients_set_by_hand_are_the_start(base):
    model = SGDRegressor(eta0=1e-12)
    model.coef_, model.intercept_ = np.array([3.0, 2.0, 1.0]), np.array([4.0])
    assert_allclose(theta(model.partial_fit(*base)), [4, 3, 2, 1])
    with pytest.raises(ValueError, match=r"coef_init has the shape \(3, 2\)"):
        model.fit(base[0], np.c_[base[1], base[1]], coef_init=np.ones((3, 2)))


def test_early_stopping_compares_epochs_under_one_epsilon(rng):
    X, y = correlated(rng, 400, 10, noise=0.1)
    model = SGDRegressor("epsilon_insensitive", early_stopping=True, random_state=0).fit(X, y)
    assert np.std(model.predict(X) - y) < 0.15
