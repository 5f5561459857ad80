"""The Hessian of rows with factors, as blocks, and which factors go into which.

The unknowns are the coefficients, and the intercept for levels that are not centred. Each factor's
own block is then diagonal. The "major" factor is the largest. The "dense" unknowns are the other
terms, the intercept and the levels of small factors. The remaining factors are "linked", or else
"nested": each level of the major lies within one of theirs, so that they add nothing to it.
"""

from typing import Any

import numpy as np
from scipy import sparse

from fastgd.data.coded_moments import MAX_DENSE_CELLS, CodedMoments, as_array, as_csr
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.coordinates import with_intercept
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

_MAX_DENSE_LEVELS = 2048  # in all, which take a twentieth of a second to factor


class LevelBlocks:
    """``spans`` and ``dense`` are places in theta. Factors are listed from the largest down."""

    def __init__(self, hessian: Hessian, moments: CodedMoments) -> None:
        self._hessian, self._moments = hessian, moments
        self.divisor, self.regularization = hessian.divisor, hessian.regularization
        table = hessian.source and hessian.source.in_memory
        self.n_jobs = table.features.n_jobs if table else 1
        levels, d = moments.levels, moments.numbers.width
        self.spans = [slice(d + span.start, d + span.stop) for span in levels.spans]
        self._free = hessian.coordinates.free
        self._ridge = with_intercept(np.broadcast_to(hessian.ridge, moments.width), 0.0)
        self._weights = np.concatenate([np.zeros(d), levels.weights / hessian.divisor, [0.0]])
        self.diagonal = (self._weights + self._ridge) * self._free  # for the levels

        sizes = np.diff(levels.firsts).tolist()
        self.major, *others = sorted(range(len(sizes)), key=lambda f: -sizes[f])
        self.nested = [f for f in others if self._is_nested(f)]
        self.small: list[int] = []
        self.linked: list[int] = []
        count = 0
        for f in reversed(others):
            if f not in self.nested:
                count += sizes[f]
                fits = count <= _MAX_DENSE_LEVELS and count * sizes[self.major] <= MAX_DENSE_CELLS
                (self.small if fits else self.linked).insert(0, f)
        self.dense = self._dense_unknowns()

    def _is_unpenalized(self, f: int) -> bool:
        return not self._ridge[self.spans[f]].any()

    def _spans_constant(self, f: int) -> bool:
        is_complete = self._moments.levels.is_complete and self._free[self.spans[f]].all()
        return bool(is_complete) and self._is_unpenalized(f)

    def _is_nested(self, f: int) -> bool:
        table = self._moments.levels.table(self.major, f)
        count = np.count_nonzero(table) if isinstance(table, np.ndarray) else table.nnz
        is_spanned = self._spans_constant(self.major) and self._is_unpenalized(f)
        return is_spanned and count == np.count_nonzero(self._weights[self.spans[self.major]])

    def _dense_unknowns(self) -> Indices:
        """Complete factors each add up to the intercept's column, so only one keeps every level."""
        has_constant = self._spans_constant(self.major)
        numbers = np.flatnonzero(self._free[: self._moments.numbers.width])
        parts = [numbers]
        if self._free[-1] and not has_constant:
            parts.append(np.array([len(self._free) - 1]))
            has_constant = True
        for f in self.small:
            is_kept = self.diagonal[self.spans[f]] > 0
            if has_constant and self._spans_constant(f):
                is_kept[self._weights[self.spans[f]].argmax()] = False
            has_constant |= self._spans_constant(f)
            parts.append(self.spans[f].start + np.flatnonzero(is_kept))
        return np.concatenate(parts)

    def between(self, f: int, g: int) -> Any:
        """The block of two factors, as CSR."""
        return as_csr(self._moments.levels.table(f, g)) / self.divisor

    def with_linked(self) -> Any:
        """The block of the major factor and all the linked ones as CSR, times ``divisor``.

        That spares a copy of what may be a value for each row.
        """
        tables = [as_csr(self._moments.levels.table(self.major, f)) for f in self.linked]
        return tables[0] if len(tables) == 1 else sparse.hstack(tables, format="csr")

    def with_dense(self, f: int) -> Floats:
        """The block of a factor and the dense unknowns."""
        moments, span, dense = self._moments, self.spans[f], self.dense
        d, own = moments.numbers.width, moments.levels.spans[f]
        numbers, weights = dense[dense < d], moments.levels.weights[own]
        apart = moments.origin[numbers] - self._hessian.coordinates.center[numbers]
        parts = [moments.levels.sums[own][:, numbers] + np.outer(weights, apart)]
        parts += [weights[:, None]] * (moments.width in dense)
        for g in self.small:
            kept = dense[(dense >= self.spans[g].start) & (dense < self.spans[g].stop)]
            if g == f:
                table = np.diag(self.diagonal[span] * self.divisor)
            else:
                table = as_array(moments.levels.table(f, g))
            parts.append(table[:, kept - self.spans[g].start])
        block = np.concatenate(parts, axis=1)
        block /= self.divisor
        return block

    def of_dense(self) -> Floats:
        """The block of the dense unknowns."""
        moments, dense = self._moments, self.dense
        numbers = dense[dense < moments.numbers.width]
        mean = moments.numbers.mean_from(self._hessian.coordinates.center[: moments.numbers.width])
        mean = np.append(mean[numbers], [1.0] * (moments.width in dense))
        corner = np.outer(mean, mean)
        covariance = moments.numbers.covariance[np.ix_(numbers, numbers)]
        corner[: len(numbers), : len(numbers)] += covariance
        corner *= moments.weight / self.divisor
        corner[np.diag_indices(len(numbers))] += self._ridge[numbers]
        block = np.empty((len(dense), len(dense)))
        block[: len(mean), : len(mean)] = corner
        for f in self.small:
            span = self.spans[f]
            rows = np.flatnonzero((dense >= span.start) & (dense < span.stop))
            block[rows] = self.with_dense(f)[dense[rows] - span.start]
        block[: len(mean), len(mean) :] = block[len(mean) :, : len(mean)].T
        return block
