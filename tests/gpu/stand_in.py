"""NumPy in the place of CuPy and of the CUDA kernels, so that the host's code runs anywhere."""

import contextlib
import sys
import types

import numpy as np

from fastgd.data.memory.table import Table


class Array(np.ndarray):
    __cuda_array_interface__ = None
    device = contextlib.nullcontext()

    def get(self):
        return np.array(self)

    def set(self, values):
        self[...] = values


def cupy_module():
    module = types.ModuleType("cupy")
    module.__getattr__ = lambda name: getattr(np, name)
    module.asarray = lambda values: np.asarray(values).view(Array)
    module.empty = lambda shape: np.full(shape, np.nan).view(Array)
    module.asnumpy = np.asarray
    module.cuda = types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=0))
    return module


class Gradient:
    def __init__(self, X, y, weights):
        self.X, self.y = np.asarray(X), np.asarray(y)
        self.weights = np.asarray(weights) if weights.size else None

    def __call__(self, target, center, theta, loss):
        y = self.y[:, min(target, self.y.shape[1] - 1)]
        return Table.read(self.X, y, self.weights).gradient(center, theta[None], [loss])[0]


def sum_products(X, y, weights, origin):
    Z = np.c_[np.c_[X, y] - origin, np.ones(len(X))]
    return np.array((Z.T * (weights if weights.size else 1.0)) @ Z, order="C")


def install(monkeypatch, kernels=True):
    """Make ``import cupy`` give the stand-in, and return it."""
    if kernels:
        monkeypatch.setattr("fastgd.data.gpu.device.Gradient", Gradient)
        monkeypatch.setattr("fastgd.data.gpu.device.sum_products", sum_products)
    monkeypatch.setitem(sys.modules, "cupy", cupy_module())
    return sys.modules["cupy"]
