"""The classroom loops, element by element. The same text is interpreted on lists and compiled."""

from typing import Any

from numba.extending import register_jitable


@register_jitable(forceinline=True)
def hypothesis(theta: Any, x: Any) -> Any:
    """h(x) = theta . (1, x)."""
    h = theta[0]
    for j in range(len(x)):
        h += theta[j + 1] * x[j]
    return h


def batch(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """All the residuals, then one sweep of the rows for each theta[j]."""
    m = len(y)
    cost = 0.0
    for j in range(len(theta)):
        if j == 0 or sequential:
            for i in range(m):
                residuals[i] = hypothesis(theta, X[i]) - y[i]
        total = 0.0
        if j == 0:
            for i in range(m):
                total += residuals[i]
                cost += residuals[i] * residuals[i]
        else:
            for i in range(m):
                total += residuals[i] * X[i][j - 1]
        theta[j] -= rate * total / m
    return cost / (2 * m)


def stochastic(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """A step for each row. In the sequential order the hypothesis is computed for every j."""
    cost = 0.0
    for i in order:
        x = X[i]
        residual = hypothesis(theta, x) - y[i]
        cost += residual * residual
        theta[0] -= rate * residual
        for j in range(len(x)):
            if sequential:
                residual = hypothesis(theta, x) - y[i]
            theta[j + 1] -= rate * residual * x[j]
    return cost / (2 * len(y))


def minibatch(
    X: Any, y: Any, theta: Any, rate: float, sequential: bool, order: Any, residuals: Any
) -> float:
    """The batch rule on each run of rows."""
    cost = 0.0
    for start in range(0, len(y), len(residuals)):
        rows = order[start : start + len(residuals)]
        for j in range(len(theta)):
            if j == 0 or sequential:
                for k in range(len(rows)):
                    residuals[k] = hypothesis(theta, X[rows[k]]) - y[rows[k]]
            total = 0.0
            if j == 0:
                for k in range(len(rows)):
                    total += residuals[k]
                    cost += residuals[k] * residuals[k]
            else:
                for k in range(len(rows)):
                    total += residuals[k] * X[rows[k]][j - 1]
            theta[j] -= rate * total / len(rows)
    return cost / (2 * len(y))
