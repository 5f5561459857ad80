"""Conjugate gradients on the Schur complement of large factors, through their cross tables.

The complement S of two factors is the Laplacian of the graph of their levels. It is singular, once
for each connected group, so a small multiple of its diagonal D is added. Where levels are well
linked, S's own diagonal is a good preconditioner, and S itself is nearly full. Where they are
weakly linked, as along a chain, S is a narrow band once it is reordered, and is factored.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import LinearOperator, cg

from fastgd.kernels.cross_tables import add_column_squares, there_and_back
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.threads import MAX_PARTS, in_parallel
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.factor import Factor
from fastgd.solvers.optimum.preconditioners.level_blocks import LevelBlocks

_PRODUCT_COST = 16  # of forming S, for each product of two entries, in entries that are iterated on
_MAX_PRODUCTS = 2**26  # in forming S, which then takes at most 800 MB
_MAX_BAND, _MAX_BAND_WORK = 2**26, 2**36  # entries, 540 MB; and operations, a few seconds
_MAX_ITERATIONS = 20_000  # about as many as a chain of that many levels takes without a band
_ITERATIONS_PER_UNKNOWN = 20  # one would do, but for rounding
_HOPELESS_ITERATIONS = 100  # enough for a useful step, once a solve has failed
_PART_ENTRIES = 2**18  # fewer are not worth waking a thread for


def _products(table: Any) -> float:
    """The products of two entries that table' table takes."""
    return float(np.square(np.diff(table.indptr), dtype=np.float64).sum())


def _banded_inverse(matrix: Any) -> Callable[[Floats], Floats] | None:
    """Solves with a sparse matrix by its band in reverse Cuthill-McKee order, if that is narrow."""
    order = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
    ranks, lower = np.argsort(order), sparse.tril(matrix, format="coo")
    rows, columns = ranks[lower.row], ranks[lower.col]
    depths = np.abs(rows - columns)
    width = int(depths.max(initial=0)) + 1
    if width * len(order) > _MAX_BAND or width**2 * len(order) > _MAX_BAND_WORK:
        return None
    band = np.zeros((width, len(order)), order="F")
    band[depths, np.minimum(rows, columns)] = lower.data
    factor, has_failed = linalg.lapack.dpbtrf(band, lower=1, overwrite_ab=1)
    if has_failed:  # rounding has outweighed the regularisation
        return None
    return lambda b: linalg.cho_solve_banded((factor, True), b[order], check_finite=False)[ranks]


