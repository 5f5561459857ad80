"""Every method on every back end: ``pytest benchmarks/test_backends.py``."""

import numpy as np
import pytest

import fastgd
from benchmarks.workloads import SMALL


@pytest.mark.parametrize("backend", ["numba", "literal", "numpy", "python"])
@pytest.mark.parametrize("update", ["simultaneous", "sequential"])
@pytest.mark.parametrize("method", ["batch", "stochastic", "minibatch"])
def test_ten_epochs(benchmark, method, update, backend):
    """Time a call, and check its answer against NumPy's."""
    function, arguments = getattr(fastgd, f"{method}_gradient_descent"), (*SMALL.make(), 0.01, 10)
    benchmark.group = f"{method}, {update}, {SMALL}"
    options = {"update": update, "backend": backend}
    result = benchmark.pedantic(function, arguments, options, rounds=5, warmup_rounds=1)
    expected = function(*arguments, update=update, backend="numpy")
    np.testing.assert_allclose(result.theta, expected.theta, atol=1e-9)
