import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures, scale

from benchmarks import tables
from fastgd import GDRegressor
from tests.oracles import correlated, excess, least_squares, objective, scattered

NIST = ["norris", "pontius", "noint1", "noint2", "filip", "longley"]
NIST += [f"wampler{k}" for k in range(1, 6)]


@pytest.mark.parametrize("name", tables.NAMES)
def test_real_tables(name, data_folder):
    X, y = tables.load(name)
    assert abs(excess(GDRegressor().fit(X, y), X, y)) < 1e-8


def test_real_cubic(data_folder):
    X, y = tables.load("housing-numeric")
    best = least_squares(PolynomialFeatures(3).fit_transform(scale(X)), y)[2]
    assert objective(GDRegressor(degree=3).fit(X, y), X, y) == pytest.approx(best, rel=1e-8)


@pytest.mark.parametrize("name", NIST)
def test_certified_coefficients(name, data_folder):
    problem = json.loads((data_folder / "nist/certified.json").read_text())[name]
    frame = pd.read_csv(data_folder / f"nist/{name}.csv", dtype=str).map(float)
    model = GDRegressor(degree=problem["degree"], fit_intercept=problem["fit_intercept"])
    model.fit(frame.drop(columns="y"), frame["y"])
    found = np.append(model.intercept_, model.coef_)[1 - model.fit_intercept :]
    assert_allclose(found, problem["coefficients"], rtol=1e-11)


@given(
    m=st.integers(1, 400),
    d=st.sampled_from([1, 2, 5, 16, 40]),
    form=st.sampled_from([np.array, np.asfortranarray, sparse.csr_array, pd.DataFrame]),
    alpha=st.sampled_from([0.0, 1e-3, 10.0]),
    weighted=st.booleans(),
    intercept=st.booleans(),
)
def test_matches_an_exact_solver(m, d, form, alpha, weighted, intercept):
    rng = np.random.default_rng(m)
    X, y = correlated(rng, m, d)
    X *= rng.random(X.shape) < rng.choice([0.1, 1.0])
    weights = rng.random(m) if weighted else None
    model = GDRegressor(alpha=alpha, fit_intercept=intercept).fit(form(X), y, weights)
    coef, level, _ = least_squares(X, y, weights, alpha, intercept)
    assert_allclose(model.predict(form(X)), X @ coef + level, atol=1e-7)
    assert_allclose(model.coef_ * abs(X).max(axis=0), coef * abs(X).max(axis=0), atol=1e-5)


@given(
    seed=st.integers(0, 99),
    degree=st.integers(1, 3),
    loss=st.sampled_from(["squared_error", "huber"]),
)
def test_units_change_only_units_and_weights_are_repeats(seed, degree, loss):
    rng = np.random.default_rng(seed)
    (X, y), units, counts = (
        correlated(rng, 150, 3),
        10.0 ** rng.integers(-8, 8, 3),
        rng.integers(0, 4, 150),
    )
    model = GDRegressor(loss, degree=degree)
    expected = model.fit(X, y, counts).predict(X)
    assert_allclose(
        model.fit(X * units, y * 1e5, counts * 1e-3).predict(X * units) / 1e5,
        expected,
        atol=2e-3 if loss == "huber" else 1e-8,
    )
    assert_allclose(
        model.fit(X.repeat(counts, 0), y.repeat(counts)).predict(X),
        expected,
        atol=2e-3 if loss == "huber" else 1e-8,
    )


