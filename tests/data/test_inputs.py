"""Every kind of input, through every interface that takes it."""

import datetime
import pickle
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastgd
from fastgd import GDRegressor, SGDRegressor


def frame(X):
    return pd.DataFrame(X, columns=[f"c{j}" for j in range(X.shape[1])])


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def misaligned(X):
    out = np.zeros(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    out[:] = X
    return out


def untidy_csr(X):
    """Each value stored as two halves, with the columns in falling order and 64-bit indices."""
    tidy = sparse.csr_array(X[:, ::-1])
    parts = (
        np.repeat(tidy.data / 2, 2),
        np.repeat(X.shape[1] - 1 - tidy.indices, 2),
        2 * tidy.indptr,
    )
    return sparse.csr_array((parts[0], *(part.astype(np.int64) for part in parts[1:])), X.shape)


def in_chunks(X):
    return pa.concat_tables([pa.table(frame(part)) for part in np.array_split(X, 7)])


FORMS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 2, 1)[::2, ::2],
    "some columns": lambda X: np.c_[X, X + np.nan][:, : X.shape[1]],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "misaligned": misaligned,
    **{
        kind: partial(np.asarray, dtype=kind)
        for kind in (">f8", ">i2", "f4", "i8", "i4", "i1", "u1", "u8")
    },
    "pandas": frame,
    "pandas mixed": lambda X: frame(X).astype(
        {"c0": "i4", "c1": "Int64", "c2": "Float32", "c3": "int64[pyarrow]"}
    ),
    "polars": lambda X: pl.from_arrow(in_chunks(X), rechunk=False).cast({"c0": pl.Int16}),
    "arrow": in_chunks,
    "csr": sparse.csr_matrix,
    "untidy csr": untidy_csr,
}
CONVERTED = {
    "list": np.ndarray.tolist,
    "object": partial(np.asarray, dtype=object),
    "f2": partial(np.asarray, dtype="f2"),
    "masked": np.ma.masked_invalid,
    "csc": sparse.csc_array,
    "coo of integers": partial(sparse.coo_array, dtype=int),
    "decimal": lambda X: pl.from_pandas(frame(X)).cast({"c0": pl.Decimal(9, 2)}),
}
INTERFACES = {
    "batch": lambda X, y: fastgd.batch_gradient_descent(X, y, 0.01, 1).theta,
    "stochastic": lambda X, y: (
        fastgd.stochastic_gradient_descent(X, y, 1e-4, 1, shuffle=True, random_state=0).theta
    ),
    "minibatch": lambda X, y: fastgd.minibatch_gradient_descent(X, y, max_iter=1).theta,
    "cost": lambda X, y: fastgd.cost(X, y, np.ones(np.shape(X)[1] + 1)),
    "GDRegressor": lambda X, y: GDRegressor().fit(X, y).predict(X),
    "SGDRegressor": lambda X, y: SGDRegressor(random_state=0).partial_fit(X, y).predict(X),
}


def counts(rng, m, d):
    X = rng.integers(0, 5, (m, d)) * (rng.random((m, 1)) < 0.9)  # some rows are empty
    return X.astype(float), X @ np.arange(d) + rng.standard_normal(m)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("form", FORMS | CONVERTED)
def test_every_form_gives_the_same_answer(rng, form, interface):
    X, y = counts(rng, 1003, 9)
    run = INTERFACES[interface]
    assert_allclose(run((FORMS | CONVERTED)[form](X), y), run(X, y), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "form",
    [
        pd.Series,
        pl.Series,
        pa.array,
        list,
        lambda y: y[:, None],
        lambda y: y.astype(">f8"),
        lambda y: y[::-1].copy()[::-1],
    ],
)
def test_every_form_of_target(base, form):
    assert_allclose(
        GDRegressor().fit(base[0], form(base[1])).coef_.ravel(), GDRegressor().fit(*base).coef_
    )


