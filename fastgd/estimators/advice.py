"""What ``GDRegressor`` tells a user whose fit has not converged."""

from fastgd.solvers.optimum.problem import FitResult, Obstacle, Problem

_ADVICE: dict[Obstacle, str] = {
    "passes": "Raise max_iter.",
    "one_pass": (
        "Some columns are too nearly collinear to tell apart in one pass. Use fit, or fit_stream "
        "on chunks that can be read again, with max_iter above 1."
    ),
    "rounding": (
        "Some terms are too nearly collinear for float64. Subtract a typical value from columns "
        "that lie far from zero, replace one of two close columns by their difference, or lower "
        "degree."
    ),
    "width": (
        "The exact preconditioner for so many terms does not fit in the free memory. Without it, "
        "descent is slow if they are correlated or the loss has a kink. Use fewer terms, or an L2 "
        "penalty with a larger alpha."
    ),
    "memory": (
        "This problem needs the interior-point method, which keeps the rows in the host's memory. "
        "Pass them, or a sample of them, to fit as an array."
    ),
}


def convergence_message(problem: Problem, result: FitResult) -> str:
    """What the fit could show, and what would let it finish."""
    assert result.obstacle is not None
    shares = [gap / (value or 1.0) for gap, value in zip(result.gaps, result.values, strict=True)]
    shown = "before it could bound the objective's excess over its minimum"
    if result.is_proved and all(share < 1 for share in shares):
        shown = f"with the objective at most {max(shares):.1e} of itself above its minimum"
    return (
        f"GDRegressor stopped after {len(result.history)} passes, {shown}; tol is {problem.tol:g}. "
        f"{_ADVICE[result.obstacle]}"
    )
