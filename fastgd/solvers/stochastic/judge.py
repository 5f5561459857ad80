"""How far a stochastic fit is above its optimum, which the full-batch solver finds roughly."""

from dataclasses import dataclass, field

import numpy as np

from fastgd.data.chunked.blocks import Blocks
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.kernels.losses import Loss
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum.solver import Solver, Start

PROMISE = 0.01  # a default fit ends within this share of the optimal objective, or says so
AIM = 0.5 * PROMISE  # the optimum itself is known only roughly


def mean_losses(source: Table | Blocks, weight: float, model: Model, losses: list[Loss]) -> Floats:
    """Each target's weighted mean loss, in one pass."""
    means = (
        source.in_basis(model.basis).gradient(model.center, model.thetas, losses, False) / weight
    )
    rows = zip(model.thetas, losses, means, strict=True)
    return np.array([Objective().from_sums(*row).value for row in rows])


@dataclass
class Judge:
    """``moments`` are those of all the rows. For the squared error, a whole matrix saves passes."""

    source: Table | Blocks
    objective: Objective
    moments: Moments
    value: float = np.nan  # the mean objective of the last model that was judged
    _floors: dict[tuple[float, ...], Floats] = field(default_factory=dict)

    @property
    def _from_moments(self) -> bool:
        return self.objective.quadratic and self.moments.covariance.ndim == 2

    def excess(self, model: Model, epsilons: list[float]) -> float:
        """The worst target's relative excess. It is infinite if the rows cannot be read again."""
        objective, moments = self.objective, self.moments.in_basis(model.basis)
        losses = [objective.loss_with(epsilon) for epsilon in epsilons]
        if self._from_moments:
            values = [
                at.value for at in objective.from_moments(model.thetas, moments, model.center)
            ]
        elif self.source.repeatable:
            means = mean_losses(self.source, moments.weight, model, losses)
            values = (means + [objective.penalty(theta[:-1]) for theta in model.thetas]).tolist()
        else:
            return np.inf
        problem = tuple(epsilons) if objective.uses_epsilon else ()
        if problem not in self._floors:
            self._floors[problem] = self._optimum(model, moments, epsilons)
        floors, self.value = self._floors[problem], float(np.mean(values))
        # A perfect fit leaves nothing to be within 1% of, so a millionth of y counts as perfect.
        tiny = 1e-6 * np.sqrt(moments.variance + 1e-12 * moments.mean**2)[moments.width :]
        slack = np.array([loss.at_most(r) for r, loss in zip(tiny, losses, strict=True)])
        return float(np.max((values - floors) / (floors + slack / AIM + 1e-300)))

    def _optimum(self, model: Model, moments: Moments, epsilons: list[float]) -> Floats:
        """A lower estimate of each target's least objective."""
        source = self.source.in_basis(model.basis)
        solver = Solver(source, self.objective, 0.1 * AIM, 300)
        if self._from_moments:
            solver.solve_from(moments, None)
        if not self._from_moments or (solver.reason != "converged" and source.repeatable):
            solver = Solver(source, self.objective, 0.1 * AIM, 300)
            solver.solve(None if self.objective.quadratic else Start(model, epsilons, fixed=True))
        return np.array([max(0.0, track.value - track.shortfall) for track in solver.tracks])
