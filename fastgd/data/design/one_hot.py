"""The factors behind CSR that an encoder has made: runs of columns of which no row stores two."""

from typing import NamedTuple

import numpy as np

from fastgd.data.design.codes import Codes
from fastgd.data.design.columns import RawColumns
from fastgd.data.design.design import Design
from fastgd.data.design.levels import Levels
from fastgd.data.design.raw import RawTable
from fastgd.data.memory.containers import Matrix, from_columns
from fastgd.data.memory.table import Table
from fastgd.kernels.layouts import Sparse
from fastgd.kernels.machine.arrays import Array, Indices
from fastgd.kernels.machine.threads import MAX_PARTS, in_parallel
from fastgd.kernels.one_hot import find_successors, split_entries

_MAX_PARTS_OF_A_ROW = 48  # factors and numbers; each pair of factors has a cross table
_SAMPLE_ROWS = 256  # whose values must show two factors before the rest is examined
_PART_ENTRIES = 2**19  # fewer are not worth waking a thread for


class Recoded(NamedTuple):
    """The same rows with factors, and the term that each of the CSR's columns has become."""

    table: Table
    terms: Indices


def _runs(successors: Array, most: int) -> list[slice] | None:
    """Cut the columns into one-hot runs and single others. None if there are over ``most``."""
    runs: list[slice] = []
    start = 0
    while start < len(successors):
        if len(runs) == most:
            return None
        # A run ends at the first column that follows one of its own, or that is not all ones.
        limits = np.minimum.accumulate(successors[start:])
        length = np.count_nonzero(np.arange(start, len(successors)) < limits)
        runs.append(slice(start, start + max(1, int(length))))
        start = runs[-1].stop
    return runs


def _find_runs(table: Table, X: Sparse) -> list[slice] | None:
    n_rows = min(table.n_rows, _SAMPLE_ROWS)
    ones = np.count_nonzero(X.values[: X.starts[n_rows]] == 1)
    if X.duplicates or ones <= n_rows or table.row_entries > _MAX_PARTS_OF_A_ROW:
        return None
    successors = np.full(X.width, X.width, np.int32)
    if not find_successors(X, successors):
        return None
    # With most parts of a row absent, a column for each would be larger than the CSR.
    return _runs(successors, min(_MAX_PARTS_OF_A_ROW, int(1.5 * table.row_entries)))


def recode(table: Table) -> Recoded | None:
    """A whole table of CSR as numbers and codes, in a copy, if it has two factors or more."""
    X, m, n_jobs = table.features.rows, table.n_rows, table.features.n_jobs
    if not isinstance(X, Sparse) or table.features.basis is not None or table.rows.size:
        return None
    runs = _find_runs(table, X) or []
    factors = [run for run in runs if run.stop - run.start > 1]
    singles = [run.start for run in runs if run.stop - run.start == 1]
    if len(factors) < 2:
        return None
    owners = np.empty(X.width, np.int8)
    owners[singles] = ~np.arange(len(singles))
    for f, run in enumerate(factors):
        owners[run] = f
    firsts = np.array([run.start for run in factors])
    numbers, codes = np.zeros((len(singles), m)), np.zeros((len(factors), m), np.int32)
    parts = min(MAX_PARTS, 1 + int(X.starts[-1]) // _PART_ENTRIES)

    def split(part: int) -> None:
        split_entries(X, owners, firsts, m * part // parts, m * (part + 1) // parts, numbers, codes)

    in_parallel(split, parts, n_jobs)
    # Rows without a level have the code 0. If there are any, that is every factor's reference.
    lowest = int(codes.all())
    sizes = [run.stop - run.start + 1 - lowest for run in factors]
    levels = [Levels(np.arange(size), np.ones((2, size)), None, False) for size in sizes]
    is_factor = np.arange(len(singles) + len(factors)) >= len(singles)
    design = Design(is_factor, levels, np.zeros((3, len(singles))), "raise", drop_first=not lowest)
    labels = [(table.labels or range(X.width))[j] for j in singles]
    columns = RawColumns(
        Matrix(from_columns([[column] for column in numbers]), m, [numbers], labels=labels),
        np.broadcast_to(table.features.matrix.precisions(), X.width)[singles],
        [Codes([own], size, np.asarray, lowest) for own, size in zip(codes, sizes, strict=True)],
        None,
    )
    y, weights = table.y[:, 0] if table.flat else table.y, table.weights
    raw = RawTable(columns, y, weights if weights.size else None, "raise", n_jobs)
    terms = np.empty(X.width, np.int64)
    terms[np.r_[(singles, *factors)].astype(np.int64)] = design.order(None)
    return Recoded(raw.encoded(design), terms)
