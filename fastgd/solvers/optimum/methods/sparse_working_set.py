"""Working sets for the lasso on sparse rows in memory, each solved on a copy of its columns.

No matrix is formed, so a set may have any size. Work on the copy is not counted as passes.
"""

from typing import Any

import numpy as np

from fastgd.kernels import sparse_lasso
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.optimum.methods import screening
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.line_search import within, wolfe_search
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.target import Evaluating

_NEWCOMERS = 2000  # that may enter at once, beyond as many as the support has
# The share of the largest KKT violation that a step leaves: while others wait to enter, and after.
_EARLY_SHARE, _LATE_SHARE = 0.1, 1e-3
_MARGIN = 0.25  # the duality gap has up to four parts of the size of violation * |w|
_STEPS = 20, 300  # on one set: at least and at most
_MAX_WORK = 2**28  # stored values times steps on one set, which Ctrl-C has to wait for
_SMALL_TABLE = 2**22  # stored values, up to which all the columns are copied, once


class SparseWorkingSet(Method):
    """For the squared error."""

    preconditioner: Diagonal
    _subgradient: Floats
    _whole: Any = None  # ``Table.weighted_columns`` of all the terms

    def propose(self) -> float:
        """The decrease from moving each coefficient alone."""
        self._subgradient = self.target.penalty.least_subgradient(
            self.point.theta, self.point.gradient
        )
        return 0.5 * float(self._subgradient.dot(self.preconditioner.solve(self._subgradient)))

    def step(self) -> Evaluating[float]:
        """Choose a set, and come near to the minimum on it."""
        point, l1 = self.point, self.target.penalty.l1
        size = 2 * int(np.count_nonzero(point.theta)) + _NEWCOMERS
        terms = screening.working_set(point, l1, self.preconditioner.inverse, size)
        step = np.zeros_like(point.theta)
        step[-1] = -point.gradient[-1]  # the terms are centred, which sets the intercept apart
        if terms.size:
            step[terms] = self._solve(terms) - point.theta[terms]
        self.point, share = yield from wolfe_search(self.target, point, step)
        return share

    def _solve(self, terms: Indices) -> Floats:
        point, penalty = self.point, self.target.penalty
        columns, start = self._columns(terms), point.theta[terms]
        model = sparse_lasso.Model(
            columns.data,
            columns.indices.view(f"u{columns.indices.itemsize}"),
            columns.indptr.astype(np.uint64),
            self.target.coordinates.center[terms],
            self.preconditioner.inverse[terms],
            point.gradient[terms],
            start,
            penalty.l1,
            penalty.l2,
        )
        images, vectors = np.zeros((2, columns.shape[0] + 1)), np.zeros((2, len(terms)))
        state = sparse_lasso.State(start.copy(), images[0], vectors[0], vectors[1], images[1])
        max_steps = int(within(_MAX_WORK // max(1, columns.nnz), *_STEPS))
        sparse_lasso.descend(model, state, self._goal(terms), max_steps)
        return state.w

    def _goal(self, terms: Indices) -> float:
        """The KKT violation to reach on the set."""
        violations = np.abs(self._subgradient[:-1])
        is_late = np.count_nonzero(violations) == np.count_nonzero(violations[terms])
        largest, length = float(violations.max()), float(np.abs(self.point.theta[terms]).sum())
        enough = _MARGIN * self.target.allowed_at(self.point) / length if length else 0.0
        share = _LATE_SHARE if is_late else _EARLY_SHARE
        return min(max(share * largest, enough), _EARLY_SHARE * largest)

    def _columns(self, terms: Indices) -> Any:
        """These terms as CSC."""
        table = self.preconditioner.hessian.source.collect()
        if table.n_rows * table.row_entries > _SMALL_TABLE:
            return table.weighted_columns(terms)
        if self._whole is None:
            self._whole = table.weighted_columns(None)
        return self._whole[:, terms]
