"""Mixtures of blocks, so that stochastic steps meet rows from all over a sorted collection."""

import math
from collections.abc import Iterator

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Indices

# The blocks in a group, which is 1 GB at Dask's default size, and the runs taken from each block.
# With four, fits of rows that are sorted by the target often stay over 1% above the optimum.
_STRATA = 8
_MIXTURE_VALUES = 2**22  # copied at a time: 32 MB


def _dealt(n_items: int, n_groups: int, rng: np.random.Generator) -> list[list[int]]:
    """Deal out items so that each group has one, at random, from each stretch of them."""
    groups: list[list[int]] = [[] for _ in range(n_groups)]
    for stretch in np.array_split(np.arange(n_items), _STRATA):
        for group, item in zip(rng.permutation(n_groups), stretch.tolist(), strict=False):
            groups[group].append(item)
    return groups


def stratified_groups(n_blocks: int, rng: np.random.Generator) -> list[list[int]]:
    """Every block once, in groups that each span the collection."""
    return _dealt(n_blocks, math.ceil(n_blocks / _STRATA), rng)


def _shares(table: Table, count: int, rng: np.random.Generator) -> Iterator[Indices]:
    """Every row once, in ``count`` shares that each have runs from all over the table."""
    edges = np.arange(count * _STRATA + 1) * table.n_rows // (count * _STRATA)
    for runs in _dealt(count * _STRATA, count, rng):
        yield np.concatenate([np.arange(edges[run], edges[run + 1]) for run in runs])


def interleaved(tables: list[Table], rng: np.random.Generator) -> Iterator[Table]:
    """Every row once, in copies of moderate size that each hold a share of every table."""
    values = sum(table.n_rows * table.row_entries for table in tables)
    count = max(1, math.ceil(values / _MIXTURE_VALUES))
    for shares in zip(*(_shares(table, count, rng) for table in tables), strict=True):
        pairs = zip(tables, shares, strict=True)
        if copies := [table.subset(rows).copy_terms() for table, rows in pairs if rows.size]:
            yield copies[0].stack(copies[1:])
