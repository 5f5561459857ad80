"""Independent answers. Nothing here uses fastgd."""

import numpy as np
from scipy import optimize, sparse


def dense(X):
    return X.toarray() if sparse.issparse(X) else np.asarray(X, float)


def correlated(rng, m, d, noise=1.0):
    """Columns that are correlated, offset and on scales from 0.1 to 100."""
    Z = rng.standard_normal((m, d)) + 0.7 * rng.standard_normal((m, 1))
    y = 3 + Z @ (rng.standard_normal(d) * (np.arange(d) % 3 < 2)) + noise * rng.standard_normal(m)
    return (Z + rng.uniform(-5, 5, d)) * 10 ** rng.uniform(-1, 2, d), y


def scattered(rng, m, d, density):
    """CSR with uniform values in random places."""
    count = int(m * d * density)
    places = rng.integers(0, [[m], [d]], (2, count), dtype=np.int32)
    return sparse.coo_array((rng.random(count), tuple(places)), (m, d)).tocsr()


def least_squares(X, y, weights=None, l2=0.0, intercept=True):
    """Coefficients, intercept and least objective, by SVD on standardised columns."""
    X, y = dense(X), np.asarray(y, float)
    w = np.ones(len(y)) / len(y) if weights is None else weights / np.sum(weights)
    mean, level = (w @ X, w @ y) if intercept else (np.zeros(X.shape[1]), 0.0)
    scale = np.sqrt(w @ (X - mean) ** 2)
    scale[scale <= 1e-14 * np.abs(mean)] = np.inf
    A = np.vstack([np.sqrt(w)[:, None] * (X - mean) / scale, np.diag(np.sqrt(l2) / scale)])
    b = np.append(np.sqrt(w) * (y - level), np.zeros(X.shape[1]))
    solution = np.linalg.lstsq(A, b, rcond=1e-12)[0]
    return (
        solution / scale,
        level - mean @ (solution / scale),
        0.5 * np.sum((A @ solution - b) ** 2),
    )


def losses(r, loss, epsilon, quantile):
    """scikit-learn's definitions, for r = prediction - target."""
    if loss == "squared_error":
        return r**2 / 2
    if loss == "quantile":
        return np.maximum(-quantile * r, (1 - quantile) * r)
    if loss == "huber":
        return np.where(abs(r) <= epsilon, r**2 / 2, epsilon * (abs(r) - epsilon / 2))
    return np.maximum(abs(r) - epsilon, 0) ** (1 if loss == "epsilon_insensitive" else 2)


def dual_pieces(loss, epsilon, quantile):
    """Each (low, high, shift, s) adds max(u (r - shift) - s u ** 2 / 2 for u in [low, high])."""
    return {
        "squared_error": [(-np.inf, np.inf, 0, 1)],
        "huber": [(-epsilon, epsilon, 0, 1)],
        "quantile": [(-quantile, 1 - quantile, 0, 0)],
        "epsilon_insensitive": [(0, 1, epsilon, 0), (-1, 0, -epsilon, 0)],
        "squared_epsilon_insensitive": [(0, np.inf, epsilon, 0.5), (-np.inf, 0, -epsilon, 0.5)],
    }[loss]


def derivative_range(loss, epsilon):
    return sum(high - low for low, high, _, _ in dual_pieces(loss, epsilon or 0.0, 0.5))


def has_kink(loss):
    return dual_pieces(loss, 1.0, 0.5)[0][3] == 0


def penalties(model):
    share = {"l1": 1.0, "elasticnet": model.l1_ratio}.get(model.penalty, 0.0)
    alpha = model.alpha if model.penalty else 0.0
    return alpha * share, alpha * (1 - share)


def objective(model, X, y, weights=None, coef=None, fitted=None):
    """The objective that a fitted estimator reached, or that another fit reached on its problem."""
    coef = model.coef_ if coef is None else coef
    r = (model.predict(X) if fitted is None else fitted) - y
    l1, l2 = penalties(model)
    loss = np.average(losses(r, model.loss, model.epsilon_, model.quantile), weights=weights)
    return loss + l1 * np.abs(coef).sum() + l2 * (coef @ coef) / 2


