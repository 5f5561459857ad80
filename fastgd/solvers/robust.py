"""Losses other than the squared error, as a series of smooth problems that each start near home."""

from dataclasses import dataclass

import numpy as np

from fastgd.data.source import Bend
from fastgd.kernels.losses import HUGE, LOSSES, Loss
from fastgd.solvers.accelerated import Evaluating, Track, descend
from fastgd.solvers.metrics import Metric
from fastgd.solvers.objective import HUBER_WIDTH, Point
from fastgd.solvers.passes import Passes
from fastgd.solvers.working_set import WorkingSet

_CLIPPED_SQUARE = 0.39258  # the mean of min(r ** 2, width ** 2) / width ** 2 for normal noise


@dataclass
class RobustFit:
    """One target's fit. The metric starts as that of least squares, and is bent when it is slow."""

    passes: Passes
    track: Track
    metric: Metric
    period: float  # steps that cost as much as a new metric
    tol: float

    def run(self, scale: float, warm: bool, fixed: bool) -> Evaluating[bool]:
        """Fit, from a start whose residuals have about this ``scale``."""
        objective, track = self.passes.objective, self.track
        self.least = max(1e-13 * scale, 10 * track.noise, 1e-150)
        self.plain, scale = self.metric, max(scale, self.least)
        if objective.uses_epsilon and objective.epsilon is None:
            if warm and track.epsilon:
                scale = track.epsilon / objective.epsilon_for(1.0)
            if not fixed:
                scale, warm = (yield from self._robust_scale(scale)), True
        epsilon = objective.epsilon_for(scale)
        track.epsilon = epsilon if objective.uses_epsilon else None
        loss = objective.loss_with(epsilon)
        if objective.has_corner:
            return (yield from self._sharpen(loss, scale))
        while objective.loss == "huber" and not warm and scale > 10 * epsilon:
            yield from self._stage(objective.loss_with(scale), 1e-3)
            scale /= 8
        return (yield from self._stage(loss, self.tol))

    def _robust_scale(self, scale: float) -> Evaluating[float]:
        """The residuals' standard deviation by Huber's "Proposal 2", fitted along with theta.

        It is defined by sums over the rows, so weights, row order and chunking cannot affect it.
        """
        width, change = HUBER_WIDTH * scale, 1.0
        for _ in range(100):
            self.track.epsilon = self.passes.objective.epsilon_for(width / HUBER_WIDTH)
            yield from self._stage(LOSSES["huber"](width, 0.5), max(self.tol, 1e-3 * change**2))
            point = self.track.point
            assert point is not None
            clipped = 1.0 - point.curved
            inside, room = max(0.0, point.pull - clipped * width**2), _CLIPPED_SQUARE - clipped
            square = (
                inside / room
                if room > 0.05
                else point.pull / _CLIPPED_SQUARE * (1 + 4 * max(0, -room))
            )
            wanted = max(np.sqrt(square), 0.05 * width, self.least)
            change = abs(wanted / width - 1)
            if change < 1e-4:
                break
            width = wanted
        return width / HUBER_WIDTH

    def _sharpen(self, loss: Loss, width: float) -> Evaluating[bool]:
        """Narrow the smoothing of a corner until duality shows that it no longer matters."""
        track, tol = self.track, 1e-3
        track.smoothed = True
        while True:
            reached = yield from self._stage(loss._replace(slope=1.0 / width), tol)
            point = track.point
            assert point is not None
            allowed = self.tol * track.yardstick + self.least
            track.gap = min(track.gap + point.unmatched, point.corner)
            if track.gap <= allowed or width <= self.least:
                return track.gap <= self.tol * point.corner + 10 * self.least
            if not reached and tol <= 0.1 * self.tol:
                return track.gap <= self.tol * point.corner
            # The gap falls with the square of the width while many rows are within it.
            shrink = float(
                np.clip(np.sqrt(0.5 * allowed / max(point.unmatched, 1e-300)), 0.15, 1.0)
            )
            width = max(width * (shrink if shrink == 1.0 else min(shrink, 0.5)), self.least)
            tol = max(0.1 * self.tol, min(tol, 0.3 * shrink**2 * point.unmatched / track.yardstick))

    def _stage(self, loss: Loss, tol: float) -> Evaluating[bool]:
        reached = yield from self._descend(loss, tol)
        point, survey = self.track.point, self.plain.moments
        # Most rows lie where the loss is curved, and not just because there are so few of them.
        if point and point.curved > 0.5 and survey.n_rows > 6 * survey.width and loss.high < HUGE:
            self.track.ceiling = (loss.high - loss.low) ** 2 / loss.slope
        return reached

    def _descend(self, loss: Loss, tol: float) -> Evaluating[bool]:
        track, passes = self.track, self.passes
        fresh = track.loss.slope == 1.0 and loss.slope != 1.0
        track.use(loss)
        if track.point is None:
            track.move_to((yield track.theta))
        if fresh and track.point is not None and self.metric is self.plain:
            m, curvature = self.metric, loss.slope * max(track.point.curved, 0.01)
            self.metric = Metric(
                m.moments, m.center, m.objective, curvature, m.share, m.view, m.least
            )
        if self.metric.diagonal and passes.objective.l1:
            return (yield from WorkingSet(passes, track, self.metric).run(tol))
        self.falls: list[float] = []
        revise = None if self.metric.diagonal else self._revise
        if (yield from descend(track, self.metric, tol, revise=revise)):
            return True
        if revise is None or track.point is None:
            return False
        return (yield from descend(track, self._bent(track.point), tol, revise=revise))

    def _revise(self, point: Point, fall: float) -> Metric | None:
        """A new metric, once the steps taken with this one have cost as much and been slow."""
        self.falls.append(fall)
        steps = len(self.falls) - 1
        if steps < self.period or fall < self.falls[0] * 0.2**steps:
            return None
        self.falls = [fall]
        return self._bent(point)

    def _bent(self, point: Point) -> Metric:
        passes, track, plain = self.passes, self.track, self.plain
        bend = Bend(passes.center, point.theta, track.target, track.loss, track.damping)
        moments = passes.moments(bend=bend, view=plain.view)
        curvature = moments.weight / passes.weight
        if curvature > 0:
            self.metric = Metric(
                moments,
                passes.center,
                passes.objective,
                curvature,
                view=plain.view,
                least=plain.least * curvature,
            )
        return self.metric
