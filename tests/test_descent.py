import dataclasses
import pickle
import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import make_regression

import fastgd
from benchmarks import tables
from fastgd import DivergenceError
from fastgd import batch_gradient_descent as batch
from fastgd import minibatch_gradient_descent as minibatch
from fastgd import stochastic_gradient_descent as stochastic
from fastgd.solvers.classic import backends
from tests.oracles import correlated, least_squares

every_backend = pytest.mark.parametrize("backend", ["numba", "literal", "python", "numpy"])
every_method = pytest.mark.parametrize("method", [batch, stochastic, minibatch])


@pytest.fixture(params=[True, False], ids=["moments", "passes"])
def either_batch_path(request, monkeypatch):
    monkeypatch.setattr(backends, "prefers_moments", lambda *_: request.param)


def line():
    state = np.random.RandomState(42)
    X = 2 * state.rand(100, 1)
    return X, 4 + 3 * X + state.randn(100, 1), state


@every_backend
@pytest.mark.parametrize(
    ("method", "update", "expected"),
    [
        (batch, "simultaneous", [-6.977373128269975, 97.54631066441222]),
        (stochastic, "sequential", [-6.234510482298551, 97.36736093182205]),
        (stochastic, "simultaneous", [-6.235978790131818, 97.36179958440283]),
    ],
)
def test_known_values_from_zero(backend, method, update, expected):
    X, y = make_regression(n_samples=200, n_features=1, n_informative=1, noise=50, random_state=0)
    result = method(X, y, 0.01, 1000, update=update, backend=backend)
    assert_allclose(result.theta, expected, rtol=0, atol=1e-9)


@every_backend
def test_known_value_from_a_random_start(backend):
    X, y, state = line()
    result = batch(X, y, 0.1, 1000, theta0="random", random_state=state, backend=backend)
    assert_allclose(result.theta, [4.215096094633133, 2.7701134419877866], rtol=0, atol=1e-9)


@every_backend
def test_published_house_prices(backend, data_folder):
    X, y = tables.load("portland")
    fit = partial(batch, y=y / 1000, standardize=True, backend=backend)
    assert_allclose(fit(X[:, 0]).theta, [71.27, 0.1345], rtol=3e-4)
    assert_allclose(fit(X).theta, [89.60, 0.1392, -8.738], rtol=3e-4)


