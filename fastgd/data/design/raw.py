"""Rows as the user gave them: which to keep, what design they suggest, and their terms in one."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.cells import all_finite, masked_as_nan
from fastgd.data.design.columns import RawColumns
from fastgd.data.design.design import Design, merge_observed
from fastgd.data.design.levels import Levels
from fastgd.data.memory import level_sums
from fastgd.data.memory.containers import Encoded, Matrix, as_weights, from_columns
from fastgd.data.memory.encoded import CodedTable, EncodedTable
from fastgd.data.memory.features import Features
from fastgd.data.memory.parts import Pass
from fastgd.data.memory.table import Table
from fastgd.data.memory.tiles import Tiling, tile_rows
from fastgd.kernels.layouts import IN_ORDER, NO_TERM, Coded, Factors, Staged
from fastgd.kernels.machine.arrays import Array, Floats, Indices, Mask
from fastgd.kernels.sums.gaps import mark_gaps, observed_means
from fastgd.lazy import lazy
from fastgd.warn import warn

_LISTED = 5  # unknown levels in a message


class _Met(NamedTuple):
    """The entries of a factor's dictionary that rows with weight hold."""

    slots: Indices
    values: Array
    totals: Floats  # as in ``Levels``: of each, and then of empty cells


class RawRows:
    """The ``rows`` of some columns, with their weights. All of them, unless any were dropped."""

    def __init__(
        self,
        columns: RawColumns,
        n_jobs: int | None,
        weights: Floats | None = None,
        rows: Indices = IN_ORDER,
    ) -> None:
        self._columns, self._n_jobs, self._rows = columns, n_jobs, rows
        self._weights = as_weights(None, 0) if weights is None else weights
        self._n_rows = rows.size or columns.numbers.n_rows
        layout = columns.numbers.layout
        self._staged = Staged(layout, None, None, layout.width)

    def _over_numbers(self, kernel: Any, *arguments: Any, **options: Any) -> Floats:
        X = self._staged
        rows = Pass(X, Tiling(tile_rows(X)), self._rows, self._n_rows, self._n_jobs)
        return rows.total(kernel, (X, *arguments), (3, X.width), 4 * X.width, **options)

    def has_gap(self) -> Mask:
        """Whether each row has a NaN among its numbers."""
        found = np.zeros(self._n_rows, bool)
        self._over_numbers(mark_gaps, np.zeros(self._staged.width), found)
        return found

    @lazy
    def _by_slot(self) -> Factors:
        """Factors whose levels are the entries of their dictionaries."""
        codes = self._columns.codes
        slots = np.cumsum([0, *(factor.size + 1 for factor in codes)])
        lookup = np.concatenate([np.arange(factor.size + 1, dtype=np.int32) for factor in codes])
        lowest = np.array([factor.lowest for factor in codes], float)
        return Factors(
            from_columns([factor.parts for factor in codes]), lowest, slots, lookup, slots
        )

    @lazy
    def _met(self) -> list[_Met]:
        if not self._columns.codes:
            return []
        weights, slots = self._weights, self._by_slot.slots
        X = Coded(self._staged, self._by_slot, self._staged.width + int(slots[-1]))
        counts = sums = level_sums.tally(X, weights, self._rows, self._n_rows, self._n_jobs)
        if weights.size:
            counted = as_weights(None if weights.all() else weights > 0, len(weights))
            counts = level_sums.tally(X, counted, self._rows, self._n_rows, self._n_jobs)
        met, by_factor = [], np.hsplit(np.array([counts, sums]), slots[1:-1])
        for factor, totals in zip(self._columns.codes, by_factor, strict=True):
            used = np.flatnonzero(totals[0, :-1])
            met.append(_Met(used, factor.entries(used), totals[:, np.append(used, -1)]))
        return met

    def design(self, like: Design) -> Design:
        """The design of these rows alone, with the other's kinds of column, and no reference."""
        d = self._staged.width
        observed = np.zeros((3, d))
        if like.missing == "impute":
            arguments = observed_means, self._weights, np.zeros(d)
            with np.errstate(all="ignore"):
                observed = self._over_numbers(*arguments, merge=merge_observed).copy()
        parts = zip(self._met, self._columns.codes, like.factors, strict=True)
        factors = [
            Levels.of(met.values, met.totals, codes.declared, other.is_inferred)
            for met, codes, other in parts
        ]
        design = Design(like.is_factor, factors, observed, like.missing)
        if not all_finite(observed):
            Features(self.matrix(design), None, self._n_jobs).check_values()
        return design

    def _factors(self, design: Design, handle_unknown: str) -> Factors:
        lookup = np.full(len(self._by_slot.lookup), NO_TERM, np.int32)
        labels = design.of_factors(self._columns.labels or range(len(design.is_factor)))
        owns = np.split(lookup, self._by_slot.slots[1:-1])
        for own, met, levels, label in zip(owns, self._met, design.factors, labels, strict=True):
            found = levels.find(met.values)
            is_unknown = (found == NO_TERM) & (met.totals[0] > 0)
            if handle_unknown != "ignore" and is_unknown.any():
                _report_unknown(met, is_unknown, levels, label, handle_unknown)
            own[met.slots], own[-1] = found[:-1], found[-1]
        if design.drop_first:
            lookup[lookup == 0] = NO_TERM
        return self._by_slot._replace(lookup=lookup, firsts=design.firsts)

    def matrix(self, design: Design, handle_unknown: str = "ignore", fills: bool = True) -> Matrix:
        """The rows' terms in a design. Unless it ``fills``, the rows are known to have no gaps."""
        columns = self._columns
        encoded = Encoded(
            design=design,
            gaps=design.gaps() if design.missing == "impute" and fills else None,
            factors=self._factors(design, handle_unknown) if design.factors else None,
            labels=columns.labels,
            precisions=columns.precisions,
        )
        codes = [part for factor in columns.codes for part in factor.parts]
        return columns.numbers._replace(arrays=columns.numbers.arrays + codes, encoded=encoded)


