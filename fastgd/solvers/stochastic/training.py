"""Epochs of a ``Learner`` over a source, and when to stop them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from fastgd.data.chunked.blocks import Blocks
from fastgd.data.design.change import Change
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.divergence import BLOW_UP
from fastgd.solvers.model import Model
from fastgd.solvers.objective import mean_losses
from fastgd.solvers.optimum import strategy
from fastgd.solvers.stochastic.judge import AIM, PROMISE, Judge
from fastgd.solvers.stochastic.learner import Learner
from fastgd.solvers.stochastic.overshoot import Horizon, can_recover, divergence_error, overshoot
from fastgd.solvers.stochastic.settings import Settings

# The "adaptive" schedule divides the rate by the first on each plateau, down to the second.
_ADAPTIVE_DIVISOR, _LEAST_ADAPTIVE_RATE = 5.0, 1e-6
_MAX_DERIVATIVE = 1e12  # scikit-learn's limit, by which an overshoot never overflows
_RECOVERED = 2.0  # times the loss of the zero model, which is the optimum if y is mere noise
_RECOVERY_STEPS = 1e6  # that are counted on where more rows may come
# A plateau this far above the optimum is put down to the order of the rows, unless that is random.
_PLATEAU_EXCESS = 0.05


@dataclass(frozen=True)
class Stopping:
    """When to stop. A ``tol`` of "auto" stops near the optimum, and None only at ``max_iter``."""

    max_iter: int
    tol: float | str | None
    patience: int
    early: bool = False  # on the validation loss
    open_ended: bool = False  # whether later calls will bring more rows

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
    validation: Table | None = None  # in a design of its own, if there are designs
    discovers: bool = False  # whether each chunk brings its own design, to add to the fit's

    history: list[float] = field(default_factory=list)
    validation_history: list[float] = field(default_factory=list)
    excesses: list[float] = field(default_factory=list)
    reason: str = "max_iter"
    weight: float = 0.0
    n_rows: int = 0
    moments: Moments | None = None  # of all the rows; the whole matrix if that helps the judge
    judge: Judge | None = None

    overshot_on: Table | None = None  # the latest rows, if the model has yet to recover on them

    _started: Model | None = None
    _has_overshot: bool = False
    _best_score: float = np.inf
    _best_learner: Learner | None = None  # under early stopping
    _epochs_without_gain: int = 0
    _judged_scales: Floats | float = 0.0
    _annealed: int = 0  # the judged epochs before the step was last changed
    _longest_row: float = 0.0

    def run(self, observe: Callable[["Training"], bool]) -> None:
        """Train. ``observe`` is called after each epoch, and may return True to stop."""
        stopping, settings = self.stopping, self.settings
        self._started = None if settings.guarded else self.learner.model(settings)
        while len(self.history) < stopping.max_iter and self.reason == "max_iter":
            self._epoch()
            self._follow_progress()
            if stopping.near_optimum and self.overshot_on is None:
                self._measure()
            if self._epochs_without_gain >= stopping.patience and self.reason == "max_iter":
                self._leave_plateau()
            if observe(self) and self.reason == "max_iter":
                self.reason = "callback"
        self._finish()

    def _follow_progress(self) -> None:
        """Keep the best score, and count the epochs since it last fell by enough."""
        settings, early = self.settings, self.stopping.early
        score = self.validation_history[-1] if early else self.history[-1]
        if self._best_learner is not None and settings.objective.loss.follows_residuals:
            self._best_score = self._validate(self._best_learner.model(settings))  # a new epsilon
        if early and score < self._best_score:
            self._best_learner = self.learner.copy()
        is_gain = not score > self._best_score - self._least_gain(self._best_score)
        is_recovering = self.overshot_on is not None and settings.decays
        self._epochs_without_gain = 0 if is_gain or is_recovering else self._epochs_without_gain + 1
        self._best_score = min(self._best_score, score)

    def _leave_plateau(self) -> None:
        """Lower an adaptive rate, or else stop, unless the optimum is what decides that."""
        rate = (self.settings.eta0 or 1.0) * self.learner.slowdown
        if self.settings.schedule == "adaptive" and rate > _LEAST_ADAPTIVE_RATE:
            self.learner.slowdown /= _ADAPTIVE_DIVISOR
            self._epochs_without_gain = 0
        elif not self.stopping.near_optimum:
            self.reason = "early_stopping" if self.stopping.early else "no_improvement"

    def _finish(self) -> None:
        if self.overshot_on is not None and not self.stopping.open_ended:
            raise divergence_error(self.learner, self.settings, self.overshot_on, self.history)
        self.learner = self._best_learner or self.learner
        if self.settings.schedule == "adaptive":  # or later rows would meet a step of nothing
            self.learner.slowdown = 1.0
        if self.reason != "callback" and self.excesses and self.excesses[-1] <= 0.9 * PROMISE:
            self.reason = "converged"
        elif self.reason in ("early_stopping", "no_improvement") and self._is_held_up_by_order():
            self.reason = "stalled"

    def _is_held_up_by_order(self) -> bool:
        """Whether a plateau is far from the optimum, on rows that are not all shuffled together.

        On sorted rows the model follows each stretch in turn, and every epoch is like the last.
        """
        settings = self.settings
        # In memory, the plain rule also stops as scikit-learn's does.
        if self.source.in_memory is not None and (settings.shuffle or not settings.guarded):
            return False
        model, epsilons = self.learner.model(settings), self.learner.epsilons(settings)
        moments = self.moments or self.source.in_basis(model.basis).moments(diagonal=True)
        self.judge = Judge(self.source, settings.objective, moments)
        self.excesses.append(self.judge.excess(model, epsilons))
        if self.excesses[-1] <= _PLATEAU_EXCESS:
            return False
        if not self.stopping.early:
            return True
        # To stop short of an optimum that overfits is the purpose of early stopping.
        optimum = self.judge.optimum(model, epsilons).model
        return self._validate(model) > (1 + _PLATEAU_EXCESS) * self._validate(optimum)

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
            if self.discovers:
                table = self._discover(table)
            if first:
                table = table if table is self.source else table.expanded(self.basis)
                self._survey(table)
            if table.weight:
                table = table.in_basis(learner.basis)  # once, since sparse terms are stored
                met[:] += self._learn(table)

        self.source.for_each(learn, learner.key if settings.shuffle else None)
        if first and self.validation is not None and self.source.design is not None:
            self.validation = self.validation.in_design(self.source.design)
        if not self.weight:
            raise ValueError("There is nothing to fit: no rows, or sample_weight is zero for all.")
        model = learner.model(settings)
        penalties = [settings.objective.penalty.value(theta[:-1]) for theta in model.thetas]
        self.history.append(float(np.mean(met / self.weight + penalties)))
        if self.validation is not None:
            self.validation_history.append(self._validate(model))

    def _discover(self, table: Table) -> Table:
        """Take up a chunk's new levels and gaps, and return the chunk in the fit's design."""
        old = self.source.design
        assert old is not None
        assert table.design is not None
        new = old + table.design
        self.learner.grow(old, new, self.basis)
        if self.moments is not None:
            # A level that is no longer the reference has no products in the rows so far.
            known = self.moments.diagonal() if new.drop_first else self.moments
            self.moments = Change(old, new, known.basis).of_moments(known)
        self.source = self.source.in_design(new)
        return table.in_design(new)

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

    def _learn(self, table: Table) -> Floats:
        """``Learner.learn``, raising if it diverges."""
        learner, settings = self.learner, self.settings
        may_recover = not settings.guarded and (settings.decays or self._adapts)
        before = (learner.states.copy(), learner.key) if may_recover else None
        losses = learner.learn(table, settings)
        self.overshot_on = None
        if settings.guarded and np.isfinite(losses).all():
            return losses
        if not self._overshoot(table, losses / table.weight):
            return losses
        table.check_values()
        self._has_overshot = True
        if before is not None:
            # The epoch is taken again with the limit, which would slow every ordinary one.
            learner.states[...], learner.key = before
            losses = learner.learn(table, replace(settings, max_derivative=_MAX_DERIVATIVE))
            ratio = self._overshoot(table, 0.0)
            if not ratio or can_recover(learner, settings, table, ratio, self._horizon()):
                self.overshot_on = table if ratio else None
                return losses
        costs = [*self.history, float(losses.mean() / table.weight)]
        raise divergence_error(learner, settings, table, costs)

    def _overshoot(self, table: Table, met: Floats | float) -> float:
        is_last = len(self.history) + 1 == self.stopping.max_iter
        multiple = _RECOVERED if self._has_overshot else BLOW_UP
        return overshoot(self.learner, self.settings, table, met, self._started, is_last, multiple)

    @property
    def _adapts(self) -> bool:
        return self.settings.schedule == "adaptive" and self.stopping.tol is not None

    def _horizon(self) -> Horizon:
        epochs_left = self.stopping.max_iter - len(self.history)
        steps_left = max(_RECOVERY_STEPS, epochs_left * self.n_rows / self.settings.batch_size)
        steps = self.learner.steps + steps_left
        rate = _LEAST_ADAPTIVE_RATE if self._adapts else self.learner.rate_at(self.settings, steps)
        return Horizon(steps, rate, is_checked=not self.stopping.open_ended)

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
