import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import stats

from fastgd.data.order import permutations, shuffled
from fastgd.data.table import Table


@given(
    m=st.integers(1, 200_000), d=st.sampled_from([1, 40, 2000]), multiple=st.sampled_from([1, 100])
)
def test_an_epoch_meets_every_row_once(m, d, multiple):
    table = Table.read(np.broadcast_to(1.0, (m, d)), np.zeros(m))
    orders = [piece.order for piece in shuffled(table, 5000, m, multiple)]
    assert_array_equal(np.sort(np.concatenate(orders)), np.arange(m))
    assert all(len(order) % multiple == 0 for order in orders[:-1])


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = np.unique(permutations(5, 0, 24_000), axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_any_stretch_of_an_epoch_represents_a_sorted_table():
    table = Table.read(np.zeros((10**6, 10)), np.zeros(10**6))
    order = np.concatenate([piece.order for piece in shuffled(table, 10**6, 0)])
    assert np.abs(order.reshape(-1, 10_000).mean(axis=1) / 5e5 - 1).max() < 0.03
