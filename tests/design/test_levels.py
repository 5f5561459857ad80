"""Names, order and conventions of levels and gap terms, and what is refused."""

import datetime
import pickle
import pickletools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from benchmarks.race import peak_bytes
from fastgd import GDRegressor, SGDRegressor, scan
from fastgd.data.design import design
from tests.design.explicit import CONTAINERS, chunks, explicit


@pytest.fixture(params=[GDRegressor, SGDRegressor])
def model(request):
    return request.param(missing="impute", random_state=0)


def names_of(values, frame=pd.DataFrame, **options):
    model = GDRegressor(**options).fit(frame({"f": values}), np.arange(len(values)))
    return [name[2:-1] for name in model.term_names_]


def test_terms_stand_where_their_columns_stood(trips, model):
    model.set_params(degree=2, interaction_only=True).fit(trips[0], trips[1])
    cities = ["Bern", "Oslo", "Rome", "'missing'", "Åre", "missing"]
    assert list(model.term_names_[:9]) == [
        "km",
        *(f"city[{c}]" for c in cities),
        "wait",
        "wait[missing]",
    ]
    assert list(model.term_names_[-5:]) == ["driver[d9]", "hour", "km wait", "km hour", "wait hour"]
    assert model.categories_["city"].tolist() == ["Bern", "Oslo", "Rome", "missing", "Åre", None]
    assert "city[Oslo]" in model.summary()


def test_levels_are_in_their_declared_order_or_sorted():
    sizes, met = ["small", "medium", "unused", "large"], ["large", "small", "medium"]
    ordered = pd.Categorical(met, sizes, ordered=True)
    assert names_of(ordered) == names_of(ordered, pa.table) == ["small", "medium", "large"]
    assert names_of(pl.Series(met, dtype=pl.Enum(sizes)), pl.DataFrame) == names_of(ordered)
    assert names_of(ordered, drop_first=True) == ["medium", "large"]
    assert names_of(ordered.as_unordered()) == sorted(met)
    assert names_of(pl.Series(met, dtype=pl.Categorical), pl.DataFrame) == sorted(met)
    assert names_of([10, 9, None], categorical_features=["f"]) == ["9", "10", "missing"]
    assert names_of([2, "b", 0.5, 1.0], categorical_features=[0]) == ["0.5", "1", "2", "b"]


def test_chunks_may_each_declare_a_part_of_the_order():
    parts = [["medium", "large"], ["small", "medium"]]
    stream = [(pd.DataFrame({"f": pd.Categorical(p, p, ordered=True)}), [1, 2]) for p in parts]
    assert GDRegressor().fit_stream(stream).categories_["f"].tolist() == [
        "small",
        "medium",
        "large",
    ]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize(
    "values",
    [
        [True, False, None],
        [2**60 + 1, 2**60, 5],
        [0.5, -1.5, None],
        [7, 3, None],
        [datetime.date(2024, 1, day) for day in (3, 1, 2)],
        [datetime.datetime(2024, 1, day) for day in (3, 1, 2)],
    ],
    ids=str,
)
def test_any_named_column_is_a_factor(frame, values):
    model = GDRegressor(categorical_features=["f"]).fit(frame({"f": values}), [1, 2, 4])
    for other in pd.DataFrame, pl.DataFrame, pa.table:
        assert_allclose(model.predict(other({"f": values[1::-1]})), [2, 1])


def test_without_a_penalty_each_factor_averages_zero(trips, model):
    X, y, weights = trips
    model.fit(X, y, sample_weight=weights)
    terms = explicit(X, weights)
    for span in slice(1, 7), slice(9, 49):
        assert weights @ terms[:, span] @ model.coef_[span] == pytest.approx(0, abs=1e-9)


