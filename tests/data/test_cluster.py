import os
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from fastgd import GDRegressor, SGDRegressor
from fastgd.data.chunked import mixing
from fastgd.solvers.losses import LOSSES
from tests.oracles import correlated, excess, objective

pytestmark = pytest.mark.filterwarnings("default")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    # Starting workers sets OMP_NUM_THREADS=1 in this process too.
    with (
        mock.patch.dict(os.environ),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def table(rng):
    X, y = correlated(rng, 4000, 5)
    return X, y, da.from_array(X, (700, 2)), da.from_array(y, 700)


@pytest.mark.parametrize(
    "options",
    [*({"loss": loss} for loss in LOSSES), {"degree": 2}, {"penalty": "l1", "alpha": 0.5}],
    ids=str,
)
def test_the_fit_is_that_in_memory(client, table, options):
    X, y, dX, dy = table
    model, weights = GDRegressor(**options), np.arange(4000) % 3
    expected = objective(model.fit(X, y, weights), X, y, weights)
    assert objective(model.fit(dX, dy, weights), X, y, weights) == pytest.approx(expected, rel=1e-6)


def test_arrays_that_are_persisted_on_the_workers(client, table):
    X, y, _, dy = table
    dX = da.from_array(X, (700, -1)).persist()
    for targets in dy.persist(), dy, y:
        assert_allclose(GDRegressor().fit(dX, targets).coef_, GDRegressor().fit(X, y).coef_)


def test_predictions_stay_lazy(client, table):
    X, y, dX, dy = table
    model = GDRegressor().fit(dX, da.stack([dy, -dy], axis=1))
    lazy = model.predict(dX)
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), model.predict(X))
    assert model.fit(dX, dy).score(dX, dy) == pytest.approx(model.score(X, y))


def test_frames_with_unknown_sizes_and_empty_partitions(client, table):
    frame = pd.DataFrame(table[0], columns=list("abcde")).assign(y=table[1], row=np.arange(4000))
    lazy, kept = dd.from_pandas(frame, 8).query("row > 1200"), frame.query("row > 1200")
    model, expected = GDRegressor(), GDRegressor().fit(kept[list("abcde")], kept["y"])
    assert_allclose(model.fit(lazy[list("abcde")].values, lazy["y"].values).coef_, expected.coef_)
    assert_allclose(model.fit(lazy[list("abcde")], lazy["y"]).coef_, expected.coef_)
    assert_allclose(
        model.predict(lazy[list("abcde")]).compute(), expected.predict(kept[list("abcde")])
    )
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy[list("bacde")])
    with pytest.raises(ValueError, match="misaligned"):
        model.fit(lazy[list("abcde")], dd.from_pandas(frame, 8)["y"])


def test_arrays_of_other_lengths_are_refused(table):
    for y in table[3][1:], table[1][1:]:
        with pytest.raises(ValueError, match="X has 4000 rows, but y has 3999"):
            GDRegressor().fit(table[2], y)


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request, client):
    """The two shuffle by different means."""
    threads = {"scheduler": "threads", "dataframe.shuffle.method": "disk"}
    with dask.config.set(threads if request.param == "threads" else {}):
        yield


@pytest.fixture
def plane(rng):
    """Rows of y = 2 a + 3 b. A frame has its columns as attributes, and an array has ``chunks``."""
    frame = pd.DataFrame(rng.standard_normal((20_000, 3)), columns=["a", "chunks", "unused"])
    return frame.assign(y=2 * frame["a"] + 3 * frame["chunks"], w=rng.random(20_000))


def assert_finds_the_plane(X, y, weights=None):
    model = GDRegressor().fit(X, y, weights)
    assert_allclose(model.coef_, [2, 3])
    assert model.score(X, y, weights) == pytest.approx(1)


def merged(plane):
    whole = plane.reset_index(names="id")
    left, right = (
        dd.from_pandas(whole[names].sample(frac=1, random_state=seed), 6, sort=False)
        for seed, names in enumerate([["id", "a", "unused"], ["id", "chunks", "y", "w"]])
    )
    return left.merge(right, on="id")


