"""Tables with thousands of terms, whose routes small ones do not take."""

import gc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from benchmarks.race import peak_bytes
from benchmarks.workloads import Workload
from fastgd import GDRegressor
from fastgd.data.memory.table import Table
from fastgd.solvers.optimum import costs, sketch_sizes
from tests.oracles import correlated, excess, objective


def ridge_objective(X, y, alpha, weights=None):
    """The least objective, from the smaller of the two Gram matrices."""
    shares = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    A, b = np.sqrt(shares)[:, None] * (X - shares @ X), np.sqrt(shares) * (y - shares @ y)
    if len(A) < A.shape[1]:
        w = A.T @ np.linalg.solve(A @ A.T + alpha * np.eye(len(A)), b)
    else:
        w = np.linalg.solve(A.T @ A + alpha * np.eye(A.shape[1]), A.T @ b)
    return 0.5 * np.sum((A @ w - b) ** 2) + 0.5 * alpha * w @ w


def assert_optimal(model, X, y, weights=None):
    best = ridge_objective(X, y, model.alpha, weights)
    found = objective(model, X, y, weights)
    assert found <= best * (1 + 1e-9)
    assert found - best <= model.optimality_gap_ + 1e-12 * best
    assert model.loss_history_[-1] == pytest.approx(found, rel=1e-9)


@pytest.fixture
def no_memory(monkeypatch):
    """Only a sketch of a few hundred rows is to be had."""
    monkeypatch.setattr(costs, "fits_in_memory", lambda n_bytes: False)
    monkeypatch.setattr(sketch_sizes, "_WORKING_BYTES", 10**7)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("kind", "alpha"), [("Fourier", 1e-6), ("walk", 1e-3)])
@pytest.mark.parametrize("shape", [(3000, 2000), (1500, 4200)], ids=["tall", "short"])
def test_ridge_from_rounded_rows(rng, shape, kind, alpha, weighted):
    X, y = Workload(kind, *shape).make()
    weights = rng.integers(0, 10, len(y)) * 1.0 if weighted else None
    model = GDRegressor(alpha=alpha).fit(X, y, weights)
    assert 2 < model.n_iter_ < 25
    assert_optimal(model, X, y, weights)


@pytest.mark.parametrize("shape", [(3000, 2000), (1500, 4200)], ids=["tall", "short"])
def test_threads_and_further_targets_change_nothing(shape):
    X, y = Workload("Fourier", *shape).make()
    alone, shared = (GDRegressor(alpha=1e-6, n_jobs=n).fit(X, y).coef_ for n in (1, -1))
    assert_array_equal(alone, shared)
    both = GDRegressor(alpha=1e-6).fit(X, np.c_[y, 5 - 2 * y]).coef_
    assert_allclose(both, [alone, -2 * alone], atol=1e-3 * abs(alone).max())


@pytest.mark.usefixtures("no_memory")
@pytest.mark.parametrize("chunk_rows", [None, 301])
def test_a_short_sketch_is_enough_for_a_falling_spectrum(chunk_rows):
    X, y = Workload("Fourier", 1500, 4200).make()
    model = GDRegressor(alpha=1e-5)
    if chunk_rows:
        starts = range(0, len(y), chunk_rows)
        model.fit_stream([(X[i : i + chunk_rows], y[i : i + chunk_rows]) for i in starts])
    else:
        model.set_params(max_iter=99).fit(X, y)  # too few passes for the matrix of the rows
    assert model.n_iter_ < 60
    assert_optimal(model, X, y)


def test_sketches_grow_within_their_memory(monkeypatch):
    source = Table.read(np.zeros((1, 20_000)), np.zeros(1))
    monkeypatch.setattr(costs, "fits_in_memory", lambda n_bytes: n_bytes < 4e9)
    sizes = [sketch.size for sketch in sketch_sizes.growing(source, 100_000)]
    assert costs.sketch_bytes(sizes[0], 20_000) < 1e9
    wider = Table.read(np.zeros((1, 50_000)), np.zeros(1))
    sizes = [sketch.size for sketch in sketch_sizes.growing(wider, 100_000)]
    assert sizes == [sizes[0], 2 * sizes[0]]
    assert costs.sketch_bytes(sizes[-1], 50_000) < 4e9


def test_huber_on_a_wide_table_has_no_gradient_left():
    X, y = Workload("Fourier", 1500, 4200).make()
    model = GDRegressor("huber", alpha=1e-6, epsilon=0.05).fit(X, y)
    u = np.clip(model.predict(X) - y, -0.05, 0.05)
    gradient = (u - u.mean()) @ X / len(y) + 1e-6 * model.coef_
    assert gradient @ gradient / 2e-6 < 1e-9 * objective(model, X, y)
    assert model.n_iter_ < 100


def test_the_matrix_is_the_last_resort_beyond_4096_terms(monkeypatch):
    X, y = Workload("walk", 4400, 4110).make()
    model = GDRegressor().fit(X, y)
    assert model.n_iter_ <= 5
    assert_optimal(model, X, y)
    monkeypatch.setattr(costs, "fits_in_memory", lambda n_bytes: False)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.set_params(max_iter=5).fit(X, y)


def test_a_short_table_is_interpolated_without_a_qr_factorisation():
    X, y = Workload("Fourier", 1000, 3000).make()
    model = GDRegressor().fit(X, y)
    assert model.n_iter_ == 2
    assert_allclose(model.predict(X), y, atol=1e-10)


def test_huber_on_a_short_table_makes_no_whole_copy():
    X, y = Workload("normal", 500, 30_000).make()
    fit = partial(GDRegressor("huber", alpha=1.0, epsilon=1.0).fit, X, y)
    assert fit().converged_
    assert peak_bytes(fit) < X.nbytes


