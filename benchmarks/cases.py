"""The calls that are guarded against a slow-down: by asv, and by the gate.

Each returns something with a loss, so that a call cannot get quicker by getting wrong. They use the
public interface alone, because they also run against older commits.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import fastgd
from benchmarks.workloads import NARROW, SMALL, TINY, WIDE, Panel, Workload

RAW = Workload("raw", 100_000, 30)
SPARSE = Workload("sparse", 50_000, 10_000, entries=20)
FOURIER = Workload("Fourier", 3000, 2000)
SHORT = Workload("normal", 300, 10_000, used=30)
SPARSE_SHORT = Workload("uniform", 2000, 8000, entries=50)
FEW_ROWS = Workload("raw", 10_000, 100)
SHOPS = Panel(200_000, 4, (2000, 50, 7))
WORKERS = Panel(200_000, 2, (20_000, 3000))


class Case(NamedTuple):
    """A workload, and what to do with its X and y."""

    workload: Workload | Panel
    run: Callable[[Any, Any], Any]
    order: str = "C"

    def prepare(self) -> tuple[Callable[[], Any], Callable[[Any], float]]:
        """The call to time, and the mean absolute residual of its result."""
        X, y = self.workload.make()
        X = np.asfortranarray(X) if self.order == "F" else X

        def loss(result):
            if hasattr(result, "theta"):
                result = result.theta[0] + X @ result.theta[1:]
            return float(
                np.mean(abs((result.predict(X) if hasattr(result, "predict") else result) - y))
            )

        return partial(self.run, X, y), loss


def _function(name, epochs=2, **options):
    function = getattr(fastgd, f"{name}_gradient_descent")
    return partial(
        function, learning_rate=1e-4, max_iter=epochs, n_jobs=1, random_state=0, **options
    )


def _fit(name, n_jobs=1, **options):
    return lambda X, y: getattr(fastgd, name)(n_jobs=n_jobs, random_state=0, **options).fit(X, y)


def _stream(X, y):
    return fastgd.GDRegressor(n_jobs=1).fit_stream(
        list(zip(np.split(X, 10), np.split(y, 10), strict=True))
    )


def _rows(X, y):
    model = fastgd.SGDRegressor(random_state=0)
    return [model.partial_fit(X[i : i + 1], y[i : i + 1]) for i in range(500)][-1]


@cache
def _fitted(workload):
    return fastgd.GDRegressor(n_jobs=1).fit(*workload.make())


_epochs = partial(_fit, "SGDRegressor", max_iter=2, tol=None)

CASES = {
    "batch narrow": Case(NARROW, _function("batch", 1)),
    "batch wide": Case(WIDE, _function("batch")),
    "batch wide float32": Case(WIDE._replace(dtype="float32"), _function("batch")),
    "batch on moments": Case(SMALL, _function("batch", 1000)),
    "sgd narrow": Case(NARROW, _function("stochastic")),
    "sgd narrow shuffled": Case(NARROW, _function("stochastic", 1, shuffle=True)),
    "sgd wide": Case(WIDE, _function("stochastic")),
    "sgd small": Case(SMALL, _function("stochastic", 200)),
    "minibatch narrow": Case(NARROW, _function("minibatch")),
    "minibatch wide": Case(WIDE, _function("minibatch", batch_size=256, shuffle=True)),
    "GDRegressor narrow": Case(NARROW, _fit("GDRegressor")),
    "GDRegressor wide": Case(WIDE, _fit("GDRegressor")),
    "GDRegressor threads": Case(WIDE, _fit("GDRegressor", n_jobs=-1)),
    "GDRegressor Fortran": Case(RAW, _fit("GDRegressor"), "F"),
    "GDRegressor tiny": Case(TINY, _fit("GDRegressor")),
    "GDRegressor sparse": Case(SPARSE, _fit("GDRegressor", alpha=1e-3)),
    "GDRegressor cubic": Case(RAW._replace(columns=4), _fit("GDRegressor", degree=3)),
    "GDRegressor lasso": Case(RAW, _fit("GDRegressor", penalty="l1", alpha=0.1)),
    "GDRegressor huber": Case(RAW, _fit("GDRegressor", loss="huber")),
    "GDRegressor quantile": Case(RAW, _fit("GDRegressor", loss="quantile")),
    "GDRegressor sketch": Case(FOURIER, _fit("GDRegressor", alpha=1e-6)),
    "GDRegressor short ridge": Case(FOURIER._replace(rows=800), _fit("GDRegressor", alpha=1e-6)),
    "GDRegressor short lasso": Case(SHORT, _fit("GDRegressor", penalty="l1", alpha=0.2)),
    "GDRegressor sparse lasso": Case(SPARSE_SHORT, _fit("GDRegressor", penalty="l1", alpha=0.01)),
    "GDRegressor wide quantile": Case(FEW_ROWS, _fit("GDRegressor", loss="quantile")),
    "GDRegressor stream": Case(RAW, _stream),
    "SGDRegressor": Case(RAW, _epochs()),
    "SGDRegressor sparse": Case(SPARSE, _epochs(penalty="elasticnet", alpha=1e-4)),
    "SGDRegressor by rows": Case(SMALL, _rows),
    "GDRegressor factors": Case(SHOPS, _fit("GDRegressor")),
    "GDRegressor factors huber": Case(SHOPS, _fit("GDRegressor", loss="huber")),
    "GDRegressor large factors": Case(WORKERS, _fit("GDRegressor")),
    "GDRegressor weakly linked": Case(WORKERS._replace(chain=True), _fit("GDRegressor")),
    "GDRegressor imputed": Case(RAW, _fit("GDRegressor", missing="impute")),
    "SGDRegressor factors": Case(SHOPS, _epochs()),
    "predict factors": Case(SHOPS, lambda X, y: _fitted(SHOPS).predict(X)),
    "predict": Case(NARROW, lambda X, y: fastgd.predict(X, np.ones(X.shape[1] + 1))),
}
