"""Holds BLAS to one thread during a fit: its idle threads spin against ours, and change last bits.

OpenBLAS has one limit for the whole process, which threadpoolctl lets only one thread at a time
change and restore. Fits may overlap and end in any order, so a thread of its own holds that limit
from the start of the first to the end of the last.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any


@functools.cache
def _libraries(**kind: str) -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(**kind)


class _Keeper:
    """Counts the fits that want the process-wide limit."""

    def __init__(self) -> None:
        self.lock, self.fits = threading.Lock(), 0
        self.thread, self.held = ThreadPoolExecutor(1, "fastgd-blas"), contextlib.ExitStack()
        self.limit: Any = None

    def _hold(self) -> None:
        self.limit = self.held.enter_context(_libraries(user_api="blas").limit(limits=1))

    def _release(self) -> None:
        self.held.close()
        self.limit = None

    def count(self, change: int) -> None:
        with self.lock, contextlib.suppress(RuntimeError):  # the interpreter is closing
            self.fits += change
            libraries = _libraries(user_api="blas").lib_controllers
            if self.fits and not self.limit and any(blas.num_threads > 1 for blas in libraries):
                self.thread.submit(self._hold).result()
            elif self.limit and not self.fits:
                self.thread.submit(self._release).result()


_keeper = _Keeper()


def _after_fork() -> None:
    global _keeper
    if _keeper.limit:
        _keeper.limit.restore_original_limits()
    _keeper = _Keeper()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    keeper, mkl = _keeper, _libraries(internal_api="mkl")  # whose limit is for each thread
    try:
        keeper.count(1)
        with mkl.limit(limits=1) if mkl.lib_controllers else contextlib.nullcontext():
            yield
    finally:
        keeper.count(-1)


def serial_blas(width: int, matrices: bool = True) -> contextlib.AbstractContextManager[None]:
    """Limit BLAS for work on ``matrices``, or only vectors, so wide that it would use threads."""
    return _limited() if width >= (60 if matrices else 8192) else contextlib.nullcontext()
