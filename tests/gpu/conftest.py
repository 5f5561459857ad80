"""``cupy`` is the real library on a GPU, and a NumPy stand-in elsewhere.

Under Numba's CUDA simulator the stand-in launches the real kernels.
"""

import importlib.util
import os
import threading

import pytest

from tests.gpu import stand_in

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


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
        if importlib.util.find_spec("cupy"):
            return importlib.import_module("cupy")
        return stand_in.install(monkeypatch)
    from numba import cuda

    from fastgd.kernels.sums import cuda as kernels

    simulate_shuffles(cuda, monkeypatch)
    monkeypatch.setattr(kernels, "BLOCK", 64)  # each is a Python thread
    monkeypatch.setattr(kernels, "PRODUCT_BLOCK", 32)
    monkeypatch.setattr("fastgd.data.gpu.launch.BLOCKS", (2, 2))
    return stand_in.install(monkeypatch, kernels=False)


@pytest.fixture
def card(cupy):
    if SIMULATED:
        pytest.skip("too slow for the simulator")
    return cupy