def optimum(model, X, y, weights=None):
    """The least objective of a fitted estimator's problem: a linear program, or L-BFGS-B."""
    X, (l1, l2), free = dense(X), penalties(model), float(model.fit_intercept)
    (m, d), epsilon, q = X.shape, model.epsilon_, model.quantile
    w = np.ones(m) / m if weights is None else weights / np.sum(weights)
    X = X - free * (w @ X)
    scale = np.sqrt(w @ X**2)
    scale[scale == 0] = 1.0
    A = np.hstack([X / scale, -X / scale, np.full((m, 1), free)])  # positive and negative parts
    linear, bounds = np.append(np.tile(l1 / scale, 2), 0), [(0, None)] * (2 * d) + [(None, None)]
    if model.loss in ("quantile", "epsilon_insensitive"):
        assert l2 == 0
        over, under, tube = (1 - q, q, 0.0) if model.loss == "quantile" else (1, 1, epsilon)
        rows = sparse.bmat([[over * A, -sparse.eye(m)], [-under * A, -sparse.eye(m)]])
        limits = np.append(over * (y + tube), under * (tube - y))
        return optimize.linprog(
            np.append(linear, w), rows, limits, bounds=bounds + [(0, None)] * m
        ).fun

    def value(v):
        r, coef = A @ v - y, (v[:d] - v[d:-1]) / scale
        pieces = dual_pieces(model.loss, epsilon or 0.0, q)
        slope = sum(np.clip((r - shift) / s, low, high) for low, high, shift, s in pieces)
        ridge = np.concatenate([coef / scale, -coef / scale, [0]])
        total = w @ losses(r, model.loss, epsilon, q) + linear @ v + l2 * (coef @ coef) / 2
        return total, (w * slope) @ A + linear + l2 * ridge

    options = {"ftol": 1e-16, "gtol": 1e-13, "maxiter": 20000, "maxfun": 50000, "maxcor": 30}
    start = np.append(np.zeros(2 * d), np.median(y))
    return optimize.minimize(value, start, jac=True, bounds=bounds, options=options).fun


def kinked_ridge(model, X, y, weights=None):
    """A lower bound, tight at the optimum, for a loss with a kink and an L2 term: its dual."""
    X, (l1, l2), m = dense(X), penalties(model), len(y)
    w = np.ones(m) / m if weights is None else weights / np.sum(weights)
    X, y, w = X[w > 0], y[w > 0], w[w > 0]
    q, tube = model.quantile, (model.epsilon_ or 0.0) * np.tile(w, 2)
    limits = np.repeat([1 - q, q] if model.loss == "quantile" else [1, 1], len(y))
    A = np.vstack([np.diag(w), -np.diag(w)])  # the derivative is a positive less a negative part
    X = X - model.fit_intercept * (w @ X)

    def negative(v):
        u = v @ A
        pull = u @ X - np.clip(u @ X, -l1, l1)
        return u @ y + tube @ v + pull @ pull / (2 * l2), A @ (y + X @ pull / l2) + tube

    balanced = [optimize.LinearConstraint(A.sum(axis=1), 0, 0)] if model.fit_intercept else []
    options = {"ftol": 1e-10, "maxiter": 400}
    bounds, start = optimize.Bounds(0, limits), np.zeros(len(limits))
    return -optimize.minimize(
        negative,
        start,
        jac=True,
        bounds=bounds,
        constraints=balanced,
        method="SLSQP",
        options=options,
    ).fun


def excess(model, X, y, weights=None):
    """How far a fitted estimator is above its optimum, relatively."""
    l1, l2 = penalties(model)
    if model.loss == "squared_error" and not l1:
        best = least_squares(X, y, weights, l2, model.fit_intercept)[2]
    else:
        best = optimum(model, X, y, weights)
    return objective(model, X, y, weights) / best - 1
