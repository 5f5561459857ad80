"""The preconditioners that a fit may use, from the cheapest to the strongest.

A descent climbs to the next rung when it stalls, or would cost more passes than that rung.
Rungs are built when they are first reached, and all targets share them.
"""

import math
from collections.abc import Iterator
from functools import partial

from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.data.source import is_collectable, is_mostly_empty
from fastgd.lazy import lazy
from fastgd.solvers.optimum import rungs
from fastgd.solvers.optimum.kinds import DIAGONAL, L1_MATRIX, MATRIX, Kind, Rung
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import Factorization
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.one_hot import eliminate_one_hot
from fastgd.solvers.optimum.preconditioners.split import Splitter
from fastgd.solvers.optimum.strategy import Strategy
from fastgd.solvers.penalty import Penalty

_DIAGONAL_PASSES = 50  # twice what a diagonal takes on sparse columns that are little correlated
_CHECKING_PASSES = 3  # for a start that should already be the answer
_ELIMINATION_PASSES = 4  # for variances, and two rounds on a few dense terms


class Ladder:
    """``hessian`` is that of least squares on all the rows. ``first`` is from the first moments."""

    def __init__(
        self, hessian: Hessian, first: Preconditioner, penalty: Penalty, plan: Strategy
    ) -> None:
        self.hessian = hessian
        self.first = first
        self.plan = plan
        self._penalty = penalty
        self._reached: list[Rung] = []
        self._remaining = self._rungs()

    def rung(self, level: int) -> Rung | None:
        """The rung at this level, or None if the ladder ends below it."""
        if level == len(self._reached) and (rung := next(self._remaining, None)) is not None:
            self._reached.append(rung)
        return self._reached[level] if level < len(self._reached) else None

    @property
    def first_rung(self) -> Rung:
        """The rung that every descent starts on."""
        rung = self.rung(0)
        assert rung is not None
        return rung

    @lazy
    def _splitter(self) -> Splitter:
        return Splitter(self.hessian)

    @lazy
    def exact(self) -> Kind | None:
        """The cheapest kind that inverts any weighted Hessian of these rows, if there is one."""
        split = self._splitter.split
        if split is not None and split.is_one_hot:
            return Kind(partial(eliminate_one_hot, split), is_exact=True)
        return MATRIX if self.has_term_matrix else None

    @property
    def exact_passes(self) -> float:
        """What an exact inverse costs, in passes."""
        is_matrix = self.has_term_matrix and not self.hessian.source.has_factors
        return self.plan.moment_passes if is_matrix else _ELIMINATION_PASSES

    @property
    def has_matrix(self) -> bool:
        """Whether some rung is the whole Hessian. This never takes a pass."""
        has_reached = any(rung.kind.is_exact for rung in self._reached)
        return has_reached or self.has_small_matrix or self.plan.start == "rows"

    @property
    def has_interior_point(self) -> bool:
        """Whether the rows can be had in memory, and their weighted Hessians inverted."""
        source = self.hessian.source
        fits = is_collectable(source, self.hessian.coordinates.n_rows)
        return fits and self.hessian.can_read and (self.has_small_matrix or self.exact is not None)

    @property
    def has_cheap_interior_point(self) -> bool:
        """Whether it also needs no large matrix."""
        return self.has_interior_point and (self.has_small_matrix or self.exact is not MATRIX)

    @property
    def has_small_matrix(self) -> bool:
        """Whether the covariance matrix is within its limit, whole or in blocks."""
        source = self.hessian.source
        if source.has_factors:
            return self.hessian.coordinates.moments.has_products
        return source.width <= MAX_MOMENT_WIDTH

    @property
    def has_term_matrix(self) -> bool:
        """Whether the covariance matrix can be had, at least as the last resort."""
        if self.has_small_matrix or self.hessian.source.has_factors:
            return self.has_small_matrix
        return self.plan.moment_passes < math.inf and not self.plan.is_short

    @lazy
    def table(self) -> Table:
        """The rows in memory, for the interior-point method."""
        source = self.hessian.source
        if source.resident is None:
            self.hessian.before_pass()
        return source.collect()

    @property
    def covariance(self) -> Moments | None:
        """The moments of all the rows with their whole matrix, if that has been taken."""
        parts: list[Preconditioner | Rung] = [self.first, *self._reached]
        taken = (part.moments for part in parts if part.hessian is self.hessian)
        return next((found for found in taken if found and found.has_products), None)

    @property
    def exact_inverse(self) -> Preconditioner | None:
        """The strongest least-squares preconditioner so far that knows the whole null space."""
        if not self._penalty.is_smooth or self.plan.is_short:
            return None
        built = (rung.built for rung in reversed(self._reached) if rung.kind.is_exact)
        return next(filter(None, built), None)

    def _rungs(self) -> Iterator[Rung]:
        plan, first = self.plan, self.first
        moments = first.moments
        if isinstance(first, Factorization):
            matrix = MATRIX if self._penalty.is_smooth else L1_MATRIX
            patience = plan.sample_passes + plan.moment_passes
            if matrix is MATRIX:
                yield Rung(matrix, first.hessian, moments, patience, incomplete=first)
            else:
                yield Rung(matrix, first.hessian, moments, patience, built=first)
            if plan.start == "sample":
                yield Rung(matrix, self.hessian, None)
        elif plan.start == "rows":
            yield Rung(DIAGONAL, self.hessian, moments, _CHECKING_PASSES)
            yield from rungs.row_span(self.hessian, moments)
        elif not self._penalty.is_smooth:
            yield from rungs.l1(self.hessian, moments, plan)
            if plan.moment_passes < math.inf and self.has_term_matrix:
                yield Rung(L1_MATRIX, self.hessian, None)
        else:
            yield from self._inexact_rungs(moments)
            if plan.is_short and plan.moment_passes < math.inf:
                yield from rungs.row_span(self.hessian, moments)
            elif (exact := self.exact) is not None:
                yield Rung(exact, self.hessian, moments if exact.is_diagonal else None)

    def _inexact_rungs(self, variances: Moments) -> Iterator[Rung]:
        """For many terms. Without a penalty only an exact inverse can prove anything."""
        hessian, plan, source = self.hessian, self.plan, self.hessian.source
        can_wait = bool(self._penalty) or not self.has_small_matrix  # for the whole matrix
        is_on_host = source.resident is source.in_memory
        if can_wait and is_on_host and not (source.has_factors or is_mostly_empty(source)):
            yield from rungs.dense(hessian, variances, plan)
            return
        if self._penalty and self._splitter.may_be_one_hot:  # it takes passes to find out
            yield Rung(DIAGONAL, hessian, variances, min(_DIAGONAL_PASSES, plan.moment_passes))
        if self.exact is None or (self.exact is MATRIX and can_wait):
            yield from rungs.sparse(hessian, variances, plan, self._splitter)