def _report_unknown(
    met: _Met, is_unknown: Mask, known: Levels, label: Any, handle_unknown: str
) -> None:
    examples = [*met.values[is_unknown[:-1]][:_LISTED].tolist(), *[None] * int(is_unknown[-1])]
    message = (
        f"X, column {label!r} has {int(met.totals[0, is_unknown].sum()):,} row(s) with unknown "
        f"levels, such as {examples}. The fit met levels such as {known.values[:2].tolist()}."
    )
    if handle_unknown == "error":
        raise ValueError(f'{message} With handle_unknown="ignore" they contribute zero.')
    warn(f'{message} They contribute zero. handle_unknown="ignore" silences this.')


class RawTable:
    """Columns with their targets and weights, without the rows that ``missing`` leaves out."""

    def __init__(
        self, columns: RawColumns, y: Any, weights: Any, missing: str, n_jobs: int | None
    ) -> None:
        y = y if missing == "raise" else masked_as_nan(y)
        self._numbers = table = Table.with_targets(columns.numbers, y, weights, n_jobs)
        self.n_kept = self._n_given = table.n_rows
        if missing != "raise" and table.n_rows:
            is_dropped = np.isnan(table.y).any(axis=1)
            if missing == "drop":
                is_dropped |= RawRows(columns, n_jobs).has_gap()
            self.n_kept -= int(np.count_nonzero(is_dropped))
            if 0 < self.n_kept < table.n_rows:
                self._numbers = table = table.subset(np.flatnonzero(~is_dropped))
        if not self.n_kept:  # an empty order would stand for all the rows
            columns = columns._replace(numbers=columns.numbers._replace(n_rows=0))
            self._numbers = table = replace(table, y=table.y[:0], weights=table.weights[:0])
        self.rows = RawRows(columns, n_jobs, table.weights, table.rows)

    def encoded(self, design: Design, handle_unknown: str = "ignore", fills: bool = True) -> Table:
        """The table of these rows' terms in a design."""
        table = self._numbers
        matrix = self.rows.matrix(design, handle_unknown, fills or table.counted is not None)
        assert matrix.encoded is not None
        encoded = matrix.encoded._replace(n_dropped=self._n_given - self.n_kept)
        features = Features(matrix._replace(encoded=encoded), None, table.features.n_jobs)
        kind = CodedTable if design.factors else EncodedTable
        return kind(features, table.y, table.weights, table.flat, table.rows, table.target_labels)