SELECTIONS = {
    "plain": lambda f: (f[["a", "chunks"]], f["y"], f["w"]),
    "computed": lambda f: (f[["a", "chunks"]].fillna(0) * 2, f["y"] * 2 + 1),
    "filtered": lambda f: (f[f["w"] > 0.5][["a", "chunks"]], f["y"][f["w"] > 0.5]),
    "shuffled": lambda f: (f.shuffle("w")[["a", "chunks"]], f.shuffle("w")["y"]),
}


@pytest.mark.parametrize("select", SELECTIONS)
def test_columns_of_a_merge_travel_together(scheduler, plane, select):
    assert_finds_the_plane(*SELECTIONS[select](merged(plane)))


def test_rows_that_were_shuffled_apart_are_refused(scheduler, plane):
    X, y, _ = SELECTIONS["plain"](merged(plane))
    for parts in (X.values, y.values), (X.persist(), y), (X, plane["y"].to_numpy()):
        with pytest.raises(ValueError, match="same merge or shuffle"):
            GDRegressor().fit(*parts)


@pytest.mark.parametrize("options", [{"broadcast": True}, {"shuffle_method": "tasks"}], ids=str)
def test_joins_whose_order_depends_on_the_partitions(plane, tmp_path, options):
    dd.from_pandas(plane.assign(key=np.arange(20_000) % 50), 8).to_parquet(tmp_path)
    lookup = dd.from_pandas(pd.DataFrame({"key": range(50)}), 2)
    X, y, _ = SELECTIONS["plain"](dd.read_parquet(tmp_path).merge(lookup, on="key", **options))
    assert_finds_the_plane(X, y)
    with pytest.raises(ValueError, match="same merge or shuffle"):
        GDRegressor().fit(X, y.values)


@pytest.mark.skipif(
    dask.__version__ == "2025.1.0", reason="it cuts the two apart, which is refused"
)
def test_an_index_pairs_rows_only_if_it_is_unique(scheduler, plane):
    frame = dd.from_pandas(plane.assign(key=np.arange(20_000) % 50), 4)
    unique, repeated = frame.set_index("w"), frame.set_index("key")
    assert_finds_the_plane(unique[["a", "chunks"]], unique["y"].persist())
    with pytest.raises(ValueError, match="same merge or shuffle"):
        GDRegressor().fit(repeated[["a", "chunks"]], repeated["y"].persist())


def test_targets_in_memory_are_refused_beside_a_frame(plane):
    X, y, _ = SELECTIONS["plain"](plane.set_index("unused"))  # which from_pandas will sort
    with pytest.raises(ValueError, match="Make it a column"):
        GDRegressor().fit(dd.from_pandas(X, 3), y)


def test_partitions_that_are_counted_late(plane):
    with dask.config.set(scheduler="sync"):
        frame = dd.from_pandas(plane, 12).repartition(partition_size="300kB")
        assert_finds_the_plane(*SELECTIONS["plain"](frame))


@pytest.mark.filterwarnings("error:X comes through")
def test_predictions_of_a_slice_and_of_a_merge(scheduler, plane):
    model = GDRegressor().fit(*SELECTIONS["plain"](plane))
    X, y, _ = SELECTIONS["plain"](dd.from_pandas(plane, 6).loc[3000:15_000])
    assert_allclose(model.predict(X).compute(), y.compute())
    with pytest.warns(UserWarning, match="Persist the frame"):
        model.predict(merged(plane)[["a", "chunks"]])
    X, y, _ = SELECTIONS["plain"](merged(plane).persist())
    assert_allclose(model.predict(X).compute(), y.compute())


