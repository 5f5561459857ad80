"""``cupy`` is the real library on a GPU, and NumPy in disguise under Numba's CUDA simulator."""

import contextlib
import os
import sys
import threading
import types

import numpy as np
import pytest

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


class Array(np.ndarray):
    __cuda_array_interface__ = None
    device = contextlib.nullcontext()

    def get(self):
        return np.array(self)

    def set(self, values):
        self[...] = values


def stand_in():
    module = types.ModuleType("cupy")
    module.__getattr__ = lambda name: getattr(np, name)
    module.asarray = lambda values: np.asarray(values).view(Array)
    module.empty = lambda shape: np.full(shape, np.nan).view(Array)
    module.asnumpy = np.asarray
    module.cuda = types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=0))
    return module


def simulate_shuffles(cuda, monkeypatch):
    """The simulator has none. Every thread of a block shuffles together, so a barrier will do."""
    from numba.cuda.simulator.kernelapi import FakeCUDAModule

    values = {}

    def shuffle(self, mask, value, lanes):
        thread = threading.current_thread()
        values[thread.threadIdx.x] = value
        thread.syncthreads()
        other = values[thread.threadIdx.x ^ lanes]
        thread.syncthreads()
        return other

    monkeypatch.setattr(FakeCUDAModule, "shfl_xor_sync", shuffle, raising=False)
    monkeypatch.setattr(cuda, "external_stream", lambda pointer: 0, raising=False)
    monkeypatch.setattr(cuda, "jit", lambda source, max_registers, jit=cuda.jit: jit(source))
    monkeypatch.setattr(cuda, "as_cuda_array", lambda array, sync: array, raising=False)


@pytest.fixture
def cupy(monkeypatch):
    if not SIMULATED:
        return pytest.importorskip("cupy")
    from numba import cuda

    from fastgd.kernels.sums import cuda as kernels

    simulate_shuffles(cuda, monkeypatch)
    monkeypatch.setattr(kernels, "BLOCK", 64)  # each is a Python thread
    monkeypatch.setattr(kernels, "PRODUCT_BLOCK", 32)
    monkeypatch.setattr("fastgd.data.gpu.launch.BLOCKS", (2, 2))
    monkeypatch.setitem(sys.modules, "cupy", stand_in())
    return sys.modules["cupy"]


@pytest.fixture
def card(cupy):
    if SIMULATED:
        pytest.skip("too slow for the simulator")
    return cupy
