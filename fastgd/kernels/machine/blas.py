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
from typing import Any


@functools.cache
def _libraries(**kind: str) -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(**kind)


class _Keeper:
    """Counts the fits that want the process-wide limit."""

    def __init__(self) -> None:
        self.lock, self.fits, self.release = threading.Lock(), 0, threading.Event()
        self.thread: threading.Thread | None = None
        self.limit: Any = None

    def _keep(self, held: threading.Event) -> None:
        try:
            with _libraries(user_api="blas").limit(limits=1) as self.limit:
                held.set()
                self.release.wait()
        finally:
            held.set()

    def __enter__(self) -> None:
        with self.lock:
            libraries = _libraries(user_api="blas").lib_controllers
            if not self.thread and any(blas.num_threads > 1 for blas in libraries):
                self.release, held = threading.Event(), threading.Event()
                thread = threading.Thread(target=self._keep, args=[held], daemon=True)
                with contextlib.suppress(RuntimeError):  # the interpreter is closing
                    thread.start()
                    self.thread = thread
                    held.wait()
            self.fits += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.fits -= 1
            if self.fits == 0 and self.thread:
                self.release.set()
                thread, self.thread = self.thread, None
                thread.join()


_keeper = _Keeper()


def _after_fork() -> None:
    global _keeper
    if _keeper.thread and _keeper.limit:
        _keeper.limit.restore_original_limits()
    _keeper = _Keeper()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    mkl = _libraries(internal_api="mkl")  # whose limit is for each thread
    with _keeper, mkl.limit(limits=1) if mkl.lib_controllers else contextlib.nullcontext():
        yield


def serial_blas(width: int, matrices: bool = True) -> contextlib.AbstractContextManager[None]:
    """Limit BLAS for work on ``matrices``, or only vectors, so wide that it would use threads."""
    return _limited() if width >= (60 if matrices else 8192) else contextlib.nullcontext()
