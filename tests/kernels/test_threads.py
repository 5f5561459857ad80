import threading
import time
from types import SimpleNamespace

import pytest
import threadpoolctl

from fastgd.kernels.machine import blas
from fastgd.kernels.machine.threads import in_parallel
from fastgd.solvers import crew


def test_each_task_runs_once():
    done = []
    in_parallel(done.append, 20_000, 2)
    assert sorted(done) == list(range(20_000))


def test_a_coarse_cpu_clock_is_not_taken_for_busy_cores(monkeypatch):
    tick = 1 / 64  # as on Windows
    coarse = SimpleNamespace(thread_time=lambda: time.thread_time() // tick * tick)
    monkeypatch.setattr(crew, "time", coarse)
    monkeypatch.setattr(crew, "_cpu_clock_tick", crew._cpu_clock_tick.__wrapped__)
    assert not crew._has_waited(elapsed=0.01, cpu_time=0.0)
    assert crew._has_waited(elapsed=0.1, cpu_time=2 * tick)


@pytest.fixture
def openmp_blas(monkeypatch):
    """The limit of a BLAS that has one for each thread."""

    class Limit(threading.local):
        threads = 4

    limit = Limit()
    monkeypatch.setattr(blas, "_libraries", blas._libraries.__wrapped__)
    monkeypatch.setattr(blas.sys, "platform", "linux")
    controller = threadpoolctl.OpenBLASController
    monkeypatch.setattr(controller, "_get_threading_layer", lambda self: "openmp")
    monkeypatch.setattr(controller, "get_num_threads", lambda self: limit.threads)
    monkeypatch.setattr(controller, "set_num_threads", lambda self, n: setattr(limit, "threads", n))
    if not threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers:
        pytest.skip("needs OpenBLAS to stand in for it")
    return limit


def test_blas_on_openmp_is_limited_in_the_thread_that_fits(openmp_blas):
    with blas.serial_blas(100):
        assert openmp_blas.threads == 1
    assert openmp_blas.threads == 4