@pytest.mark.parametrize("form", ["fortran", "strided", "f4", "pandas", "polars", "arrow"])
def test_every_form_of_several_targets(rng, form):
    X, Y = counts(rng, 3000, 9)[0], counts(rng, 3000, 5)[0]
    for rows in X, sparse.csr_array(X * (X > 3)):
        for model in GDRegressor("huber"), SGDRegressor(max_iter=1, tol=None, random_state=0):
            assert_allclose(model.fit(rows, FORMS[form](Y)).coef_, model.fit(rows, Y).coef_)


@pytest.mark.parametrize("m", [50, 3000])  # short frames are read another way
def test_odd_columns_in_short_and_long_frames(rng, m):
    X, y = counts(rng, m, 2)
    wide = pl.DataFrame({"a": X[:, 0], "b": X[:, 1]}).cast({"a": pl.Int128})
    assert_allclose(GDRegressor().fit(wide, y).coef_, GDRegressor().fit(X, y).coef_)
    nothing = pl.DataFrame({"a": [], "b": []}), pl.Series([])
    assert GDRegressor().fit_stream([(wide, y), nothing]).n_samples_seen_ == m
    for given, message in (
        (pd.DataFrame({"a": pd.array([True, None] * (m // 2))}), "'a', row 1 is NaN or missing"),
        (pl.DataFrame({"a": [None] * m}), "'a', row 0 is NaN or missing"),
        (pa.table({"a": [None] * m}), "'a', row 0 is NaN or missing"),
        (pd.DataFrame(X, columns=["a", "a"]), "more than one column named 'a'"),
    ):
        with pytest.raises(ValueError, match=message):
            GDRegressor().fit(given, y)


def test_booleans(rng):
    X, y = rng.random((300, 2)) < 0.5, rng.random(300)
    for given in X, frame(X), frame(X).astype("boolean"), pl.DataFrame(X), in_chunks(X):
        assert_allclose(GDRegressor().fit(given, y).coef_, GDRegressor().fit(1.0 * X, y).coef_)


@pytest.mark.parametrize("form", FORMS)
def test_no_form_is_copied_whole(rng, form):
    X, y = counts(rng, 150_000, 60)
    given = FORMS[form](X)
    for model in GDRegressor(), SGDRegressor(max_iter=1, tol=None):
        model.fit(given, y)  # compiling takes memory too
        tracemalloc.start()
        model.fit(given, y).predict(given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.3 * X.nbytes


def with_cell(X, value, row=7, column=1):
    X = X.astype(type(value) if isinstance(value, float) else object)
    X[row, column] = value
    return X


def broken_csr(X, array, place, value):
    X = sparse.csr_array(X)
    getattr(X, array)[place] = value
    return X


BAD_X = {
    "NaN": (lambda X: with_cell(X, np.nan), "X, column 1, row 7 is NaN"),
    "infinity": (lambda X: frame(with_cell(X, -np.inf)), "X, column 'c1', row 7 is infinity"),
    "huge": (lambda X: with_cell(X, 1e200), "X, column 1, row 7 is 1e.200, too large"),
    "sparse NaN": (lambda X: sparse.csr_array(with_cell(X, np.nan)), "X, column 1, row 7 is NaN"),
    "masked": (
        lambda X: np.ma.masked_invalid(with_cell(X, np.nan)),
        "X, column 1, row 7 is masked",
    ),
    "masked rows": (
        lambda X: list(np.ma.masked_equal(with_cell(X, -9999.0), -9999)),
        "X, column 1, row 7 is masked",
    ),
    "date cell": (lambda X: with_cell(X, np.datetime64("2020-01-01")), "column 1, row 7 holds"),
    "date in a list": (
        lambda X: with_cell(X, np.datetime64("2020-01-01")).tolist(),
        "column 1, row 7 holds",
    ),
    "NA cell": (lambda X: with_cell(X, pd.NA), "column 1, row 7 is NaN or missing"),
    "duration cell": (lambda X: with_cell(X, np.timedelta64(3, "D")), "column 1, row 7 holds"),
    "time cell": (lambda X: frame(with_cell(X, datetime.time(3))), "'c1', row 7 holds"),
    "complex cell": (lambda X: with_cell(X, np.complex64(1j)), "column 1, row 7 holds"),
    "None": (lambda X: with_cell(X, None), "X, column 1, row 7 is NaN"),
    "null": (
        lambda X: pl.from_pandas(frame(with_cell(X, np.nan))),
        "X, column 'c1', row 7 is NaN or missing",
    ),
    "NA": (
        lambda X: frame(with_cell(X, np.nan)).astype("Float64"),
        "X, column 'c1', row 7 is NaN or missing",
    ),
    "text cell": (lambda X: with_cell(X, "1.5"), "X, column 1, row 7 holds '1.5'"),
    "text": (
        lambda X: frame(X).astype({"c2": str}),
        "X, column 'c2' (holds text that is mostly numbers|has the type str)|holds .* not a real",
    ),
    "dates": (
        lambda X: frame(X).assign(c0=pd.Timestamp(0)),
        "X, column 'c0' has the type datetime",
    ),
    "complex": (lambda X: X + 1j, "Complex data not supported"),
    "short": (lambda X: X[1:], "X has 999 rows, but y has 1000"),
    "index too large": (
        lambda X: broken_csr(X, "indices", 22, 3),
        "X, row 7 has a column index out of range",
    ),
    "negative index": (
        lambda X: broken_csr(X, "indices", 22, -1),
        "X, row 7 has a column index out of range",
    ),
    "falling indptr": (lambda X: broken_csr(X, "indptr", 8, 0), "indptr decreases at row 7"),
}


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("fault", BAD_X)
def test_bad_features_are_named(base, fault, interface):
    spoil, message = BAD_X[fault]
    with pytest.raises(ValueError, match=message):
        INTERFACES[interface](spoil(base[0]), base[1])


@pytest.mark.parametrize("interface", INTERFACES)
def test_bad_targets_and_no_rows_are_named(base, interface):
    X, y = base
    with pytest.raises(ValueError, match="no rows"):
        INTERFACES[interface](X[:0], y[:0])
    y[900] = np.inf
    with pytest.raises(ValueError, match="y, row 900 is infinity"):
        INTERFACES[interface](X, y)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    "model",
    [
        GDRegressor(),
        GDRegressor(degree=2),
        SGDRegressor(),
        SGDRegressor("huber", standardize=False, eta0=0.01, tol=1e-3),
    ],
    ids=str,
)
def test_a_refused_call_leaves_the_model_as_it_was(base, model, method):
    X, y = base
    before, call = pickle.dumps(model.fit(X, y)), getattr(model, method)
    for spoil, _ in BAD_X.values():
        with pytest.raises((ValueError, UserWarning)):
            call(spoil(X), y)
    with pytest.raises(ValueError, match="sample_weight, row 0 is -1"):
        call(X, y, sample_weight=-np.ones(1000))
    assert pickle.dumps(model) == before


def test_masked_targets_in_a_list_are_refused(base):
    with pytest.raises(ValueError, match="y, row 0 is masked"):
        GDRegressor().fit(base[0], list(np.ma.masked_equal(base[1], base[1][0])))


def dummies_and_prices(rng, m=6000):
    table = pd.DataFrame({"price": rng.random(m), "shop": rng.integers(0, 500, m).astype(str)})
    return pd.get_dummies(table, sparse=True), rng.standard_normal(m)


def test_a_frame_of_sparse_columns_stays_sparse(rng):
    X, y = dummies_and_prices(rng)
    X["ones"] = pd.arrays.SparseArray(1.0 + (np.arange(len(X)) < 90), fill_value=1.0)
    dense = X.astype(pd.SparseDtype(float, 0)).sparse.to_dense()
    for model in GDRegressor(alpha=0.01), SGDRegressor(max_iter=2, tol=None, random_state=0):
        expected = model.fit(dense, y).predict(dense)
        assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-4)
    assert list(model.feature_names_in_) == list(X)
    tracemalloc.start()
    model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size  # which is what the dummies would take as dense booleans


def test_gaps_in_a_frame_of_sparse_columns_are_named(rng):
    X, y = dummies_and_prices(rng)
    X["gappy"] = pd.arrays.SparseArray(np.r_[1.0, np.full(len(X) - 1, np.nan)])
    with pytest.raises(ValueError, match="column 'gappy', row 1 is NaN"):
        GDRegressor().fit(X, y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("library", ["jax", "torch"])
def test_arrays_of_other_libraries_on_the_cpu(rng, library, dtype):
    X, y = counts(rng, 300, 4)
    if library == "jax":
        given = pytest.importorskip("jax.numpy").asarray(X, dtype)
    else:
        torch = pytest.importorskip("torch")
        given = torch.tensor(X, dtype=getattr(torch, dtype), requires_grad=True)
    assert_allclose(GDRegressor().fit(given, y).predict(given), GDRegressor().fit(X, y).predict(X))


def labelled(labels):
    return lambda X, order: pd.DataFrame(X[:, order], columns=[labels[j] for j in order])


NAMES = ["a", "b", "c"]
LABELLED = {
    "text": labelled(NAMES),
    "NumPy text": labelled(np.array(NAMES)),
    "integers": labelled([0, 1, 2]),
    "mixed": labelled(["age", 0, 1.5]),
    "dates": labelled(pd.date_range("2020", periods=3)),
    "tuples": labelled([("a", 1), ("a", 2), ("b", 1)]),
    "polars": lambda X, order: pl.from_pandas(labelled(NAMES)(X, order)),
    "arrow": lambda X, order: pa.table(labelled(NAMES)(X, order)),
    "record batch": lambda X, order: pa.RecordBatch.from_pandas(labelled(NAMES)(X, order)),
}


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
@pytest.mark.parametrize("kind", LABELLED)
def test_columns_must_be_those_of_the_fit(base, estimator, kind):
    (X, y), label = base, LABELLED[kind]
    model = pickle.loads(pickle.dumps(estimator().fit(label(X, [0, 1, 2]), y)))
    assert model.partial_fit(label(X, [0, 1, 2]), y).score(label(X, [0, 1, 2]), y) > 0.99
    for other, message in (label(X, [1, 0, 2]), "same order"), (frame(X), "- c1"):
        for call in model.predict, partial(model.partial_fit, y=y), partial(model.score, y=y):
            with pytest.raises(ValueError, match=message):
                call(other)
    with pytest.raises(ValueError, match="columns changed"):
        model.fit_stream([(label(X, [0, 1, 2]), y), (label(X, [1, 0, 2]), y)])
    assert model.fit(X, y).score(LABELLED["integers"](X, [0, 1, 2]), y) > 0.99


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
def test_targets_must_keep_their_order(base, estimator):
    X, Y = base[0], pd.DataFrame({"up": base[1], "down": -base[1]})
    model, swapped = estimator().fit(X, Y), Y[["down", "up"]]
    assert model.score(X, Y.add_prefix("true_")) > 0.99
    for call in model.score, model.partial_fit, lambda *chunk: model.fit_stream([(X, Y), chunk]):
        with pytest.raises(ValueError, match="'down' was column 1 of y"):
            call(X, swapped)


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
def test_too_many_terms_are_refused_before_any_allocation(estimator):
    tracemalloc.start()
    with pytest.raises(ValueError, match="268,318,178,225 terms, and the limit is 1,000,000"):
        estimator(degree=5).fit(np.ones((3, 500)), np.ones(3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_values_whose_squares_underflow_are_refused(base):
    with pytest.raises(ValueError, match="column 2 is too small"):
        GDRegressor().fit(base[0] * [1, 1, 1e-170], base[1])
