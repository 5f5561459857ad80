"""Mixtures of blocks, so that stochastic steps meet rows from all over a sorted collection."""

import math
from collections.abc import Iterator

import numpy as np

from fastgd.data.memory.table import Table

# Blocks that are held at once, which is 1 GB at Dask's default size. With fewer, the averaged
# iterate on rows that are sorted by the target stays over 1% above the optimum.
GROUP_BLOCKS = 8
_MIXTURE_VALUES = 2**22  # copied at a time: 32 MB


def stratified_groups(n_blocks: int, rng: np.random.Generator) -> list[list[int]]:
    """Deal out the blocks so that each group has one, at random, from each stretch of them."""
    n_groups = math.ceil(n_blocks / GROUP_BLOCKS)
    groups: list[list[int]] = [[] for _ in range(n_groups)]
    for stretch in np.array_split(np.arange(n_blocks), GROUP_BLOCKS):
        for group, block in zip(rng.permutation(n_groups), stretch.tolist(), strict=False):
            groups[group].append(block)
    return groups


def interleaved(tables: list[Table], rng: np.random.Generator) -> Iterator[Table]:
    """Every row once, in copies that each hold one run of rows, at random, from every table."""
    values = sum(table.n_rows * table.row_entries for table in tables)
    count = max(1, math.ceil(values / _MIXTURE_VALUES))
    runs = [np.array_split(np.arange(table.n_rows), count) for table in tables]
    for picks in zip(*(rng.permutation(count) for _ in tables), strict=True):
        chosen = zip(
            tables, (own[pick] for own, pick in zip(runs, picks, strict=True)), strict=True
        )
        if copies := [table.subset(rows).copy_terms() for table, rows in chosen if rows.size]:
            yield Table.stack(copies)
