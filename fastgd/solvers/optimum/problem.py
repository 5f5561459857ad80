"""What a fit is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastgd.data.moments import Moments
from fastgd.data.source import Source
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective

AMPLE_PASSES = 1000  # a fit that may take this many is meant to converge, whatever that costs
StopReason = Literal["converged", "max_iter", "stalled", "callback"]
# What kept a fit from showing that it had converged:
#   passes    it needed more of them
#   one_pass  the rows could not be read again, and their moments were too ill-conditioned
#   rounding  the strongest preconditioner was reached, and float64 has too few digits
#   width     the matrix of so many terms does not fit in memory
#   memory    the interior-point method was needed, and the rows were too many to collect
Obstacle = Literal["passes", "one_pass", "rounding", "width", "memory"]


class Problem(NamedTuple):
    """An objective on some rows, to be minimised to within ``tol`` in ``max_iter`` passes."""

    source: Source
    objective: Objective
    tol: float
    max_iter: int
    wants_moments: bool = False  # whether later fits will reuse the covariance matrix
    moments: Moments | None = None  # of all the rows, if a pass has just been made for them


class Start(NamedTuple):
    """What an earlier fit left, for this one to begin from."""

    model: Model
    epsilons: Sequence[float | None]
    moments: Moments | None = None
    keeps_epsilons: bool = False  # even if they are automatic


@dataclass(frozen=True)
class FitResult:
    """All that is known of a fit. Lists have an entry for each target."""

    model: Model
    powers: Floats  # the model's coefficients of the plain powers, intercept last
    values: list[float]  # the objective of the model
    gaps: list[float]  # how far the value may be above its minimum
    is_proved: bool  # whether the gaps are bounds, and not estimates
    epsilons: list[float | None]
    history: Floats  # the mean objective after each pass
    reason: StopReason
    obstacle: Obstacle | None
    n_rows: int
    target_sizes: Floats  # the root mean square of each target
    moments: Moments | None  # the covariance matrix of all the rows, if it was taken
    constant: Indices
    collinear: Indices | None  # None if the fit had no need to find them
