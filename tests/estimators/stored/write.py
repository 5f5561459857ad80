"""Store a model of every kind, with what it predicts: ``python write.py format-N.pickle``."""

import copy
import pickle
import sys
from pathlib import Path

import numpy as np
from scipy import sparse

from fastgd import GDRegressor, SGDRegressor

LOSSES = ["huber", "quantile", "epsilon_insensitive", "squared_epsilon_insensitive"]
SHARED = [
    {},
    {"degree": 3},
    {"degree": 2, "interaction_only": True, "alpha": 0.1},
    {"penalty": "elasticnet", "alpha": 0.01, "fit_intercept": False},
    {"warm_start": True},
    *({"loss": loss} for loss in LOSSES),
    {"loss": "huber", "epsilon": 0.5, "penalty": "l1", "alpha": 1e-5},
]
STOCHASTIC = [
    {"average": 10},
    {"average": False, "momentum": 0.5, "nesterov": True, "batch_size": 4},
    {"standardize": False, "eta0": 0.001},
    {"loss": "epsilon_insensitive", "learning_rate": "pa1"},
]


def fitted_models(X, y):
    """Each model with its targets."""
    exact = GDRegressor()
    stochastic = SGDRegressor(max_iter=5, tol=None, random_state=0)
    for blank, choices in (exact, SHARED), (stochastic, SHARED + STOCHASTIC):
        for parameters in choices:
            yield copy.copy(blank).set_params(**parameters).fit(X, y), y
        both = np.c_[y, y**2]
        yield copy.copy(blank).fit(X, both), both
        yield copy.copy(blank).fit(sparse.csr_array(X), y), y
        yield copy.copy(blank).fit_stream([(X[:9], y[:9]), (X[9:], y[9:])]), y
        yield copy.copy(blank).partial_fit(X[:1], y[:1]).partial_fit(X[1:2], y[1:2]), y
    yield copy.copy(stochastic).fit(X, y).sparsify(), y


def fits_with_designs(X, y, rng):
    """Rows with factors and gaps, with each model and its targets."""
    X = np.c_[X, rng.integers(0, 5, len(X)), rng.integers(0, 3, len(X))].astype(object)
    X[:, 4], X[::7, 0], X[::9, 3] = np.array(["a", "b", "c"])[X[:, 4].astype(int)], np.nan, None
    options = {"categorical_features": [3, 4], "missing": "impute", "random_state": 0}
    for blank in GDRegressor(**options), SGDRegressor(max_iter=5, tol=None, **options):
        for parameters in {}, {"drop_first": True}, {"missing": "drop", "degree": 2}:
            yield X, copy.copy(blank).set_params(**parameters).fit(X, y), y
        yield X, copy.copy(blank).partial_fit(X, y), y


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    X = np.c_[rng.standard_normal((40, 2)) + 3, np.ones(40)]
    y = X @ [1.0, 2.0, 3.0] + rng.standard_normal(40)
    records = []
    fits = [(X, *fit) for fit in fitted_models(X, y)] + list(fits_with_designs(X, y, rng))
    for X, model, targets in fits:
        later = None
        if hasattr(model, "partial_fit"):
            later = copy.deepcopy(model).partial_fit(X, -targets).predict(X)
        records.append((model, X, targets, model.predict(X), later))
    Path(sys.argv[1]).write_bytes(pickle.dumps(records))
