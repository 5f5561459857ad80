"""The full-batch solver: ``solve(problem, start)`` gives a ``FitResult``.

1. Take moments, by the cheapest ``strategy``. They fix the ``Coordinates`` and the ``Ladder``.
2. Solve least squares on those moments. For the squared error that is often the whole fit.
3. Otherwise run a ``TargetFit`` for each target, with all of them sharing passes.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import EPS32, Floats, Indices
from fastgd.solvers.model import Model
from fastgd.solvers.optimum import direct, row_space, stopping, strategy
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.ladder import MATRIX, Ladder
from fastgd.solvers.optimum.passes import Halt, Passes
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.problem import FitResult, Obstacle, Problem, Start, StopReason
from fastgd.solvers.optimum.refinement import refined_powers
from fastgd.solvers.optimum.target import Estimate, Evaluating, Target
from fastgd.solvers.optimum.target_fit import EarlierEpsilon, TargetFit

# It is told the objective after each pass, and given a function for the result so far.
Observer = Callable[[float, Callable[[], FitResult]], bool]
_SAME_ROWS = 1e-12  # the relative difference in gradient and value that other rows would exceed
_AMPLE_PASSES = 1000  # a fit that runs out of this many is held back by something else


def solve(
    problem: Problem, start: Start | None = None, observe: Observer | None = None
) -> FitResult:
    """Minimise the objective. ``observe`` may return True to stop."""
    fit = _Fit(problem, observe)
    try:
        if not (start and fit.recall(start)):
            fit.survey(start)
            fit.descend(start)
        fit.check_null_space()
    except Halt as halt:
        if halt.reason == "max_iter":
            fit.passes.measure(fit.ladder.hessian.source)
        return fit.finish(halt.reason)
    return fit.finish(None)


def solve_moments(problem: Problem, moments: Moments, start: Start | None = None) -> FitResult:
    """Minimise the squared error from the moments of the rows, without reading the source."""
    fit = _Fit(problem._replace(max_iter=1), None)
    fit.passes.begin()
    fit.adopt(moments, start, strategy.Strategy("moments", 0.0))
    fit.bound_directly(fit.solve_directly())
    return fit.finish(None)


def collinear_terms(moments: Moments) -> Indices:
    """The terms that a covariance matrix shows to be combinations of each other and a constant."""
    coordinates = Coordinates(moments, True, moments.weight, moments.n_rows, is_sparse=False)
    hessian = Hessian(None, coordinates, moments.weight, can_read=False)  # type: ignore[arg-type]
    return Cholesky(hessian, moments).completed.collinear


def _earlier_epsilon(start: Start | None, target: int) -> EarlierEpsilon | None:
    epsilon = None if start is None else start.epsilons[target]
    return (
        None if start is None or epsilon is None else EarlierEpsilon(epsilon, start.keeps_epsilons)
    )


class _Fit:
    """The state that the targets of one fit share."""

    ladder: Ladder

    def __init__(self, problem: Problem, observe: Observer | None) -> None:
        self.problem = problem
        self.passes = Passes(
            problem.max_iter,
            lambda value: bool(observe and observe(value, lambda: self._result("callback"))),
        )

    @property
    def targets(self) -> list[Target]:
        """Each target's part of the fit."""
        return self.passes.targets

    def survey(self, start: Start | None) -> None:
        """Take the first moments."""
        source, objective, tol, _, wants_moments = self.problem
        plan = strategy.choose(
            source, objective, tol, wants_moments and objective.loss.is_quadratic
        )
        if plan.start == "sample" and self._survey_sample(start, plan):
            return
        plan = plan._replace(start="moments") if plan.start == "sample" else plan
        self.passes.begin()
        self.adopt(source.moments(diagonal=plan.start != "moments"), start, plan)

    def _survey_sample(self, start: Start | None, plan: strategy.Strategy) -> bool:
        """Take a sample's moments. Return False if a term varies only outside the sample."""
        rows = self.problem.source.resident
        assert rows is not None
        sample = rows.spread(plan.sample_rows)
        rough = sample.rough_moments()
        moments = overall = rough or sample.moments()
        if moments.constant.any():
            self.passes.begin()
            overall = rows.moments(diagonal=True)
            if (moments.constant != overall.constant).any():
                return False
        coordinates = self._coordinates(overall, rows.weight, rows.n_rows)
        hessian = self._hessian(coordinates)
        first = replace(hessian.on_sample(sample), divisor=sample.weight)
        first = replace(first, share=sample.weight / rows.weight)
        if rough is not None:
            trial = Cholesky(replace(first, precision=EPS32), rough)
            if not trial.factor.dropped.size:
                self._begin(hessian, trial, start, plan)
                return True
            moments = sample.moments()
        self._begin(hessian, Cholesky(first, moments), start, plan)
        return True

    def _coordinates(self, moments: Moments, weight: float, n_rows: int) -> Coordinates:
        source, objective = self.problem[:2]
        is_sparse = source.row_entries < source.width
        return Coordinates(moments, objective.fit_intercept, weight, n_rows, is_sparse)

    def _hessian(self, coordinates: Coordinates) -> Hessian:
        """The Hessian of least squares on all the rows."""
        source, objective, _, max_iter, _ = self.problem
        return Hessian(
            source.in_basis(coordinates.moments.basis),
            coordinates,
            divisor=coordinates.weight,
            ridge=objective.penalty.l2,
            before_pass=self.passes.begin,
            can_read=source.repeatable and max_iter > 1,
        )

    def adopt(self, moments: Moments, start: Start | None, plan: strategy.Strategy) -> None:
        """Begin from these moments of all the rows."""
        if not moments.weight:
            raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
        hessian = self._hessian(self._coordinates(moments, moments.weight, moments.n_rows))
        kind = Cholesky if plan.start == "moments" else Diagonal
        self._begin(hessian, kind(hessian, moments), start, plan)

    def _begin(
        self, hessian: Hessian, first: Preconditioner, start: Start | None, plan: strategy.Strategy
    ) -> None:
        """Set up the ladder, and the targets at the earlier model or at their means."""
        objective, coordinates = self.problem.objective, hessian.coordinates
        moments = coordinates.moments
        if start is None:
            thetas = np.zeros((len(moments.origin) - moments.width, moments.width + 1))
            thetas[:, -1] = moments.mean[moments.width :] * objective.fit_intercept
        else:
            thetas = start.model.moved(moments.basis, coordinates.center).thetas * coordinates.free
        self.ladder = Ladder(hessian, first, objective.penalty, plan)
        self.passes.targets = [
            Target(k, objective, coordinates, self.problem.tol, theta)
            for k, theta in enumerate(thetas)
        ]

    def recall(self, start: Start) -> bool:
        """Solve on the last fit's moments, and check with one pass that the rows are the same."""
        source, objective, _, max_iter, _ = self.problem
        rows, moments = source.resident, start.moments
        if moments is None or rows is None or not objective.loss.is_quadratic or max_iter == 1:
            return False
        if (rows.n_rows, rows.weight) != (moments.n_rows, moments.weight):
            return False
        self.adopt(moments, start, strategy.Strategy("moments", 0.0))
        expected = self.solve_directly()
        if not self.bound_directly(expected):
            return False
        matches = []

        def check(target: Target, expected: Point) -> Evaluating[None]:
            met = yield from target.evaluate(expected.theta, SQUARED)
            size = math.sqrt(moments.variance[moments.width + target.index])
            limits = _SAME_ROWS * size * target.coordinates.spread
            same_gradient = (np.abs(met.gradient - expected.gradient) <= limits).all()
            matches.append(
                same_gradient and abs(met.value - expected.value) <= _SAME_ROWS * size**2
            )
            if not matches[-1]:
                target.accept(met)

        self.passes.run(self.ladder.hessian.source, list(map(check, self.targets, expected)))
        return all(matches)

    def solve_directly(self) -> list[Point]:
        """Move to the least-squares solution on the first rung's matrix."""
        objective, hessian = self.problem.objective, self.ladder.hessian
        first = self.ladder.first
        assert isinstance(first, Cholesky)
        if objective.penalty.is_smooth and first.factor.dropped.size and hessian.can_read:
            self._move_to(direct.minimize_moments(self.targets, first))  # in case passes run out
        matrix = first.completed if objective.penalty.is_smooth else first
        points = direct.minimize_moments(self.targets, matrix)
        self._move_to(points)
        return points

    def bound_directly(self, points: list[Point]) -> bool:
        """Bound the gaps of ``solve_directly``. Return whether the rows need no further look."""
        hessian, matrix, penalty = (
            self.ladder.hessian,
            self.ladder.first,
            self.problem.objective.penalty,
        )
        matrix = self.ladder.factored or matrix
        is_finished = True
        for target, point in zip(self.targets, points, strict=True):
            if not hessian.can_read:
                target.tolerance.least_rounding = math.sqrt(point.value_error)
            elif point.is_in_doubt:
                is_finished = False
                continue
            allowed = target.allowed_at(point)
            gap = stopping.decrement_bound(point, point.value, penalty, matrix)[0]
            if gap.size > allowed:
                gap = min(gap, stopping.bound_without_matrix(point, penalty, hessian.coordinates))
            target.accept(point, gap)
            is_finished &= gap.size <= allowed
        return is_finished

    def _move_to(self, points: list[Point]) -> None:
        is_known = self.problem.objective.loss.is_quadratic and self.ladder.plan.start == "moments"
        for target, point in zip(self.targets, points, strict=True):
            value = point.value if is_known else math.nan
            target.estimate = Estimate(point.theta, value)

    def descend(self, start: Start | None) -> None:
        """Start each target as well as the first moments allow, and fit it."""
        ladder, loss = self.ladder, self.problem.objective.loss
        residual_sizes: list[float | None] = [None] * len(self.targets)
        is_exact = loss.is_quadratic and ladder.plan.start == "moments"
        if ladder.plan.start == "rows" and (start is None or loss.is_quadratic):
            thetas = row_space.dual_solutions(ladder.hessian, ladder.first.moments)
            for target, theta in zip(self.targets, thetas, strict=True):
                target.estimate = Estimate(theta)
        elif isinstance(ladder.first, Cholesky) and (start is None or is_exact):
            points = self.solve_directly()
            if is_exact and (self.bound_directly(points) or not ladder.hessian.can_read):
                return
            residual_sizes = [point.derivative_size for point in points]

        fits = [TargetFit(target, ladder, self.passes) for target in self.targets]
        if loss.is_quadratic:
            descents = [fit.least_squares() for fit in fits]
        else:
            descents = [
                fit.robust(size, _earlier_epsilon(start, k))
                for k, (fit, size) in enumerate(zip(fits, residual_sizes, strict=True))
            ]
        self.passes.run(ladder.hessian.source, descents)

    def check_null_space(self) -> None:
        """Withdraw a proof that took plain powers as dependent, if standardised ones are not.

        Powers of a column far from zero can differ by less than their own rounding.
        """
        hessian = self.ladder.hessian
        moments, matrix = hessian.coordinates.moments, self.ladder.factored
        if moments.basis is None or moments.basis.movable or not hessian.can_read:
            return
        if matrix is None or not len(matrix.null):
            return
        basis = moments.standardizing(replace(moments.basis, movable=True))
        source = hessian.source.in_basis(basis)
        self.passes.begin()
        standardized = source.moments()
        coordinates = replace(hessian.coordinates, moments=standardized, fit_intercept=True)
        other = replace(hessian, source=source, coordinates=coordinates, ridge=0.0)
        nullity = len(MATRIX.construct(other, standardized).null) + np.count_nonzero(
            ~coordinates.free
        )
        if len(matrix.null) > nullity:
            for target in self.targets:
                target.estimate = Estimate(target.estimate.theta, target.estimate.value)

    def finish(self, reason: StopReason | None) -> FitResult:
        """The result of a fit that has ended, by itself or for this reason."""
        self.passes.close()
        if reason is None:
            has_converged = all(target.has_converged for target in self.targets)
            reason = "converged" if has_converged else "stalled"
        return self._result(reason)

    def _obstacle(self, reason: StopReason) -> Obstacle | None:
        ladder, (_, objective, _, max_iter, _) = self.ladder, self.problem
        if reason in ("converged", "callback"):
            return None
        if reason == "stalled" and not ladder.hessian.can_read:
            return "one_pass"
        if reason == "max_iter" and max_iter < _AMPLE_PASSES:
            return "passes"
        if not ladder.has_matrix:
            return "width"
        is_linear_algebra = objective.loss.is_quadratic and objective.penalty.is_smooth
        return "rounding" if is_linear_algebra or ladder.has_interior_point else "memory"

    def _powers(self, model: Model, reason: StopReason) -> Floats:
        """The model's plain coefficients, as exact as they can be made."""
        objective, hessian, matrix = (
            self.problem.objective,
            self.ladder.hessian,
            self.ladder.factored,
        )
        is_linear = objective.loss.is_quadratic and objective.penalty.is_smooth
        is_exact = is_linear and reason == "converged" and hessian.can_read
        if is_exact and matrix and matrix.hessian is hessian and isinstance(hessian.source, Table):
            return refined_powers(hessian.source, model, matrix)
        return model.powers()

    def _result(self, reason: StopReason) -> FitResult:
        ladder, objective = self.ladder, self.problem.objective
        coordinates = ladder.hessian.coordinates
        thetas, values, gaps, _ = zip(*(target.estimate for target in self.targets), strict=True)
        model = Model(coordinates.moments.basis, coordinates.center, np.array(thetas))
        matrix = None if objective.penalty else ladder.factored
        return FitResult(
            model=model,
            powers=self._powers(model, reason),
            values=list(values),
            gaps=[gap.size for gap in gaps],
            is_proved=all(gap.is_proved for gap in gaps),
            epsilons=[None if math.isnan(t.epsilon) else t.epsilon for t in self.targets],
            history=self.passes.history,
            reason=reason,
            obstacle=self._obstacle(reason),
            n_rows=coordinates.n_rows,
            target_sizes=coordinates.moments.target_magnitudes,
            moments=ladder.moments,
            constant=coordinates.moments.constant.nonzero()[0],
            collinear=None if matrix is None else matrix.collinear,
        )
