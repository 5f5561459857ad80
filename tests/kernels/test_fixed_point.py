"""Sketches and their 16-bit arithmetic against NumPy, over the sizes where runs and panels end."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastgd import GDRegressor
from fastgd.data.chunked.stream import Stream
from fastgd.data.memory.table import Table
from fastgd.data.sketch import sketch
from fastgd.kernels.fixed_point import ROUNDING_VARIANCE, RUN
from fastgd.solvers.optimum.preconditioners.tiled import cholesky


def as_floats(A):
    scales = np.repeat(A.scales, RUN, axis=1)[: A.n_rows, : A.width]
    return A.values[: A.n_rows, : A.width] * scales


def rounded(X, weights=None, share=1.0, n_jobs=-1):
    d = X.shape[1]
    table = Table.read(X, np.zeros(X.shape[0]), weights, n_jobs)
    return sketch(table, share, np.zeros(d), np.ones(d))


def assert_rounded(found, exact):
    assert np.sum((found - exact) ** 2) <= 2 * ROUNDING_VARIANCE * np.sum(exact**2)


@given(
    shape=st.sampled_from([(1, 5), (3, 2049), (33, 31), (130, 2048), (2100, 70), (129, 4200)]),
    form=st.sampled_from([np.array, np.asfortranarray, np.float32, sparse.csr_array]),
)
def test_each_operation(shape, form):
    rng = np.random.default_rng(shape)
    X = rng.standard_t(3, shape).astype(np.float32) * 10.0 ** rng.integers(-3, 3, (shape[0], 1))
    weights = rng.random(shape[0]) + 0.1
    A = rounded(form(X), weights)
    values = as_floats(A)
    assert_rounded(values, X * np.sqrt(weights)[:, None])

    products, size = values @ values.T, np.sum(values**2)
    assert_allclose(np.tril(A.gram())[: len(X), : len(X)], np.tril(products), atol=1e-14 * size)
    x, u = rng.standard_normal(shape[1]), rng.standard_normal(shape[0])
    assert_allclose(A.times(x), values @ x, atol=1e-12 * size**0.5)
    assert_allclose(A.transposed_times(u), u @ values, atol=1e-12 * size**0.5)
    assert_array_equal(as_floats(A.every(4)), values[::4])
    assert_rounded(as_floats(A.transposed()), values.T)
    A.scale_columns(x)
    assert_rounded(as_floats(A), values * x)


@pytest.mark.parametrize("row", [np.ones(RUN), np.eye(RUN)[7], -np.eye(RUN)[0]])
def test_the_longest_runs_do_not_overflow(row):
    gram = rounded(np.array([row, -row])).gram()[:2, :2]
    assert_allclose(gram[np.tril_indices(2)], row @ row * np.array([1, -1, 1]), rtol=2e-3)


@pytest.mark.parametrize("chunk_rows", [20_000, 777, 3])
def test_a_sketch_keeps_the_products_of_a_rare_term(rng, chunk_rows):
    X = np.c_[rng.standard_normal((6000, 5)), np.arange(6000) % 100 == 0]
    parts = np.split(X, range(chunk_rows, len(X), chunk_rows))
    source = Stream([(part, part[:, 0]) for part in parts], 1, GDRegressor()._new_reader)
    S = as_floats(sketch(source, 0.2, np.zeros(6), np.ones(6)))
    assert len(S) == pytest.approx(1200, rel=0.1)
    ratios = np.linalg.eigvals(np.linalg.solve(X.T @ X, S.T @ S)).real
    assert 0.7 < ratios.min() <= ratios.max() < 1.4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tiled_cholesky(rng, dtype):
    A = rng.standard_normal((1500, 1100))
    matrix = np.asfortranarray(A.T @ A, dtype)
    alone, shared = matrix.copy("F"), matrix.copy("F")
    assert cholesky(alone, 1)
    assert cholesky(shared, -1)
    assert_array_equal(np.tril(alone), np.tril(shared))
    assert_allclose(np.tril(alone), np.linalg.cholesky(A.T @ A), atol=1e4 * np.finfo(dtype).eps)
    matrix[1000, 1000] = 0.0
    assert not cholesky(matrix, -1)
