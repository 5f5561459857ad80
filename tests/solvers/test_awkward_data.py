"""Data that is only a little awkward, each kind beside an independent answer."""

import itertools
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning

from fastgd import GDRegressor, SGDRegressor
from tests.oracles import excess, least_squares, objective


def dummies(codes):
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def least_pinball(A, y, q):
    """By the dual linear programme. A must be well conditioned, and span the intercept."""
    return -linprog(-y, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=(q - 1, q)).fun / len(y)


def in_chunks(X, y, count):
    return list(zip(np.array_split(X, count), np.array_split(y, count), strict=True))


@pytest.mark.parametrize("shape", [(4, 160), (30, 5000)], ids=str)
@pytest.mark.parametrize("digits", [4, 6, 9])
def test_short_tables_of_nearly_rank_one_are_interpolated(rng, shape, digits):
    z = rng.normal(size=(shape[0], 1))
    X, y = (z @ rng.normal(size=(1, shape[1]))).round(digits), rng.normal(size=shape[0])
    assert_allclose(GDRegressor().fit(X, y).predict(X), y, atol=1e-4)


def jittered(rng, dtype):
    """A column of signal, and one of shares that add up to 1 but for their rounding."""
    shares = rng.dirichlet(np.ones(4), 500).astype(dtype)
    x, total = rng.normal(size=500), shares.sum(axis=1)
    assert len(set(total)) > 1
    return {"x": x, "total": total}, 2 * x + rng.normal(size=500)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("model", [GDRegressor(), SGDRegressor(random_state=0)], ids=["GD", "SGD"])
def test_a_column_that_is_constant_but_for_rounding_gets_zero(rng, model, form, degree, dtype):
    columns, y = jittered(rng, dtype)
    model.set_params(degree=degree).fit(form(columns), y)
    assert not model.coef_[["total" in name for name in model.term_names_]].any()
    assert model.coef_[0] == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("chunks", [5, 500])
@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("make", [GDRegressor, SGDRegressor])
def test_such_a_column_stays_constant_from_chunk_to_chunk(rng, make, degree, chunks, dtype):
    columns, y = jittered(rng, dtype)
    model = make(degree=degree, random_state=0)
    for chunk in in_chunks(np.transpose(list(columns.values())).astype(dtype), y, chunks):
        model.partial_fit(*chunk)
    assert not model.coef_[["x1" in name for name in model.term_names_]].any()


@pytest.mark.parametrize("chunks", [1, 7])
def test_a_rare_real_change_is_not_rounding(rng, chunks):
    X = np.full((100_000, 1), 1e6, np.float32)
    X[77] += 10
    y = X[:, 0] - 1e6 + 0.01 * rng.normal(size=len(X))
    assert GDRegressor().fit_stream(in_chunks(X, y, chunks)).coef_ == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("extra_rows", [0, 1, 9])
@pytest.mark.parametrize("degree", [2, 3])
def test_powers_of_a_column_with_two_levels_interpolate_between_them(rng, extra_rows, degree):
    X = np.array(list(itertools.product([0.1, 0.3], [1.0, 2, 3, 4], [10.0, 20, 30, 40])) * 30)
    X = np.r_[X, X[:extra_rows]]
    y = 15 * X[:, 0] + X[:, 1] ** 2 + 0.1 * X[:, 2] + 0.1 * rng.normal(size=len(X))
    assert GDRegressor(degree=degree).fit(X, y).predict([[0.2, 2, 20]]) == pytest.approx(9, 0.02)


def shops(rng, kind, levels, m=8000):
    """Dummies beside close dense columns; the same span, well conditioned; and a target."""
    shop = rng.integers(0, levels, m)
    if kind == "price and total":
        price, fee = rng.lognormal(10, 1, m), rng.uniform(0, 10, m)
        given, plain = np.c_[price, price + fee], np.c_[price / price.std(), fee]
    else:
        year = rng.integers(2015, 2025, (m, 1)) * 1.0
        given, plain = year ** [1, 2, 3], ((year - 2019.5) / 3) ** [1, 2, 3]
    y = plain[:, -1] + rng.normal(size=levels)[shop] + rng.normal(size=m)
    return *(sparse.hstack([dummies(shop), part], "csr") for part in (given, plain)), y


