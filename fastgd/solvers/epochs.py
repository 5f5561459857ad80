"""The epoch driver of the three functions: history, the stopping rule and divergence.

A back end only has to run some epochs and report theta and the cost for each. The driver asks for
epochs in growing batches, so that a small problem is not dominated by calls from Python.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastgd.data.table import Table
from fastgd.kernels.arrays import Floats
from fastgd.kernels.gradient import SUM_UZ
from fastgd.kernels.losses import SQUARED

# (theta, first epoch, count) -> a row for each epoch: theta after it, then the cost that it met.
# Here theta has its intercept last, and refers to centred columns if the run standardises.
Advance = Callable[[Floats, int, int], Floats]

BLOW_UP = 100.0  # stochastic costs wander; this many times the cost of doing nothing is no wander


@dataclass(frozen=True)
class DescentResult:
    """What a run of gradient descent found.

    Attributes
    ----------
    theta : ndarray of shape (d + 1,)
        The intercept, then a coefficient for each column, in the columns' own units.
    cost_history : ndarray of shape (n_iter,)
        Entry k is the mean cost of the rows as epoch k + 1 met them. For the batch method that is
        exactly J after k epochs.
    n_iter : int
        The epochs that ran.
    converged : bool
        Whether ``tol`` ended the run. Without a ``tol`` it is False.
    learning_rate : float
        The rate that was used.
    path : ndarray of shape (n_iter + 1, d + 1) or None
        With ``record_path``, theta at the start and after each epoch.
    """

    theta: Floats
    cost_history: Floats
    n_iter: int
    converged: bool
    learning_rate: float
    path: Floats | None = None


class DivergenceError(ValueError):
    """The learning rate is too large, and the cost is growing.

    Attributes
    ----------
    result : DescentResult
        The run up to the epoch at which that was found.
    """

    def __init__(self, message: str, result: DescentResult | None = None) -> None:
        super().__init__(message)
        self.result = result


@dataclass(frozen=True)
class Run:
    """How far a run got."""

    theta: Floats
    costs: Floats
    path: Floats | None
    converged: bool
    diverged: bool


def costs_at(table: Table, center: Floats, thetas: Floats) -> Floats:
    """J at each row of ``thetas``, in one pass."""
    sums = table.gradient(center, thetas, [SQUARED] * len(thetas), slopes=False)
    return 0.5 * sums[:, table.width + SUM_UZ] / table.weight


class _Watch:
    """Decides whether costs show divergence. A sample raises suspicion; a full pass confirms it."""

    def __init__(self, table: Table, center: Floats, start: Floats, monotone: bool) -> None:
        self.table, self.center, self.monotone = table, center, monotone
        self.idle = np.stack([start, np.zeros_like(start)])
        self.sample = table.spread(256)
        self.scale = float(costs_at(self.sample, center, self.idle).max())
        self.best = np.inf

    def first_bad(self, costs: Floats) -> int | None:
        if self.monotone:
            # Full-batch descent never raises the cost unless the rate is beyond the stable bound.
            best = np.minimum.accumulate(np.append(self.best, costs))
            self.best = best[-1]
            limit = best[:-1] * (1 + 1e-6) + 1e-20 * self.scale
        else:
            if self.sample is not self.table and not costs.max() <= BLOW_UP * self.scale:
                self.sample = self.table
                self.scale = float(costs_at(self.table, self.center, self.idle).max())
            limit = np.full(len(costs), BLOW_UP * self.scale)
        bad = ~((costs <= limit) & np.isfinite(costs))
        return int(bad.argmax()) if bad.any() else None

    def ends_badly(self, theta: Floats) -> bool:
        """The history stops short of the last step, which may be the one that went wrong."""
        if costs_at(self.sample, self.center, theta[None])[0] <= self.scale:
            return False
        return self.first_bad(costs_at(self.table, self.center, theta[None])) is not None


def drive(
    advance: Advance,
    table: Table,
    center: Floats,
    theta: Floats,
    *,
    max_iter: int,
    most: int,
    tol: float | None,
    monotone: bool,
    stable: bool,
    record_path: bool,
    report: Callable[[int, float], None],
) -> Run:
    """Run up to ``max_iter`` epochs, ``most`` to a call. A ``stable`` rate is not watched."""
    watch = None if stable else _Watch(table, center, theta, monotone)
    costs, path = [np.empty(0)], [theta[None]]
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
    if diverged:
        table.check_values()
    whole_path = np.concatenate(path) if record_path else None
    return Run(theta, np.concatenate(costs), whole_path, converged and not diverged, diverged)
