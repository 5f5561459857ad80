"""Per-sample and mini-batch descent, in the place of scikit-learn's class of the same name."""

import operator
import zlib
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from fastgd import parameters
from fastgd.data.chunked.blocks import Blocks
from fastgd.data.chunked.stream import ONE_SHOT, Stream, is_one_shot
from fastgd.data.design.design import Design
from fastgd.data.memory.table import Table
from fastgd.data.polynomial import Basis
from fastgd.data.reading import as_source, with_whole_design
from fastgd.estimators.callbacks import Watcher, watched, with_callbacks
from fastgd.estimators.sgd_inputs import fill_start, hold_out, read_validation
from fastgd.estimators.sgd_parameters import SGDParameters
from fastgd.kernels.machine.blas import serial_blas
from fastgd.kernels.steps.rule import CLOCK, STEPS
from fastgd.solvers.model import Model
from fastgd.solvers.stochastic.judge import PROMISE
from fastgd.solvers.stochastic.learner import Learner
from fastgd.solvers.stochastic.one_row import RowFeeder
from fastgd.solvers.stochastic.safeguard import new_sketch, safeguarded
from fastgd.solvers.stochastic.settings import Settings
from fastgd.solvers.stochastic.training import Stopping, Training
from fastgd.warn import warn


class SGDRegressor(SGDParameters):
    """Linear and polynomial regression by stochastic or mini-batch gradient descent.

    It minimises ``sum(w * loss(residual)) / sum(w) + alpha * penalty(coef_)``. By default it
    standardises as it goes, draws its step from the data, cannot diverge, and either ends within
    1% of the optimum or warns. With ``standardize=False`` and a number for ``eta0`` it follows
    scikit-learn's rule to the letter.

    Parameters
    ----------
    loss, epsilon, quantile, penalty, alpha, l1_ratio, degree, interaction_only, fit_intercept
        The model and its objective, as in ``GDRegressor``.
    categorical_features, drop_first, handle_unknown, missing
        Factors and gaps, as in ``GDRegressor``.
    max_iter : int, default=1000
        The most epochs.
    tol : float, "auto" or None, default="auto"
        "auto" stops within 1% of the optimal objective. A number stops once the objective has not
        improved by that much for ``n_iter_no_change`` epochs. None runs ``max_iter`` epochs.
    shuffle : bool, default=True
        Visit the rows in a new random order in each epoch.
    learning_rate : str, default="invscaling"
        The schedule: "invscaling" (``eta0 / t ** power_t``), "constant", "optimal", "adaptive",
        or the passive-aggressive "pa1" and "pa2".
    eta0 : float or "auto", default="auto"
        The first step size, on standardised columns if ``standardize``.
    power_t : float, default=0.25
        The exponent of "invscaling".
    average : bool, int or "auto", default="auto"
        Report the mean of the iterates, from the first row or from the given count of rows. "auto"
        takes a mean that favours recent iterates, and none under scikit-learn's rule.
    early_stopping : bool, default=False
        Stop when the validation loss stops improving, and keep the best epoch.
    validation_fraction : float, default=0.1
        The share of the rows held out for early stopping, unless ``X_val`` is given.
    n_iter_no_change : int, default=5
        Epochs without improvement before stopping, or before "adaptive" divides the step by 5.
    batch_size : int, default=1
        Rows to a step.
    momentum : float, default=0.0
        The share of each step that carries over to the next.
    nesterov : bool, default=False
        Take gradients where the momentum is about to lead.
    standardize : bool, default=True
        Step as if the terms had zero mean and unit variance. The objective is not changed.
    warm_start : bool, default=False
        Go on from the last fit.
    n_jobs : int or None, default=-1
        Threads: -1 for all that the process may use, None for one. It never changes the result.
    random_state : int, Generator or RandomState, optional
        The seed for shuffling and for the validation split.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (n_terms,) or (n_targets, n_terms)
        The coefficients of the plain powers of the columns.
    intercept_ : ndarray of shape (n_targets,)
        The intercept.
    t_ : float
        One more than the number of updates.
    n_iter_ : int
        The epochs of the last call.
    loss_history_ : ndarray of shape (n_iter_,)
        The mean loss of the rows as each epoch met them, plus the penalty.
    validation_loss_history_ : ndarray of shape (n_iter_,) or (0,)
        The mean loss on the validation rows after each epoch, if there were any.
    converged_ : bool
        Whether the rule that ``tol`` or ``early_stopping`` sets was met. On a stream, a Dask
        collection or unshuffled rows, a plateau far from the optimum does not count.
    stop_reason_ : str
        "converged", "no_improvement", "early_stopping", "max_iter", "stalled" or "callback".
    term_names_, categories_, epsilon_, n_samples_seen_, n_dropped_
        As in ``GDRegressor``.
    n_features_in_, feature_names_in_
        As in ``GDRegressor``.
    """

    _learner: Learner
    _settings_fingerprint: dict[str, object]
    _seen: int
    _feeder: Any
    t_: float

    @with_callbacks
    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Fit by epochs over the rows.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or Dask collection
            The rows, of shape (n_samples, n_features).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        coef_init, intercept_init : array-like, optional
            The model to start from.
        sample_weight : array-like of shape (n_samples,), optional
            A weight for each row.
        X_val, y_val : array-like, optional
            Rows for ``validation_loss_history_`` and for ``early_stopping``.

        Returns
        -------
        self
        """
        settings = self._settings()
        with watched(self, X, y, sample_weight) as watcher:
            source = as_source(X, y, sample_weight, self.n_jobs, self._new_reader)
            if not isinstance(source, Table | Blocks):
                raise ValueError("X is on a GPU, which SGDRegressor cannot use. GDRegressor can.")
            self._fit(source, settings, watcher, (X_val, y_val), (coef_init, intercept_init))
        return self

    @with_callbacks
    def fit_stream(self, chunks: Any, *, X_val: Any = None, y_val: Any = None) -> Self:
        """Fit to data that does not fit in memory. Rows are shuffled within each chunk.

        Parameters
        ----------
        chunks : iterable or callable
            A re-iterable, or a function that returns a fresh iterator, of ``(X, y)`` or
            ``(X, y, weights)``. A generator, which can be read only once, needs ``max_iter=1``.
        X_val, y_val : array-like, optional
            Rows for ``validation_loss_history_`` and for ``early_stopping``.

        Returns
        -------
        self
        """
        settings = self._settings()
        if is_one_shot(chunks) and self.max_iter > 1:
            raise ValueError(f"Unless max_iter=1, chunks is read in several passes. {ONE_SHOT}")
        with watched(self) as watcher:
            source = Stream(chunks, self.n_jobs, self._new_reader, watcher.within_pass)
            self._fit(source, settings, watcher, (X_val, y_val))
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take one epoch over more rows. The schedule, the average and the scaling carry on.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
            More rows.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array-like of shape (n_samples,), optional
            Their weights.

        Returns
        -------
        self
        """
        if sample_weight is None and self._feed_one_row(X, y):
            return self
        settings, fitted = self._settings(), hasattr(self, "_learner")
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit.")
        if self.learning_rate == "adaptive":
            warn(
                'learning_rate="adaptive" does not adapt under partial_fit, which has no epochs to '
                'compare: the rate stays constant. Use "invscaling", or fit_stream.'
            )
        table = self._further_reader(X).table(X, y, sample_weight, self.n_jobs)
        if (table.n_rows or table.n_dropped) and not table.weight:
            table.check_values()
            return self._count_dropped(table)
        table = table.require_rows()
        if (own := table.design) is not None:
            so_far = replace(own, drop_first=bool(self.drop_first))
            table = table.in_design(so_far if self._design is None else self._design + own)
            self._check_design(table, is_open_ended=True)
        basis = self._basis(table, settings.objective, settings.standardize)
        table = table.expanded(basis)
        learner = self._further_learner(table, settings, basis)
        training = Training(learner, settings, Stopping(1, None, 1, open_ended=True), table, basis)
        with serial_blas(table.width, matrices=settings.batch_size > 1 or table.n_targets > 1):
            training.run(lambda training: False)
        if training.overshot_on is not None:
            warn(
                "The step is too large as yet, and the model is far off. It may recover on more "
                "rows, as the step decays. standardize=True never overshoots.",
                ConvergenceWarning,
            )
        attributes = self._fitted(training, safeguarded(learner, settings, table))
        attributes["n_samples_seen_"] += self.n_samples_seen_ if fitted else 0
        self._commit(attributes | {"n_dropped_": self._dropped_so_far(table)}, anew=not fitted)
        is_plain_row = table.n_rows == 1 and not table.labels and table.design is None
        if is_plain_row and RowFeeder.suits(learner, settings):
            feeder = RowFeeder(learner, settings, table.features.matrix.arrays[0].dtype)
            self._feeder = feeder, _PARAMETERS(self), self._as_published()
        return self

    def _further_learner(self, table: Table, settings: Settings, basis: Basis | None) -> Learner:
        """A learner that goes on from the model as it stands, in this table's design."""
        start = self._start(table, basis) if hasattr(self, "coef_") else None
        fitted = hasattr(self, "_learner")
        if not (fitted and start is not None and self._keeps_scaling(settings, basis)):
            learner = self._new_learner(table, settings, basis, start, self._draw_key())
            learner.states[:, CLOCK, STEPS] = self._learner.steps if fitted else 0.0
            learner.sketch = new_sketch(table) if start is None and settings.guarded else None
            return learner
        learner = self._learner.copy()
        if self._design is not None and table.design is not None:
            learner.grow(self._design, table.design, basis)
        if self._current() is not self._model or self._settings_fingerprint != settings.fingerprint:
            learner.place(start)
        return learner

    def _keeps_scaling(self, settings: Settings, basis: Basis | None) -> bool:
        """Whether the statistics of the rows so far are those that these settings need."""
        old, new = self._settings_fingerprint, settings.fingerprint
        last = self._learner.basis
        same_basis = basis is None or last is None or basis.movable == last.movable
        return same_basis and all(
            old[k] == new[k] for k in ("fit_intercept", "standardize", "guarded")
        )

    def _as_published(self) -> bytes | None:
        plain = type(self.coef_) is type(self.intercept_) is np.ndarray
        return self.coef_.tobytes() + self.intercept_.tobytes() if plain else None

    def _feed_one_row(self, X: Any, y: Any) -> bool:
        """Take a lone NumPy row by the short path, if nothing has changed since the last one."""
        if not (self.__dict__.get("_feeder") and type(X) is type(y) is np.ndarray):
            return False
        feeder, settings, published = self._feeder
        if (X.shape, y.shape, X.dtype, y.dtype.kind) != (feeder.row.shape, (1,), feeder.dtype, "f"):
            return False
        if settings != _PARAMETERS(self) or published != self._as_published():
            return False
        if (model := feeder.feed(X, y.item())) is None:
            return False
        theta = model.thetas[0].copy()
        self.__dict__.update(
            coef_=theta[:-1],
            intercept_=theta[-1:],
            t_=self.t_ + 1,
            n_samples_seen_=self.n_samples_seen_ + 1,
            loss_history_=feeder.met[0] + feeder.settings.objective.penalty.value(theta[:-1]),
            _feeder=(feeder, settings, theta.tobytes()),
            _published=model.thetas,
            _model=model,
        )
        return True

    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix.

        Returns
        -------
        self
        """
        self.coef_ = sparse.csr_matrix(self._powers()[:, :-1])
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
        """
        coef = self._powers()[:, :-1].copy()
        self.coef_ = coef[0] if len(coef) == 1 else coef
        return self

    def _draw_key(self) -> int:
        return parameters.draw_key(parameters.as_generator(self.random_state))

    def _start(self, source: Table | Blocks, basis: Basis | None) -> Model:
        """The model as it stands, which must suit these rows."""
        self._check_source(source)
        self._require_same_terms(basis, source.n_targets)
        return self._model_in(source.design)

    @staticmethod
    def _new_learner(
        source: Table | Blocks,
        settings: Settings,
        basis: Basis | None,
        start: Model | None,
        key: int,
    ) -> Learner:
        learner = Learner.start(source.width, source.n_targets, key)
        if start is not None:
            if not settings.objective.fit_intercept or (basis is not None and not basis.movable):
                start = Model(basis, np.zeros(source.width), start.powers())
                start.thetas[:, -1] *= settings.objective.fit_intercept
            learner.place(start)
        return learner

    def _fit(
        self,
        source: Table | Blocks,
        settings: Settings,
        watcher: Watcher,
        validation: tuple[Any, Any],
        initial: tuple[Any, Any] = (None, None),
    ) -> None:
        key, held, seen = self._draw_key(), None, self._fingerprint(source)
        is_warm = self.warm_start and hasattr(self, "coef_")
        has_initial = any(part is not None for part in initial)
        if any(part is not None for part in validation):
            held = read_validation(source, *validation, self.n_jobs)
        # Steps cannot wait for the design of a stream that is read only once.
        discovers = source.design is not None and not source.repeatable
        if discovers and is_warm and self._design is not None:
            raise ValueError(f"warm_start with factors or gaps needs several passes. {ONE_SHOT}")
        if source.design is not None and not discovers:
            source = with_whole_design(source, bool(self.drop_first))
            self._check_design(source)
        if held is None and self.early_stopping:
            source, held = hold_out(source, self.validation_fraction, key)
        basis = self._basis(source, settings.objective, settings.standardize)
        source = source.expanded(basis)
        start = self._start(source, basis) if is_warm else None
        if has_initial:
            powers = start.powers() if start else np.zeros((source.n_targets, source.width + 1))
            order = np.append((source.design or Design.plain(source.n_features)).order(basis), -1)
            given = powers[:, order]
            fill_start(given, *initial)
            powers[:, order] = given
            start = Model(basis, np.zeros(source.width), powers)
        unchanged = start is not None and start is getattr(self, "_model", None)
        if (
            unchanged
            and settings.guarded
            and seen
            and (self._settings_fingerprint, self._seen) == (settings.fingerprint, seen)
        ):
            learner = self._learner.copy()  # more epochs of the same fit
            learner.forget_statistics()
        else:
            learner = self._new_learner(source, settings, basis, start, key)
        stopping = Stopping(
            int(self.max_iter), self.tol, self.n_iter_no_change, self.early_stopping
        )
        training = Training(learner, settings, stopping, source, basis, held, discovers)

        def observe(training: Training) -> bool:
            return watcher.after_pass(training.history[-1], lambda: self._fitted(training))

        with serial_blas(source.width):
            training.run(observe)
        if training.reason in ("max_iter", "stalled") and self.tol is not None:
            warn(_shortfall(training), ConvergenceWarning)
        if discovers:
            self._check_design(training.source)
        self._commit(self._fitted(training) | {"_seen": seen}, anew=True)

    @staticmethod
    def _fingerprint(source: Table | Blocks) -> int:
        """A checksum of some targets, by which a warm start knows its rows. A stream has none."""
        if not isinstance(source, Table):
            return 0
        return zlib.crc32(source.y[:: 1 + source.n_rows // 1000].tobytes()) + source.n_rows

    def _fitted(self, training: Training, model: Model | None = None) -> dict[str, Any]:
        source, learner = training.source, training.learner
        settings, moments = training.settings, training.moments
        model, flat = model or learner.model(settings), source.n_targets == 1
        epsilon = learner.epsilons(settings)[0] if flat else np.array(learner.epsilons(settings))
        small = moments is not None and moments.has_products and moments.width <= 256
        return self._attributes(source, model, model.powers(), flat) | {
            "t_": learner.steps + 1.0,
            "n_iter_": len(training.history),
            "loss_history_": np.array(training.history),
            "validation_loss_history_": np.array(training.validation_history),
            "converged_": training.reason in ("converged", "no_improvement", "early_stopping"),
            "stop_reason_": training.reason,
            "epsilon_": epsilon if settings.objective.loss.uses_epsilon else None,
            "n_samples_seen_": training.n_rows,
            "_learner": learner,
            "_feeder": None,
            "_settings_fingerprint": settings.fingerprint,
            "_seen": 0,
            "_loss": training.judge.value if training.judge else np.nan,
            "_moments": moments.compact() if moments and small else None,
            "_degenerate": (learner.constant if settings.guarded else None, None),
        }


_PARAMETERS = operator.attrgetter(*SGDRegressor().get_params())


def _shortfall(training: Training) -> str:
    start = f"SGDRegressor stopped after {len(training.history)} epochs"
    if not training.stopping.near_optimum and training.reason == "max_iter":
        return f"{start} while still improving. Raise max_iter, or use GDRegressor."
    excess = training.excesses[-1]
    if not training.source.repeatable and excess == np.inf:
        return f"{start}, and cannot read the rows again to check the fit. {ONE_SHOT}"
    distance = f"about {excess:.1%}" if excess < 100 else "perhaps far"
    if not training.stopping.near_optimum:
        return (
            f"{start} on a plateau {distance} above the optimal objective. The rows may be sorted, "
            "or the columns correlated or unscaled. GDRegressor is held up by none of these."
        )
    return (
        f"{start}, {distance} above the optimal objective; the aim is {PROMISE:.0%}. Stochastic "
        "steps are slow on this data. GDRegressor fits the same model to its optimum."
    )
