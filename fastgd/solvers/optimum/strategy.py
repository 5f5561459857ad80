"""Which preconditioner to start with, from the cost of each in dense values read."""

import math
from typing import Literal, NamedTuple

from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.source import Chunk, Source, is_mostly_empty
from fastgd.solvers.objective import Objective
from fastgd.solvers.rates import standardizing

_CALL = 2**19  # the Python around one pass
_UNKNOWN_ROWS = 10**6  # what a stream is taken to hold
_FACTOR_RATE = 40  # a factorisation costs d ** 3 over this
_SPARSE_PASSES = 15  # about the fewest that a diagonal takes on sparse rows
_SPARSE_L1_PASSES = 100  # and what it commonly takes with an L1 penalty
_SMALL_WIDTH = 128  # up to here a matrix is cheap, however few the rows
_SMALL_L1_WIDTH = 256  # likewise, where the other choice is a series of working sets
_L1_LEVELS = 1024  # beyond this many terms, a lasso on their matrix is slower than passes
_SAMPLE_GAIN = 0.85  # a sample must cost under this share of the whole matrix, being less sure
_ROWS_PER_TERM = 4  # the fewest in a sample, which leave its eigenvalues within a factor of 9
_UNEVEN = 12  # times the mean squared length of a row, which no row of normal values reaches


class Strategy(NamedTuple):
    """How to begin, and what the whole covariance matrix costs, in passes, if that fails."""

    start: Literal["moments", "sample", "rows", "diagonal"]
    moment_passes: float
    sample_rows: int = 0
    sample_passes: int = 0


def pass_cost(source: Source, n_rows: int) -> float:
    """The cost of one gradient pass."""
    costs = source.costs
    return n_rows * costs.read * source.n_targets + costs.host * (100 * source.width + _CALL)


def matrix_cost(source: Source, n_rows: int) -> float:
    """The cost of the covariance matrix and its factorisation."""
    d, costs = source.width, source.costs
    if d > MAX_MOMENT_WIDTH:
        return math.inf
    return n_rows * costs.products + costs.host * (d**3 / _FACTOR_RATE + 50 * d * d + _CALL)


def choose(
    source: Source, objective: Objective, tol: float, needs_all_rows: bool = False
) -> Strategy:
    """The cheapest start for this shape. With ``needs_all_rows``, it is never a sample."""
    d, rows, penalty = source.width, source.resident, objective.penalty
    m = _UNKNOWN_ROWS if rows is None else rows.n_rows
    ratio = matrix_cost(source, m) / pass_cost(source, m)
    if source.has_factors:  # whose products come in blocks, which an L1 penalty cannot use
        most = MAX_MOMENT_WIDTH if rows is None else _L1_LEVELS
        return Strategy("moments" if penalty.is_smooth or d <= most else "diagonal", ratio)
    if rows is None:  # passes are what count
        return Strategy("moments" if d <= MAX_MOMENT_WIDTH else "diagonal", ratio)
    if is_mostly_empty(source):
        affordable = _SPARSE_PASSES if penalty.is_smooth else _SPARSE_L1_PASSES
        return Strategy("moments" if ratio < affordable else "diagonal", ratio)
    if not penalty.is_smooth and d > max(m, _SMALL_L1_WIDTH):
        return Strategy("diagonal", ratio)
    is_dense = source.in_memory is not None and source.row_entries == d
    is_short = is_dense and d > max(m, _SMALL_WIDTH) and m <= MAX_MOMENT_WIDTH
    # Another loss with a ridge may need the interior-point method, and so the terms' own matrix.
    suits_rows = objective.loss.is_quadratic or not penalty or d > MAX_MOMENT_WIDTH
    if is_short and penalty.is_smooth and suits_rows:
        return Strategy("rows", ratio)
    if d > MAX_MOMENT_WIDTH:
        return Strategy("diagonal", ratio)
    sampled, passes = (0, 0) if needs_all_rows else _best_sample(rows, objective, tol)
    return Strategy("sample" if sampled else "moments", ratio, sampled, passes)


def _best_sample(chunk: Chunk, objective: Objective, tol: float) -> tuple[int, int]:
    """The rows to sample and the passes that will follow; or zeros, if no sample clearly wins."""
    m, d, costs = chunk.n_rows, chunk.width, chunk.costs
    best, lowest = (0, 0), _SAMPLE_GAIN * m * costs.products
    if lowest <= _CALL:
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
