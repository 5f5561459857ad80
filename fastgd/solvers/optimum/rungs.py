"""The rungs for a fit that starts from only the variances of its terms."""

import functools
import math
from collections.abc import Iterator

from fastgd.data.moments import Moments
from fastgd.data.source import is_mostly_empty
from fastgd.kernels.covariance import FAR
from fastgd.solvers.optimum import costs, row_space, sketch_sizes
from fastgd.solvers.optimum.kinds import DIAGONAL, SHRINKING, SPARSE_SET, WORKING_SET, Kind, Rung
from fastgd.solvers.optimum.preconditioners.block import Block
from fastgd.solvers.optimum.preconditioners.frequent import FrequentBlock
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.preconditioners.sketched import Sketched
from fastgd.solvers.optimum.preconditioners.split import Splitter
from fastgd.solvers.optimum.strategy import Strategy

_ORTHANT_WISE_PASSES = 200  # twice what it takes on sparse columns that are little correlated
_SPARSE_SET_PASSES = 30  # likewise, where each pass follows many steps on a working set
# Without a penalty, only the exact matrix proves a fit. Up to this many passes, that is worth more
# than what a sketch saves.
_PROOF_PASSES = 400
_SPAN_PASSES = 3  # what ``row_span`` costs for each row: a product with the Hessian in each round
_SPAN_COPIES = 10  # of X in float64, which it holds at once


def dense(hessian: Hessian, variances: Moments, plan: Strategy) -> Iterator[Rung]:
    """For dense terms and a smooth penalty: the diagonal if it may suffice, and then sketches."""
    n_rows = hessian.coordinates.n_rows
    sketches = sketch_sizes.growing(hessian.source, n_rows)
    exact_passes = _SPAN_PASSES * n_rows if plan.is_short else plan.moment_passes
    if not hessian.ridge and exact_passes <= _PROOF_PASSES:
        sketches = []
    passes = [sketch.passes for sketch in sketches] + [exact_passes]
    if plan.diagonal_passes < passes[0] or passes[0] == math.inf:
        yield Rung(DIAGONAL, hessian, variances, passes[0])
    for sketch, patience in zip(sketches, passes[1:], strict=True):
        kind = Kind(functools.partial(Sketched, sketch.size), can_prove=False, passes=sketch.passes)
        yield Rung(kind, hessian, variances, patience)


def sparse(
    hessian: Hessian, variances: Moments, plan: Strategy, splitter: Splitter
) -> Iterator[Rung]:
    """For any other terms: the frequent ones as a block, and then the dense ones eliminated."""
    split, kind = splitter.split, DIAGONAL
    if split is not None and splitter.has_frequent_block:
        kind = Kind(functools.partial(FrequentBlock, split.frequent), can_prove=False)
    yield Rung(kind, hessian, variances, plan.moment_passes)
    if split is not None and split.dense_entries.size:
        kind = Kind(functools.partial(Block, directions=split.dense_directions))
        yield Rung(kind, hessian, variances, plan.moment_passes)


def l1(hessian: Hessian, variances: Moments, plan: Strategy) -> Iterator[Rung]:
    """For an L1 penalty. Sparse passes are cheap, and sparse columns seldom much correlated."""
    source, coordinates = hessian.source, hessian.coordinates
    # Sparse sets centre their columns only after multiplying them, which cancels digits.
    is_far = coordinates.free & (coordinates.magnitudes**2 > FAR * coordinates.spread**2)
    has_sparse_sets = plan.has_sparse_sets and not is_far.any()
    if has_sparse_sets:
        yield Rung(SPARSE_SET, hessian, variances, _SPARSE_SET_PASSES)
    elif is_mostly_empty(source):
        can_shrink = source.in_memory is not None and not source.has_factors
        yield Rung(SHRINKING if can_shrink else DIAGONAL, hessian, variances, _ORTHANT_WISE_PASSES)
    yield Rung(WORKING_SET, hessian, variances)
    for_any_support = SPARSE_SET if has_sparse_sets else DIAGONAL
    yield Rung(for_any_support, hessian, variances, plan.moment_passes)


def row_span(hessian: Hessian, variances: Moments) -> Iterator[Rung]:
    """The exact inverse for fewer rows than terms, as a block on the span of the rows."""
    if not costs.fits_in_memory(8 * _SPAN_COPIES * hessian.coordinates.n_rows * variances.width):
        return
    directions = functools.cache(functools.partial(row_space.orthonormal_rows, hessian))

    def construct(weighted: Hessian, moments: Moments) -> Block:
        return Block(weighted, moments, directions(), spans_rows=True)

    yield Rung(Kind(construct, is_exact=True), hessian, variances)
