import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats

from fastgd.data.memory.order import epoch_order, permutations, shuffled
from fastgd.data.memory.table import Table


@given(
    m=st.integers(1, 200_000), d=st.sampled_from([1, 30, 2000]), multiple=st.sampled_from([1, 100])
)
def test_an_epoch_meets_every_row_once(m, d, multiple):
    table = Table.read(np.broadcast_to(1.0, (m, d)) if d > 40 else np.ones((m, d)), np.zeros(m))
    orders = [order[a:b] for _, order, a, b in shuffled(table, 200_000, m, multiple)]
    assert_array_equal(np.sort(np.concatenate(orders)), np.arange(m))
    assert all(len(order) % multiple == 0 for order in orders[:-1])


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = np.unique(permutations(5, 0, 24_000), axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_any_stretch_of_an_epoch_represents_a_sorted_table():
    table = Table.read(np.zeros((10**6, 10)), np.zeros(10**6))
    order = epoch_order(table, 0)
    assert np.abs(order.reshape(-1, 10_000).mean(axis=1) / 5e5 - 1).max() < 0.03


@pytest.mark.parametrize("multiple", [1, 70, 100_000])
def test_copied_pieces_meet_the_rows_in_the_same_order(multiple):
    X = np.asfortranarray(np.arange(400_000.0)[:, None] * [1, 2, 3])
    table = Table.read(X, X[:, 0], n_jobs=2)
    met = []
    for copy, order, start, stop in shuffled(table, 140_000, 5, multiple, copy=True):
        assert_array_equal(copy.features.matrix.whole, copy.y * [1, 2, 3])
        met.append(copy.y[order[start:stop], 0])
    assert_array_equal(np.concatenate(met), epoch_order(table, 5))
