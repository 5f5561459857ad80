"""Measure the constants that choose a strategy: ``python -m benchmarks.calibrate``.

Costs are in dense float64 values read, so the first measurement is the unit of all the others.
A constant within a factor of about 1.5 of its measurement changes few choices, and those little.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.race import clock
from benchmarks.workloads import SPARSE, Workload
from fastgd.data import source
from fastgd.data.memory.table import Table
from fastgd.data.sketch import sketch
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.blas import serial_blas
from fastgd.solvers.optimum import costs
from fastgd.solvers.optimum.preconditioners.tiled import cholesky

Row = tuple[str, float, float]  # a constant's name, its value, and its measurement


def best(call: Callable[[], Any]) -> float:
    """The least seconds of a few calls, the first of which may compile."""
    return min(clock(call)[0] for _ in range(4))


def pass_seconds(table: Table) -> float:
    """One gradient pass."""
    center, thetas = np.ones(table.width), np.ones((1, table.width + 1))
    return best(lambda: table.gradient(center, thetas, [SQUARED]))


def measurements(m: int = 16_000, d: int = 3000, sparse: Workload = SPARSE) -> Iterator[Row]:
    """Each constant, on a dense table of this shape or on the sparse one."""
    table = Table.read(*Workload("normal", m, d).make(), None, -1)
    one_pass = pass_seconds(table)
    unit = one_pass / (m * d)

    exact = best(table.moments)
    yield "source.PRODUCT_RATE", source.PRODUCT_RATE, m * d * d * unit / exact
    yield "source.FLOAT32_SHARE", source.FLOAT32_SHARE, best(table.rough_moments) / exact

    def rounded() -> Any:
        return sketch(table, 1.0, np.zeros(d), np.ones(d)).transposed()

    yield "costs.SKETCH_PASSES", costs.SKETCH_PASSES, best(rounded) / one_pass
    terms = rounded()
    yield "costs.FIXED_POINT_RATE", costs.FIXED_POINT_RATE, m * d * d * unit / best(terms.gram)

    gram = terms.gram()[:d, :d]
    copying = best(lambda: gram.copy("F"))
    factoring = best(lambda: cholesky(gram.copy("F"), -1)) - copying
    yield "costs.FACTOR_RATE", costs.FACTOR_RATE, d**3 * unit / factoring

    table = Table.read(*sparse.make(), None, -1)
    entry = pass_seconds(table) / (table.n_rows * table.row_entries * unit)
    yield "source.SPARSE_READ", source.SPARSE_READ, entry


def main() -> None:
    """Print a table."""
    print(report.machine(), "", "| Constant | In use | Measured |", "|---|--:|--:|", sep="\n")
    with serial_blas(10**4):
        for name, in_use, measured in measurements():
            print(f"| `{name}` | {in_use:g} | {measured:.3g} |", flush=True)


if __name__ == "__main__":
    main()