def test_frames_from_parquet(scheduler, plane, tmp_path):
    dd.from_pandas(plane, 8).to_parquet(tmp_path)
    X, y, weights = SELECTIONS["plain"](dd.read_parquet(tmp_path))
    assert_finds_the_plane(X, y, weights)
    assert_finds_the_plane(X.values, y)
    assert_finds_the_plane(X, y.values, weights)
    for frame in (
        dd.read_parquet(tmp_path).persist(),
        dd.read_parquet(tmp_path).repartition(npartitions=3),
    ):
        assert_finds_the_plane(frame[["a", "chunks"]], frame["y"])
        assert_finds_the_plane(frame[["a", "chunks"]], frame["y"].values)
    assert_allclose(GDRegressor().fit(X, y).predict(X).compute(), plane["y"])


def test_unlike_blocks_are_cut_anew(scheduler, plane):
    X, y, weights = SELECTIONS["plain"](plane)
    arrays = [da.from_array(part.to_numpy(), size) for part, size in [(X, 3000), (y, 7000)]]
    assert_finds_the_plane(*arrays, da.from_array(weights.to_numpy(), 900))
    assert_finds_the_plane(dd.from_pandas(X, 3), dd.from_pandas(y, 5))
    assert_finds_the_plane(dd.from_pandas(X, 3).values, dd.from_pandas(y, 5).values)


def test_a_task_that_x_and_y_share_runs_once(scheduler):
    def draw():
        X = np.random.default_rng().standard_normal((100, 2))
        return np.c_[X, X @ [2, 3]]

    rows = da.concatenate([da.from_delayed(dask.delayed(draw)(), (100, 3), float) for _ in "abc"])
    assert_finds_the_plane(rows[:, :2], rows[:, 2])


def test_a_partition_with_other_columns_than_declared_is_refused(plane):
    frame = dd.from_pandas(plane, 3)
    X = frame[["a", "chunks"]]
    X = X.map_partitions(lambda part: part.iloc[:, ::-1], meta=X._meta, enforce_metadata=False)
    with pytest.raises(ValueError, match=r"Block \d .* declares \['a', 'chunks'\]"):
        GDRegressor().fit(X, frame["y"])


@pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
def test_a_bad_cell_is_named_with_its_block(plane, estimator):
    plane.loc[10_007, "a"] = np.nan
    with pytest.raises(ValueError, match=r"Block 2 .* column 'a', row 7 is NaN"):
        estimator().fit(*SELECTIONS["plain"](dd.from_pandas(plane, 4))[:2])


@pytest.mark.parametrize("shuffle", [True, False])
def test_stochastic_descent_streams_the_blocks(client, table, shuffle):
    model = SGDRegressor(shuffle=shuffle, random_state=0)
    assert excess(model.fit(*table[2:]), *table[:2]) < 0.01


@pytest.mark.parametrize("n_blocks", [3, 20, 100])
def test_stochastic_descent_mixes_sorted_blocks(rng, monkeypatch, n_blocks):
    monkeypatch.setattr(mixing, "_MIXTURE_VALUES", 5000)
    X, y = correlated(rng, 30_000, 3)
    X, y, size = X[np.argsort(y)], np.sort(y), 30_000 // n_blocks
    with dask.config.set(scheduler="sync"):
        model = SGDRegressor(max_iter=20, random_state=0)
        model.fit(da.from_array(X, (size, 3)), da.from_array(y, size))
    assert excess(model, X, y) < 0.01
    assert (model.n_samples_seen_, model.t_ - 1) == (30_000, 30_000 * model.n_iter_)


def test_losing_a_worker_changes_nothing(client, table, tmp_path):
    def dying(block, block_id=None):
        with open(tmp_path / f"reads{block_id}", "a") as reads:
            reads.write(".")
            if block_id == (3, 0) and reads.tell() == 3:  # in the third pass
                reads.close()
                os._exit(1)
        return block

    dX, dy, model = table[2].rechunk({1: -1}), table[3], GDRegressor("huber")
    expected = model.fit(dX, dy).coef_
    assert_allclose(model.fit(dX.map_blocks(dying, meta=dX._meta), dy).coef_, expected, rtol=1e-12)
    assert (tmp_path / "reads(3, 0)").stat().st_size > model.n_iter_