@pytest.mark.parametrize("stream", [False, True])
def test_correlated_frequent_columns_beside_rare_ones(rng, stream):
    words = Workload("TF-IDF", 4000, 4100, entries=10).make()[0]
    X = sparse.hstack([words, rng.standard_normal((4000, 100)).cumsum(axis=1) / 50], "csr")
    y = X @ rng.standard_normal(4200) + rng.standard_normal(4000)
    model = GDRegressor(alpha=1 / 4000)
    model.fit_stream([(X[:1500], y[:1500]), (X[1500:], y[1500:])]) if stream else model.fit(X, y)
    assert model.n_iter_ < 70  # a diagonal takes over 200
    assert_optimal(model, X.toarray(), y)


@pytest.mark.parametrize("share", [0.3, 0.01])
@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"weights": True}], ids=str)
@pytest.mark.parametrize(
    "workload", [Workload("counts", 150, 1200, entries=30), Workload("AR(1)", 60, 900)], ids=str
)
def test_lasso_with_far_more_columns_than_rows(rng, workload, options, share):
    X, y = workload.make()
    weights = rng.integers(0, 4, len(y)) * 1.0 if "weights" in options else None
    alpha = share * abs(X.T @ (y - y.mean())).max() / len(y)
    shared = {"alpha": alpha, "fit_intercept": options.get("fit_intercept", True)}
    model = GDRegressor(penalty="l1", **shared).fit(X, y, weights)
    peer = Lasso(**shared, tol=1e-10, max_iter=10**6).fit(X, y, weights)
    theirs = objective(model, X, y, weights, peer.coef_, peer.predict(X))
    assert objective(model, X, y, weights) == pytest.approx(theirs, rel=2e-9)
    assert model.n_iter_ < 30


@pytest.mark.parametrize("cell", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("options", [{"penalty": "l1"}, {"loss": "huber"}], ids=str)
def test_a_bad_cell_in_a_long_row_is_named(rng, options, cell):
    X, y = rng.standard_normal((100, 5001)), rng.standard_normal(100)
    X[99, 5000] = cell
    with pytest.raises(ValueError, match=r"99.*5000|5000.*99"):
        GDRegressor(alpha=0.1, **options).fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "quantile", "quantile": 0.98},
        {"loss": "quantile", "penalty": "l1", "alpha": 0.01, "fit_intercept": False},
        {"loss": "epsilon_insensitive", "epsilon": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["plain", "heavy", "weighted", "ties"])
def test_kinks_from_the_rows_near_them(rng, kind, options):
    X, y = correlated(rng, 2500, 20)
    weights = rng.integers(0, 9, len(y)) * 1.0 if kind == "weighted" else None
    if kind == "heavy":
        X = X / rng.random((len(y), 1)) ** 0.5
    y = y.round() if kind == "ties" else y
    model = GDRegressor(**options).fit(X, y, weights)
    found = excess(model, X, y, weights)
    assert found < 2e-5
    assert found <= model.optimality_gap_ / objective(model, X, y, weights) + 1e-9


def test_interior_point_iterations_do_not_pile_up_their_matrices(rng):
    X, y = correlated(rng, 900, 500)
    fit = partial(GDRegressor("quantile").fit, X, y)
    assert fit().n_iter_ > 8
    gc.disable()
    try:
        assert peak_bytes(fit) < X.nbytes + 10 * 8 * 500**2
    finally:
        gc.enable()


def test_a_short_stream_is_not_given_the_matrix_of_its_terms(rng):
    X = rng.standard_normal((300, 4200))
    fit = partial(GDRegressor().fit_stream, [(X, X[:, :10].sum(axis=1))])
    assert_allclose(fit().predict(X), X[:, :10].sum(axis=1), atol=1e-10)
    assert peak_bytes(fit) < 2 * X.nbytes


def test_a_stream_of_single_rows_is_sketched_in_little_memory():
    X, y = Workload("Fourier", 200, 4200).make()
    chunks = list(zip(X[:, None], y[:, None], strict=True))
    fit = partial(GDRegressor(alpha=1e-4).fit_stream, chunks)
    assert_optimal(fit(), X, y)
    assert peak_bytes(fit) < 2 * X.nbytes


def test_a_sparse_lasso_is_the_same_for_a_column_far_from_zero(rng):
    words, y = Workload("uniform", 300, 4200, entries=20, used=30).make()
    seconds = rng.integers(0, 100, (300, 1))
    fits = [
        GDRegressor(penalty="l1", alpha=3e-3).fit(
            sparse.hstack([words, start + seconds], "csr"), y + 0.03 * seconds[:, 0]
        )
        for start in (0.0, 1.7e9)
    ]
    assert fits[1].loss_history_[-1] == pytest.approx(fits[0].loss_history_[-1], rel=2e-9)


def test_a_common_factor_costs_a_diagonal_few_more_passes(monkeypatch, rng):
    monkeypatch.setattr("fastgd.solvers.optimum.strategy._prefers_sketch", lambda *_: True)
    monkeypatch.setattr("fastgd.solvers.optimum.strategy.diagonal_passes", lambda *_: 0.0)
    monkeypatch.setattr(sketch_sizes, "growing", lambda *_: [sketch_sizes.Sketch(4000, 500.0)])
    X, y = Workload("normal", 4000, 1000).make()
    X = X + 5 * rng.standard_normal((4000, 1))
    model = GDRegressor(alpha=0.1).fit(X, y)
    assert model.n_iter_ < 35
    assert_optimal(model, X, y)
