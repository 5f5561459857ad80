"""Feeds a table to the stochastic kernels, for the functions and the estimator alike."""

import contextlib
import time
from collections.abc import Iterator

import numpy as np

from fastgd.data.memory.features import BLOCK_VALUES, center_for, left_to_center
from fastgd.data.memory.order import in_order, is_on_disk, shuffled
from fastgd.data.memory.parts import CALL_WORK
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows
from fastgd.kernels.layouts import Data, Rows, Scratch, Sparse
from fastgd.kernels.machine.arrays import Floats, Indices, aligned, pad, padded
from fastgd.kernels.machine.threads import MAX_PARTS, count_threads, helpers
from fastgd.kernels.steps import team
from fastgd.kernels.steps.epochs import PerSample, Sequential, stochastic_epochs
from fastgd.kernels.steps.minibatch import MiniBatch
from fastgd.kernels.steps.rule import PLAN_ROWS, STATE_ROWS, Rule, Scaling
from fastgd.kernels.sums.gradient import SUMS

_COPIED_VALUES = 3 * 2**20  # up to 24 MB of scattered rows are copied once, not in every epoch
_SHARE_WORK = 2**14  # the least in a thread's share of a batch


def new_state(width: int) -> Floats:
    """The state of a descent that starts from zero."""
    return aligned(STATE_ROWS, padded(width + SUMS))


class Stepper:
    """Takes steps of ``batch_size`` rows over one table."""

    def __init__(
        self, table: Table, batch_size: int, scaling: Scaling | None, *, sequential: bool = False
    ) -> None:
        self.batch_size = min(batch_size, table.n_rows)
        scattered = table.features.by_row is None or is_on_disk(table)
        if isinstance(table.features.by_row, Sparse) and scaling is not None:
            scattered = table.sparse_rows is None
        small = self.batch_size == 1 or self.batch_size * table.width <= 8 * BLOCK_VALUES
        self.copies = scattered and small and not sequential  # of each piece, as it comes
        if self.copies and table.n_rows * (table.width + 7) <= _COPIED_VALUES:
            table, self.copies = table.dense, False
        self.table, self.scaling, self.sequential = table, scaling, sequential
        features = table.features
        work = table.width * 2 + 4 if sequential else features.row_work
        rows = BLOCK_VALUES // table.width if self.copies else int(min(2**20, CALL_WORK // work))
        shares = self.batch_size * features.row_work // max(_SHARE_WORK, 64 * table.width)
        self._parts = 1 if sequential else int(max(1, min(max(2, MAX_PARTS // 4), shares)))
        self._shared = self._parts > 1  # whether assistants may take part in a batch
        self._strikes = self._rest = 0  # calls that found the cores busy; calls to go alone for
        self.piece_size = self.batch_size * max(1, rows // self.batch_size)

    def epoch(self, key: int | None, rules: list[Rule], states: Floats) -> Floats:
        """Take an epoch, shuffled by ``key``, with a rule and a state for each target.

        Return each target's weighted sum of the losses met.
        """
        table, size, copy = self.table, self.piece_size, self.copies
        if key is None:
            pieces = in_order(table, size, copy)
        else:
            pieces = shuffled(table, size, key, self.batch_size, copy=copy, alone=not self._shared)
        met = np.zeros((len(rules), 1, 1))
        for table, order, start, stop in pieces:
            for target, rule in enumerate(rules):
                self.run(table, target, order[None], start, stop, rule, states[target], met[target])
        return met.ravel()

    def run(
        self,
        table: Table,
        target: int,
        orders: Indices,
        start: int,
        stop: int,
        rule: Rule,
        state: Floats,
        path: Floats,
    ) -> None:
        """One call of ``kernels.steps.epochs.stochastic_epochs``."""
        size, d = self.batch_size, table.width
        X = table.features.rows if self.scaling is None else table.centerable
        one_row = size == 1 and not rule.momentum and not (isinstance(X, Sparse) and X.duplicates)
        if self.sequential:
            X = table.features.staged
            rule = rule._replace(longest=max(1, tile_rows(X) // size))
        rule = rule._replace(longest=min(rule.longest, -((start - stop) // size)))
        scaling = None
        if self.scaling is not None:
            left = left_to_center(X, self.scaling.center)
            center = self.scaling.center if left is None else left
            scaling = Scaling(pad(center, d), pad(self.scaling.gain, d))
        data, plan = table.data(X, target), aligned(PLAN_ROWS, padded(rule.longest + 4))
        center = center_for(X, np.zeros(d)) if scaling is None else scaling.center
        arguments = data, orders, start, stop, rule, scaling, plan, state
        if self.sequential or one_row:
            method = Sequential(size, center) if self.sequential else PerSample()
            stochastic_epochs(
                method, *arguments, make_scratch(X, Tiling(rule.longest * size)), path
            )
        else:
            with self._team(data, orders, center, rule) as batches:
                stochastic_epochs(batches, *arguments, self._scratch(X), path)

    def _scratch(self, X: Rows) -> Scratch:
        return make_scratch(X, Tiling(tile_rows(X)), padded(self.batch_size))

    @contextlib.contextmanager
    def _team(self, data: Data, orders: Indices, center: Floats, rule: Rule) -> Iterator[MiniBatch]:
        """Mini-batches, with assistants standing by while they are large enough to share."""
        d, features, parts = data.X.width, self.table.features, self._parts
        shared = team.Team(
            aligned(team.BOARD_SIZE, dtype=np.int64),
            center,
            aligned(1, padded(d + 1)),
            np.array([rule.loss]),
            aligned(parts, padded(d + SUMS)),
            2**21 + int(4 * self.batch_size * features.row_work),
        )
        listed = d + 1 if isinstance(data.X, Sparse) else 0
        method = MiniBatch(self.batch_size, shared, np.arange(listed), np.zeros(listed, np.uint8))
        spare = min(parts, count_threads(features.n_jobs)) - 1 if self._shared else 0
        if self._rest:
            self._rest, spare = self._rest - 1, 0
        began, idle = time.perf_counter(), time.perf_counter() - time.thread_time()
        with helpers(lambda: team.assist(data, orders, shared, self._scratch(data.X)), spare):
            try:
                yield method
            finally:
                stalled, shared.board[team.DISMISSED] = shared.board[team.DISMISSED], 1
        if spare:
            # On busy cores a team mostly waits, so go alone for longer each time that happens.
            lost = time.perf_counter() - time.thread_time() - idle
            crowded = stalled or lost > max(5e-4, 0.25 * (time.perf_counter() - began))
            self._strikes = self._strikes + 1 if crowded else max(0, self._strikes - 1)
            self._rest = min(4**self._strikes, 1024) if crowded else 0
