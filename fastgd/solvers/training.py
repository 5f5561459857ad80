"""Epochs of a ``Learner`` over a source: when to stop, and whether the result can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fastgd.data.blocks import Blocks
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.data.table import Table
from fastgd.kernels.losses import Loss
from fastgd.kernels.simd import Floats
from fastgd.solvers import strategy
from fastgd.solvers.epochs import BLOW_UP, DescentResult, DivergenceError
from fastgd.solvers.learner import Learner, Settings
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum import Solver, Start

PROMISE = 0.01  # a default fit ends within this share of the optimal objective, or says so
_AIM = 0.5 * PROMISE  # the optimum itself is known only roughly


@dataclass(frozen=True)
class Stopping:
    """When to stop. A ``tol`` of "auto" stops near the optimum, and None only at ``max_iter``."""

    max_iter: int
    tol: float | str | None
    patience: int
    early: bool = False  # on the validation loss


def mean_losses(source: Table | Blocks, weight: float, model: Model, losses: list[Loss]) -> Floats:
    """Each target's weighted mean loss, in one pass."""
    means = source.in_basis(model.basis).gradient(model.center, model.thetas, losses) / weight
    rows = zip(model.thetas, losses, means, strict=True)
    return np.array([Objective().from_sums(*row).value for row in rows])


