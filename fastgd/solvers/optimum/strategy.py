"""Which preconditioner to start with, from the cost of each in dense values read."""

import math
from typing import Literal, NamedTuple

from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.source import Chunk, Source, is_mostly_empty
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum import sketch_sizes
from fastgd.solvers.optimum.costs import CALL, factor_cost, matrix_cost, pass_cost, row_matrix_cost
from fastgd.solvers.optimum.problem import AMPLE_PASSES
from fastgd.solvers.optimum.spectrum import diagonal_passes
from fastgd.solvers.rates import standardizing

_UNKNOWN_ROWS = 10**6  # what a stream is taken to hold
_SPARSE_PASSES = 15  # about the fewest that a diagonal takes on sparse rows
_SPARSE_L1_PASSES = 100  # and what it commonly takes with an L1 penalty
_SMALL_WIDTH = 128  # up to here a matrix is cheap, however few the rows
_SMALL_L1_WIDTH = 256  # likewise, where the other choice is a series of working sets
_L1_LEVELS = 1024  # beyond this many terms, a lasso on their matrix is slower than passes
_SAMPLE_GAIN = 0.85  # a sample must cost under this share of the whole matrix, being less sure
_ROWS_PER_TERM = 4  # the fewest in a sample, which leave its eigenvalues within a factor of 9
_UNEVEN = 12  # times the mean squared length of a row, which no row of normal values reaches
_CACHED_ROWS = 2**15  # with more, threaded passes on rows beat one thread on columns
_LEAST_SKETCHED = 700  # rows and terms; a smaller matrix takes milliseconds, and is exact
_DESCENT_PASSES = 100  # the least max_iter with which descent replaces a small matrix
_DESCENT_TOL = 1e-12  # and the least tol, since a matrix gains the last digits for nothing


class Strategy(NamedTuple):
    """How to begin, and what the exact matrix costs, in passes, if that fails.

    A ``"diagonal"`` start takes only variances, and leaves the rest to the ladder.
    """

    start: Literal["moments", "sample", "rows", "rounded rows", "diagonal"]
    moment_passes: float  # infinite if there is to be no such matrix
    sample_rows: int = 0
    sample_passes: int = 0
    is_short: bool = False  # whether that matrix is of the products of the rows, not of the terms
    diagonal_passes: float = math.inf  # what a diagonal is expected to take on dense rows
    has_sparse_sets: bool = False  # whether an L1 fit works on copies of sparse columns


def choose(
    source: Source,
    objective: Objective,
    tol: float,
    max_iter: int = AMPLE_PASSES,
    needs_all_rows: bool = False,
) -> Strategy:
    """The cheapest start for this shape. With ``needs_all_rows``, it is never a sample."""
    d, rows, penalty = source.width, source.resident, objective.penalty
    m = _UNKNOWN_ROWS if rows is None else rows.n_rows
    is_short = _is_short(source, objective)
    ratio = (row_matrix_cost(m, d) if is_short else matrix_cost(source, m)) / pass_cost(source, m)
    is_small = (m if is_short else d) <= MAX_MOMENT_WIDTH
    if not (is_small or (tol > 0 and max_iter >= min(ratio, AMPLE_PASSES))):
        ratio = math.inf  # a large matrix is not formed against the user's limit, or to no end

    if source.has_factors:  # whose products come in blocks, which an L1 penalty cannot use
        most = MAX_MOMENT_WIDTH if rows is None else _L1_LEVELS
        return Strategy("moments" if penalty.is_smooth or d <= most else "diagonal", ratio)
    if rows is None:  # passes are what count
        # Without a ridge the matrix would come next, so the diagonal is worth a trial.
        expected = math.inf if penalty else 0.0
        return Strategy("moments" if is_small else "diagonal", ratio, diagonal_passes=expected)
    if is_mostly_empty(source):
        return _for_sparse_rows(rows, objective, ratio, is_small)
    if not penalty.is_smooth and (d > max(m, _SMALL_L1_WIDTH) or not is_small):
        return Strategy("diagonal", ratio)

    exact = Strategy("rows" if is_short else "moments", ratio, is_short=is_short)
    # The rows' matrix gives least squares, which is far from the fit of another loss with a ridge.
    if not is_small or (is_short and penalty and not objective.loss.is_quadratic):
        return _descent_or(exact, rows, objective, max_iter)
    if needs_all_rows:
        return exact
    sampled, passes = (0, 0) if is_short else _best_sample(rows, objective, tol)
    if sampled:
        exact = Strategy("sample", ratio, sampled, passes)
    can_descend = max_iter >= _DESCENT_PASSES and tol >= _DESCENT_TOL
    if can_descend and _prefers_sketch(exact, rows, objective):
        return _descent_or(exact, rows, objective, max_iter)
    return exact


def with_rows_counted(plan: Strategy, source: Source, n_rows: int) -> Strategy:
    """A stream's plan, with its matrix priced for the rows that the first pass has found."""
    if plan.moment_passes == math.inf:
        return plan
    return plan._replace(moment_passes=matrix_cost(source, n_rows) / pass_cost(source, n_rows))


