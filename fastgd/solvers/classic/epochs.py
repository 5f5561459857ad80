"""The epoch driver of the three functions: history, the stopping rule and divergence.

A back end only has to run some epochs and report theta and the cost for each. The driver asks for
epochs in growing batches, so that a small problem is not dominated by calls from Python.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_UZ
from fastgd.progress import Report
from fastgd.solvers.divergence import BLOW_UP, misses_a_column


class Epochs(NamedTuple):
    """What a back end supplies.

    ``advance(theta, first epoch, count)`` returns a row for each epoch: theta after it, then the
    cost that it met. Its theta has the intercept last, for centred columns if the run standardises.
    """

    advance: Callable[[Floats, int, int], Floats]
    most: int  # epochs to a call


class Limits(NamedTuple):
    """When to stop, and what to keep."""

    max_iter: int
    tol: float | None
    record_path: bool


class Run(NamedTuple):
    """How far a run got."""

    theta: Floats
    costs: Floats
    path: Floats | None
    converged: bool
    diverged: bool


def costs_at(table: Table, center: Floats, thetas: Floats) -> Floats:
    """J at each row of ``thetas``, in one pass."""
    sums = table.gradient(center, thetas, [SQUARED] * len(thetas), slopes=False)
    return sums[:, table.width + SUM_UZ] * (0.5 / table.weight)


class Watch:
    """Decides whether costs show divergence. A sample raises suspicion; a full pass confirms it."""

    def __init__(self, table: Table, center: Floats, start: Floats, monotone: bool) -> None:
        self.table, self.center, self.start, self.monotone = table, center, start, monotone
        self.sample, self.best = table.spread(256, 8), math.inf
        self.scale, self.measured = 0.0, False  # the larger of the costs of the start and of zeros

    def _measure(self, *thetas: Floats) -> list[float]:
        """Measure the scale on the sample, and return the cost of any ``thetas`` there."""
        stack = np.array([self.start, 0.0 * self.start, *thetas])
        costs: list[float] = costs_at(self.sample, self.center, stack).tolist()
        self.scale, self.measured = max(costs[:2]), True
        return costs[2:]

    def first_bad(self, costs: Floats) -> int | None:
        """The first of these epochs' costs that shows divergence."""
        floor: Floats | float = 0.0
        share = BLOW_UP
        if self.monotone:
            # Full-batch descent never raises the cost unless the rate is beyond the stable bound.
            best = np.minimum.accumulate(np.concatenate([[min(self.best, 1e308)], costs]))
            self.best, floor, share = best[-1], best[:-1] * (1 + 1e-6), 1e-20
        while True:  # each turn that finds a fault gets a surer scale, while there is one
            fine = costs <= floor + min(share * self.scale, 1e307)
            if np.count_nonzero(fine) == len(costs):
                return None
            if self.measured and self.sample is self.table:
                return int(fine.argmin())
            self.sample = self.table if self.measured else self.sample
            self._measure()

    def ends_badly(self, theta: Floats) -> bool:
        """Whether the last step went wrong, which the history stops short of showing."""
        sample, center = self.sample, self.center
        if self._measure(theta)[0] <= self.scale and (
            sample is self.table or not misses_a_column(sample, center, theta[None])
        ):
            return False
        return self.first_bad(costs_at(self.table, self.center, theta[None])) is not None


def drive(
    epochs: Epochs, theta: Floats, limits: Limits, watch: Watch | None, report: Report
) -> Run:
    """Run epochs from theta until a limit is reached, or ``watch`` sees them diverge."""
    (advance, most), (max_iter, tol, record_path) = epochs, limits
    costs, path = [], [theta[None]]
    done, previous, converged, diverged = 0, np.nan, False, False
    while done < max_iter and not (converged or diverged):
        count = min(max_iter - done, most, most if tol is None else max(8, done))
        rows = advance(theta, done, count)
        met, bad = rows[:, -1], watch.first_bad(rows[:, -1]) if watch else None
        if bad is not None:
            count, diverged = bad + 1, True
        if tol is not None:
            before = np.append(previous, met[:-1])
            settled = ((np.abs(met - before) < tol * before) | (met == before))[:bad]
            if settled.any():
                count, converged, diverged = int(settled.argmax()) + 1, True, False
        theta, previous, done = rows[count - 1, :-1], met[count - 1], done + count
        costs.append(met[:count].copy())
        if record_path:
            path.append(rows[:count, :-1])
        report(done, previous)
    diverged = diverged or bool(watch and watch.ends_badly(theta))
    whole_path = np.concatenate(path) if record_path else None
    return Run(theta, np.concatenate(costs), whole_path, converged and not diverged, diverged)
