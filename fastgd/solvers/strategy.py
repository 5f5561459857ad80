"""Which preconditioner to start with, from the cost of each in dense values read."""

import math
from dataclasses import dataclass
from typing import Literal

from fastgd.data.device import DeviceTable
from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.source import Source, is_mostly_empty
from fastgd.data.table import Table, product_work
from fastgd.solvers.objective import Objective
from fastgd.solvers.rates import standardizing

_CALL = 2**19  # the Python around one pass


@dataclass(frozen=True)
class Strategy:
    """How to begin, and what the whole covariance matrix costs, in passes, if that fails."""

    start: Literal["moments", "sample", "rows", "diagonal"]
    moment_passes: float
    sample_rows: int = 0
    sample_passes: int = 0


def choose(source: Source, objective: Objective, tol: float, reused: bool = False) -> Strategy:
    """The cheapest start for this shape. Moments that will be ``reused`` are worth their cost."""
    d, entries, m = source.width, source.row_entries, source.n_rows
    sparse = is_mostly_empty(source)
    read = (4 + entries * (8 if entries < d else 1)) * source.n_targets
    products = entries + product_work(entries if sparse else d, sparse)
    rough, host = 0.6, 1  # what float32 leaves of the cost of products; the cost of the CPU's work
    if isinstance(source, DeviceTable):
        read, products, rough, host = (1 + d) * source.n_targets, 10 + 4 * d + d * d / 65, 1.0, 100
    one_pass = (m or 10**6) * read + host * (100 * d + _CALL)
    factoring = host * (d**3 / 40 + 50 * d * d + _CALL)
    ratio = ((m or 10**6) * products + factoring) / one_pass if d <= MAX_MOMENT_WIDTH else math.inf
    if m is None:  # the rows are not in memory, so passes are what count
        return Strategy("moments" if d <= MAX_MOMENT_WIDTH else "diagonal", ratio)
    if sparse:
        # Ridge can try a diagonal first: it bounds its own gap, and can fall back on the matrix.
        return Strategy(
            "moments"
            if ratio < (15 if objective.quadratic and objective.l2 else 100)
            else "diagonal",
            ratio,
        )
    if d > max(m, 256 if objective.l1 else 128) and (objective.l1 or objective.quadratic):
        through_rows = not objective.l1 and m <= MAX_MOMENT_WIDTH and entries == d
        through_rows &= isinstance(source, Table)
        return Strategy("rows" if through_rows else "diagonal", ratio)
    if d > MAX_MOMENT_WIDTH:
        return Strategy("diagonal", ratio)
    if reused or (isinstance(source, DeviceTable) and source.is_narrow):
        return Strategy("moments", ratio)
    best, lowest = Strategy("moments", ratio), 0.85 * m * products  # a sample has to win clearly
    for rows in (int(m * 0.7**k) for k in range(20)):
        if rows < 4 * d:
            break
        # Each step shrinks the excess by the sample's relative error, which is about d / rows.
        shrink = max(d / rows * (1 - rows / m), 1e-6) * (4 if objective.l1 else 1)
        passes = math.ceil(math.log(max(tol, 1e-30) * rows / m) / math.log(min(shrink, 0.9)))
        work = rough * rows * products + max(passes, 1) * one_pass
        if work < lowest:
            best, lowest = Strategy("sample", ratio, rows, passes), work
    if best.start == "sample" and isinstance(source, Table) and _is_uneven(source):
        whole = rough * m * products + 2 * one_pass < m * products
        return Strategy("sample", ratio, m, 2) if whole else Strategy("moments", ratio)
    return best


def _is_uneven(table: Table) -> bool:
    """Whether heavy tails or rare dummies put rows so far out that no sample is typical."""
    some = table.spread(1024)
    scaling = standardizing(some.moments(diagonal=True))
    return some.longest_row(*scaling) > 12 * table.width