def _is_short(source: Source, objective: Objective) -> bool:
    """Whether the exact inverse is to come from the products of the rows with each other."""
    table, d, loss = source.in_memory, source.width, objective.loss
    if table is None or source.row_entries < d or source.has_factors:
        return False
    if d <= max(table.n_rows, _SMALL_WIDTH) or not objective.penalty.is_smooth:
        return False
    if loss.is_quadratic or not objective.penalty:
        return True
    # Another loss with a ridge may need the interior-point method, and so the terms' own matrix.
    if d <= MAX_MOMENT_WIDTH:
        return False
    return not loss.has_kink or matrix_cost(source, table.n_rows) == math.inf


def _for_sparse_rows(rows: Chunk, objective: Objective, ratio: float, is_small: bool) -> Strategy:
    is_smooth = objective.penalty.is_smooth
    if is_small and ratio < (_SPARSE_PASSES if is_smooth else _SPARSE_L1_PASSES):
        return Strategy("moments", ratio)
    is_lasso = objective.loss.is_quadratic and not is_smooth
    fits_cache = rows.n_rows <= max(rows.width, _CACHED_ROWS)
    has_sets = is_lasso and fits_cache and rows.sparse_pattern() is not None
    return Strategy("diagonal", ratio, has_sparse_sets=has_sets)


def _prefers_sketch(exact: Strategy, rows: Chunk, objective: Objective) -> bool:
    """Whether a sketch beats a small matrix.

    Only a ridge proves a fit without the matrix. Other losses need it for their own Hessians.
    """
    if not (objective.is_quadratic and objective.penalty and rows.in_memory is not None):
        return False
    if min(rows.n_rows, rows.width) < _LEAST_SKETCHED:
        return False
    sketch = sketch_sizes.full_rank(rows, rows.n_rows)
    return sketch.passes < _passes_of(exact, rows)


def _passes_of(plan: Strategy, rows: Chunk) -> float:
    """What a fit from a matrix costs, in passes."""
    if plan.start != "sample":
        return plan.moment_passes
    sample = plan.sample_rows * rows.costs.sampled + factor_cost(rows.width)
    return sample / pass_cost(rows, rows.n_rows) + plan.sample_passes


def _descent_or(exact: Strategy, rows: Chunk, objective: Objective, max_iter: int) -> Strategy:
    """For dense rows whose matrix is costly: descent, unless they are short and correlated."""
    table, ridge = rows.in_memory, objective.penalty.l2
    expected = math.inf
    if table is not None:
        expected = diagonal_passes(table, ridge, objective.fit_intercept)
    plan = Strategy(
        "diagonal", exact.moment_passes, is_short=exact.is_short, diagonal_passes=expected
    )
    if not exact.is_short or exact.moment_passes == math.inf or max_iter < _DESCENT_PASSES:
        return plan
    if not ridge:  # only the exact matrix finds the shortest of the solutions
        return plan if expected < exact.moment_passes else exact
    sketches = sketch_sizes.growing(rows, rows.n_rows)
    starts_whole = bool(sketches) and sketches[0].size == rows.n_rows
    if objective.loss.is_quadratic and starts_whole and sketches[0].passes < expected:
        return plan._replace(start="rounded rows")
    return plan


def _best_sample(chunk: Chunk, objective: Objective, tol: float) -> tuple[int, int]:
    """The rows to sample and the passes that will follow; or zeros, if no sample clearly wins."""
    m, d, costs = chunk.n_rows, chunk.width, chunk.costs
    best, lowest = (0, 0), _SAMPLE_GAIN * m * costs.products
    if lowest <= CALL:
        return best
    one_pass = pass_cost(chunk, m)
    for rows in (int(m * 0.7**k) for k in range(20)):
        if rows < _ROWS_PER_TERM * d:
            break
        # Each step shrinks the gap by the sample's squared relative error, which is about d / rows.
        # Proximal steps have no line search, and shrink it a quarter as much.
        shrink = max(d / rows * (1 - rows / m), 1e-6) * (1 if objective.penalty.is_smooth else 4)
        passes = math.ceil(math.log(max(tol, 1e-30) * rows / m) / math.log(min(shrink, 0.9)))
        work = rows * costs.sampled + max(passes, 1) * one_pass
        if work < lowest:
            best, lowest = (rows, passes), work
    if best[0] and chunk.in_memory is not None and _is_uneven(chunk.in_memory):
        # All the rows in float32 may still beat all of them in float64.
        return (m, 2) if m * costs.sampled + 2 * one_pass < m * costs.products else (0, 0)
    return best


def _is_uneven(table: Table) -> bool:
    """Whether heavy tails or rare dummies put rows so far out that no sample is typical."""
    some = table.spread(1024, 8)
    scaling = standardizing(some.moments(diagonal=True))
    return some.longest_row(*scaling) > _UNEVEN * table.width