def test_a_nested_factor_takes_its_groups_means(rng):
    town = rng.integers(0, 40, 500)
    X = pd.DataFrame({"land": town // 10, "town": town}).astype("category")
    y = rng.normal(size=40)[town] + rng.normal(size=500)
    model = GDRegressor().fit(X, y)
    assert_allclose(model.coef_[:4] + model.intercept_, pd.Series(y).groupby(town // 10).mean())
    assert "collinear  land[0]" in model.summary()


def test_unknown_levels_contribute_zero(trips, model):
    X, y, _ = trips
    rows = X[:3].assign(driver=["nobody", None, "d1"])
    model.fit(X, y)
    expected = model.predict(rows.assign(driver="d1")) - model.coef_[10] * np.array([1, 1, 0])
    with pytest.warns(UserWarning, match=r"'driver' has 2 row.*\['nobody', None\]") as caught:
        assert_allclose(model.predict(rows), expected)
    assert caught[0].filename == __file__
    assert_allclose(model.set_params(handle_unknown="ignore").predict(rows), expected)
    for call in model.set_params(handle_unknown="error").predict, lambda X: model.score(X, y[:3]):
        with pytest.raises(ValueError, match="unknown levels"):
            call(rows)


def test_a_new_gap_is_filled_with_the_mean(trips, model):
    X, y, weights = trips
    model.fit(X, y, sample_weight=weights)
    filled = X[:5].assign(km=np.average(X["km"], weights=weights))
    for blank in np.nan, None, pd.Series([None] * 5, dtype="str"):
        assert_allclose(model.predict(X[:5].assign(km=blank)), model.predict(filled))


def test_rows_without_weight_or_target_change_nothing(trips):
    X, y, weights = trips
    expected = GDRegressor(missing="impute", alpha=0.1).fit(X, y, weights)
    odd = X[:20].assign(city="Atlantis", km=np.nan, wait=1e6)
    more = pd.concat([odd, X], ignore_index=True)
    for target, weight in (0.0, 0.0), (np.nan, 1.0):
        parts = more, np.r_[[target] * 20, y], np.r_[[weight] * 20, weights]
        for model in clone(expected).fit(*parts), clone(expected).fit_stream(chunks(20, *parts)):
            assert_allclose(model.coef_, expected.coef_)
            assert model.n_dropped_ == 20 * weight


def test_constant_and_empty_columns_get_no_coefficient(trips, model):
    X, y, _ = trips
    X = X.assign(one="a", level=np.where(X["wait"].isna(), np.nan, 0.1), empty=np.nan)
    for fitted in clone(model).fit(X, y), clone(model).fit_stream(chunks(400, X, y)):
        coef = dict(zip(fitted.term_names_, fitted.coef_, strict=True))
        assert [coef[n] for n in ("one[a]", "level", "empty", "empty[missing]")] == [0] * 4


def test_columns_that_are_empty_in_the_first_chunks(trips, tmp_path):
    X, y, _ = trips
    X.loc[:250, ["city", "wait"]] = None
    X.to_csv(tmp_path / "trips.csv", index=False)
    expected = GDRegressor(missing="impute").fit(X, y)
    frames = pd.read_csv(tmp_path / "trips.csv", chunksize=100)
    model = GDRegressor(missing="impute").fit_stream((part, y[part.index]) for part in frames)
    assert_allclose(model.coef_, expected.coef_, atol=1e-9)


@given(
    st.lists(st.sampled_from(["a", "b", "c", "d", None]), min_size=1, max_size=30),
    st.integers(1, 7),
)
def test_any_order_and_chunking_gives_the_means_by_level(values, size):
    X, y = pd.DataFrame({"f": pd.Series(values, dtype="str")}), np.sqrt(np.arange(len(values)))
    for drop_first in False, True:
        model = GDRegressor(drop_first=drop_first)
        for chunk in chunks(size, X, y):
            model.partial_fit(*chunk)
        means = pd.Series(y).groupby(X["f"], dropna=False).transform("mean")
        assert_allclose(model.predict(X), means, atol=1e-9)


@pytest.mark.parametrize(
    "values",
    [["1,250", "3.5", "N/A"], ["N/A", "N/A", "7"], [1.5, 2, "-"], ["$4", "12%", " 1e3", "x"]],
    ids=str,
)
def test_text_that_is_mostly_numbers_is_refused(model, values):
    X, y = pd.DataFrame({"price": values * 20}), np.arange(20.0 * len(values))
    for fit in model.fit, model.partial_fit, lambda *chunk: model.fit_stream([chunk]):
        with pytest.raises(ValueError, match="'price' holds text that is mostly numbers"):
            fit(X, y)
    assert not hasattr(model, "coef_")
    model.set_params(categorical_features=["price"]).partial_fit(X, y)
    assert len(model.coef_) == len(set(values))


def test_a_number_beside_its_text_is_refused(model):
    stream = [(pd.DataFrame({"f": values}), [1, 2, 3]) for values in (["A", "B", "1"], [1, 1, 1])]
    with pytest.raises(ValueError, match="holds '1' both as text"):
        model.set_params(categorical_features=["f"]).fit_stream(stream)


def test_integer_labels_and_positions(base):
    X, y = pd.DataFrame({1: np.arange(1000) % 3, 20: np.arange(1000) % 2}), base[1]
    assert list(GDRegressor(categorical_features=[20]).fit(X, y).categories_) == [1]
    assert list(GDRegressor(categorical_features=["1"]).fit(X, y).categories_) == [0]
    with pytest.raises(ValueError, match="one column's position and another's label"):
        GDRegressor(categorical_features=[1]).fit(X, y)


def test_chunks_that_are_held_back_may_share_a_buffer(trips):
    X, y, _ = trips
    X.loc[:250, "wait"] = None

    def refilled(buffer=np.empty(100)):  # noqa: B008
        for rows, targets in chunks(100, X, y):
            buffer[:] = targets
            yield rows, buffer

    model = GDRegressor(missing="impute")
    assert_allclose(clone(model).fit_stream(refilled).coef_, model.fit(X, y).coef_, atol=1e-9)


def test_masked_cells_and_na_are_gaps(base):
    (X, y), model = base, GDRegressor(missing="impute")
    expected = clone(model).fit(np.where(X > 2, np.nan, X), np.where(y > 9, np.nan, y))
    for rows in np.ma.masked_greater(X, 2), np.where(X > 2, pd.NA, X):
        assert_allclose(model.fit(rows, np.ma.masked_greater(y, 9)).coef_, expected.coef_)


def test_a_score_passes_over_a_chunk_without_weight(trips):
    X, y, weights = trips
    model, idle = (
        GDRegressor(missing="drop").fit(*trips),
        (X[:9], [np.nan] + [1] * 8, [1] + [0] * 8),
    )
    assert model.score([trips, idle]) == pytest.approx(model.score(X, y, weights))
    with pytest.raises(ValueError, match="Chunk 1 of the stream: the columns changed"):
        model.score([trips, (X.iloc[:, ::-1], y)])


def test_files_whose_dictionaries_outgrow_their_indices(tmp_path):
    for k in range(2):
        ids = pd.Categorical([f"id{100 * k + j % 100}" for j in range(300)])
        pd.DataFrame({"f": ids, "y": float(k)}).to_parquet(tmp_path / f"{k}.parquet")
    assert len(GDRegressor().fit_stream(scan(tmp_path, "y")).coef_) == 200


def test_values_that_cannot_be_levels_are_named():
    for frame in pd.DataFrame, pl.DataFrame, pa.table:
        with pytest.raises(ValueError, match="column 'f' cannot be a factor"):
            GDRegressor(categorical_features=["f"]).fit(frame({"f": [[1], [2]]}), [1, 2])


def test_an_identifier_warns(base):
    X = pd.DataFrame({"id": [f"row {k}" for k in range(1000)], "x": base[0][:, 0]})
    with pytest.warns(UserWarning, match="'id' looks like an identifier"):
        GDRegressor().fit(X, base[1])


def test_bad_input_leaves_a_model_as_it_was(trips, model):
    X, y, _ = trips
    before = model.fit(X, y).predict(X)
    for rows, message in (
        (X.assign(hour=np.where(X.index == 7, np.inf, 1)), "'hour', row 7 is infinity"),
        (X.assign(hour=1e200), "'hour', row 0 is 1e"),
        (X.assign(hour=pd.Timestamp(0)), "'hour' has the type datetime"),
        (X[:0], "no rows"),
    ):
        for call in model.fit, model.partial_fit, model.score:
            with pytest.raises(ValueError, match=message):
                call(rows, y[: len(rows)])
    for rows, message in (
        (X.iloc[:, ::-1], "same order"),
        (X.assign(km="far"), "'km'.* (has the type|holds 'far')"),
    ):
        for call in model.predict, lambda rows: model.partial_fit(rows, y):
            with pytest.raises(ValueError, match=message):
                call(rows)
    with pytest.raises(ValueError, match="All 1,500 rows were left out"):
        model.fit(X, y * np.nan)
    assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'wait', row .* is NaN or missing"),
        ({"categorical_features": ["town"]}, "names 'town'"),
        ({"categorical_features": [5]}, "names 5"),
        ({"categorical_features": "city"}, "must be a list"),
        ({"missing": "mean"}, "missing must be"),
        ({"handle_unknown": None}, "handle_unknown must be"),
    ],
    ids=str,
)
def test_bad_parameters(trips, options, message):
    with pytest.raises(ValueError, match=message):
        GDRegressor(**options).fit(*trips)


def test_what_is_not_built_is_refused(trips, base, monkeypatch):
    with pytest.raises(ValueError, match="not available for a sparse X"):
        GDRegressor(missing="impute").fit(sparse.csr_array(base[0]), base[1])
    with pytest.raises(ValueError, match="needs two passes"):
        GDRegressor(missing="impute", degree=2).fit_stream(iter([trips]))
    with pytest.raises(ValueError, match="not yet known"):
        GDRegressor(missing="impute", degree=2).partial_fit(*trips)
    with pytest.raises(ValueError, match="has changed"):
        GDRegressor(missing="impute").fit(*trips).set_params(missing="drop").partial_fit(*trips)
    with pytest.raises(ValueError, match="has changed"):
        GDRegressor().fit(*base).set_params(categorical_features=[0]).partial_fit(*base)
    monkeypatch.setattr(design, "MAX_LEVELS", 45)
    with pytest.raises(ValueError, match="46 levels, and the limit is 45"):
        GDRegressor(missing="impute").fit(*trips)


@pytest.mark.parametrize(
    "options", [{}, {"drop_first": True}, {"degree": 2, "missing": "drop"}], ids=str
)
def test_a_stored_or_edited_model_goes_on(trips, model, options):
    X, y, _ = trips
    early = X["city"].isin(["Rome", "Oslo"]).to_numpy()
    model.set_params(**options).fit(X[early], y[early])
    stored = pickle.dumps(model)
    modules = {text for _, text, _ in pickletools.genops(stored) if str(text).startswith("fastgd")}
    assert modules == {type(model).__module__}
    model = pickle.loads(stored).partial_fit(X[~early], y[~early])
    best = GDRegressor(missing="impute").set_params(**options).fit(X, y)
    if isinstance(model, GDRegressor):
        assert_allclose(model.coef_, best.coef_, atol=1e-8)
    assert model.set_params(warm_start=True).fit(X, y).score(X, y) > 0.99 * best.score(X, y)
    before = model.predict(X)
    model.coef_ = model.coef_ + (model.term_names_ == "city[Rome]")
    assert_allclose(model.predict(X), before + (X["city"] == "Rome"))


def test_validation_rows_and_a_start_by_terms(trips):
    X, y, _ = trips
    best = GDRegressor(missing="impute", drop_first=True).fit(X, y)
    model = SGDRegressor(missing="impute", drop_first=True, eta0=1e-9, max_iter=1, tol=None)
    model.fit(X, y, best.coef_, best.intercept_, X_val=X[:9], y_val=y[:9])
    expected = np.mean((best.predict(X[:9]) - y[:9]) ** 2) / 2
    assert model.validation_loss_history_ == pytest.approx([expected], rel=1e-5)
    model = SGDRegressor(missing="impute", early_stopping=True, random_state=0).fit(X, y)
    assert model.score(X, y) > best.score(X, y) - 0.01


def test_scikit_learn_accepts_the_new_parameters(trips):
    excuse = {"check_sample_weight_equivalence_on_sparse_data": "1.6 runs it despite the tags"}
    check_estimator(GDRegressor(missing="impute"), on_skip=None, expected_failed_checks=excuse)
    assert cross_val_score(GDRegressor(missing="impute"), *trips[:2]).min() > 0.8


@pytest.mark.parametrize(("name", "most"), [("pandas", 5), ("enums", 1), ("unused categories", 5)])
def test_only_text_takes_memory_for_each_row(trips, name, most):
    X = CONTAINERS[name](
        pd.concat([trips[0]] * 2000, ignore_index=True).fillna({"city": "x", "wait": 0})
    )
    X = X.astype({"city": "string[pyarrow]"}) if isinstance(X, pd.DataFrame) else X
    y = np.tile(trips[1], 2000)
    GDRegressor().fit(X, y)
    before = pa.default_memory_pool().total_bytes_allocated()
    peak = peak_bytes(lambda: GDRegressor().fit(X, y))
    assert peak + pa.default_memory_pool().total_bytes_allocated() - before < most * len(y)


def test_threads_do_not_change_a_fit(trips):
    X, y = pd.concat([trips[0]] * 200, ignore_index=True), np.tile(trips[1], 200)
    one, all_threads = (GDRegressor(missing="impute", n_jobs=n).fit(X, y) for n in (1, -1))
    assert_array_equal(one.coef_, all_threads.coef_)
