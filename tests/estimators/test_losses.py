import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import ElasticNet
from sklearn.preprocessing import PolynomialFeatures

from benchmarks import tables
from fastgd import GDRegressor
from tests.oracles import correlated, excess, kinked_ridge, objective, optimum, scattered

SMOOTH = ["squared_error", "huber", "squared_epsilon_insensitive"]
KINKED = ["quantile", "epsilon_insensitive"]


@pytest.mark.parametrize("loss", SMOOTH + KINKED)
@pytest.mark.parametrize("penalty", [None, "l1", "l2", "elasticnet"])
@pytest.mark.parametrize("shape", [(90, 6), (60, 25), (30, 50)], ids=str)
@pytest.mark.parametrize("twist", ["none", "weights", "sparse", "no intercept"])
def test_every_combination_reaches_its_optimum(rng, loss, penalty, shape, twist):
    X, y = correlated(rng, *shape)
    y += rng.standard_t(2, len(y))
    X = sparse.csr_array(X * (rng.random(shape) < 0.12)) if twist == "sparse" else X
    weights = rng.integers(0, 4, len(y)) if twist == "weights" else None
    quantile = 0.8 if loss == "quantile" else 0.5
    model = GDRegressor(loss, penalty=penalty, alpha=0.05, epsilon=0.5, quantile=quantile)
    model.set_params(fit_intercept=twist != "no intercept").fit(X, y, weights)
    found = objective(model, X, y, weights)
    assert model.loss_history_[-1] == pytest.approx(found, rel=1e-6, abs=1e-9)
    if loss in KINKED and penalty in ("l2", "elasticnet"):
        assert found <= kinked_ridge(model, X, y, weights) * (1 + 1e-4) + 1e-8
    else:
        assert (
            found <= optimum(model, X, y, weights) * (1 + (1e-4 if loss in KINKED else 1e-7)) + 1e-8
        )


@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
@pytest.mark.parametrize(
    ("m", "d", "density"), [(2000, 30, 1), (50, 200, 1), (80, 1500, 1), (1000, 5000, 0.01)]
)
def test_zeros_are_those_of_coordinate_descent(rng, l1_ratio, m, d, density):
    X, y = correlated(rng, m, d)
    X = X if density == 1 else scattered(rng, m, d, density)
    alpha = 0.05 * abs(X.T @ (y - y.mean())).max() / m
    model = GDRegressor(penalty="elasticnet", alpha=alpha, l1_ratio=l1_ratio).fit(X, y)
    exact = ElasticNet(alpha, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**6).fit(X, y)
    best = objective(model, X, y, coef=exact.coef_, fitted=exact.predict(X))
    assert objective(model, X, y) == pytest.approx(best, rel=1e-8)
    assert_array_equal(model.coef_ == 0, exact.coef_ == 0)


@pytest.mark.parametrize(
    ("loss", "penalty"), [("squared_error", "l1"), ("huber", "l2"), ("quantile", None)]
)
def test_polynomials(base, loss, penalty):
    X, y = base[0] + 3, base[1] ** 2
    model = GDRegressor(loss, penalty=penalty, alpha=0.1, degree=3).fit(X, y)
    best = optimum(model, PolynomialFeatures(3, include_bias=False).fit_transform(X), y)
    assert objective(model, X, y) <= best * (1 + (1e-4 if loss == "quantile" else 1e-7))


@pytest.mark.parametrize("wild", [1e2, 1e9])
@pytest.mark.parametrize("loss", ["huber", *KINKED])
def test_robust_losses_withstand_wild_targets(base, wild, loss):
    X, y = base
    y[::10] += wild
    model = GDRegressor(loss).fit(X, y)
    assert_allclose(np.append(model.coef_, model.intercept_), [1, 2, 3, 5], atol=0.04)
    assert loss != "huber" or 0.1 < model.epsilon_ < 0.25


@pytest.mark.parametrize("loss", SMOOTH[1:] + KINKED)
@pytest.mark.parametrize("target", ["exact", "constant", "mostly zero", "one row"])
def test_degenerate_targets_converge(base, loss, target):
    X = base[0][: 1 if target == "one row" else None]
    y = {"constant": np.full(len(X), 7.0), "mostly zero": 1.0 * (X[:, 0] > 1.5)}.get(
        target, X @ [1, 2, 3] + 5
    )
    model = GDRegressor(loss).fit(X, y)
    assert model.converged_
    assert target == "mostly zero" or np.allclose(model.predict(X), y, atol=1e-6)


@pytest.mark.parametrize("name", ["portland", "cpusmall", "housing"])
@pytest.mark.parametrize(
    "options", [{}, {"epsilon": 0.1}, {"penalty": "l1", "alpha": 1.0}], ids=str
)
def test_huber_on_real_tables(name, options, data_folder):
    X, y = tables.load(name)
    assert excess(GDRegressor("huber", **options).fit(X, y), X, y) < 1e-7


@pytest.mark.parametrize("name", ["flights", "flights-onehot"])
def test_a_quantile_covers_its_share(name, data_folder):
    X, y = tables.load(name)
    assert 0.89 < np.mean(y <= GDRegressor("quantile", quantile=0.9).fit(X, y).predict(X)) < 0.91


def test_a_warm_path_takes_few_passes(rng):
    X, y = correlated(rng, 2000, 20)
    warm, passes = GDRegressor("huber", penalty="l1", warm_start=True), np.zeros(2)
    for alpha in np.geomspace(1, 1e-3, 30):
        cold = GDRegressor("huber", penalty="l1", alpha=alpha).fit(X, y)
        passes += warm.set_params(alpha=alpha).fit(X, y).n_iter_, cold.n_iter_
        assert_allclose(warm.predict(X), cold.predict(X), atol=5e-3)
    assert passes[0] < min(10 * 30, 1.1 * passes[1])  # a cold fit starts well too, from a lasso