@pytest.mark.parametrize("kind", ["price and total", "cubic trend"])
@pytest.mark.parametrize(("levels", "quantile"), [(1000, 0.5), (4000, 0.05), (6000, 0.5)])
def test_quantiles_with_dummies_beside_close_columns(rng, kind, levels, quantile):
    X, plain, y = shops(rng, kind, levels)
    model = GDRegressor("quantile", quantile=quantile).fit(X, y)
    assert objective(model, X, y) <= least_pinball(plain, y, quantile) * (1 + 2e-5)


@pytest.mark.parametrize("alpha", [0.0, 1e-9])
def test_close_dense_columns_beside_sparse_ones_that_are_not_one_hot(rng, alpha):
    X, plain, y = shops(rng, "price and total", 5000, m=40_000)
    other = 2 * dummies(rng.integers(0, 500, len(y)))
    model = GDRegressor(alpha=alpha).fit(sparse.hstack([other, X], "csr"), y)
    expected = GDRegressor(alpha=alpha).fit(sparse.hstack([other, plain], "csr"), y)
    assert model.loss_history_[-1] == pytest.approx(expected.loss_history_[-1], rel=1e-7)
    assert np.isnan(model.optimality_gap_) == (alpha == 0)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("m", [300, 2000])
def test_powers_of_the_year_as_columns(rng, form, m):
    year = rng.integers(2010, 2025, (m, 1)) * 1.0
    X, plain = year ** [1, 2, 3, 4], ((year - 2017) / 4.3) ** [1, 2, 3, 4]
    y = plain[:, 3] + plain[:, 0] + 0.1 * rng.normal(size=m)
    model = GDRegressor().fit(form(X), y)
    assert objective(model, X, y) == pytest.approx(least_squares(plain, y)[2], rel=1e-5)


def exact_ridge(x, y, degree, alpha):
    """The least objective, by elimination in fractions."""
    rows = np.c_[
        [[Fraction(int(v)) ** k for k in range(degree + 1)] for v in x], [*map(Fraction, y)]
    ]
    M = rows.T @ rows / len(y) + np.diag([0, *[Fraction(alpha)] * degree, 0])
    for i in range(degree + 1):
        M[i + 1 :] -= np.outer(M[i + 1 :, i] / M[i, i], M[i])
    return float(M[-1, -1]) / 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("degree", range(2, 10))
@pytest.mark.parametrize(("first", "alpha"), [(1990, 0.01), (1_700_000_000, 1e-30)])
def test_a_ridge_polynomial_far_from_zero_is_right_or_says_so(rng, degree, first, alpha):
    x, z = first + np.arange(35), np.linspace(-1.7, 1.7, 35)
    y = 10 * np.sin(2.5 * z) + z * z + 0.3 * rng.normal(size=35)
    model = GDRegressor(degree=degree, alpha=alpha).fit(x[:, None], y)
    reached = objective(model, x[:, None], y)
    assert not model.converged_ or reached <= exact_ridge(x, y, degree, alpha) * (1 + 1e-6)
    assert model.converged_ or degree > 3 or first > 1990


@pytest.mark.parametrize("fill", [1e6, -1e15, 9.97e36])
@pytest.mark.parametrize("loss", ["huber", "quantile", "epsilon_insensitive"])
def test_the_size_of_a_fill_value_among_ten_rows_does_not_matter(fill, loss):
    X, y = np.arange(10.0)[:, None], np.array([1.1, 2.9, 5.2, 0, 9.1, 11, 12.9, 15.2, 16.9, 19.1])
    y[3] = np.sign(fill) * 30
    expected = GDRegressor(loss).fit(X, y).coef_
    y[3] = fill
    assert GDRegressor(loss).fit(X, y).coef_ == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("quantile", [1e-6, 0.999, 0.9999])
def test_quantiles_far_in_the_tail(rng, quantile):
    X = np.c_[rng.integers(0, 3, 3000), rng.normal(size=3000)]
    y = X @ [-1, 0.2] + rng.standard_t(3, 3000) * (1 + X[:, 0])
    best = least_pinball(np.c_[X, np.ones(3000)], y, quantile)
    assert objective(GDRegressor("quantile", quantile=quantile).fit(X, y), X, y) <= best * 1.00002


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize("penalty", ["l1", "elasticnet"])
@pytest.mark.parametrize("chunks", [1, 3])
def test_a_lasso_on_start_and_end_times(rng, loss, penalty, chunks):
    start, lasts = 1.7e9 + rng.uniform(0, 3e7, 5000), rng.exponential(1, 5000)
    X, y = np.c_[start, start + lasts], 5 * lasts + rng.normal(size=5000)
    model = GDRegressor(loss, penalty=penalty, alpha=1e-6).fit_stream(in_chunks(X, y, chunks))
    expected = GDRegressor(loss).fit(np.c_[start, lasts], y).coef_[1]
    assert_allclose(model.coef_, [-expected, expected], rtol=1e-4)


