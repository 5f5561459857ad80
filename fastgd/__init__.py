"""Linear and polynomial regression by gradient descent, on Numba kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from fastgd.descent import (
    batch_gradient_descent,
    cost,
    minibatch_gradient_descent,
    predict,
    stochastic_gradient_descent,
)
from fastgd.solvers.results import DescentResult, DivergenceError

if TYPE_CHECKING:
    from fastgd.data.scanning.scan import scan
    from fastgd.estimators.gd import GDRegressor
    from fastgd.estimators.sgd import SGDRegressor

__version__ = "0.1.0"
__all__ = [
    "DescentResult",
    "DivergenceError",
    "GDRegressor",
    "SGDRegressor",
    "batch_gradient_descent",
    "cost",
    "minibatch_gradient_descent",
    "predict",
    "scan",
    "stochastic_gradient_descent",
]

# These bring in scikit-learn or Matplotlib, which take longer to import than the rest together.
_ON_DEMAND = {
    "GDRegressor": "fastgd.estimators.gd",
    "SGDRegressor": "fastgd.estimators.sgd",
    "scan": "fastgd.data.scanning.scan",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("fastgd.plot")
    if name in _ON_DEMAND:
        return getattr(importlib.import_module(_ON_DEMAND[name]), name)
    raise AttributeError(f"module 'fastgd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
