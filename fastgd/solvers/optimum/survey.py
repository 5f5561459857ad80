"""The first moments of a fit, from which come its coordinates and its ladder of preconditioners."""

from collections.abc import Callable
from dataclasses import replace

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import EPS32
from fastgd.solvers.optimum import strategy
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.preconditioners.cholesky import Cholesky
from fastgd.solvers.optimum.preconditioners.diagonal import Diagonal
from fastgd.solvers.optimum.preconditioners.elimination import factorize
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.problem import Problem
from fastgd.solvers.optimum.strategy import Strategy

_FROM_MOMENTS = Strategy("moments", moment_passes=0.0)
_SAMPLE_PASSES = 3  # the fewest that a fit from a sample can need


def survey(problem: Problem, before_pass: Callable[[], None]) -> Ladder:
    """Take the moments that the cheapest strategy starts from."""
    objective = problem.objective
    will_reuse = problem.wants_moments and objective.loss.is_quadratic
    needs_all_rows = will_reuse or problem.max_iter < _SAMPLE_PASSES
    plan = strategy.choose(problem.source, objective, problem.tol, problem.max_iter, needs_all_rows)
    if plan.start == "sample":
        if (ladder := _from_sample(problem, before_pass, plan)) is not None:
            return ladder
        plan = plan._replace(start="moments")
    before_pass()
    is_diagonal = plan.start != "moments" and not problem.source.has_factors
    moments = problem.moments or problem.source.moments(diagonal=is_diagonal)
    if plan.start == "moments" and not moments.has_products:
        plan = plan._replace(start="diagonal")
    if plan.start == "diagonal" and problem.source.resident is None:
        plan = strategy.with_rows_counted(plan, problem.source, moments.n_rows)
    return from_moments(problem, before_pass, moments, plan)


def from_moments(
    problem: Problem,
    before_pass: Callable[[], None],
    moments: Moments,
    plan: Strategy = _FROM_MOMENTS,
) -> Ladder:
    """Begin from these moments of all the rows."""
    if not moments.weight:
        raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
    hessian = _hessian(problem, before_pass, moments, moments.weight, moments.n_rows)
    penalty = problem.objective.penalty
    if plan.start != "moments":
        return Ladder(hessian, Diagonal(hessian, moments), penalty, plan)
    first = factorize(hessian, moments) if penalty.is_smooth else Cholesky(hessian, moments)
    return Ladder(hessian, first, penalty, plan)


def _from_sample(
    problem: Problem, before_pass: Callable[[], None], plan: Strategy
) -> Ladder | None:
    """Begin from a sample's moments; or give None, if some term varies only outside the sample."""
    rows = problem.source.resident
    assert rows is not None
    sample = rows.spread(plan.sample_rows)
    rough = sample.rough_moments()
    moments = overall = rough or sample.moments()
    if moments.constant.any():
        before_pass()
        overall = rows.moments(diagonal=True)
        if (moments.constant != overall.constant).any():
            return None
    hessian = _hessian(problem, before_pass, overall, rows.weight, rows.n_rows)
    share = sample.weight / rows.weight
    sampled = replace(hessian.on_sample(sample), divisor=sample.weight, share=share)
    first = Cholesky(sampled if rough is None else replace(sampled, precision=EPS32), moments)
    if rough is not None and first.factor.dropped.size:  # float32 cannot tell the terms apart
        first = Cholesky(sampled, sample.moments())
    return Ladder(hessian, first, problem.objective.penalty, plan)


def _hessian(
    problem: Problem, before_pass: Callable[[], None], moments: Moments, weight: float, n_rows: int
) -> Hessian:
    """The Hessian of least squares on all the rows, in the coordinates that these moments give."""
    source, objective = problem.source, problem.objective
    rows = source.resident
    is_sparse = source.row_entries < source.width if rows is None else bool(rows.sparse_pattern())
    is_sparse |= source.has_factors
    return Hessian(
        source.in_basis(moments.basis),
        Coordinates(moments, objective.fit_intercept, weight, n_rows, is_sparse),
        divisor=weight,
        ridge=objective.penalty.l2,
        before_pass=before_pass,
        can_read=source.repeatable and problem.max_iter > 1,
        n_jobs=source.n_jobs,
    )
