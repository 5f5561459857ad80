"""The preconditioners that a fit may use, from the cheapest to the strongest.

A descent climbs to the next rung when it stalls, or has spent as many passes as that rung costs.
Rungs are built when they are first reached, and all targets share them.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.data.source import is_collectable, is_mostly_empty
from fastgd.lazy import lazy
from fastgd.solvers.optimum import row_space, sketch_sizes
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.orthant_wise import OrthantWise
from fastgd.solvers.optimum.methods.proximal_newton import ProximalNewton
from fastgd.solvers.optimum.methods.shrinking import Shrinking
from fastgd.solvers.optimum.methods.sparse_working_set import SparseWorkingSet
from fastgd.solvers.optimum.methods.working_set import WorkingSet
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.block import Block
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky, Factorization
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.preconditioners.elimination import factorize
from fastgd.solvers.optimum.preconditioners.frequent import FrequentBlock, is_worth_a_block
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.one_hot import SAMPLE_ROWS, Split, eliminate_one_hot
from fastgd.solvers.optimum.preconditioners.sketched import Sketched
from fastgd.solvers.optimum.strategy import Strategy
from fastgd.solvers.penalty import Penalty

_DIAGONAL_PASSES = 50  # twice what a diagonal takes on sparse columns that are little correlated
_ORTHANT_WISE_PASSES = 200  # the same with an L1 penalty
_SPARSE_SET_PASSES = 30  # likewise, where each pass follows many steps on a working set
_CHECKING_PASSES = 3  # for a start that should already be the answer
_ELIMINATION_PASSES = 4  # for variances, and two rounds on a few dense terms
# Without a penalty, only the exact matrix proves a fit. Up to this many passes, that is worth more
# than what a sketch saves.
_PROOF_PASSES = 400
_SPLIT_WIDTH = 256  # below this, a whole matrix costs less than looking for one-hot terms


@dataclass(frozen=True)
class Kind:
    """A kind of preconditioner: how one is built, and from which moments."""

    construct: Callable[[Hessian, Moments], Preconditioner]
    is_diagonal: bool  # whether variances are all that it needs of the moments
    is_exact: bool  # whether it inverts the Hessian that it is given
    l1_method: type[Method] = ProximalNewton
    can_prove: bool = True  # whether it may give a matrix below the Hessian
    passes: float = math.inf  # what one that is not exact costs, if it is worth weighting anew

    def build(self, hessian: Hessian) -> Preconditioner:
        """Take a pass for the moments, and construct the preconditioner."""
        return self.construct(hessian, hessian.moments(diagonal=self.is_diagonal))


MATRIX = Kind(
    lambda hessian, moments: factorize(hessian, moments).completed, is_diagonal=False, is_exact=True
)
L1_MATRIX = Kind(Cholesky, is_diagonal=False, is_exact=True)  # only its support is ever factored
DIAGONAL = Kind(Diagonal, is_diagonal=True, is_exact=False, l1_method=OrthantWise, can_prove=False)
SHRINKING = Kind(Diagonal, is_diagonal=True, is_exact=False, l1_method=Shrinking, can_prove=False)
SPARSE_SET = Kind(Diagonal, True, is_exact=False, l1_method=SparseWorkingSet, can_prove=False)
WORKING_SET = Kind(Diagonal, is_diagonal=True, is_exact=False, l1_method=WorkingSet)


@dataclass
class Rung:
    """A kind of preconditioner, with the Hessian of least squares and what is known of it."""

    kind: Kind
    hessian: Hessian
    moments: Moments | None
    patience: float = math.inf  # the steps after which the next rung is worth its cost
    built: Preconditioner | None = None  # for the squared error
    incomplete: Factorization | None = None  # the same without its dropped terms, if computed
    _scaled: tuple[int, Preconditioner] | None = None

    def least_squares(self) -> Preconditioner:
        """The preconditioner for the squared error. The first call may take passes."""
        if self.built is None and self.incomplete is not None:
            self.built = self.incomplete.completed
        elif self.built is None:
            self.moments = self.moments or self.hessian.moments(diagonal=self.kind.is_diagonal)
            self.built = self.kind.construct(self.hessian, self.moments)
        return self.built

    def for_curvature(self, curvature: float) -> Preconditioner:
        """One for a loss with about this second derivative in every row, up to a factor."""
        plain = self.least_squares()
        power = round(math.log(curvature, 4))  # within a factor of 2 is near enough
        if not (self.hessian.ridge and power):
            return plain
        if self._scaled is None or self._scaled[0] != power:
            scaled = replace(self.hessian, divisor=self.hessian.divisor / 4.0**power)
            self._scaled = power, self.kind.construct(scaled, plain.moments)
        return self._scaled[1]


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

    @property
    def _can_split(self) -> bool:
        source = self.hessian.source
        return is_mostly_empty(source) and source.width >= _SPLIT_WIDTH and not source.has_factors

    @lazy
    def _sample(self) -> tuple[Hessian, Split] | None:
        """The Hessian of a few sparse rows, and their split; if that takes no pass."""
        table = self.hessian.source.in_memory
        if table is None or not self._can_split:
            return None
        rows = table.spread(SAMPLE_ROWS).copy_terms()
        hessian = replace(self.hessian.on_sample(rows), divisor=rows.weight)
        return hessian, Split.find(hessian, rows.n_rows)

    @lazy
    def _split(self) -> Split | None:
        """A sample can show that terms are not one-hot, but not that they are."""
        if self._sample is not None and not self._sample[1].is_one_hot:
            return self._sample[1]
        return (
            Split.find(self.hessian, self.hessian.coordinates.n_rows) if self._can_split else None
        )

    @lazy
    def exact(self) -> Kind | None:
        """The cheapest kind that inverts any weighted Hessian of these rows, if there is one."""
        if self._split is not None and self._split.is_one_hot:
            return Kind(partial(eliminate_one_hot, self._split), is_diagonal=True, is_exact=True)
        return MATRIX if self._has_term_matrix else None

    @property
    def exact_passes(self) -> float:
        """What an exact inverse costs, in passes."""
        is_matrix = self._has_term_matrix and not self.hessian.source.has_factors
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
    def _has_term_matrix(self) -> bool:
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
            yield self._row_rung(moments)
        elif self._penalty.is_smooth and self._can_sketch:
            yield from self._dense_rungs(moments)
        elif self._penalty.is_smooth:
            yield from self._smooth_rungs(moments)
        else:
            yield from self._l1_rungs(moments)

    def _row_rung(self, variances: Moments) -> Rung:
        """The exact inverse for fewer rows than terms."""
        directions = functools.cache(partial(row_space.orthonormal_rows, self.hessian))

        def construct(hessian: Hessian, moments: Moments) -> Preconditioner:
            return Block(hessian, moments, directions(), spans_rows=True)

        return Rung(Kind(construct, is_diagonal=True, is_exact=True), self.hessian, variances)

    @property
    def _can_sketch(self) -> bool:
        """Whether the rows are dense numbers on the host, and their matrix can wait."""
        source = self.hessian.source
        is_on_host = source.resident is source.in_memory
        is_dense = not (source.has_factors or is_mostly_empty(source))
        return is_on_host and is_dense and (bool(self._penalty) or not self.has_small_matrix)

    def _dense_rungs(self, variances: Moments) -> Iterator[Rung]:
        """For many dense terms: the diagonal if it may suffice, growing sketches, the matrix."""
        hessian, plan = self.hessian, self.plan
        sketches = sketch_sizes.growing(hessian.source, hessian.coordinates.n_rows)
        if not self._penalty and plan.moment_passes <= _PROOF_PASSES:
            sketches = []
        passes = [sketch.passes for sketch in sketches] + [plan.moment_passes]
        if plan.diagonal_passes < passes[0] or passes[0] == math.inf:
            yield Rung(DIAGONAL, hessian, variances, passes[0])
        for sketch, patience in zip(sketches, passes[1:], strict=True):
            construct = partial(Sketched, sketch.size)
            kind = Kind(construct, True, is_exact=False, can_prove=False, passes=sketch.passes)
            yield Rung(kind, hessian, variances, patience)
        if plan.is_short and plan.moment_passes < math.inf:
            yield self._row_rung(variances)
        elif self._has_term_matrix:
            yield Rung(MATRIX, hessian, None)

    def _smooth_rungs(self, variances: Moments) -> Iterator[Rung]:
        """For many sparse terms. Without a penalty only an exact inverse can prove anything."""
        hessian, matrix_passes = self.hessian, self.plan.moment_passes
        may_be_one_hot = self._sample is None or self._sample[1].is_one_hot
        if self._penalty and may_be_one_hot:  # it takes passes to find out
            yield Rung(DIAGONAL, hessian, variances, min(_DIAGONAL_PASSES, matrix_passes))
        exact = self.exact
        if exact is None or (exact is MATRIX and (self._penalty or not self.has_small_matrix)):
            for kind in self._inexact_kinds():
                yield Rung(kind, hessian, variances, matrix_passes)
        if exact is not None:
            yield Rung(exact, hessian, variances if exact.is_diagonal else None)

    def _inexact_kinds(self) -> Iterator[Kind]:
        """The frequent terms as a block if they are correlated, and then the dense ones exactly."""
        split = self._split
        if split is None:
            yield DIAGONAL
            return
        has_block = bool(split.frequent.size)
        if self._sample is not None:
            has_block = is_worth_a_block(split.frequent, self._sample[0])
        frequent = partial(FrequentBlock, split.frequent)
        yield Kind(frequent, True, is_exact=False, can_prove=False) if has_block else DIAGONAL
        if split.dense_entries.size:
            block = partial(Block, directions=split.dense_directions)
            yield Kind(block, is_diagonal=True, is_exact=False)

    def _l1_rungs(self, variances: Moments) -> Iterator[Rung]:
        """For many terms. Sparse passes are cheap, and sparse columns seldom much correlated."""
        hessian, matrix_passes = self.hessian, self.plan.moment_passes
        source, without_matrix = hessian.source, DIAGONAL
        if self.plan.has_sparse_sets:
            without_matrix = SPARSE_SET
            yield Rung(SPARSE_SET, hessian, variances, _SPARSE_SET_PASSES)
        elif is_mostly_empty(source):
            can_shrink = source.in_memory is not None and not source.has_factors
            yield Rung(
                SHRINKING if can_shrink else DIAGONAL, hessian, variances, _ORTHANT_WISE_PASSES
            )
        yield Rung(WORKING_SET, hessian, variances)
        yield Rung(without_matrix, hessian, variances, matrix_passes)
        if matrix_passes < math.inf and self._has_term_matrix:
            yield Rung(L1_MATRIX, hessian, None)