@given(
    m=st.integers(1, 700),
    d=st.sampled_from([1, 2, 3, 4, 5, 8, 9, 17, 33]),
    size=st.sampled_from([1, 1, 2, 7, 32, 300, 10**6]),
    form=st.sampled_from([np.array, np.asfortranarray, sparse.csr_array, np.float32]),
    options=st.fixed_dictionaries(
        {
            "update": st.sampled_from(["simultaneous", "sequential"]),
            "shuffle": st.booleans(),
            "standardize": st.booleans(),
            "theta0": st.sampled_from([None, "random"]),
            "max_iter": st.sampled_from([1, 4]),
        }
    ),
)
def test_backends_agree(m, d, size, form, options):
    rng = np.random.default_rng(m)
    X = ((rng.standard_normal((m, d)) + 1) * (rng.random((m, d)) < 0.6)).astype(np.float32)
    run = partial(minibatch, y=rng.standard_normal(m), batch_size=size, **options)
    run = partial(run, record_path=True, random_state=1)
    tuned = run(form(X.astype(float)))
    for backend in "literal", "python", "numpy":
        other = run(X, backend=backend)
        assert other.learning_rate == pytest.approx(tuned.learning_rate, rel=1e-6)
        assert_allclose(other.path, tuned.path, rtol=1e-6, atol=1e-8)
        assert_allclose(other.cost_history, tuned.cost_history, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("size", [1, 100, 5000, 10**6])
@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_large_tables_match_the_loops_with_the_same_bits_on_any_threads(rng, size, layout, shuffle):
    X, y = np.asarray(rng.standard_normal((120_001, 11)), order=layout), rng.random(120_001)
    run = partial(minibatch, X, y, 0.01, 2, batch_size=size, shuffle=shuffle, random_state=0)
    theta = run(n_jobs=1).theta
    assert_array_equal(run(n_jobs=2).theta, theta)
    assert_allclose(theta, run(backend="literal").theta, rtol=1e-9)


@every_backend
def test_sum_is_the_mean_at_a_larger_rate(base, backend):
    summed = batch(*base, 1e-4, 5, reduction="sum", backend=backend)
    assert_allclose(summed.theta, batch(*base, 0.1, 5).theta, rtol=1e-12)


def test_batch_history_is_the_cost_along_the_path(base, either_batch_path):
    result = batch(*base, max_iter=30, theta0=[[1], [2], [3], [4]], record_path=True)
    assert_array_equal(result.path[0], [1, 2, 3, 4])
    assert_allclose(result.cost_history, fastgd.cost(*base, result.path[:-1]), rtol=1e-10)


@every_method
def test_tol_stops_at_the_first_small_change(base, method):
    whole, result = method(*base, 0.01, record_path=True), method(*base, 0.01, tol=1e-2)
    first = np.argmax(abs(np.diff(whole.cost_history)) < 1e-2 * whole.cost_history[:-1]) + 2
    assert (result.n_iter, result.converged, whole.converged) == (first, True, False)
    assert_allclose(result.theta, whole.path[first])


def test_moments_keep_their_accuracy_on_an_offset_near_perfect_fit(rng):
    X = 1e8 + rng.standard_normal((500, 2))
    y = (X - 1e8) @ [3.0, -2.0] + 1e-7 * rng.standard_normal(500)
    result, (coef, _, least) = batch(X, y, standardize=True), least_squares(X - 1e8, y)
    assert_allclose(result.theta[1:], coef, rtol=1e-13)
    assert result.cost_history[-1] == pytest.approx(least, rel=1e-6, abs=0)


def test_long_float32_sums_are_accurate(rng, either_batch_path):
    X = rng.integers(1000, 10_000, (2_000_000, 2)).astype(np.float32)
    y = (2 + X @ [3, -1]).astype(np.float32)
    assert_allclose(batch(X, y, max_iter=20, standardize=True).theta, [2, 3, -1], atol=1e-7)


@every_backend
def test_the_stable_bound_separates_convergence_from_divergence(backend, either_batch_path):
    X, y, _ = line()
    theta = batch(X, y, 0.968, 30_000 if backend == "numba" else 300, backend=backend).theta
    assert backend != "numba" or np.allclose(theta, [4.21509616, 2.77011339])
    with pytest.raises(DivergenceError, match=r"epoch \d+") as caught:
        batch(X, y, 0.969, backend=backend)
    assert np.isfinite(caught.value.result.cost_history).all()


@every_method
@pytest.mark.parametrize("max_iter", [1, 1000])
def test_divergence_names_a_rate_that_works(rng, method, max_iter):
    X, y = correlated(rng, 500, 4)
    with pytest.raises(DivergenceError) as caught:
        method(X, y, 0.5, max_iter)
    rate = float(re.search(r"learning_rate=(\S+) works", str(caught.value))[1])
    assert fastgd.cost(X, y, method(X, y, rate).theta) < fastgd.cost(X, y, np.zeros(5))
    assert pickle.loads(pickle.dumps(caught.value)).result.n_iter == 1 or max_iter > 1


@given(
    seed=st.integers(0, 99),
    d=st.sampled_from([1, 3, 150]),
    scale=st.sampled_from([1e-100, 1e-6, 1.0, 1e6, 1e100]),
    size=st.sampled_from([1, 32, 199, 200]),
    update=st.sampled_from(["simultaneous", "sequential"]),
)
def test_the_automatic_rate_is_stable(seed, d, scale, size, update):
    rng = np.random.default_rng(seed)
    X = np.sort(rng.standard_cauchy((200, d)), axis=0) * scale
    y = X[:, 0] / scale + rng.standard_normal(200)
    result = minibatch(X, y, max_iter=20, batch_size=size, update=update)
    assert fastgd.cost(X, y, result.theta) < (y**2).max()  # noise, but no growth


@every_method
def test_defaults_reach_the_fit(base, method):
    assert fastgd.cost(*base, method(*base).theta) < 1.01 * least_squares(*base)[2]


def test_cost_and_predict(base):
    (X, y), thetas = base, np.arange(8.0).reshape(2, 4)
    fitted = thetas[:, 0] + X @ thetas[:, 1:].T
    assert_allclose(fastgd.predict(X, thetas), fitted)
    assert_allclose(fastgd.predict(X[:, 0], [1, 2]), 1 + 2 * X[:, 0])
    assert_allclose(fastgd.cost(X, y, thetas), ((fitted.T - y) ** 2).mean(axis=1) / 2)
    assert fastgd.cost(X, y, thetas[0][:, None]) == fastgd.cost(X, y, thetas)[0]


def test_results_are_frozen(base):
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch(*base).n_iter = 0


@pytest.mark.parametrize(
    "bad",
    [
        {"learning_rate": 0},
        {"learning_rate": np.nan},
        {"max_iter": 2.5},
        {"batch_size": 0},
        {"tol": -1},
        {"theta0": [1, 2]},
        {"theta0": "ones"},
        {"theta0": [0, 0, np.nan, 0]},
        {"update": "both"},
        {"backend": "jax"},
        {"shuffle": "no"},
        {"n_jobs": 0},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_bad_parameters_are_named(base, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        minibatch(*base, **bad)


def test_silent_unless_verbose(base, capsys):
    batch(*base)
    assert capsys.readouterr() == ("", "")
    batch(*base, max_iter=7, verbose=True)
    assert re.search(r"epoch 7/7 .* left, loss \d", capsys.readouterr().err)


@pytest.mark.parametrize(
    "run",
    [
        lambda X, y: fastgd.stochastic_gradient_descent(X, y, 0.01, 1),
        lambda X, y: fastgd.minibatch_gradient_descent(X, y, 0.01, 1, batch_size=4),
        lambda X, y: fastgd.SGDRegressor(eta0=0.05, standardize=False).partial_fit(X, y),
    ],
)
def test_divergence_in_the_last_epoch_is_found_in_a_rare_column(rng, run):
    X = rng.standard_normal((5000, 3)) * [1, 1, 0]
    X[1234, 2] = 500
    with pytest.raises(fastgd.DivergenceError):
        run(X, X @ [1, 2, 3] + rng.standard_normal(5000))
