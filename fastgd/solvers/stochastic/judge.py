"""How far a stochastic fit is above its optimum, which the full-batch solver finds roughly."""

from dataclasses import dataclass, field

import numpy as np

from fastgd.data.chunked.blocks import Blocks
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective, mean_losses, mean_squared_losses
from fastgd.solvers.optimum.problem import FitResult, Problem, Start
from fastgd.solvers.optimum.solver import solve, solve_moments

PROMISE = 0.01  # a default fit ends within this share of the optimal objective, or says so
AIM = 0.5 * PROMISE  # the optimum itself is known only roughly
_MAX_PASSES = 300  # spent on it


@dataclass
class Judge:
    """``moments`` are those of all the rows. For the squared error, a whole matrix saves passes."""

    source: Table | Blocks
    objective: Objective
    moments: Moments
    value: float = np.nan  # the mean objective of the last model that was judged
    _optima: dict[tuple[float, ...], FitResult] = field(default_factory=dict)

    @property
    def _from_moments(self) -> bool:
        return self.objective.loss.is_quadratic and self.moments.has_products

    def excess(self, model: Model, epsilons: list[float]) -> float:
        """The worst target's relative excess. It is infinite if the rows cannot be read again."""
        objective, moments = self.objective, self.moments.in_basis(model.basis)
        losses = [objective.loss.shape(epsilon) for epsilon in epsilons]
        if self._from_moments:
            means = mean_squared_losses(moments, model)
        elif self.source.repeatable:
            means = mean_losses(self.source, moments.weight, model, losses)
        else:
            return np.inf
        values = means + [objective.penalty.value(theta[:-1]) for theta in model.thetas]
        self.value = float(np.mean(values))
        floors = _lower_bounds(self.optimum(model, epsilons))
        # A perfect fit leaves nothing to be within 1% of, so a millionth of y counts as perfect.
        tiny = 1e-6 * np.sqrt(moments.variance + 1e-12 * moments.mean**2)[moments.width :]
        slack = np.array([loss.upper_bound(r) for r, loss in zip(tiny, losses, strict=True)])
        return float(np.max((values - floors) / (floors + slack / AIM + 1e-300)))

    def optimum(self, model: Model, epsilons: list[float]) -> FitResult:
        """The full-batch fit under these epsilons, which is made once."""
        key = tuple(epsilons) if self.objective.loss.uses_epsilon else ()
        if key not in self._optima:
            self._optima[key] = self._solve(model, epsilons)
        return self._optima[key]

    def _solve(self, model: Model, epsilons: list[float]) -> FitResult:
        source, moments = self.source.in_basis(model.basis), self.moments.in_basis(model.basis)
        problem = Problem(source, self.objective, 0.1 * AIM, max_iter=_MAX_PASSES)
        result = solve_moments(problem, moments) if self._from_moments else None
        if result is None or (result.reason != "converged" and source.repeatable):
            start = Start(model, epsilons, keeps_epsilons=True)
            result = solve(problem, None if self.objective.loss.is_quadratic else start)
        return result


def _lower_bounds(optimum: FitResult) -> Floats:
    """Each target's least objective, or 0 where the full-batch fit cannot vouch for it."""
    if not (optimum.is_proved or optimum.reason == "converged"):
        return np.zeros(len(optimum.values))
    return np.fmax(0.0, np.subtract(optimum.values, optimum.gaps))
