"""Sparse terms beside a few dense ones. If the sparse terms are one-hot, H has an exact inverse."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import Chunk
from fastgd.kernels.machine.arrays import Floats, Indices, Mask
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.subspace import complete

_MAX_DENSE_TERMS = 64  # each costs as much as a pass, and 16 bytes for every term
# The share of the rows that store a dense term. Rarer terms are set apart only if that leaves the
# rest one-hot, as the levels of a small factor beside a large one may.
_DENSE_SHARE = 0.1
_SET_APART_SHARE = 0.01
_FREQUENT_SHARE = 0.02  # of the rows; a sample then shows such a term forty times
_MAX_FREQUENT_TERMS = 1024  # whose factor takes 8 MB, and stays in a cache
SAMPLE_ROWS = 2048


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


class OneHot(Preconditioner):
    """H on terms of which no row stores two. While they are not centred, that is a diagonal."""

    def __init__(self, hessian: Hessian, moments: Moments, is_one_hot: Mask) -> None:
        super().__init__(hessian, moments)
        diagonal = (self.curvature * moments.magnitudes**2 + hessian.ridge) * is_one_hot
        self._inverse = reciprocals(diagonal)
        self._is_weightless = is_one_hot & (diagonal == 0)

    @property
    def error(self) -> float:
        """That of a sum over the rows."""
        return self.hessian.entry_error(self.moments.n_rows)

    def _uncentered(self, gradient: Floats) -> Floats:
        return gradient[..., :-1] + self.hessian.coordinates.center * gradient[..., -1:]

    def solve(self, gradient: Floats) -> Floats:
        """The solution on these terms. Its intercept undoes their centring."""
        step = np.empty_like(gradient)
        step[..., :-1] = self._uncentered(gradient) * self._inverse
        step[..., -1] = step[..., :-1] @ self.hessian.coordinates.center
        return step

    @property
    def is_singular(self) -> bool:
        """Whether the rows of some term have no weight in H."""
        return bool(self._is_weightless.any())

    def is_consistent(self, gradient: Floats, errors: Floats) -> bool:
        """Whether the terms without weight have no slope either."""
        limits = errors[:-1] + np.abs(self.hessian.coordinates.center) * errors[-1]
        return bool((np.abs(self._uncentered(gradient)) <= limits)[self._is_weightless].all())


def eliminate_one_hot(split: Split, hessian: Hessian, moments: Moments) -> Preconditioner:
    """The exact inverse: the one-hot terms, and what they leave of the dense ones."""
    base = OneHot(hessian, moments, split.is_sparse)
    if not len(split.dense_entries):
        return base
    magnitudes = np.maximum(hessian.coordinates.magnitudes, with_intercept(moments.magnitudes, 1.0))
    return complete(base, split.dense_directions, magnitudes)
