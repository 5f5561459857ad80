"""NumPy in the place of CuPy and of the CUDA kernels, so that the host's code runs anywhere."""

import sys
import types

import numpy as np

from fastgd.data.memory.table import Table


class Device:
    """One of several cards. As in CuPy, new arrays go to the current one."""

    current = 0

    def __init__(self, number):
        self.id, self.outer = number, []

    def __enter__(self):
        self.outer.append(Device.current)
        Device.current = self.id

    def __exit__(self, *error):
        Device.current = self.outer.pop()


class Array(np.ndarray):
    __cuda_array_interface__ = None

    def __array_finalize__(self, source):
        self.device_id = getattr(source, "device_id", Device.current)

    @property
    def device(self):
        return Device(self.device_id)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        cards = {part.device_id for part in inputs if isinstance(part, Array)}
        assert cards <= {Device.current}, "arithmetic on an array of another card"
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        plain = (np.asarray(part) if isinstance(part, Array) else part for part in inputs)
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(Array) if isinstance(result, np.ndarray) else result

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
    module.ndarray = Array
    stream = types.SimpleNamespace(ptr=0)
    module.cuda = types.SimpleNamespace(Device=Device, get_current_stream=lambda: stream)
    module.cuda.runtime = types.SimpleNamespace(getDeviceCount=lambda: 2)
    return module


class Gradient:
    def __init__(self, X, y, weights):
        assert y.device_id == Device.current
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
