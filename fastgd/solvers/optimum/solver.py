"""The full-batch solver: ``solve(problem, start)`` gives a ``FitResult``.

1. A ``survey`` takes moments, which fix the ``Coordinates`` and the ``Ladder``.
2. ``direct`` solves least squares on them. For the squared error that is often the whole fit.
3. Otherwise a ``TargetFit`` runs for each target, with all of them sharing passes.
"""

import math
from collections.abc import Callable

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.losses import SQUARED
from fastgd.solvers.optimum import direct, dual_ridge, row_space, survey
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.null_space import has_false_null
from fastgd.solvers.optimum.outcome import result_of
from fastgd.solvers.optimum.passes import Halt, Passes
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.problem import FitResult, Problem, Start, StopReason
from fastgd.solvers.optimum.stopping import NO_BOUND
from fastgd.solvers.optimum.target import Estimate, Evaluating, Target
from fastgd.solvers.optimum.target_fit import EarlierEpsilon, TargetFit

# It is told the objective after each pass, and given a function for the result so far.
Observer = Callable[[float, Callable[[], FitResult]], bool]
_SAME_ROWS = 1e-12  # the relative difference in gradient and value that other rows would exceed
_REUSE_PASSES = 3  # one to check the rows, and two for a fit if they are other rows


def solve(
    problem: Problem, start: Start | None = None, observe: Observer | None = None
) -> FitResult:
    """Minimise the objective. ``observe`` may return True to stop."""
    fit = _Fit(problem, start, observe)
    try:
        if not fit.reuse_moments():
            fit.begin(survey.survey(problem, fit.passes.begin))
            fit.descend()
        if has_false_null(fit.ladder):
            for target in fit.passes.targets:
                target.estimate = target.estimate._replace(gap=NO_BOUND)
    except Halt as halt:
        if halt.reason == "max_iter":
            fit.passes.measure(fit.ladder.hessian.source)
        return fit.finish(halt.reason)
    return fit.finish()


def solve_moments(problem: Problem, moments: Moments, start: Start | None = None) -> FitResult:
    """Minimise the squared error from the moments of the rows, without reading the source."""
    fit = _Fit(problem._replace(max_iter=1), start, None)
    fit.passes.begin()
    fit.begin(survey.from_moments(fit.problem, fit.passes.begin, moments))
    fit.descend()
    return fit.finish()


class _Fit:
    """The state that the targets of one fit share."""

    ladder: Ladder

    def __init__(self, problem: Problem, start: Start | None, observe: Observer | None) -> None:
        self.problem = problem
        self.start = start
        self._observe = observe
        self.passes = Passes(problem.max_iter, self._report)

    def _report(self, value: float) -> bool:
        def so_far() -> FitResult:
            return result_of(self.problem, self.ladder, self.passes, "callback")

        return self._observe is not None and self._observe(value, so_far)

    def begin(self, ladder: Ladder) -> None:
        """Take up a ladder, with each target at the earlier model or else at its mean."""
        self.ladder = ladder
        coordinates = ladder.hessian.coordinates
        if self.start is None:
            thetas = direct.best_constants(coordinates.moments, coordinates)
        else:
            model = self.start.model.moved(coordinates.moments.basis, coordinates.center)
            thetas = model.thetas * coordinates.free
        self.passes.targets = [
            Target(k, self.problem.objective, coordinates, self.problem.tol, theta)
            for k, theta in enumerate(thetas)
        ]

    def reuse_moments(self) -> bool:
        """Solve on the last fit's moments, and check with one pass that the rows are the same."""
        problem, rows = self.problem, self.problem.source.resident
        moments = self.start.moments if self.start else None
        if moments is None or rows is None:
            return False
        if not problem.objective.loss.is_quadratic:
            return False
        is_alike = (rows.n_rows, rows.weight) == (moments.n_rows, moments.weight)
        if not is_alike or problem.max_iter < _REUSE_PASSES:
            return False
        self.begin(survey.from_moments(problem, self.passes.begin, moments))
        if not self.ladder.hessian.coordinates.free[:-1].all():
            return False  # the check would not see that a constant term has begun to vary
        targets = self.passes.targets
        expected = direct.move_to_minimum(targets, self.ladder)
        if not direct.bound_gaps(targets, expected, self.ladder):
            return False
        matches = []

        def check(target: Target, expected: Point) -> Evaluating[None]:
            met = yield from target.evaluate(expected.theta, SQUARED)
            size = math.sqrt(moments.variance[moments.width + target.index])
            limits = _SAME_ROWS * size * target.coordinates.spread
            same_gradient = (np.abs(met.gradient - expected.gradient) <= limits).all()
            same_value = abs(met.value - expected.value) <= _SAME_ROWS * size**2
            matches.append(same_gradient and same_value)
            if not matches[-1]:
                target.accept(met)

        self.passes.run(self.ladder.hessian.source, list(map(check, targets, expected)))
        return all(matches)

    def descend(self) -> None:
        """Start each target as well as the first moments allow, and fit it."""
        ladder, targets = self.ladder, self.passes.targets
        is_squared = self.problem.objective.loss.is_quadratic
        residual_sizes: list[float | None] = [None] * len(targets)
        if is_squared and ladder.plan.start == "moments":
            points = direct.move_to_minimum(targets, ladder)
            if direct.bound_gaps(targets, points, ladder) or not ladder.hessian.can_read:
                return
        elif self.start is None and ladder.plan.start in ("moments", "sample"):
            points = direct.move_to_minimum(targets, ladder)
            residual_sizes = [point.derivative_size for point in points]
        elif (self.start is None or is_squared) and ladder.plan.start == "rows":
            thetas = row_space.dual_solutions(ladder.hessian, ladder.first.moments)
            for target, theta in zip(targets, thetas, strict=True):
                target.estimate = Estimate(theta)
        elif ladder.plan.start == "rounded rows":
            dual_ridge.fit(targets, ladder.hessian)
            if all(target.has_converged for target in targets):
                return

        fits = [TargetFit(target, ladder, self.passes) for target in targets]
        descents = [
            fit.least_squares() if is_squared else fit.robust(size, self._earlier_epsilon(k))
            for k, (fit, size) in enumerate(zip(fits, residual_sizes, strict=True))
        ]
        self.passes.run(ladder.hessian.source, descents)

    def _earlier_epsilon(self, target: int) -> EarlierEpsilon | None:
        if self.start is None or (epsilon := self.start.epsilons[target]) is None:
            return None
        return EarlierEpsilon(epsilon, self.start.keeps_epsilons)

    def finish(self, reason: StopReason | None = None) -> FitResult:
        """The result of a fit that has ended, by itself or for this reason."""
        self.passes.close()
        if reason is None:
            has_converged = all(target.has_converged for target in self.passes.targets)
            reason = "converged" if has_converged else "stalled"
        return result_of(self.problem, self.ladder, self.passes, reason)
