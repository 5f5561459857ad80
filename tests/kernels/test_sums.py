"""The kernels' sums against NumPy, over the sizes where vectors and tiles end."""

from functools import partial

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from fastgd.data.memory.table import Table
from fastgd.solvers.losses import LOSSES
from tests.oracles import losses

shapes = {
    "m": st.sampled_from([1, 3, 8, 15, 17, 32, 33, 255, 257, 600, 2051]),
    "d": st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 70, 131, 515]),
    "form": st.sampled_from(
        [
            np.array,
            np.asfortranarray,
            sparse.csr_array,
            np.float32,
            partial(np.asfortranarray, dtype="f4"),
        ]
    ),
    "weighted": st.booleans(),
    "some": st.booleans(),
}


def make(m, d, form, weighted, some):
    rng = np.random.default_rng([m, d])
    X = rng.integers(-9, 9, (m, d)) * (rng.random((m, d)) < rng.choice([0.1, 1.0])) / 8
    Y, weights = rng.standard_normal((m, 2)), rng.random(m) + 0.1 if weighted else np.ones(m)
    table = Table.read(form(X), Y, weights if weighted else None)
    rows = rng.permutation(m)[: 1 + m // 2] if some else np.arange(m)
    return table.subset(rows) if some else table, X[rows], Y[rows], weights[rows], rng


@given(**shapes, name=st.sampled_from(list(LOSSES)))
def test_gradient(name, **shape):
    table, X, Y, weights, rng = make(**shape)
    d, loss = X.shape[1], LOSSES[name](quantile=0.8).shape(0.3)
    center, thetas = rng.random(d), rng.standard_normal((2, d + 1))
    thetas[:, :-1] *= rng.random(d) < rng.choice([0.02, 1.0])  # long rows then skip the zeros
    design = np.c_[X - center, np.ones(len(X))]
    r = design @ thetas.T - Y
    step = np.minimum(1e-6, 0.5 * np.minimum(abs(r), abs(abs(r) - 0.3)))  # short of any kink
    slopes = (losses(r + step, name, 0.3, 0.8) - losses(r - step, name, 0.3, 0.8)) / (2 * step)
    sums = table.gradient(center, thetas, [loss, loss])
    assert_allclose(sums[:, : d + 1], (weights * slopes.T) @ design, atol=1e-5)
    assert_allclose(
        sums[:, d + 1] - sums[:, d + 2] / (2 * loss.slope), weights @ losses(r, name, 0.3, 0.8)
    )
    assert_allclose(
        table.gradient(center, thetas, [loss, loss], False)[:, d:], sums[:, d:], atol=1e-9
    )
    assert_allclose(table.residuals(center, thetas), r, atol=1e-12)


@given(**shapes)
def test_moments(**shape):
    table, X, Y, weights, _ = make(**shape)
    expected = (
        np.cov(np.c_[X, Y], rowvar=False, aweights=weights, bias=True)
        if len(X) > 1
        else np.zeros((X.shape[1] + 2,) * 2)
    )
    assert_allclose(table.moments().covariance, expected, atol=1e-12)
    assert_allclose(table.moments(diagonal=True).covariance, expected.diagonal(), atol=1e-12)
    assert_allclose(
        table.moments().mean, np.average(np.c_[X, Y], axis=0, weights=weights), atol=1e-12
    )
    assert_allclose((table.rough_moments() or table.moments()).covariance, expected, atol=1e-5)
