"""An L1 penalty on too many columns for their covariance matrix.

Most coefficients end at zero, so each step takes the matrix of only those that are not zero or
want to move, and solves exactly on them. Orthant-wise steps on a diagonal serve when even those
are too many, and first on sparse data, whose passes are cheap and columns little correlated.
"""

from dataclasses import dataclass

import numpy as np

from fastgd.data.source import Bend, View, is_mostly_empty
from fastgd.kernels.losses import is_squared
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Point
from fastgd.solvers.optimum.accelerated import descend
from fastgd.solvers.optimum.metrics import Metric
from fastgd.solvers.optimum.passes import Passes
from fastgd.solvers.optimum.track import Evaluating, Track

MAX_COLUMNS = 2048


@dataclass
class WorkingSet:
    """One target's descent. ``diagonal`` covers all the columns."""

    passes: Passes
    track: Track
    diagonal: Metric

    def run(self, tol: float) -> Evaluating[bool]:
        """Descend to ``tol``, and return whether it got there."""
        source, track = self.passes.source, self.track
        sparse = is_mostly_empty(source)
        if sparse and (yield from descend(track, self.diagonal, tol, patience=200)):
            return True
        if track.point is None:
            track.move_to((yield track.theta))
        while track.point is not None and np.count_nonzero(track.theta) < 0.9 * MAX_COLUMNS:
            before = track.point
            metric, complete = self._metric(before)
            track.reach = 1.0
            reached = yield from descend(
                track, metric, tol, patience=1 if is_squared(track.loss) else 2
            )
            outside = self._eagerness(track.point)
            outside[metric.columns] = 0.0
            if reached and not outside.any():
                return True
            track.gap = np.inf
            track.theta = track.point.theta
            if track.point is before and (complete or not reached):
                return reached
            if track.point is before:
                break
        track.reach = 1.0
        return (yield from descend(track, self.diagonal, tol))

    def _eagerness(self, point: Point) -> Floats:
        """How much each coefficient at zero would gain by moving alone."""
        excess = np.maximum(
            np.abs(point.gradient[:-1]) - self.passes.objective.l1 * (1 + 1e-9), 0.0
        )
        return np.asarray(excess**2 * self.diagonal.inverse_diagonal[:-1])

    def _metric(self, point: Point) -> tuple[Metric, bool]:
        """The metric on the support and the most eager others, and whether that is all of them."""
        passes, track, support = self.passes, self.track, point.theta[:-1] != 0
        score = np.where(support, np.inf, self._eagerness(point))
        wanted, room = int(np.count_nonzero(score)), min(MAX_COLUMNS, 2 * int(support.sum()) + 32)
        size = max(1, min(wanted, room))
        view = View(passes.center, columns=np.sort(np.argpartition(-score, size - 1)[:size]))
        bend = Bend(passes.center, point.theta, track.target, track.loss, track.damping)
        moments = passes.moments(view=view, bend=None if is_squared(track.loss) else bend)
        curvature = moments.weight / passes.weight
        return Metric(
            moments, passes.center, passes.objective, curvature, view=view
        ), wanted <= room
