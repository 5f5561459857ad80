"""A demonstration: ``python -m fastgd``."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_diabetes

import fastgd

_SLOW_ROWS = 20_000  # the interpreted loops get only these, and their times are scaled up


def _timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - start, result


def real_table() -> None:
    """Fit raw columns with the estimator, and with plain batch descent."""
    data = load_diabetes(scaled=False)
    print(
        f"Diabetes progression (Efron et al., 2004): {len(data.target)} rows of unscaled columns\n"
    )
    model = fastgd.GDRegressor().fit(data.data, data.target)
    plain = fastgd.batch_gradient_descent(data.data, data.target, max_iter=10_000, standardize=True)
    print(f"{'term':<12}{'GDRegressor':>14}{'batch descent':>16}")
    names = ["(intercept)", *data.feature_names]
    for name, exact, found in zip(
        names, [model.intercept_, *model.coef_], plain.theta, strict=True
    ):
        print(f"{name:<12}{exact:>14.4f}{found:>16.4f}")
    print(f"\nR squared is {model.score(data.data, data.target):.4f}.\n")


def million_rows() -> None:
    """Time one epoch of each method on each back end."""
    rng, truth = np.random.default_rng(0), np.arange(1.0, 12.0)
    X = rng.standard_normal((1_000_000, 10))
    y = truth[0] + X @ truth[1:] + rng.standard_normal(len(X))
    print("1,000,000 generated rows of y = 1 + 2 x1 + ... + 11 x10 + noise\n")
    seconds, model = _timed(fastgd.GDRegressor().fit, X, y)
    with np.printoptions(precision=3):
        print(f"GDRegressor, {seconds * 1e3:.0f} ms: {np.append(model.intercept_, model.coef_)}\n")
    backends = "numba", "literal", "numpy", "python"
    print(f"{'one epoch, ms':<14}{''.join(f'{name:>11}' for name in backends)}   error in theta")
    for name, rate in ("batch", 1.0), ("stochastic", 1e-4), ("minibatch", 1e-3):
        method, cells = getattr(fastgd, f"{name}_gradient_descent"), []
        for backend in backends:
            slow = backend == "python" or (backend, name) == ("numpy", "stochastic")
            rows = _SLOW_ROWS if slow else len(X)
            runs = [_timed(method, X[:rows], y[:rows], rate, 1, backend=backend) for _ in range(2)]
            cells.append(f"{runs[1][0] * len(X) / rows * 1e3:,.1f}{'*' if slow else ' '}")
        error = np.abs(method(X, y, rate, 1).theta - truth).max()
        print(f"{name:<15}{''.join(f'{cell:>11}' for cell in cells)}  {error:.3f}", flush=True)
    print(f"\n* timed on {_SLOW_ROWS:,} rows and scaled up")


if __name__ == "__main__":
    print(
        "The first run compiles the kernels as it goes. Later runs load them from disk.\n",
        flush=True,
    )
    real_table()
    million_rows()
