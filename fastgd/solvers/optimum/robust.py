"""Losses other than the squared error, as a series of smooth problems that each start near home."""

import math
from dataclasses import dataclass, field, replace

from fastgd.data.memory.table import Table
from fastgd.data.source import Bend
from fastgd.kernels.losses import HUGE, LOSSES, SQUARED, Loss
from fastgd.kernels.machine.arrays import Floats
from fastgd.lazy import lazy
from fastgd.solvers.objective import HUBER_WIDTH, Point
from fastgd.solvers.optimum.accelerated import descend
from fastgd.solvers.optimum.metrics import Metric
from fastgd.solvers.optimum.passes import Passes
from fastgd.solvers.optimum.searches import within
from fastgd.solvers.optimum.track import Evaluating, Track
from fastgd.solvers.optimum.working_set import WorkingSet

_CLIPPED_SQUARE = 0.39258  # the mean of min(r ** 2, width ** 2) / width ** 2 for normal noise


@dataclass
class RobustFit:
    """One target's fit. The metric starts as that of least squares, and is bent when it is slow."""

    passes: Passes
    track: Track
    plain: Metric
    period: int  # steps that cost as much as a new metric
    tol: float
    _bent: Metric | None = None
    _size: float = 0.0  # of the targets
    _falls: list[float] = field(default_factory=list)

    @property
    def _least(self) -> float:
        """The narrowest width that rounding leaves any meaning to."""
        return max(1e-13 * self._size, 10 * self.track.noise, 1e-150)

    @lazy
    def _rows(self) -> float:
        """The rows that count, which uneven weights make fewer."""
        source = self.passes.source
        return source.effective_rows if isinstance(source, Table) else self.plain.moments.n_rows

    def run(self, warm: bool, fixed: bool) -> Evaluating[bool]:
        """Fit. A ``warm`` start brings an epsilon, which is kept if it is ``fixed``."""
        objective, track, moments = self.passes.objective, self.track, self.plain.moments
        y, known = moments.width + track.target, track.epsilon if warm else None
        if math.isnan(track.scale) and (objective.has_corner or not warm or not known):
            track.scale = math.sqrt((yield track.theta).pull)
        if objective.has_corner and objective.penalized:  # which may pull the fit far
            track.scale = max(track.scale, math.sqrt(moments.variance[y]))
        # One wild target inflates every mean, but not a value taken from the data.
        self._size = min(1e150, abs(float(moments.origin[y])) or 1e150, track.scale)
        start = scale = max(track.scale, self._least)
        if objective.follows_residuals:
            scale = known / objective.epsilon_for(1.0) if known else scale
            scale = scale if fixed else (yield from self._robust_scale(scale))
        epsilon = objective.epsilon_for(scale)
        track.epsilon = epsilon if objective.uses_epsilon else None
        if objective.loss != "huber":
            self._bent = None
        if objective.has_corner:
            width = start if objective.penalized or fixed or scale < 100 * self._least else scale
            return (yield from self._sharpen(objective.loss_with(epsilon), width))
        while objective.loss == "huber" and objective.epsilon and not warm and scale > 10 * epsilon:
            yield from self._stage(objective.loss_with(scale), 1e-3)
            scale /= 8
        track.final = True
        return (yield from self._stage(objective.loss_with(epsilon), self.tol))

    def _robust_scale(self, scale: float) -> Evaluating[float]:
        """The residuals' standard deviation by Huber's "Proposal 2", fitted along with theta.

        It is defined by sums over the rows, so weights, row order and chunking cannot affect it.
        """
        width, change, boldness, urge = HUBER_WIDTH * scale, 1.0, 1.0, 0.0
        for _ in range(60):
            self.track.epsilon = self.passes.objective.epsilon_for(width / HUBER_WIDTH)
            loss, tol = LOSSES["huber"](width, 0.5), max(self.tol, 1e-3 * min(1.0, change**2))
            point = yield from self._point_after(loss, tol)
            clipped = 1.0 - point.curved
            inside, room = max(0.0, point.pull - clipped * width**2), _CLIPPED_SQUARE - clipped
            if room > 0.05:
                square = inside / room
            else:  # too many rows are clipped for any such width to be right
                square = point.pull / _CLIPPED_SQUARE * (1 + 20 * max(0.0, -room))
            wanted = max(math.sqrt(square), 0.05 * width, self._least)
            # Beside a penalty the width can swing to and fro, so each turn halves the moves. Where
            # most of the weight can be fitted exactly it sinks steadily, so that lengthens them.
            before, urge = urge, math.log(wanted / width)
            if urge * before < 0:
                boldness = min(boldness, 1.0) / 2
            elif urge < 0.8 * before < 0 and boldness >= 1:
                boldness *= 1.5
            ratio = max(math.exp(urge * boldness), 0.05, self._least / width)
            change = abs(ratio - 1)
            # A width that is as good as zero is not worth the passes of a fit with corners.
            vanishing = width < 1e-6 * scale and len(self.passes.history) > 200
            if change < 1e-4 or vanishing or (wanted == self._least and change < 0.5):
                break
            width *= ratio
        return width / HUBER_WIDTH

    def _sharpen(self, loss: Loss, width: float) -> Evaluating[bool]:
        """Narrow the smoothing of a corner until duality shows that it no longer matters."""
        track, tol, finest = self.track, 1e-3, 0.1 * self.tol
        track.smoothed = track.final = True
        earlier: tuple[float, Floats] | None = None
        while True:
            point = yield from self._point_after(loss._replace(slope=1.0 / width), tol)
            allowed = self.tol * track.yardstick + 0.1 * self._least
            if track.shortfall <= allowed and tol > 1e-14 and self._may_slide(point, allowed):
                tol = finest = 0.01 * min(tol, max(track.gap / track.yardstick, 1e-14))
                continue
            stuck = tol <= finest and track.gap > allowed
            if track.shortfall <= allowed or stuck or width <= 2 * self._least:
                return track.shortfall <= self.tol * point.corner + 20 * self._least
            # The gap falls with the square of the width while many rows are within it.
            shrink = math.sqrt(0.5 * allowed / max(point.unmatched, 1e-300))
            shrink = 1.0 if shrink >= 1 else within(shrink, 0.15, 0.5)
            tol = max(finest, min(tol, 0.3 * shrink**2 * point.unmatched / track.yardstick))
            narrower, reached = max(width * shrink, self._least), (width, track.theta)
            if earlier and earlier[0] > width > narrower:
                # While the same rows are within it, the minimum moves in proportion to the width.
                share = (width - narrower) / (earlier[0] - width)
                ahead = track.theta + share * (track.theta - earlier[1])
                track.use(loss._replace(slope=1.0 / narrower))
                track.move_to((yield ahead * (track.theta != 0)))
            earlier, width = reached if narrower < width else earlier, narrower

    def _may_slide(self, point: Point, allowed: float) -> bool:
        """Whether the slope that is left could gain more than is ``allowed``.

        With few rows to a column, the loss has edges along which nothing curves, and fitted values
        may have as far to go as a residual is large. The curvature at the point cannot see that.
        """
        track, plain, loss = self.track, self.plain, self.track.loss
        if plain.diagonal:
            return False
        size = min(track.scale, loss.dead + track.yardstick / min(loss.high, -loss.low))
        distance = size * min(1.0, 3 * len(point.theta) / self._rows)
        if not distance > self._least:
            return False
        # The flattest parabola that rises by the allowance within that distance.
        flat = replace(plain, curvature=allowed / distance**2)
        return flat.newton(point)[1] > allowed

    def _point_after(self, loss: Loss, tol: float) -> Evaluating[Point]:
        yield from self._stage(loss, tol)
        assert self.track.point is not None
        return self.track.point

    def _stage(self, loss: Loss, tol: float) -> Evaluating[bool]:
        """Descend on one smooth loss."""
        track, plain = self.track, self.plain
        fresh = track.loss is SQUARED or (track.loss.slope == 1.0) != (loss.slope == 1.0)
        track.use(loss)
        if track.point is None:
            track.move_to((yield track.theta))
        assert track.point is not None
        if fresh or self._bent is None:
            self._bent, track.reach = plain, 1.0
            if not 0.5 < track.curvature < 2:
                self._bent = replace(plain, curvature=track.curvature)
        self._falls = []
        if not plain.diagonal:
            reached = yield from descend(track, self._bent, tol, revise=self._revise)
            if not reached:
                bent = self._bend(track.point)
                reached = yield from descend(track, bent, tol, revise=self._revise)
        elif plain.objective.l1:
            reached = yield from WorkingSet(self.passes, track, self._bent).run(tol)
        else:
            reached = yield from descend(track, self._bent, tol)
        # If most rows lie where the loss is curved, and not just because they are so few, that
        # part of the loss is as large as a typical row's.
        if track.point.curved > 0.5 and loss.high < HUGE and self._rows > 6 * plain.moments.width:
            track.ceiling = loss.depth
        return reached

    def _revise(self, point: Point, fall: float) -> Metric | None:
        """A new metric, once the steps taken with this one have cost as much and been slow."""
        self._falls.append(fall)
        steps = len(self._falls) - 1
        if steps < self.period or fall < self._falls[0] * 0.2**steps:
            return None
        self._falls = [fall]
        return self._bend(point)

    def _bend(self, point: Point) -> Metric:
        passes, track, plain = self.passes, self.track, self.plain
        bend = Bend(passes.center, point.theta, track.target, track.loss, track.damping)
        moments = passes.moments(bend=bend, view=plain.view)
        if (curvature := moments.weight / passes.weight) > 0:
            self._bent = replace(plain, moments=moments, curvature=curvature, share=1.0)
        assert self._bent is not None
        return self._bent
