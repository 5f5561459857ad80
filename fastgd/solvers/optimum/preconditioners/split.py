"""The terms of sparse rows, told apart by how often they are stored."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd.data.source import Chunk, is_mostly_empty
from fastgd.kernels.machine.arrays import Floats, Indices, Mask
from fastgd.lazy import lazy
from fastgd.solvers.optimum.preconditioners.frequent import is_worth_a_block
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

_SPLIT_WIDTH = 256  # below this, a whole matrix costs less than looking for one-hot terms
_MAX_DENSE_TERMS = 64  # each costs as much as a pass, and 16 bytes for every term
# The share of the rows that store a dense term. Rarer terms are set apart only if that leaves the
# rest one-hot, as the levels of a small factor beside a large one may.
_DENSE_SHARE = 0.1
_SET_APART_SHARE = 0.01
_FREQUENT_SHARE = 0.02  # of the rows; a sample then shows such a term forty times
_MAX_FREQUENT_TERMS = 1024  # whose factor takes 8 MB, and stays in a cache
_SAMPLE_ROWS = 2048


def _stored_counts(chunk: Chunk) -> Floats:
    """The rows in which each term is stored."""
    pattern = chunk.sparse_pattern()
    if pattern is None:
        return np.full(chunk.width, float(chunk.n_rows))
    return np.bincount(pattern[1], minlength=chunk.width).astype(np.float64)


def _crowded_rows(is_sparse: Mask, chunk: Chunk) -> int:
    """The rows that store more than one of the sparse terms."""
    pattern = chunk.sparse_pattern()
    if pattern is None:
        return chunk.n_rows
    indptr, indices = pattern
    stored_before = np.searchsorted(np.flatnonzero(is_sparse[indices]), indptr)
    return int(np.count_nonzero(np.diff(stored_before) > 1))


class Split(NamedTuple):
    """The free terms as sparse ones and dense ones."""

    is_sparse: Mask  # for each term
    dense_entries: Indices  # of theta: the dense terms, and the intercept
    is_one_hot: bool  # whether no row stores two sparse terms
    frequent: Indices  # the dense terms and some more, in rising order

    @classmethod
    def find(cls, hessian: Hessian, n_rows: int) -> "Split":
        """Take the most often stored terms as the dense ones, in two passes."""
        coordinates = hessian.coordinates
        hessian.before_pass()
        counts = hessian.source.reduce(_stored_counts)
        common = np.flatnonzero(counts >= _SET_APART_SHARE * n_rows)
        common = common[np.argsort(-counts[common], kind="stable")]
        dense = common[:_MAX_DENSE_TERMS]
        is_sparse = coordinates.free[:-1].copy()
        is_sparse[dense] = False
        hessian.before_pass()
        is_one_hot = hessian.source.reduce(partial(_crowded_rows, is_sparse)) == 0
        if not is_one_hot:
            dense = dense[counts[dense] >= _DENSE_SHARE * n_rows]
        entries = np.append(dense, len(counts))
        is_frequent = (counts[common] >= _FREQUENT_SHARE * n_rows) & coordinates.free[common]
        frequent = np.sort(common[is_frequent][:_MAX_FREQUENT_TERMS])
        return cls(is_sparse, entries[coordinates.free[entries]], is_one_hot, frequent)

    @property
    def dense_directions(self) -> Floats:
        """A unit row for each of the ``dense_entries``."""
        directions = np.zeros((len(self.dense_entries), len(self.is_sparse) + 1))
        directions[np.arange(len(directions)), self.dense_entries] = 1.0
        return directions


class Splitter:
    """Finds a Hessian's ``Split``, with as few passes as can be."""

    def __init__(self, hessian: Hessian) -> None:
        source = hessian.source
        self._hessian = hessian
        self._applies = is_mostly_empty(source) and source.width >= _SPLIT_WIDTH
        self._applies &= not source.has_factors

    @lazy
    def _sample(self) -> tuple[Hessian, Split] | None:
        """The Hessian of a few rows, and their split; if that takes no pass."""
        table = self._hessian.source.in_memory
        if table is None or not self._applies:
            return None
        rows = table.spread(_SAMPLE_ROWS).copy_terms()
        hessian = replace(self._hessian.on_sample(rows), divisor=rows.weight)
        return hessian, Split.find(hessian, rows.n_rows)

    @property
    def may_be_one_hot(self) -> bool:
        """A sample can show that terms are not one-hot, but only passes can show that they are."""
        return self._sample is None or self._sample[1].is_one_hot

    @lazy
    def split(self) -> Split | None:
        """None if the rows are not sparse, or have few terms."""
        if self._sample is not None and not self.may_be_one_hot:
            return self._sample[1]
        n_rows = self._hessian.coordinates.n_rows
        return Split.find(self._hessian, n_rows) if self._applies else None

    @property
    def has_frequent_block(self) -> bool:
        """Whether the frequent terms are correlated. Without a sample, they are taken to be."""
        if self.split is None or not self.split.frequent.size:
            return False
        return self._sample is None or is_worth_a_block(self.split.frequent, self._sample[0])
