"""From the state of a fit to its ``FitResult``."""

import math

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.passes import Passes
from fastgd.solvers.optimum.problem import AMPLE_PASSES, FitResult, Obstacle, Problem, StopReason
from fastgd.solvers.optimum.refinement import refined_powers


def result_of(problem: Problem, ladder: Ladder, passes: Passes, reason: StopReason) -> FitResult:
    """The fit as it stands. This takes no pass."""
    coordinates = ladder.hessian.coordinates
    estimates = [target.estimate for target in passes.targets]
    thetas = np.array([estimate.theta for estimate in estimates])
    model = Model(coordinates.moments.basis, coordinates.center, thetas)
    inverse = None if problem.objective.penalty else ladder.exact_inverse
    return FitResult(
        model=model,
        powers=_powers(problem, ladder, model) if reason == "converged" else model.powers(),
        values=[estimate.value for estimate in estimates],
        gaps=[estimate.gap.size for estimate in estimates],
        is_proved=all(estimate.gap.is_proved for estimate in estimates),
        epsilons=[None if math.isnan(t.epsilon) else t.epsilon for t in passes.targets],
        history=passes.history,
        reason=reason,
        obstacle=_obstacle(problem, ladder, reason),
        n_rows=coordinates.n_rows,
        target_sizes=coordinates.moments.target_magnitudes,
        moments=ladder.covariance,
        constant=coordinates.moments.constant.nonzero()[0],
        collinear=None if inverse is None else inverse.collinear,
    )


def _powers(problem: Problem, ladder: Ladder, model: Model) -> Floats:
    """A converged model's plain coefficients, as exact as they can be made."""
    hessian, inverse = ladder.hessian, ladder.exact_inverse
    table = hessian.source.in_memory
    if not (problem.objective.is_quadratic and hessian.can_read):
        return model.powers()
    if inverse is None or inverse.hessian is not hessian or table is None:
        return model.powers()
    if table.features.staged.gaps is not None or table.has_factors:  # which that kernel cannot read
        return model.powers()
    return refined_powers(table, model, inverse)


def _obstacle(problem: Problem, ladder: Ladder, reason: StopReason) -> Obstacle | None:
    if reason in ("converged", "callback"):
        return None
    if reason == "stalled" and not ladder.hessian.can_read:
        return "one_pass"
    if problem.max_iter < AMPLE_PASSES and (reason == "max_iter" or not ladder.has_matrix):
        return "passes"
    if problem.tol > 0 and not (ladder.has_matrix or ladder.has_term_matrix):
        return "width"
    return "rounding" if problem.objective.is_quadratic or ladder.has_interior_point else "memory"
