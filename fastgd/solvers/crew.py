"""Threads that share large mini-batches, and stay away while the cores are busy."""

import contextlib
import functools
import time
from collections.abc import Iterator

import numpy as np

from fastgd.data.memory.features import Features
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows
from fastgd.kernels.layouts import Data, Rows, Scratch, Sparse
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats, Indices, aligned, padded
from fastgd.kernels.machine.threads import MAX_PARTS, count_threads, helpers
from fastgd.kernels.steps import team
from fastgd.kernels.steps.minibatch import MiniBatch
from fastgd.kernels.sums.gradient import SUMS

_SHARE_WORK = 2**14  # the least in a thread's share of a batch
# The cores are busy if the leading thread waits for both this long and this share of a call.
_BUSY_SECONDS, _BUSY_SHARE = 5e-4, 0.25


@functools.cache
def _cpu_clock_tick() -> float:
    """The step of ``time.thread_time``: 15.6 ms on Windows, which reports it as 100 ns."""
    start = time.thread_time()
    while (now := time.thread_time()) == start:
        pass
    return now - start


def _has_waited(elapsed: float, cpu_time: float) -> bool:
    """Whether a thread was off its core for long, even if its clock has missed a tick."""
    return elapsed - cpu_time - _cpu_clock_tick() > max(_BUSY_SECONDS, _BUSY_SHARE * elapsed)


class Crew:
    """Sets up the ``kernels.steps.team`` for batches of ``size`` rows, each cut into ``parts``."""

    def __init__(self, features: Features, size: int) -> None:
        self.size, self.work, self.n_jobs = size, size * features.row_work, features.n_jobs
        shares = int(self.work // max(_SHARE_WORK, 64 * features.width))
        self.parts = max(1, min(max(2, MAX_PARTS // 4), shares))
        self._strikes = self._rest = 0  # calls that found the cores busy; calls to go alone for

    def scratch(self, X: Rows) -> Scratch:
        """One member's working space."""
        return make_scratch(X, Tiling(tile_rows(X)), padded(self.size))

    @contextlib.contextmanager
    def batches(
        self, data: Data, orders: Indices, center: Floats, loss: LossShape
    ) -> Iterator[MiniBatch]:
        """The method for one compiled call, with assistants standing by until it ends."""
        d = data.X.width
        shared = team.Team(
            board=aligned(team.BOARD_SIZE, dtype=np.int64),
            center=center,
            theta=aligned(1, padded(d + 1)),
            loss=np.array([loss]),
            parts=aligned(self.parts, padded(d + SUMS)),
            patience=2**21 + int(4 * self.work),
        )
        listed = d + 1 if isinstance(data.X, Sparse) else 0
        method = MiniBatch(self.size, shared, np.arange(listed), np.zeros(listed, np.uint8))
        self._rest, resting = max(0, self._rest - 1), self._rest > 0
        if resting or self.parts == 1 or (threads := count_threads(self.n_jobs)) == 1:
            yield method
            return
        began, used = time.perf_counter(), time.thread_time()
        spare = min(self.parts, threads) - 1
        with helpers(lambda: team.assist(data, orders, shared, self.scratch(data.X)), spare):
            try:
                yield method
            finally:
                stalled, shared.board[team.DISMISSED] = shared.board[team.DISMISSED], 1
        # On busy cores a team mostly waits, so go alone for longer each time that happens.
        elapsed = time.perf_counter() - began
        crowded = stalled or _has_waited(elapsed, time.thread_time() - used)
        self._strikes = self._strikes + 1 if crowded else max(0, self._strikes - 1)
        self._rest = min(4**self._strikes, 1024) if crowded else 0
