"""Per-sample and mini-batch descent, in the place of scikit-learn's class of the same name."""

import operator
import warnings
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.callback import with_callbacks
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from fastgd import parameters
from fastgd.data.blocks import Blocks
from fastgd.data.containers import as_values
from fastgd.data.features import check_finite
from fastgd.data.order import permutations
from fastgd.data.polynomial import Basis
from fastgd.data.stream import ONE_SHOT, Stream, is_one_shot
from fastgd.data.table import Table
from fastgd.estimators.base import Watcher
from fastgd.estimators.sgd_parameters import SGDParameters
from fastgd.kernels.threads import serial_blas
from fastgd.solvers.learner import Learner, Settings
from fastgd.solvers.model import Model
from fastgd.solvers.one_row import RowFeeder
from fastgd.solvers.training import PROMISE, Stopping, Training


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
        Whether the rule that ``tol`` or ``early_stopping`` sets was met.
    stop_reason_ : str
        "converged", "no_improvement", "early_stopping", "max_iter", "stalled" or "callback".
    term_names_, epsilon_, n_samples_seen_, n_features_in_, feature_names_in_
        As in ``GDRegressor``.
    """

    _learner: Learner

    @with_callbacks  # type: ignore[untyped-decorator]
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
        with self._watched(X, y, sample_weight) as watcher:
            source = self._read(X, y, sample_weight)
            if not isinstance(source, Table | Blocks):
                raise ValueError("X is on a GPU, which SGDRegressor cannot use. GDRegressor can.")
            self._fit(source, settings, watcher, (X_val, y_val), (coef_init, intercept_init))
        return self

    @with_callbacks  # type: ignore[untyped-decorator]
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
        with self._watched() as watcher:
            source = Stream(chunks, self.n_jobs, watcher.within_pass)
            self._fit(source, settings, watcher, (X_val, y_val), (None, None))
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
        table = Table.read(X, y, sample_weight, self.n_jobs)
        basis, started = (
            self._basis(table.n_features, settings.objective, settings.standardize),
            None,
        )
        if fitted:
            self._check_columns(X, table.n_features, table.labels)
            self._require_same_terms(basis, table.n_targets)
        if table.n_rows and not table.weight:
            table.check_values()
            return self
        table = table.require_rows().expanded(basis)
        if fitted:
            learner, current = self._learner.copy(), self._current()
            if current is not self._model:
                learner.place(started := current)
        else:
            learner = Learner.start(table.width, table.n_targets, self._draw_key())
        training = Training(learner, settings, Stopping(1, None, 1), table, basis, started=started)
        with serial_blas(table.width):
            training.run(lambda training: False)
        attributes = self._fitted(table, training)
        attributes["n_samples_seen_"] += self.n_samples_seen_ if fitted else 0
        self._commit(attributes, anew=not fitted)
        if (
            table.n_rows == 1
            and RowFeeder.suits(learner, settings)
            and not hasattr(self, "feature_names_in_")
        ):
            self._feeder = RowFeeder(learner, settings), _PARAMETERS(self), self._as_published()
        return self

    def _as_published(self) -> bytes:
        return bytes(self.coef_.tobytes() + self.intercept_.tobytes())

    def _feed_one_row(self, X: Any, y: Any) -> bool:
        """Take a lone NumPy row by the short path, if nothing has changed since the last one."""
        attributes = vars(self)
        if not (attributes.get("_feeder") and type(X) is type(y) is np.ndarray):
            return False
        feeder, settings, published = attributes["_feeder"]
        if (
            X.shape != feeder.row.shape
            or y.shape != (1,)
            or X.dtype.kind != "f"
            or y.dtype.kind != "f"
        ):
            return False
        if not type(self.coef_) is type(self.intercept_) is np.ndarray:
            return False
        if settings != _PARAMETERS(self) or published != self._as_published():
            return False
        theta = feeder.feed(X, y.item())
        if theta is None:
            return False
        theta[-2] = theta[-1]
        coef, intercept, powers = theta[:-2], theta[-1:], theta[None, :-1].copy()
        attributes.update(
            coef_=coef,
            intercept_=intercept,
            t_=self.t_ + 1,
            n_samples_seen_=self.n_samples_seen_ + 1,
            loss_history_=feeder.met[0] + feeder.settings.objective.penalty(coef),
            _feeder=(feeder, settings, coef.tobytes() + intercept.tobytes()),
            _published=powers,
            _model=Model(None, feeder.origin, powers),
        )
        return True

    def sparsify(self) -> Self:
        """Store ``coef_`` as a sparse matrix.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        self.coef_ = sparse.csr_matrix(self._powers()[:, :-1])
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        coef = self._powers()[:, :-1].copy()
        self.coef_ = coef[0] if len(coef) == 1 else coef
        return self

    def _draw_key(self) -> int:
        return parameters.draw_key(parameters.as_generator(self.random_state))

    def _initial(
        self, source: Table | Blocks, basis: Basis | None, given: tuple[Any, Any]
    ) -> Model | None:
        """The model that ``warm_start``, ``coef_init`` and ``intercept_init`` ask to start from."""
        warm = self.warm_start and hasattr(self, "_learner")
        if warm:
            if source.n_features != self.n_features_in_:
                raise ValueError(
                    f"warm_start needs the {self.n_features_in_} columns of the last fit, but X has "
                    f"{source.n_features}."
                )
            self._require_same_terms(basis, source.n_targets)
        if given[0] is None and given[1] is None:
            return self._current() if warm else None
        powers = self._powers() if warm else np.zeros((source.n_targets, source.width + 1))
        parts = ("coef_init", powers[:, :-1]), ("intercept_init", powers[:, -1:])
        for values, (name, part) in zip(given, parts, strict=True):
            if values is not None:
                values = np.atleast_1d(as_values(values, name))
                if values.size != part.size:
                    raise ValueError(f"{name} has {values.size} values, but needs {part.size}.")
                check_finite(values, name)
                part[...] = values.reshape(part.shape)
        return Model(basis, np.zeros(source.width), powers)

    def _split(
        self, source: Table | Blocks, given: tuple[Any, Any], key: int
    ) -> tuple[Table | Blocks, Table | None]:
        """The rows to train on, and those to validate on."""
        if (given[0] is None) != (given[1] is None):
            raise ValueError("X_val and y_val must be given together.")
        if given[0] is not None:
            try:
                held = Table.read(*given, None, self.n_jobs).require_rows()
                held.check_values()
            except ValueError as error:
                raise ValueError(f"In X_val and y_val: {error}") from error
            named = held.labels and source.labels
            if (held.n_features, held.n_targets) != (source.n_features, source.n_targets) or (
                named and held.labels != source.labels
            ):
                raise ValueError(
                    "X_val and y_val must have the columns of X and y, in their order."
                )
            return source, held
        if not self.early_stopping:
            return source, None
        if not isinstance(source, Table):
            raise ValueError(
                "early_stopping on a stream or a Dask collection needs X_val and y_val."
            )
        rows = np.arange(source.n_rows) if source.counted is None else source.counted
        count = int(np.ceil(self.validation_fraction * len(rows)))
        if count >= len(rows):
            raise ValueError(
                f"validation_fraction leaves none of the {len(rows)} sample(s) to train on."
            )
        held_out = np.zeros(len(rows), bool)
        held_out[permutations(len(rows), key - 1, 1, count)[0]] = True
        return source.subset(rows[~held_out]), source.subset(rows[held_out])

    def _fit(
        self,
        source: Table | Blocks,
        settings: Settings,
        watcher: Watcher,
        validation: tuple[Any, Any],
        initial: tuple[Any, Any],
    ) -> None:
        basis, key = (
            self._basis(source.n_features, settings.objective, settings.standardize),
            self._draw_key(),
        )
        source, held = self._split(source, validation, key)
        source = source.expanded(basis)
        started = self._initial(source, basis, initial)
        if (
            started is not None
            and started is getattr(self, "_model", None)
            and settings.guarded
            and self._goal == repr(settings)
        ):
            learner = self._learner.copy()
            learner.forget_statistics()
        else:
            learner = Learner.start(source.width, source.n_targets, key)
            if started is not None:
                learner.place(
                    started
                    if basis is None or basis.movable
                    else started.moved(basis, started.center)
                )
        stopping = Stopping(self.max_iter, self.tol, self.n_iter_no_change, self.early_stopping)
        training = Training(learner, settings, stopping, source, basis, held, started)

        def observe(training: Training) -> bool:
            return watcher.after_pass(training.history[-1], lambda: self._fitted(source, training))

        with serial_blas(source.width):
            training.run(observe)
        if training.reason in ("max_iter", "stalled") and self.tol is not None:
            warnings.warn(_shortfall(training), ConvergenceWarning, stacklevel=4)
        self._commit(self._fitted(source, training), anew=True)

    def _fitted(self, source: Table | Blocks, training: Training) -> dict[str, Any]:
        learner, settings, moments = training.learner, training.settings, training.moments
        model, objective, flat = learner.model(settings), settings.objective, source.n_targets == 1
        epsilons = np.array([objective.epsilon_for(scale) for scale in learner.scales.tolist()])
        return self._attributes(source, model, model.powers(), flat) | {
            "t_": learner.steps + 1.0,
            "n_iter_": len(training.history),
            "loss_history_": np.array(training.history),
            "validation_loss_history_": np.array(training.validation_history),
            "converged_": training.reason in ("converged", "no_improvement", "early_stopping"),
            "stop_reason_": training.reason,
            "epsilon_": None
            if not objective.uses_epsilon
            else float(epsilons[0])
            if flat
            else epsilons,
            "n_samples_seen_": training.n_rows,
            "_learner": learner,
            "_feeder": None,
            "_goal": repr(settings),
            "_moments": moments.compact()
            if moments and moments.covariance.ndim == 2 and moments.width <= 256
            else None,
            "_degenerate": (learner.constant if settings.guarded else None, None),
        }


_PARAMETERS = operator.attrgetter(*SGDRegressor().get_params())


def _shortfall(training: Training) -> str:
    start = f"SGDRegressor stopped after {len(training.history)} epochs"
    if not training.judging:
        return f"{start} while still improving. Raise max_iter, or use GDRegressor."
    excess = training.excesses[-1]
    distance = f"about {excess:.1%}" if excess < 100 else "perhaps far"
    return (
        f"{start}, {distance} above the optimal objective; the aim is {PROMISE:.0%}. Stochastic "
        "steps are slow on this data. GDRegressor fits the same model to its optimum."
    )
