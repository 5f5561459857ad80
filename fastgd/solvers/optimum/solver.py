"""The full-batch solver: start from least squares, and climb to better preconditioners as needed.

The ladder runs from a diagonal or a sample's moments, to the moments of all the rows, to the
moments of the columns after whitening, which tell apart columns that agree to ten digits.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastgd.data.gpu.device import DeviceTable
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.data.source import Source, View
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective, Point
from fastgd.solvers.optimum import direct, strategy
from fastgd.solvers.optimum.accelerated import descend
from fastgd.solvers.optimum.metrics import Metric
from fastgd.solvers.optimum.passes import Halt, Passes
from fastgd.solvers.optimum.polish import polished
from fastgd.solvers.optimum.robust import RobustFit
from fastgd.solvers.optimum.track import Evaluating, Track
from fastgd.solvers.optimum.working_set import WorkingSet


@dataclass(frozen=True)
class Start:
    """What an earlier fit left, for this one to begin from."""

    model: Model
    epsilons: Sequence[float | None] = ()
    moments: Moments | None = None
    fixed: bool = False  # whether the epsilons are to be kept, even if they are automatic


class Solver:
    """One fit. ``observe`` is given the solver after each pass, and may return True to stop."""

    def __init__(
        self,
        source: Source,
        objective: Objective,
        tol: float,
        max_iter: int,
        observe: Callable[["Solver"], bool] = lambda solver: False,
        *,
        reused: bool = False,
    ) -> None:
        self.objective, self.tol = objective, tol
        self.passes = Passes(source, objective, max_iter, lambda: observe(self))
        self.plan = strategy.choose(source, objective, tol, reused and objective.quadratic)
        self.reason = "converged"
        self.metric: Metric  # of least squares, the best so far
        self.survey: Moments  # of the terms themselves, perhaps from a sample
        self.complete: Moments | None = None  # the whole matrix, of all the rows

    @property
    def tracks(self) -> list[Track]:
        """Each target's progress."""
        return self.passes.tracks

    @property
    def model(self) -> Model:
        """The best model so far."""
        thetas = np.array([track.theta for track in self.tracks])
        return Model(self.survey.basis, self.passes.center, thetas)

    @property
    def n_rows(self) -> int:
        """The rows that were fitted."""
        return self.survey.n_rows if self.metric.share == 1.0 else self.passes.source.n_rows or 0

    @property
    def history(self) -> Floats:
        """The mean objective after each pass. Passes before its first evaluation repeat that."""
        values = self.passes.history
        known = list(itertools.dropwhile(math.isnan, values)) or values[-1:]
        return np.array(known[:1] * (len(values) - len(known)) + known)

    def degenerate(self) -> tuple[Indices, Indices | None]:
        """The constant terms, and the collinear ones if the fit had to find them."""
        (constant,) = (self.survey.variance[: self.survey.width] == 0).nonzero()
        plain = self.metric.view is None and not self.objective.penalized
        factored = plain and "factor" in vars(self.metric)
        return constant, self.metric.factor.collinear if factored else None

    def powers(self) -> Floats:
        """The model's plain coefficients, as exact as they can be made."""
        source, objective = self.passes.source, self.objective
        exact = objective.quadratic and not objective.l1 and self.reason == "converged"
        if exact and self.complete is not None and isinstance(source, Table):
            return polished(source, self.model, self.metric)
        return self.model.powers()

    def solve(self, start: Start | None = None) -> None:
        """Descend to the optimum, or until ``reason`` says why not."""
        try:
            if not (self._recall(start) or self._solve(start)):
                self.reason = "stalled"
        except Halt as halt:
            self.reason = str(halt)
        self.passes.close_pass()

    def solve_from(self, moments: Moments, start: Start | None) -> None:
        """Solve for the squared error from moments alone, without reading the source."""
        self._adopt(moments, start)
        self.reason = "converged" if self._solve_moments(final=True) else "stalled"
        self.passes.history.append(self.passes.value)

    def _adopt(self, moments: Moments, start: Start | None, share: float = 1.0) -> None:
        """Take up first moments: they fix the basis, the centre and the first metric."""
        passes, d, free = self.passes, moments.width, self.objective.fit_intercept
        passes.source, passes.weight = passes.source.in_basis(moments.basis), moments.weight / share
        if not moments.weight:
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
        mean = moments.mean if free else np.zeros_like(moments.origin)
        passes.center, self.survey = mean[:d], moments
        self._use(moments, share)
        spread, thetas = np.empty(d + 1), np.zeros((len(mean) - d, d + 1))
        spread[:d], spread[d] = np.sqrt(moments.variance[:d] + self.metric.mean**2), 1.0
        thetas[:, d] = mean[d:]
        if start is not None:
            thetas = start.model.moved(moments.basis, passes.center).thetas * (spread > 0)
            thetas[:, d] *= free
        passes.tracks = [Track(k, thetas[k], spread) for k in range(len(thetas))]
        for track, epsilon in zip(passes.tracks, start.epsilons if start else [], strict=False):
            track.epsilon = epsilon

    def _use(self, moments: Moments, share: float = 1.0) -> None:
        self.metric = Metric(moments, self.passes.center, self.objective, share=share)
        if share == 1.0 and moments.covariance.ndim == 2:
            self.complete = self.survey = moments

    def _recall(self, start: Start | None) -> bool:
        """Solve on the last fit's moments, and check with one pass that the rows are the same."""
        source, moments, objective = self.passes.source, start and start.moments, self.objective
        if not (moments and objective.quadratic and isinstance(source, Table)):
            return False
        if (source.n_rows, source.weight) != (moments.n_rows, moments.weight):
            return False
        self._adopt(moments, start)

        def check(track: Track, expected: Point) -> Evaluating[bool]:
            met = yield track.theta
            apart = np.abs(met.gradient - expected.gradient) / np.maximum(track.spread, 1e-300)
            size = np.sqrt(moments.variance[moments.width + track.target])
            return apart.max() <= 1e-12 * size and abs(met.pull - expected.pull) <= 1e-12 * size**2

        if self.passes.max_iter > 1 and self._solve_moments(final=False):
            points = objective.from_moments(self.model.thetas, moments, self.passes.center)
            if self.passes.run(list(map(check, self.tracks, points))):
                return True
        self.passes.source, self.complete = source, None
        return False

    def _solve(self, start: Start | None) -> bool:
        passes, plan, source = self.passes, self.plan, self.passes.source
        if plan.start == "sample":
            self._sample(start)
        else:
            self._adopt(passes.moments(diagonal=plan.start != "moments"), start)
        if not self.objective.quadratic:
            return self._solve_robustly(start)
        if plan.start == "moments":
            final = not source.repeatable or passes.max_iter == 1
            if (solved := self._solve_moments(final)) or final:
                return solved
        elif plan.start == "rows" and isinstance(passes.source, Table):
            direct.from_rows(self.tracks, passes.source, self.metric)
        elif plan.start == "sample" and start is None:
            self._solve_moments(final=False)
        if self.metric.diagonal and self.objective.l1:
            return passes.run(
                [WorkingSet(passes, t, self.metric).run(self.tol) for t in self.tracks]
            )
        if self.complete is None:
            # Persist for as long as the whole matrix would have taken, which at worst doubles that.
            if self._descend(plan.sample_passes + plan.moment_passes):
                return True
            if plan.moment_passes == np.inf:
                return False
            self._use(passes.moments())
        return self._descend(20) or (not self.objective.l1 and self._whiten() and self._descend(20))

    def _descend(self, patience: float) -> bool:
        for track in self.tracks:
            track.memory.clear()
            track.reach = 1.0
        return self.passes.run(
            [descend(t, self.metric, self.tol, patience=patience) for t in self.tracks]
        )

    def _sample(self, start: Start | None) -> None:
        table = self.passes.source
        assert isinstance(table, Table | DeviceTable)
        for rough in (True, False):
            moments, share = table.sample(self.plan.sample_rows, rough)
            # A share just short of 1 keeps float32 moments from ever being taken as exact.
            self._adopt(moments, start, share * (1 - 1e-15 * rough))
            self.passes.weight, factor = table.weight, self.metric.factor
            if factor.smallest > 3e-5 and not factor.null.size:
                return

    def _whiten(self) -> bool:
        factor, passes = self.metric.factor, self.passes
        view = View(passes.center, combinations=factor.whitening())
        assert view.combinations is not None
        least = (1e-7 * self.metric.magnitudes @ np.abs(view.combinations)) ** 2
        least[: len(factor.lower)] = 0.0
        moments = passes.moments(view=view)
        self.metric = Metric(moments, passes.center, self.objective, view=view, least=least)
        return True

    def _solve_moments(self, final: bool) -> bool:
        return direct.from_moments(self.tracks, self.metric, self.tol, final)

    def _solve_robustly(self, start: Start | None) -> bool:
        passes, objective = self.passes, self.objective
        if not self.metric.diagonal:
            # Least squares shows whether the columns need whitening, and is the best start unless
            # there is one already, or a penalty, whose units are those of its own loss.
            plain = replace(self.metric, objective=Objective(fit_intercept=objective.fit_intercept))
            usable = start is None and not objective.penalized
            trials = self.tracks if usable else [replace(track) for track in self.tracks]
            sound = direct.from_moments(trials, plain, self.tol, True)
            self.metric = plain
            if not sound and self.complete and not objective.l1:
                self._whiten()
            if objective.penalized or self.metric.view is not None:
                self.metric = replace(self.metric, objective=objective)
        for track in self.tracks:
            track.value, track.gap = np.nan, np.inf
        costs = self.plan.moment_passes if passes.source.n_rows else 2  # a stream's cost is reading
        period = max(1, round(min(costs, passes.max_iter)))
        fits = [RobustFit(passes, track, self.metric, period, self.tol) for track in self.tracks]
        warm, fixed = start is not None, start is not None and start.fixed
        return passes.run([fit.run(warm, fixed) for fit in fits])