@pytest.mark.parametrize(
    "trap", ["none", "rare dummy", "extreme row", "duplicate", "nearly duplicate"]
)
def test_wide_tables_fitted_from_a_sample(rng, trap):
    X, y = correlated(rng, 40_000, 400)
    if trap == "rare dummy":
        X[:, :3] = 0.0
        X[[5, 777, 30_001], [0, 1, 2]] = 1.0
        y += 50 * X[:, :3].sum(axis=1)
    elif trap == "extreme row":
        X[rng.integers(0, len(X), 20)] *= 1000
    elif trap != "none":
        apart = 1e-4 * X[:, 1].std() * rng.standard_normal(len(X)) * (trap != "duplicate")
        X[:, 0], y = X[:, 1] + apart, y + 1e3 * apart
    model = GDRegressor().fit(X, y)
    assert model.n_iter_ > 1
    assert excess(model, X, y) < 1e-9
    assert_array_equal(GDRegressor(n_jobs=1).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("apart", [1e-4, 1e-6, 1e-8, 1e-10])
def test_columns_that_agree_to_many_digits_are_told_apart(base, rng, apart):
    (X, y), hidden = base, rng.standard_normal(1000)
    best = least_squares(np.c_[X, hidden], y + hidden)[2]
    X = np.c_[X, X[:, 0] + apart * hidden, X[:, 1] - X[:, 2]]
    assert objective(GDRegressor().fit(X, y + hidden), X, y + hidden) == pytest.approx(
        best, rel=1e-5
    )


@pytest.mark.parametrize("alpha", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_more_columns_than_rows(rng, alpha, weighted):
    (X, y), weights = correlated(rng, 60, 700), rng.integers(0, 3, 60) if weighted else None
    coef, level, _ = least_squares(X, y, weights, alpha)
    model = GDRegressor(alpha=alpha).fit(X, y, weights)
    assert_allclose(model.predict(X + 1), (X + 1) @ coef + level, rtol=1e-5, atol=1e-5)


def test_very_wide_sparse_ridge(rng):
    X = scattered(rng, 20_000, 6000, 0.002)
    y = 100 + X @ rng.standard_normal(6000) + rng.standard_normal(20_000)
    model, exact = GDRegressor(alpha=1e-4).fit(X, y), Ridge(2.0, tol=1e-12).fit(X, y)
    best = objective(model, X, y, coef=exact.coef_, fitted=exact.predict(X))
    assert objective(model, X, y) == pytest.approx(best, rel=1e-9)


@pytest.mark.parametrize("interaction_only", [False, True])
@pytest.mark.parametrize("options", [{}, {"alpha": 0.1}, {"fit_intercept": False}], ids=str)
@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
def test_polynomials_are_plain_powers(base, interaction_only, options, form):
    X, y = base[0] + 2, np.sin(base[1])
    expansion = PolynomialFeatures(3, interaction_only=interaction_only, include_bias=False).fit(X)
    model = GDRegressor(degree=3, interaction_only=interaction_only, **options).fit(form(X), y)
    coef, level, _ = least_squares(
        expansion.transform(X), y, None, model.alpha, model.fit_intercept
    )
    assert_allclose(np.append(model.coef_, model.intercept_), np.append(coef, level), atol=1e-9)
    assert list(model.term_names_) == list(expansion.get_feature_names_out())


@pytest.mark.parametrize("degree", [5, 20])
def test_predictions_stay_accurate_where_powers_cancel(rng, degree):
    x = rng.integers(1950, 2050, 2000, dtype=np.int32)
    y = np.sin((x - 2000) / 5) + 0.01 * rng.standard_normal(2000)
    fitted = GDRegressor(degree=degree).fit(x[:, None], y).predict(x[:, None])
    assert_allclose(fitted, np.polynomial.Chebyshev.fit(x, y, degree)(x), atol=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_several_targets_are_separate_fits(base, loss):
    X, y = base
    Y = np.c_[y, 1e6 * y**2, np.ones(1000)]
    model = GDRegressor(loss).fit(X, Y)
    assert (model.coef_.shape, model.intercept_.shape) == ((3, 3), (3,))
    for k in range(3):
        assert_allclose(
            model.predict(X)[:, k], GDRegressor(loss).fit(X, Y[:, k]).predict(X), rtol=1e-6
        )


@pytest.mark.parametrize("degree", [1, 3])
@pytest.mark.parametrize("cuts", [[1, 2, 3, 500], range(50, 1000, 50)])
def test_partial_fit_is_exact_on_sorted_rows(base, degree, cuts):
    X, y = (part[np.argsort(base[1])] for part in base)
    X, model = X * [1, 1e-6, 100] + [2000, 0, 1.7e9], GDRegressor(degree=degree)
    for rows in np.split(np.arange(1000), cuts):
        model.partial_fit(X[rows], y[rows]).partial_fit(X[:5], y[:5] + 9, np.zeros(5))
    assert_allclose(model.predict(X), GDRegressor(degree=degree).fit(X, y).predict(X), atol=1e-7)


def test_partial_fit_goes_on_from_fit(base):
    X, y = base
    model = GDRegressor().fit(X[:400], y[:400]).partial_fit(X[400:], y[400:])
    assert_allclose(model.coef_, least_squares(X, y)[0], rtol=1e-12)
    assert not hasattr(GDRegressor("huber"), "partial_fit")


def test_warm_start_notices_other_rows(base):
    X, y = base
    model = GDRegressor(warm_start=True, alpha=0.1).fit(X, y)
    for targets in y, y[::-1], y + X[:, 0]:
        assert excess(model.fit(X, targets), X, targets) < 1e-12


def test_running_out_of_passes_says_so(base):
    with pytest.warns(ConvergenceWarning, match="after 3 passes.*Raise max_iter"):
        model = GDRegressor("huber", epsilon=0.05, max_iter=3).fit(*base)
    assert (model.converged_, model.stop_reason_, model.n_iter_) == (False, "max_iter", 3)
    assert model.loss_history_.shape == (3,)
    assert model.loss_history_[-1] == pytest.approx(objective(model, *base), rel=1e-12)
    assert model.set_params(max_iter=1000).fit(*base).converged_


def test_summary_names_constant_and_collinear_columns(base):
    frame = pd.DataFrame(base[0], columns=["a", "b", "c"]).assign(one=1.0, twin=lambda f: f["a"])
    model = GDRegressor().fit(frame, base[1])
    lines = [line.split(maxsplit=1) for line in model.summary().splitlines()]
    for expected in (
        ["constant", "one"],
        ["collinear", "a, twin"],
        ["rows", "used  1,000"],
        ["one", "0"],
    ):
        assert expected in lines
    assert model.coef_[0] == pytest.approx(model.coef_[4])


@pytest.mark.parametrize("d", [2000, 5000])
def test_start_and_end_times_beside_many_dummies(rng, d):
    ids, times, lengths = rng.integers(0, d, 30_000), *rng.standard_normal((2, 30_000))
    dummies = sparse.csr_array((np.ones(30_000), ids, np.arange(30_001)), (30_000, d))
    y = rng.standard_normal(d)[ids] + 3 * lengths + rng.standard_normal(30_000)
    X = sparse.hstack([dummies, 1.7e9 + 1e7 * times[:, None] + np.outer(lengths, [0, 30])], "csr")
    assert GDRegressor().fit(X, y).coef_[-1] == pytest.approx(0.1, rel=0.01)


def test_one_pass_is_enough_for_a_perfect_fit(base):
    assert GDRegressor(max_iter=1).fit(base[0], base[0] @ [1, 2, 3]).converged_
