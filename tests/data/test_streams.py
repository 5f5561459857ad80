import pickle
import sqlite3
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from fastgd import GDRegressor, SGDRegressor
from fastgd.data.memory import order
from fastgd.data.memory.table import Table
from fastgd.solvers.losses import LOSSES
from tests.oracles import correlated, excess, objective, scattered


def chunks_of(count, *arrays):
    return list(zip(*(np.array_split(array, count) for array in arrays), strict=True))


@given(
    cuts=st.lists(st.integers(0, 400), max_size=5).map(sorted),
    loss=st.sampled_from(list(LOSSES)),
    options=st.sampled_from(
        [{}, {"degree": 2}, {"alpha": 0.1, "penalty": "elasticnet"}, {"fit_intercept": False}]
    ),
    form=st.sampled_from([np.array, sparse.csr_array]),
)
def test_streamed_equals_in_memory(cuts, loss, options, form):
    rng = np.random.default_rng(len(cuts))
    (X, y), weights = correlated(rng, 400, 4), rng.integers(0, 3, 400)
    chunks = [(form(X[i]), y[i], weights[i]) for i in np.split(np.argsort(y), cuts)]
    streamed = GDRegressor(loss, **options).fit_stream(lambda: iter(chunks))
    expected = objective(GDRegressor(loss, **options).fit(X, y, weights), X, y, weights)
    limit = 1e-9 if loss == "squared_error" else 1e-4
    assert objective(streamed, X, y, weights) == pytest.approx(expected, rel=limit)


def test_a_very_wide_sparse_stream(rng):
    X = scattered(rng, 3000, 5000, 0.003)
    y, model = X @ rng.standard_normal(5000), GDRegressor(alpha=1e-3)
    chunks = [(X[k : k + 1000], y[k : k + 1000]) for k in (0, 1000, 2000)]
    assert_allclose(model.fit_stream(chunks).predict(X), model.fit(X, y).predict(X), atol=1e-3)
    with pytest.raises(ValueError, match="several passes"):
        model.fit_stream(iter(chunks))


def test_one_pass_over_a_generator_is_exact(base):
    model = GDRegressor(degree=2).fit_stream(iter(chunks_of(7, *base)))
    assert (model.n_iter_, model.n_samples_seen_) == (1, 1000)
    assert_allclose(model.coef_, GDRegressor(degree=2).fit(*base).coef_, atol=1e-12)


@pytest.mark.parametrize("model", [GDRegressor("huber"), SGDRegressor()])
def test_a_generator_is_refused_untouched_where_one_pass_is_not_enough(base, model):
    chunks = iter(chunks_of(4, *base))
    with pytest.raises(ValueError, match="fresh iterator"):
        model.fit_stream(chunks)
    assert len(list(chunks)) == 4


@pytest.mark.parametrize("options", [{}, {"degree": 2}, {"loss": "huber"}], ids=str)
def test_stochastic_descent_on_a_stream(rng, options):
    X, y = correlated(rng, 20_000, 5)
    model = SGDRegressor(random_state=0, **options).fit_stream(chunks_of(10, X, y))
    exact = GDRegressor(epsilon=model.epsilon_ or "auto", **options).fit(X, y)
    assert objective(model, X, y) < 1.01 * objective(exact, X, y)


@pytest.mark.parametrize("model", [GDRegressor("huber"), SGDRegressor(max_iter=3, tol=None)])
def test_bad_streams_leave_the_model_as_it_was(base, model):
    (X, y), good = base, chunks_of(4, *base)
    before, spent = pickle.dumps(model.fit(X, y)), iter(good)

    def failing():
        yield from good
        raise OSError("disk")

    for chunks, error, message in [
        (failing, OSError, "disk"),
        ([], ValueError, "empty"),
        (lambda: spent, ValueError, "0 when it was read again"),
        ([*good, (X[:, :2], y)], ValueError, "Chunk 4 .* columns changed"),
        (lambda: iter([*good, (X * np.nan, y)]), ValueError, "X, column 0, row 0 is NaN"),
        ((X, y), ValueError, r"expected \(X, y\)"),
    ]:
        with pytest.raises(error, match=message):
            model.fit_stream(chunks)
    assert pickle.dumps(model) == before
    assert not [thread for thread in threading.enumerate() if "stream" in thread.name]


def test_a_source_may_refill_one_buffer(rng):
    X, y = correlated(rng, 200_000, 10)

    def refilled():
        buffer = np.empty((20_000, 10))
        for rows, targets in chunks_of(10, X, y):
            buffer[:] = rows
            yield buffer, targets

    assert excess(GDRegressor().fit_stream(refilled), X, y) < 1e-12


def test_a_source_may_be_tied_to_its_thread(base):
    database = sqlite3.connect(":memory:")
    database.execute("create table t (a, b, c, y)")
    database.executemany("insert into t values (?, ?, ?, ?)", np.c_[base].tolist())

    def fetched():
        cursor = database.execute("select * from t")
        while (rows := np.array(cursor.fetchmany(100))).size:
            yield rows[:, :3], rows[:, 3]

    assert excess(GDRegressor().fit_stream(fetched), *base) < 1e-12
    database.close()


def test_a_memory_map_is_read_in_long_runs(rng, tmp_path, monkeypatch):
    X, y = correlated(rng, 200_000, 8)
    np.save(tmp_path / "X.npy", X)
    mapped, runs, copy_rows = np.load(tmp_path / "X.npy", mmap_mode="r"), [], Table.copy_rows
    monkeypatch.setattr(order, "_DISK_BYTES", 0)
    monkeypatch.setattr(order, "_DISK_VALUES", 2**19)
    monkeypatch.setattr("fastgd.solvers.stepper._COPIED_VALUES", 0)

    def counting(table, start, stop, **options):
        runs.append(np.count_nonzero(np.diff(table.rows[start:stop]) != 1) + 1)
        return copy_rows(table, start, stop, **options)

    monkeypatch.setattr(Table, "copy_rows", counting)
    assert excess(GDRegressor().fit(mapped, y), X, y) < 1e-12
    assert excess(SGDRegressor(max_iter=1, random_state=0).fit(mapped, y), X, y) < 0.01
    assert len(X) / sum(runs) > 500
