"""Which preconditioner to start with, from the cost of each in dense values read."""

import math
from typing import Literal, NamedTuple

from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.source import Source, is_mostly_empty
from fastgd.solvers.objective import Objective
from fastgd.solvers.rates import standardizing

_CALL = 2**19  # the Python around one pass


class Strategy(NamedTuple):
    """How to begin, and what the whole covariance matrix costs, in passes, if that fails."""

    start: Literal["moments", "sample", "rows", "diagonal"]
    moment_passes: float
    sample_rows: int = 0
    sample_passes: int = 0


def choose(source: Source, objective: Objective, tol: float, reused: bool = False) -> Strategy:
    """The cheapest start for this shape. Moments that will be ``reused`` are worth their cost."""
    d, m, costs = source.width, source.n_rows, source.costs
    if d > MAX_MOMENT_WIDTH:
        ratio = one_pass = math.inf
    else:
        one_pass = (m or 10**6) * costs.read * source.n_targets + costs.host * (100 * d + _CALL)
        factoring = costs.host * (d**3 / 40 + 50 * d * d + _CALL)
        ratio = ((m or 10**6) * costs.products + factoring) / one_pass
    if m is None:  # the rows are not in memory, so passes are what count
        return Strategy("moments" if d <= MAX_MOMENT_WIDTH else "diagonal", ratio)
    if is_mostly_empty(source):
        # Ridge can try a diagonal first: it bounds its own gap, and can fall back on the matrix.
        affordable = 15 if objective.quadratic and objective.l2 else 100
        return Strategy("moments" if ratio < affordable else "diagonal", ratio)
    if d > max(m, 256 if objective.l1 else 128) and (objective.l1 or objective.quadratic):
        dense = isinstance(source, Table) and source.row_entries == d
        through_rows = dense and not objective.l1 and m <= MAX_MOMENT_WIDTH
        return Strategy("rows" if through_rows else "diagonal", ratio)
    if d > MAX_MOMENT_WIDTH:
        return Strategy("diagonal", ratio)
    rows, passes = (0, 0) if reused else _best_sample(source, m, one_pass, objective, tol)
    return Strategy("sample" if rows else "moments", ratio, rows, passes)


def _best_sample(
    source: Source, m: int, one_pass: float, objective: Objective, tol: float
) -> tuple[int, int]:
    """The rows to sample and the passes that will follow; or zeros, if no sample clearly wins."""
    d, (_, products, sampled, _) = source.width, source.costs
    best, lowest = (0, 0), 0.85 * m * products
    for rows in (int(m * 0.7**k) for k in range(20 if one_pass < lowest else 0)):
        if rows < 4 * d:
            break
        # Each step shrinks the excess by the sample's relative error, which is about d / rows.
        shrink = max(d / rows * (1 - rows / m), 1e-6) * (4 if objective.l1 else 1)
        passes = math.ceil(math.log(max(tol, 1e-30) * rows / m) / math.log(min(shrink, 0.9)))
        work = rows * sampled + max(passes, 1) * one_pass
        if work < lowest:
            best, lowest = (rows, passes), work
    if best[0] and isinstance(source, Table) and _is_uneven(source):
        return (m, 2) if m * sampled + 2 * one_pass < m * products else (0, 0)
    return best


def _is_uneven(table: Table) -> bool:
    """Whether heavy tails or rare dummies put rows so far out that no sample is typical."""
    some = table.spread(1024, 8)
    scaling = standardizing(some.moments(diagonal=True))
    return some.longest_row(*scaling) > 12 * table.width
