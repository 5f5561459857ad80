"""Epochs of a ``Learner`` over a source, and when to stop them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fastgd.data.chunked.blocks import Blocks
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.divergence import BLOW_UP, misses_a_column
from fastgd.solvers.model import Model
from fastgd.solvers.objective import mean_losses
from fastgd.solvers.optimum import strategy
from fastgd.solvers.results import DescentResult, DivergenceError
from fastgd.solvers.stochastic.judge import AIM, PROMISE, Judge
from fastgd.solvers.stochastic.learner import Learner
from fastgd.solvers.stochastic.settings import Settings


@dataclass(frozen=True)
class Stopping:
    """When to stop. A ``tol`` of "auto" stops near the optimum, and None only at ``max_iter``."""

    max_iter: int
    tol: float | str | None
    patience: int
    early: bool = False  # on the validation loss

    @property
    def near_optimum(self) -> bool:
        """Whether the run is measured against the optimum."""
        return self.tol == "auto" and not self.early


@dataclass
class Training:
    """One call of ``fit``, ``fit_stream`` or ``partial_fit``."""

    learner: Learner
    settings: Settings
    stopping: Stopping
    source: Table | Blocks  # expanded, if there are terms
    basis: Basis | None  # the kind that each chunk is expanded in
    validation: Table | None = None

    history: list[float] = field(default_factory=list)
    validation_history: list[float] = field(default_factory=list)
    excesses: list[float] = field(default_factory=list)
    reason: str = "max_iter"
    weight: float = 0.0
    n_rows: int = 0
    moments: Moments | None = None  # of all the rows; the whole matrix if that helps the judge
    judge: Judge | None = None

    _started: Model | None = None
    _judged_scales: Floats | float = 0.0
    _annealed: int = 0  # the judged epochs before the step was last changed
    _longest_row: float = 0.0

    def run(self, observe: Callable[["Training"], bool]) -> None:
        """Train. ``observe`` is called after each epoch, and may return True to stop."""
        stopping, settings, best, idle_epochs, kept = self.stopping, self.settings, np.inf, 0, None
        self._started = None if settings.guarded else self.learner.model(settings)
        while len(self.history) < stopping.max_iter and self.reason == "max_iter":
            self._epoch()
            score = self.validation_history[-1] if stopping.early else self.history[-1]
            if kept is not None and settings.objective.loss.follows_residuals:
                best = self._validate(kept.model(settings))  # under today's epsilon
            if stopping.early and score < best:
                kept = self.learner.copy()
            idle_epochs = idle_epochs + 1 if score > best - self._least_gain(best) else 0
            best = min(best, score)
            if stopping.near_optimum:
                self._measure()
            if idle_epochs >= stopping.patience and self.reason == "max_iter":
                step = (settings.eta0 or 1.0) * self.learner.slowdown
                if settings.schedule == "adaptive" and step > 1e-6:
                    self.learner.slowdown, idle_epochs = self.learner.slowdown / 5, 0
                elif not stopping.near_optimum:
                    self.reason = "early_stopping" if stopping.early else "no_improvement"
            if observe(self) and self.reason == "max_iter":
                self.reason = "callback"
        self.learner = kept or self.learner
        if settings.schedule == "adaptive":  # or later rows would meet a step of nothing
            self.learner.slowdown = 1.0
        if self.reason != "callback" and self.excesses and self.excesses[-1] <= 0.9 * PROMISE:
            self.reason = "converged"

    def _least_gain(self, best: float) -> float:
        tol, held = self.stopping.tol, self.validation
        if tol is None or best == np.inf:
            return -np.inf
        if held is None or not self.stopping.early:
            return 1e-3 * best if isinstance(tol, str) else tol
        # A share of the loss of a constant: for the squared error, a gain in R squared.
        model, targets = self.learner.model(self.settings), held.target_moments()
        model.thetas[:, :-1], model.thetas[:, -1] = 0.0, targets.mean[targets.width :]
        return (1e-4 if isinstance(tol, str) else tol) * self._validate(model)

    def _validate(self, model: Model) -> float:
        assert self.validation is not None
        losses = self.learner.losses(self.settings)
        return float(mean_losses(self.validation, self.validation.weight, model, losses).mean())

    def _epoch(self) -> None:
        learner, settings, first = self.learner, self.settings, not self.history
        met = np.zeros(len(learner.states))

        def learn(table: Table) -> None:
            if first:
                table = table if table is self.source else table.expanded(self.basis)
                self._survey(table)
            if table.weight:
                table = table.in_basis(learner.basis)  # once, since sparse terms are stored
                losses = learner.learn(table, settings)
                self._watch(table, losses / table.weight)
                met[:] += losses

        self.source.for_each(learn)
        if not self.weight:
            raise ValueError("There is nothing to fit: no rows, or sample_weight is zero for all.")
        model = learner.model(settings)
        penalties = [settings.objective.penalty.value(theta[:-1]) for theta in model.thetas]
        self.history.append(float(np.mean(met / self.weight + penalties)))
        if self.validation is not None:
            self.validation_history.append(self._validate(model))

    def _survey(self, table: Table) -> None:
        """Meet a chunk for the first time."""
        settings, judged = self.settings, self.stopping.near_optimum
        self.weight, self.n_rows = self.weight + table.weight, self.n_rows + table.n_rows
        if not settings.guarded:
            self.learner.basis = table.features.basis
        if settings.guarded or judged:
            whole = judged and settings.objective.loss.is_quadratic
            whole = (
                whole and strategy.choose(self.source, settings.objective, AIM).start == "moments"
            )
            moments = table.moments(diagonal=not whole)
            self.moments = moments if self.moments is None else self.moments + moments
            if settings.guarded and table.weight:
                self.learner.observe(table, moments, settings)

    def _watch(self, table: Table, met: Floats) -> None:
        """Raise if the plain rule diverges. A sample raises suspicion, and a pass confirms it."""
        learner, settings = self.learner, self.settings
        if settings.guarded and np.isfinite(met).all():
            return
        model, losses = learner.model(settings), learner.losses(settings)
        zero = model._replace(thetas=np.zeros_like(model.thetas))
        idlers, last = [zero], len(self.history) + 1 == self.stopping.max_iter
        if self._started is not None and self._started.thetas.any() and not learner.idle:
            idlers.append(self._started)
        for rows in table.spread(256, 8), table:
            worst = np.maximum(met, mean_losses(rows, rows.weight, model, losses)).max()
            for idler in idlers if not worst < BLOW_UP * learner.idle else []:
                idle = mean_losses(rows, rows.weight, idler, losses).max()
                learner.idle = max(learner.idle, float(idle))
            # What a sample misses shows in the next epoch's losses, if there is one.
            doubt = last and rows is not table and misses_a_column(rows, model.center, model.thetas)
            if worst <= BLOW_UP * learner.idle and not doubt:
                return
        table.check_values()
        longest = 1.0 + table.longest_row(np.zeros(table.width), np.ones(table.width))
        safe = (1 - settings.momentum) / (2 * longest * table.weights.max(initial=1.0))
        costs, theta = np.append(self.history, met.mean()), np.roll(model.powers()[0], 1)
        raise DivergenceError(
            f"The descent diverged in epoch {len(costs)}: the step is too large for this data. "
            f'eta0={safe:.3g} with learning_rate="invscaling" works, and so does standardize=True.',
            DescentResult(theta, costs, len(costs), False, learner.rules(settings)[0].eta),
        )

    def _measure(self) -> None:
        """Stop near the optimum, or when even a steady rate of progress would not get there."""
        learner, objective, most = self.learner, self.settings.objective, self.stopping.max_iter
        if objective.loss.follows_residuals and len(self.history) < most:
            # While epsilon is still moving, so is the problem, and there is nothing to judge yet.
            before, self._judged_scales = self._judged_scales, learner.scales.copy()
            if np.any(np.abs(learner.scales - before) > 0.1 * learner.scales):
                return
        assert self.moments is not None
        self.judge = self.judge or Judge(self.source, objective, self.moments)
        model, epsilons = learner.model(self.settings), learner.epsilons(self.settings)
        self.excesses.append(self.judge.excess(model, epsilons))
        done, costly = len(self.excesses), self.n_rows * self.source.row_entries > 2**16
        if self.excesses[-1] <= AIM:
            self.reason = "converged"
        elif not self._anneal() and done >= 16 and costly:
            earlier, now = min(self.excesses[: done // 2]), min(self.excesses)
            if now * (now / earlier) ** ((most - done) / (done / 2)) > PROMISE:
                self.reason = "stalled"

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

        def measure(table: Table) -> None:
            length = table.in_basis(learner.basis).longest_row(*learner.scaling)
            self._longest_row = max(self._longest_row, length)

        helped = not self._annealed or since[-1] < 0.9 * self.excesses[self._annealed - 1]
        if helped and not self._longest_row:
            self.source.for_each(measure)
        if helped and learner.reach(self.settings) * self._longest_row < 0.25:
            return False
        learner.slow_down(4.0 if helped else 0.25)
        self._annealed = len(self.excesses) if helped else self.stopping.max_iter
        return True
