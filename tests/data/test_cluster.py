import os
from unittest import mock

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

from fastgd import GDRegressor, SGDRegressor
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


def test_misaligned_arrays_are_refused(table):
    for y in table[3].rechunk(500), table[3][1:], table[1][1:]:
        with pytest.raises(ValueError, match="misaligned"):
            GDRegressor().fit(table[2], y)


def test_stochastic_descent_streams_the_blocks(client, table):
    assert excess(SGDRegressor(random_state=0).fit(*table[2:]), *table[:2]) < 0.01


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
