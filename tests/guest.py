"""What test_hosts.py runs inside other programs."""

import numpy as np

import fastgd

rng = np.random.default_rng(0)
X = rng.standard_normal((40_000, 70))  # large enough that every interface uses its threads
y = X @ rng.standard_normal(70) + rng.standard_normal(len(X))


def answer(_=None):
    """The bits of a fit through each interface."""
    results = [
        fastgd.batch_gradient_descent(X, y, 0.1, 1).theta,
        fastgd.minibatch_gradient_descent(X, y, 0.1, 2, batch_size=4096).theta,
        fastgd.GDRegressor().fit(X, y).coef_,
        fastgd.SGDRegressor(random_state=0).fit(X, y).coef_,
    ]
    return np.concatenate(results).tobytes()
