"""Feeds a table to the stochastic kernels, for the functions and the estimator alike."""

import numpy as np

from fastgd.data.memory.features import BLOCK_VALUES, center_for, left_to_center
from fastgd.data.memory.order import in_order, is_on_disk, shuffled
from fastgd.data.memory.parts import CALL_WORK
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, make_scratch, tile_rows
from fastgd.kernels.layouts import Dense, Sparse
from fastgd.kernels.machine.arrays import Floats, Indices, aligned, pad, padded
from fastgd.kernels.steps.epochs import PerSample, Sequential, stochastic_epochs
from fastgd.kernels.steps.rule import PLAN_ROWS, STATE_ROWS, Rule, Scaling
from fastgd.kernels.sums.gradient import SUMS
from fastgd.solvers.crew import Crew

_COPIED_VALUES = 3 * 2**20  # up to 24 MB of scattered rows are copied once, not in every epoch


def new_state(width: int) -> Floats:
    """The state of a descent that starts from zero."""
    return aligned(STATE_ROWS, padded(width + SUMS))


def _needs_copies(table: Table, batch_size: int, centered: bool) -> bool:
    """Whether steps should read dense copies of the rows, a piece at a time."""
    if table.has_factors:  # steps read rows, and each factor is a column of its own
        return True
    if batch_size > 1 and batch_size * table.width > 8 * BLOCK_VALUES:
        return False
    if centered and isinstance(table.features.rows, Sparse):
        return table.sparse_rows is None
    return not isinstance(table.features.rows, Dense | Sparse) or is_on_disk(table)


class Stepper:
    """Takes steps of ``batch_size`` rows over one table."""

    def __init__(
        self, table: Table, batch_size: int, scaling: Scaling | None, *, sequential: bool = False
    ) -> None:
        self.batch_size = size = min(batch_size, table.n_rows)
        self.copies = not sequential and _needs_copies(table, size, scaling is not None)
        if self.copies and table.n_rows * (table.copied_width + 7) <= _COPIED_VALUES:
            table, self.copies = table.dense, False
        self.table, self.scaling, self.sequential = table, scaling, sequential
        self._crew = Crew(table.features, size)
        work = table.width * 2 + 4 if sequential else table.row_work
        rows = int(min(2**20, CALL_WORK // work))
        if self.copies:
            rows = BLOCK_VALUES // table.copied_width
        self.piece_size = size * max(1, rows // size)

    def epoch(self, key: int | None, rules: list[Rule], states: Floats) -> Floats:
        """Take an epoch, shuffled by ``key``, with a rule and a state for each target.

        Return each target's weighted sum of the losses met.
        """
        table, size, copy = self.table, self.piece_size, self.copies
        if key is None:
            pieces = in_order(table, size, copy)
        else:
            alone = self.sequential or self._crew.parts == 1
            pieces = shuffled(table, size, key, self.batch_size, copy=copy, alone=alone)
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
            scratch = make_scratch(X, Tiling(rule.longest * size))
            stochastic_epochs(method, *arguments, scratch, path)
        else:
            with self._crew.batches(data, orders, center, rule.loss) as batches:
                stochastic_epochs(batches, *arguments, self._crew.scratch(X), path)
