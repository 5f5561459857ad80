"""Threads: kernels without the GIL, on one small pool that is forgotten at a fork.

Numba's own layers either abort under concurrent callers or hang after a fork, so they are never
started. Work is cut into parts by its size alone and the parts are added in order, which makes
every result independent of how many threads took part.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
MAX_PARTS = min(64, 4 * (os.cpu_count() or 1))  # several to a thread, in case one falls behind


_pool: ThreadPoolExecutor


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 1), "fastgd")


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


@functools.cache
def _cpus(affinity: int) -> int:
    """CPUs allowed by the affinity mask and by container quotas, which are slow to read."""
    import joblib

    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None) -> int:
    """The threads that ``n_jobs`` stands for. Negative values count back from all CPUs."""
    if n_jobs is None or n_jobs == 1:
        return 1
    cpus = _cpus(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0)
    if n_jobs > 0:
        return min(n_jobs, cpus)
    # joblib's and Dask's worker processes announce their share through these.
    for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"):
        limit = os.environ.get(name, "").split(",")[0].strip()
        if limit.isdigit() and int(limit) > 0:
            cpus = min(cpus, int(limit))
    return max(1, cpus + 1 + n_jobs)


@contextlib.contextmanager
def helpers(work: Callable[[], None], count: int) -> Iterator[None]:
    """Offer ``work`` to idle threads while the body runs. The body must not depend on them."""
    futures: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # out of threads, or the interpreter is closing
            futures.extend(_pool.submit(work) for _ in range(count))
        yield
    finally:
        for future in futures:
            if not future.cancel():
                future.result()


def in_parallel(task: Callable[[int], Any], count: int, n_jobs: int | None) -> None:
    """Call ``task(0)`` to ``task(count - 1)``, on this thread and any that are free."""
    tickets = deque(range(count))  # a shared iterator is not safe without the GIL

    def work() -> None:
        try:
            while True:
                try:
                    ticket = tickets.popleft()
                except IndexError:
                    return
                task(ticket)
        finally:
            tickets.clear()  # after an error or Ctrl-C, nobody starts another

    if count == 1:
        task(0)
        return
    with helpers(work, min(count, count_threads(n_jobs)) - 1):
        work()


def one_ahead(items: Iterator[T], n_jobs: int | None) -> Iterator[T]:
    """Yield ``items``, making each on a free thread while the one before it is in use."""
    made = list(itertools.islice(items, 1))
    spare = min(1, count_threads(n_jobs) - 1)
    while made:
        current, started = made.pop(), threading.Lock()

        def make(started: Any = started) -> None:
            if started.acquire(blocking=False):
                made.extend(itertools.islice(items, 1))

        with helpers(make, spare):
            yield current
        make()
