"""Holds BLAS to one thread during a fit: its idle threads spin against ours, and change last bits.

MKL, and any BLAS built on OpenMP, has a limit for each thread, which a fit sets for its own.

OpenBLAS on its own threads has one limit for the whole process, which threadpoolctl lets only one
thread at a time change and restore. Fits may overlap and end in any order, so a thread of its own
holds that limit from the start of the first to the end of the last.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any


def _has_limit_per_thread(library: dict[str, Any]) -> bool:
    # The OpenMP of Visual C++ has one limit for the process.
    is_openmp = library.get("threading_layer") == "openmp" and sys.platform != "win32"
    return is_openmp or library["internal_api"] == "mkl"


@functools.cache
def _libraries(*, per_thread: bool) -> Any:
    """The loaded BLAS libraries whose limit has this scope."""
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    import threadpoolctl

    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    paths = [info["filepath"] for info in blas.info() if _has_limit_per_thread(info) == per_thread]
    return blas.select(filepath=paths)


class _Keeper:
    """Counts the fits that want the process-wide limit."""

    def __init__(self) -> None:
        self.lock, self.fits, self.release = threading.Lock(), 0, threading.Event()
        self.thread: threading.Thread | None = None
        self.limit: Any = None

    def _keep(self, held: threading.Event) -> None:
        try:
            with _libraries(per_thread=False).limit(limits=1) as self.limit:
                held.set()
                self.release.wait()
        finally:
            held.set()

    def __enter__(self) -> None:
        with self.lock:
            libraries = _libraries(per_thread=False).lib_controllers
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
    own = _libraries(per_thread=True)
    with _keeper, own.limit(limits=1) if own.lib_controllers else contextlib.nullcontext():
        yield


def serial_blas(width: int, matrices: bool = True) -> contextlib.AbstractContextManager[None]:
    """Limit BLAS for work on ``matrices``, or only vectors, so wide that it would use threads."""
    return _limited() if width >= (60 if matrices else 8192) else contextlib.nullcontext()