def test_many_terms_on_few_rows_take_memory_in_proportion(rng):
    X = rng.normal(size=(20, 10))
    tracemalloc.start()
    model = GDRegressor(degree=8).fit(X, X.sum(axis=1))  # 43,757 terms: 7 MB if all were stored
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert_allclose(model.predict(X), X.sum(axis=1), atol=1e-9)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_tol_means_the_same_for_a_weighted_stream(base, rng, loss):
    (X, y), weights = base, rng.lognormal(0, 3, 1000)
    y[::50] += 1e6
    chunks = list(zip(*(np.split(part, 4) for part in (X, y, weights)), strict=True))
    table, stream = GDRegressor(loss).fit(X, y, weights), GDRegressor(loss).fit_stream(chunks)
    allowed = (1e-9 if loss == "huber" else 2e-5) * 4 * 0.25  # residuals are under a quarter
    assert max(table.optimality_gap_, stream.optimality_gap_) <= allowed
    assert_allclose(stream.coef_, table.coef_, atol=2e-3)


def test_the_advice_to_read_a_stream_again_works(base, rng):
    (X, y), hidden = base, rng.normal(size=1000)
    chunks = in_chunks(np.c_[X, X[:, 0] + 1e-7 * hidden], y + hidden, 3)
    with pytest.warns(ConvergenceWarning, match="can be read again"):
        GDRegressor().fit_stream(iter(chunks))
    assert GDRegressor().fit_stream(chunks).loss_history_[-1] < 0.006


def test_the_advice_to_take_a_difference_works(base, rng):
    (X, y), hidden = base, rng.normal(size=1000)
    twin = X[:, 0] + 1e-13 * hidden
    with pytest.warns(ConvergenceWarning, match="by their difference"):
        GDRegressor().fit(np.c_[X, twin], y + hidden)
    X = np.c_[X, twin - X[:, 0]]
    assert excess(GDRegressor().fit(X, y + hidden), X, y + hidden) < 1e-9


def test_the_advice_to_add_a_ridge_works(monkeypatch, rng):
    monkeypatch.setattr("fastgd.solvers.optimum.costs.fits_in_memory", lambda n_bytes: False)
    X = sparse.hstack([2 * dummies(rng.integers(0, 2500, 12_000)) for _ in range(2)], "csr")
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=12_000)
    with pytest.warns(ConvergenceWarning, match="L2 penalty"):
        GDRegressor("quantile").fit(X, y)
    assert GDRegressor("quantile", alpha=1e-3).fit(X, y).converged_


def test_the_advice_to_pass_an_array_works(monkeypatch, rng):
    monkeypatch.setattr("fastgd.data.source.MAX_COLLECTED_VALUES", 0)
    X = np.c_[dummies(rng.integers(0, 100, 300)).toarray(), rng.normal(size=(300, 60))]
    model, y = GDRegressor("quantile", quantile=0.001, tol=1e-11), rng.normal(size=300)
    with pytest.warns(ConvergenceWarning, match="as an array"):
        model.fit_stream(in_chunks(X, y, 2))
    assert model.fit(X, y).converged_


@pytest.mark.parametrize("parameters", [{"degree": 6}, {}, {"degree": 2, "alpha": 1e-12}], ids=str)
def test_the_summary_prints_a_form_that_gives_the_predictions(rng, parameters):
    x = (1.7e9 if not parameters else 1e5) + rng.uniform(0, 30, 200)
    model = GDRegressor(**parameters).fit(x[:, None], np.sin(x / 5) + (x - x.mean()) ** 2 / 100)
    text = model.summary().split("predict does:")[1].replace("^", "**")
    names = {"x0": x}
    exec("\n".join(re.findall(r"^z\d+ = .*", text, re.M)), names)
    rows = re.findall(r"^(\S.*?)  +(\S+)$", text.replace("(intercept)", "1"), re.M)[1:]
    fitted = sum(float(coefficient) * eval(term, names) for term, coefficient in rows)
    assert_allclose(fitted, model.predict(x[:, None]), atol=1e-7)


def test_the_summary_of_an_ordinary_fit_has_one_form(base):
    for degree in 1, 3:
        assert "cancel" not in GDRegressor(degree=degree).fit(*base).summary()