@dataclass
class Training:
    """One call of ``fit``, ``fit_stream`` or ``partial_fit``."""

    learner: Learner
    settings: Settings
    stopping: Stopping
    source: Table | Blocks  # expanded, if there are terms
    basis: Basis | None  # the kind that each chunk is expanded in
    validation: Table | None = None
    started: Model | None = None  # the user's starting point, if it was not zero
    history: list[float] = field(default_factory=list)
    validation_history: list[float] = field(default_factory=list)
    excesses: list[float] = field(default_factory=list)
    reason: str = "max_iter"
    weight: float = 0.0
    n_rows: int = 0
    moments: Moments | None = None  # of all the rows; the whole matrix if that helps to judge
    _constant_loss: float = 0.0
    _annealed: int = 0
    _longest: float = 0.0
    _scales: Floats | float = 0.0
    _floors: Floats | None = None
    _judged: list[Loss] = field(default_factory=list)

    @property
    def judging(self) -> bool:
        """Whether the run is measured against the optimum."""
        return self.stopping.tol == "auto" and not self.stopping.early

    def run(self, observe: Callable[["Training"], bool]) -> None:
        """Train. ``observe`` is called after each epoch, and may return True to stop."""
        stopping, best, idle_epochs, kept = self.stopping, np.inf, 0, None
        while len(self.history) < stopping.max_iter and self.reason == "max_iter":
            self._epoch()
            score = self.validation_history[-1] if stopping.early else self.history[-1]
            if stopping.early and score < best:
                kept = self.learner.copy()
            idle_epochs = idle_epochs + 1 if score > best - self._least_gain(best) else 0
            best = min(best, score)
            if self.judging:
                self._judge()
            if idle_epochs >= stopping.patience and self.reason == "max_iter":
                if self.settings.schedule == "adaptive" and self._can_slow_down():
                    self.learner.slowdown, idle_epochs = self.learner.slowdown / 5, 0
                elif not self.judging:
                    self.reason = "early_stopping" if stopping.early else "no_improvement"
            if observe(self) and self.reason == "max_iter":
                self.reason = "callback"
        self.learner = kept or self.learner
        if (
            self.reason in ("max_iter", "stalled")
            and self.excesses
            and self.excesses[-1] <= 0.9 * PROMISE
        ):
            self.reason = "converged"

    def _can_slow_down(self) -> bool:
        return (self.settings.eta0 or 1.0) * self.learner.slowdown > 1e-6

    def _least_gain(self, best: float) -> float:
        tol = self.stopping.tol
        if tol is None or best == np.inf:
            return -np.inf
        if self.stopping.early:  # for the squared error this is a gain in R squared
            return (1e-4 if isinstance(tol, str) else tol) * self._constant_loss
        return 1e-3 * best if isinstance(tol, str) else tol

    def _epoch(self) -> None:
        learner, settings, first = self.learner, self.settings, not self.history
        met = np.zeros(len(learner.states))
        for table in self.source.tables():
            if first:
                self.weight, self.n_rows = self.weight + table.weight, self.n_rows + table.n_rows
                self._survey(table.expanded(self.basis) if table is not self.source else table)
            if table.weight:
                losses = learner.learn(table, settings)
                self._watch(table.in_basis(learner.basis), losses / table.weight)
                met += losses
        if not self.weight:
            raise ValueError("There is nothing to fit: no rows, or sample_weight is zero for all.")
        model = learner.model(settings)
        penalties = [settings.objective.penalty(theta[:-1]) for theta in model.thetas]
        self.history.append(float(np.mean(met / self.weight + penalties)))
        if (held := self.validation) is not None:
            losses_now = learner.losses(settings)
            self.validation_history.append(
                float(mean_losses(held, held.weight, model, losses_now).mean())
            )
            if first:
                flat = np.zeros_like(model.thetas)
                flat[:, -1] = held.y[held.rows if held.rows.size else slice(None)].mean(axis=0)
                constant = mean_losses(held, held.weight, model._replace(thetas=flat), losses_now)
                self._constant_loss = float(constant.mean())

    def _survey(self, table: Table) -> None:
        """Meet a chunk for the first time."""
        learner, settings = self.learner, self.settings
        if not (settings.guarded or self.judging):
            learner.basis = table.features.basis
            return
        whole = (
            self.judging
            and strategy.choose(self.source, settings.objective, 1e-3).start == "moments"
        )
        moments = table.moments(diagonal=not whole)
        self.moments = moments if self.moments is None else self.moments + moments
        if not settings.guarded:
            learner.basis = table.features.basis
        elif table.weight:
            learner.observe(table, moments, settings)

    def _watch(self, table: Table, met: Floats) -> None:
        """Raise if the plain rule is diverging. A sample raises suspicion, and a pass confirms it."""
        learner, settings = self.learner, self.settings
        if settings.guarded and np.isfinite(met).all():
            return
        model, losses = learner.model(settings), learner.losses(settings)
        zero = model._replace(thetas=np.zeros_like(model.thetas))
        for rows in (table.spread(256), table):
            learner.idle = max(learner.idle, mean_losses(rows, rows.weight, zero, losses).max())
            if self.started is not None:
                learner.idle = max(
                    learner.idle, mean_losses(rows, rows.weight, self.started, losses).max()
                )
            worst = np.maximum(met, mean_losses(rows, rows.weight, model, losses)).max()
            if worst <= BLOW_UP * learner.idle:
                return
        table.check_values()
        safe = 1.0 / (1.0 + table.longest_row(np.zeros(table.width), np.ones(table.width)))
        safe *= (1 - settings.momentum) / (2 * table.weights.max() if table.weights.size else 2)
        costs, theta = np.append(self.history, met.mean()), np.roll(model.powers()[0], 1)
        raise DivergenceError(
            f"The descent diverged in epoch {len(costs)}: the step is too large for this data. "
            f'eta0={safe:.3g} with learning_rate="invscaling" works, and so does standardize=True.',
            DescentResult(theta, costs, len(costs), False, learner.rules(settings)[0].eta),
        )

    def _optimum(self, model: Model, losses: list[Loss]) -> Floats:
        """A lower estimate of each target's least objective, from the full-batch solver."""
        objective, source = self.settings.objective, self.source.in_basis(model.basis)
        epsilons = [objective.epsilon_for(scale) for scale in self.learner.scales.tolist()]
        solver = Solver(source, objective, 0.1 * _AIM, 300)
        assert self.moments is not None
        moments = self.moments.in_basis(model.basis)
        if objective.quadratic and moments.covariance.ndim == 2:
            solver.solve_from(moments, None)
            if solver.reason != "converged" and source.repeatable:
                solver = Solver(source, objective, 0.1 * _AIM, 300)
                solver.solve()
        elif source.repeatable:
            solver.solve(Start(model, epsilons, fixed=True) if not objective.quadratic else None)
        if not solver.tracks:
            return np.zeros(len(losses))
        return np.nan_to_num([max(0.0, track.value - track.gap) for track in solver.tracks])

    def _anneal(self) -> bool:
        """Quarter an automatic step when progress has stopped, for as long as that helps.

        A step that is cut short to stay stable gives its row less than its due weight. Where a few
        rows lie very far out, the fit then settles beside the optimum until no step needs cutting.
        """
        learner, since = self.learner, self.excesses[self._annealed :]
        if self.settings.eta0 is not None or not self.settings.guarded or len(since) < 4:
            return False
        if since[-1] < 0.8 * since[len(since) // 2 - 1]:
            return False
        helped = not self._annealed or since[-1] < 0.9 * self.excesses[self._annealed - 1]
        if helped:
            tables = (table.in_basis(learner.basis) for table in self.source.tables())
            self._longest = self._longest or max(t.longest_row(*learner.scaling) for t in tables)
            if learner.reach(self.settings) * self._longest < 0.25:
                return False
        learner.slow_down(4.0 if helped else 0.25)
        self._annealed = len(self.excesses) if helped else self.stopping.max_iter
        return True

    def _judge(self) -> None:
        """Stop near the optimum, or when even a steady rate of progress would not get there."""
        learner, objective = self.learner, self.settings.objective
        model, losses = learner.model(self.settings), learner.losses(self.settings)
        assert self.moments is not None
        moments, d = self.moments.in_basis(model.basis), learner.width
        scales = learner.scales * (objective.uses_epsilon and objective.epsilon is None)
        if scales.any() and len(self.history) < self.stopping.max_iter:
            # While epsilon is still moving, so is the problem, and there is nothing to judge yet.
            before, self._scales = self._scales, scales
            if np.any(np.abs(scales - before) > 0.1 * scales):
                return
        if self._floors is None or losses != self._judged:
            self._floors, self._judged = self._optimum(model, losses), losses
        if objective.quadratic and moments.covariance.ndim == 2:
            thetas = enumerate(model.thetas)
            values = np.array(
                [objective.from_moments(t, moments, model.center, k).value for k, t in thetas]
            )
        elif self.source.repeatable:
            values = mean_losses(self.source, self.weight, model, losses)
            values += [objective.penalty(theta[:-1]) for theta in model.thetas]
        else:
            values = np.full(len(losses), np.inf)
        # A perfect fit leaves nothing to be within 1% of; residuals of a millionth of y count as one.
        tiny = 1e-6 * np.sqrt(moments.variance[d:] + 1e-12 * moments.mean[d:] ** 2)
        slack = np.array(
            [
                r * min(r * loss.slope, loss.high - loss.low)
                for r, loss in zip(tiny, losses, strict=True)
            ]
        )
        self.excesses.append(
            float(np.max((values - self._floors) / (self._floors + slack / _AIM + 1e-300)))
        )
        done, excess = len(self.excesses), self.excesses[-1]
        if excess <= _AIM:
            self.reason = "converged"
        elif self._anneal():
            return
        elif done >= 16 and self.n_rows * self.source.row_entries > 2**16:
            before, now = min(self.excesses[: done // 2]), min(self.excesses)
            if now * (now / before) ** ((self.stopping.max_iter - done) / (done / 2)) > PROMISE:
                self.reason = "stalled"
