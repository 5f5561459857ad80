"""The same rules in NumPy, with no column of ones and no copy unless rows are shuffled."""

from typing import Any

import numpy as np


def _step(X: Any, y: Any, theta: Any, rate: float, sequential: bool) -> float:
    residuals = X @ theta[1:]
    residuals += theta[0]
    residuals -= y
    squares, rate = float(residuals @ residuals), rate / len(y)
    move = rate * residuals.sum()
    theta[0] -= move
    if sequential:
        residuals -= move
        for j, column in enumerate(X.T, start=1):
            move = rate * (residuals @ column)
            theta[j] -= move
            residuals -= move * column
    else:
        theta[1:] -= rate * (residuals @ X)
    return squares


def batch(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """Two matrix-vector products."""
    return _step(X, y, theta, rate, sequential) / (2 * len(y))


def stochastic(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """A dot product and a vector update for each row."""
    intercept, w, squares = float(theta[0]), theta[1:], 0.0
    for i in range(len(y)) if order is None else order:
        x = X[i]
        residual = intercept + x @ w - y[i]
        squares += residual * residual
        intercept -= rate * residual
        if sequential:  # each move shrinks the residual by 1 - rate x_j ** 2
            shrunk = np.cumprod(np.append(1 - rate, 1 - rate * x[:-1] ** 2))
            w -= rate * residual * shrunk * x
        else:
            w -= rate * residual * x
    theta[0] = intercept
    return float(squares) / (2 * len(y))


def minibatch(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """The batch rule on each run of rows."""
    size, squares = len(residuals), 0.0
    for start in range(0, len(y), size):
        if order is None:
            rows, targets = X[start : start + size], y[start : start + size]
        else:
            chosen = order[start : start + size]
            rows, targets = X.take(chosen, axis=0), y.take(chosen)
        squares += _step(rows, targets, theta, rate, sequential)
    return squares / (2 * len(y))