@pytest.mark.parametrize("loss", ["huber", "epsilon_insensitive", "squared_epsilon_insensitive"])
@pytest.mark.parametrize("alpha", [1e-4, 1e-2])
def test_automatic_epsilon_settles_on_exact_targets_beside_a_penalty(base, loss, alpha):
    X, y = base[0][:60], base[0][:60] @ [1, 2, 3]
    assert excess(GDRegressor(loss, penalty="l1", alpha=alpha).fit(X, y), X, y) < 1e-4


def test_an_l1_penalty_of_zero_warns(base):
    with pytest.warns(UserWarning, match="nothing is penalised"):
        GDRegressor(penalty="l1").fit(*base)


@pytest.mark.parametrize(
    "options", [{"loss": "quantile"}, {"loss": "huber", "epsilon": 0.01}], ids=str
)
@pytest.mark.parametrize(
    "earlier", [lambda y: y * 1e9, lambda y: y + 1.7e9, lambda y: 0 * y, lambda y: -y]
)
def test_a_warm_start_from_far_away(base, options, earlier):
    (X, y), limit = base, 1e-4 if options["loss"] == "quantile" else 1e-7
    assert (
        excess(GDRegressor(warm_start=True, **options).fit(X, earlier(y)).fit(X, y), X, y) < limit
    )


def test_a_warm_path_of_quantile_fits_with_more_columns_than_rows(rng):
    (X, y), model = correlated(rng, 15, 40), GDRegressor("quantile", penalty="l1", warm_start=True)
    for alpha in 10, 1, 0.1, 0.01, 1:
        assert excess(model.set_params(alpha=alpha).fit(X, y), X, y) < 1e-4


@pytest.mark.parametrize("loss", ["huber", "quantile"])
@pytest.mark.parametrize("sentinel", [1e15, 9.96921e36])
def test_one_fill_value_among_the_targets(base, loss, sentinel):
    base[1][77] = sentinel
    assert_allclose(GDRegressor(loss).fit(*base).coef_, [1, 2, 3], atol=0.02)


@pytest.mark.parametrize("loss", ["huber", *KINKED])
@pytest.mark.parametrize("spread", [0, 1e4])
def test_far_targets_without_an_intercept(rng, loss, spread):
    X, y = correlated(rng, 200, 8)
    y, model = spread * y + 1e6, GDRegressor(loss, penalty="l1", alpha=1e-4, fit_intercept=False)
    assert excess(model.fit(X, y), X, y) < 1e-4


@pytest.mark.parametrize(
    ("seed", "quantile", "d"), [(215, 0.9, 1), *((seed, 0.01, 3) for seed in (68, 79, 375, 458))]
)
def test_a_kinked_loss_does_not_stop_on_a_flat_edge(seed, quantile, d):
    X, y = correlated(np.random.default_rng(seed), 60, d)
    y = 1e4 * y + 1e6
    model = GDRegressor("quantile", quantile=quantile, fit_intercept=False).fit(X, y)
    assert objective(model, X, y) <= optimum(model, X, y) * (1 + 4e-5)


@pytest.mark.parametrize("options", [{}, {"alpha": 1e-3}, {"penalty": "l1", "alpha": 1e-2}])
@pytest.mark.parametrize("offset", [0, 2000])
def test_products_of_sparse_columns_give_the_dense_fit(rng, options, offset):
    X = rng.standard_normal((3000, 30)) * (rng.random((3000, 30)) < 0.1)
    X[:, 0] += offset * (1 + rng.random(3000) / 100)
    y = X[:, 1] * X[:, 2] + X[:, 3] ** 2 + rng.standard_normal(3000)
    given, dense = sparse.csr_array(X), GDRegressor(degree=2, **options).fit(X, y)
    model = GDRegressor(degree=2, **options).fit(given, y)
    assert_allclose(model.predict(given), dense.predict(X), atol=1e-3)
    assert model.score(given, y) == pytest.approx(dense.score(X, y), abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_quantile_fit_tells_a_column_from_its_rounded_copy(seed):
    X, y = correlated(np.random.default_rng(seed), 40, 2)
    rounded = X[:, 0].astype("f4")
    given, apart = np.c_[X, rounded], np.c_[X, 1e7 * (rounded - X[:, 0])]  # the same span
    model = GDRegressor("quantile", quantile=0.9).fit(given, y)
    assert objective(model, given, y) <= optimum(model, apart, y) * (1 + 1e-4)


@pytest.mark.parametrize("unit", [1e-80, 1e80])
def test_products_of_sparse_columns_in_any_units(rng, unit):
    X = sparse.csr_array(rng.random((3000, 24)) * (rng.random((3000, 24)) < 0.1))
    y = X[:, [1]].toarray()[:, 0] ** 2
    assert GDRegressor(degree=2).fit(X * unit, y).score(X * unit, y) == pytest.approx(1)


def test_a_faint_lasso_on_wide_correlated_columns_converges(rng):
    X = rng.standard_normal((100, 150)) + 100 * rng.standard_normal((100, 1))
    y = X[:, :3].sum(axis=1) + rng.standard_normal(100)
    model = GDRegressor(penalty="l1", alpha=1e-5).fit(X, y)
    slopes = (X - X.mean(axis=0)).T @ (y - model.predict(X)) / 100
    assert np.count_nonzero(model.coef_) < 100
    assert np.abs(slopes).max() < 1.001e-5