class Linked:
    """The unknowns are the linked levels and then the dense ones that the factor kept.

    They are scaled to a unit D. A residual r then bounds the error in S's norm by |r| over the root
    of the regularisation.
    """

    def __init__(
        self, blocks: LevelBlocks, coupling: Floats, dense: Floats, factor: Factor
    ) -> None:
        self.has_failed = False  # whether any solve ran out of iterations
        self._blocks, self._factor = blocks, factor
        self._major = blocks.spans[blocks.major]
        self._inverse = reciprocals(blocks.diagonal[self._major])
        self._kept = np.arange(len(dense))[factor.kept]
        self._coupling = np.ascontiguousarray(coupling[:, self._kept].T)
        self._dense = dense[np.ix_(self._kept, self._kept)]
        self._table = blocks.with_linked()
        self._gains = self._inverse / blocks.divisor  # for the table, which is not yet divided
        self._with_dense = np.vstack([blocks.with_dense(f)[:, self._kept] for f in blocks.linked])
        self._among = {
            (a, b): blocks.between(blocks.linked[a], blocks.linked[b])
            for a, b in itertools.combinations(range(len(blocks.linked)), 2)
        }
        self._places = np.r_[tuple(blocks.spans[f] for f in blocks.linked)]
        sizes = [blocks.spans[f].stop - blocks.spans[f].start for f in blocks.linked]
        edges = np.cumsum([0, *sizes]).tolist()
        self._spans = list(itertools.starmap(slice, itertools.pairwise(edges)))
        self._rest = slice(edges[-1], None)
        self._diagonal = blocks.diagonal[self._places] * (1 + blocks.regularization)
        self._scale = np.append(np.sqrt(reciprocals(self._diagonal)), factor.scale[self._kept])
        self._arrays = self._table.indptr, self._table.indices, self._table.data
        eliminated = np.zeros(len(self._diagonal))
        add_column_squares(*self._arrays, self._gains, eliminated)
        self._jacobi = reciprocals(self._diagonal - eliminated / blocks.divisor)
        self._bands: list[tuple[slice, Callable[[Floats], Floats]]] = []
        # Bands are tried once iterating has cost as much as forming S would.
        forming = _PRODUCT_COST * _products(self._table) / max(1, self._table.nnz)
        self._patience: int | None = 1 + math.ceil(forming)

    def _factor_bands(self) -> None:
        """Invert each factor's own block of S, where that is cheap."""
        for span in self._spans:
            table = self._table if len(self._spans) == 1 else self._table[:, span]
            if _products(table) <= _MAX_PRODUCTS:
                is_fitted = self._diagonal[span] > 0
                table = table if is_fitted.all() else table @ sparse.diags_array(1.0 * is_fitted)
                diagonal = sparse.diags_array(self._diagonal[span] + ~is_fitted)
                weighted = sparse.diags_array(self._gains) @ table / self._blocks.divisor
                if inverse := _banded_inverse(sparse.csr_array(diagonal - table.T @ weighted)):
                    self._bands.append((span, inverse))

    def _through_major(self, levels: Floats, pushed: Floats) -> tuple[Floats, Floats]:
        """Both t = D^-1 (pushed + C levels) and C' t, for the major factor's D and block C."""
        t, n_rows, divisor = pushed * self._blocks.divisor, len(pushed), self._blocks.divisor
        parts = max(1, min(MAX_PARTS, self._table.nnz // max(_PART_ENTRIES, 32 * len(levels))))
        outs = np.zeros((parts, len(levels)))

        def task(part: int) -> None:
            rows = n_rows * part // parts, n_rows * (part + 1) // parts
            there_and_back(*self._arrays, levels, self._gains, *rows, t, outs[part])

        in_parallel(task, parts, self._blocks.n_jobs)
        return t, outs.sum(axis=0) / divisor

    def _times(self, scaled: Floats) -> Floats:
        x = scaled * self._scale
        levels, rest = x[: self._rest.start], x[self._rest]
        major, back = self._through_major(levels, rest @ self._coupling)
        of_levels = self._diagonal * levels + self._with_dense @ rest - back
        for (a, b), table in self._among.items():
            of_levels[self._spans[a]] += table @ levels[self._spans[b]]
            of_levels[self._spans[b]] += levels[self._spans[a]] @ table
        of_rest = self._dense @ rest + levels @ self._with_dense - self._coupling @ major
        return np.append(of_levels, of_rest) * self._scale

    def _precondition(self, scaled: Floats) -> Floats:
        unscale = reciprocals(self._scale)
        residual, dense = scaled * unscale, np.zeros(len(self._blocks.dense))
        dense[self._kept] = residual[self._rest]
        levels = residual[: self._rest.start] * self._jacobi
        for span, inverse in self._bands:
            levels[span] = inverse(residual[span])
        return np.append(levels, self._factor.solve(dense)[self._kept]) * unscale

    def solve(self, gradient: Floats, reduced: Floats, step: Floats, error: float) -> None:
        """Write these unknowns to ``step``, and take their part from the major's ``gradient``.

        ``reduced`` is the dense unknowns' gradient, once the major factor has been eliminated.
        """
        major = gradient[self._major]
        of_levels = gradient[self._places]
        of_levels -= self._through_major(np.zeros(len(of_levels)), major)[1]
        b = np.append(of_levels, reduced[self._kept]) * self._scale
        size = float(np.abs(b).max()) or 1.0  # squares must neither overflow nor underflow
        shape, x = (len(b), len(b)), np.zeros(len(b))
        system = LinearOperator(shape, self._times, dtype=float)
        inverse = LinearOperator(shape, self._precondition, dtype=float)
        options = {"rtol": error * math.sqrt(self._blocks.regularization), "M": inverse}
        most = min(_MAX_ITERATIONS, _ITERATIONS_PER_UNKNOWN * len(b))
        x, is_short = cg(system, b / size, x, maxiter=self._patience or most, **options)
        if is_short and self._patience and not self.has_failed:
            self._factor_bands()
            self._patience = None
            x, is_short = cg(system, b / size, x, maxiter=most, **options)
        if is_short:  # nothing can be proved any more, so later solves need not try so long
            self.has_failed, self._patience = True, _HOPELESS_ITERATIONS
        x *= size * self._scale
        step[self._places] = x[: self._rest.start]
        step[self._blocks.dense[self._kept]] = x[self._rest]
        diagonal = self._blocks.diagonal[self._major]
        major -= diagonal * self._through_major(x[: self._rest.start], np.zeros(len(major)))[0]
