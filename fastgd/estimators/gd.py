"""Full-batch descent to the optimum, as a scikit-learn estimator."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if

from fastgd import parameters
from fastgd.data.chunked.stream import ONE_SHOT, Stream, is_one_shot
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.data.polynomial import Basis
from fastgd.data.reading import Surveyed, as_source, survey, survey_after, with_whole_design
from fastgd.data.source import Source
from fastgd.estimators.advice import convergence_message
from fastgd.estimators.base import LinearModel
from fastgd.estimators.callbacks import Watcher, watched, with_callbacks
from fastgd.kernels.machine.blas import serial_blas
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum.problem import FitResult, Problem, Start
from fastgd.solvers.optimum.recoding import solve
from fastgd.solvers.optimum.solver import solve_moments
from fastgd.warn import warn

_KEPT_WIDTH = 1024  # the covariance matrix stays in the model up to about this width: 8 MB


def _is_squared(model: "GDRegressor") -> bool:
    if model.loss != "squared_error":
        raise AttributeError('partial_fit is exact only for loss="squared_error". Use fit_stream.')
    return True


def _has_matrix(source: Source, objective: Objective, moments: Moments | None) -> bool:
    """Whether the squared error can be minimised from moments alone; these, if they are given."""
    is_in_blocks = source.has_factors and objective.penalty.is_smooth
    has_products = moments is None or moments.has_products
    return has_products and (is_in_blocks or source.width <= MAX_MOMENT_WIDTH)


def _require_matrix(source: Source, objective: Objective, moments: Moments | None = None) -> None:
    if not _has_matrix(source, objective, moments):
        raise ValueError(
            f"partial_fit takes up to {MAX_MOMENT_WIDTH:,} terms; got {source.width:,}. "
            "Use fit_stream, or SGDRegressor."
        )


class GDRegressor(LinearModel):
    """Linear and polynomial regression by preconditioned, accelerated full-batch descent.

    It minimises ``sum(w * loss(residual)) / sum(w) + alpha * penalty(coef_)`` on raw columns, with
    no scaling and no learning rate, and warns if it does not reach the optimum.

    Parameters
    ----------
    loss : str, default="squared_error"
        "squared_error", "huber", "quantile", "epsilon_insensitive" or
        "squared_epsilon_insensitive".
    epsilon : float or "auto", default="auto"
        The width of the Huber and epsilon-insensitive losses, in y's units. "auto" is a multiple of
        the residuals' robust standard deviation: 1.345 for Huber, and 0.1 for the insensitive ones.
    quantile : float, default=0.5
        The quantile that the quantile loss fits.
    penalty : {"l2", "l1", "elasticnet"} or None, default="l2"
        The penalty on the coefficients, in the columns' own units. The intercept has none.
    alpha : float, default=0.0
        The penalty's strength: ``Lasso``'s alpha, or ``Ridge``'s divided by the total weight.
    l1_ratio : float, default=0.15
        The L1 share of the elastic net.
    degree : int, default=1
        Fit all products of up to this many numeric columns.
    interaction_only : bool, default=False
        Use no column twice in a product.
    fit_intercept : bool, default=True
        Whether to fit an intercept.
    categorical_features : "from_dtype" or list of str or int, default="from_dtype"
        Columns of text or categories are factors: the same model as their one-hot columns. A list
        gives the names or positions of further factors, such as integer ids.
    drop_first : bool, default=False
        Make each factor's first level its reference, with no term. Otherwise, with no penalty, a
        factor's coefficients average to zero over the rows.
    handle_unknown : {"warn", "ignore", "error"}, default="warn"
        What predicting does on a level that the fit never met, which contributes zero.
    missing : {"raise", "impute", "drop"}, default="raise"
        What a gap among the numbers does. "impute" fills it with the column's mean, and adds a term
        for the column's gaps. "drop" leaves its row out, and predicts NaN for it. Both leave out
        rows with no target. A factor's empty cells are always a level of their own.
    max_iter : int, default=1000
        The most passes over the data.
    tol : float or "auto", default="auto"
        The bound on the objective's excess over its minimum, relatively. "auto" is 1e-9, or 2e-5
        for the quantile and epsilon-insensitive losses.
    warm_start : bool, default=False
        Begin from the last fit.
    n_jobs : int or None, default=-1
        Threads: -1 for all that the process may use, None for one. It never changes the result.
    random_state : int, Generator or RandomState, optional
        Has no effect: where rows are sampled, the sample is always the same.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    coef_ : ndarray of shape (n_terms,) or (n_targets, n_terms)
        The coefficients of the plain powers of the columns.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept.
    term_names_ : ndarray of shape (n_terms,)
        A name for each coefficient. Each column's terms stand where the column stood, and products
        follow in ``PolynomialFeatures``' order.
    categories_ : dict
        The levels of each factor, with None last if it had empty cells.
    n_iter_ : int
        The passes over the data.
    loss_history_ : ndarray of shape (n_iter_,)
        The objective after each pass, averaged over the targets.
    converged_ : bool
        Whether the fit ended within ``tol`` of the optimum.
    optimality_gap_ : float or ndarray of shape (n_targets,)
        A bound on the objective's excess over its minimum, or NaN where none exists.
    stop_reason_ : {"converged", "max_iter", "stalled", "callback"}
        Why it ended.
    epsilon_ : float, ndarray of shape (n_targets,) or None
        The epsilon used, if the loss has one.
    n_samples_seen_ : int
        The rows that the model was fitted to.
    n_dropped_ : int
        The rows that ``missing`` left out.
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if X had names that are all text.

    Examples
    --------
    >>> from fastgd import GDRegressor
    >>> model = GDRegressor().fit([[1000], [2000], [4000]], [150_000, 250_000, 450_000])
    >>> model.coef_.round(6), round(model.intercept_)
    (array([100.]), 50000)
    """

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        epsilon: float | str = "auto",
        quantile: float = 0.5,
        penalty: str | None = "l2",
        alpha: float = 0.0,
        l1_ratio: float = 0.15,
        degree: int = 1,
        interaction_only: bool = False,
        fit_intercept: bool = True,
        categorical_features: Any = "from_dtype",
        drop_first: bool = False,
        handle_unknown: str = "warn",
        missing: str = "raise",
        max_iter: int = 1000,
        tol: float | str = "auto",
        warm_start: bool = False,
        n_jobs: int | None = -1,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.loss = loss
        self.epsilon = epsilon
        self.quantile = quantile
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.degree = degree
        self.interaction_only = interaction_only
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.drop_first = drop_first
        self.handle_unknown = handle_unknown
        self.missing = missing
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @with_callbacks
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to the optimum.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, Dask collection or CUDA array
            The rows, of shape (n_samples, n_features). They are read where they lie.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The targets.
        sample_weight : array-like of shape (n_samples,), optional
            A weight for each row. Only their ratios matter.

        Returns
        -------
        self
        """
        objective = self._objective()
        with watched(self, X, y, sample_weight) as watcher:
            source = as_source(X, y, sample_weight, self.n_jobs, self._new_reader)
            self._fit(source, objective, watcher)
        return self

    @with_callbacks
    def fit_stream(self, chunks: Any) -> Self:
        """Fit to data that does not fit in memory, with the same answer as ``fit``.

        Parameters
        ----------
        chunks : iterable or callable
            A re-iterable, or a function that returns a fresh iterator, of ``(X, y)`` or
            ``(X, y, weights)``. A generator, which can be read only once, is enough for the squared
            error on up to 4,096 terms, and mostly on more if they are levels.

        Returns
        -------
        self
        """
        objective = self._objective()
        if is_one_shot(chunks) and not objective.loss.is_quadratic:
            raise ValueError(f"loss={self.loss!r} needs several passes over chunks. {ONE_SHOT}")
        if is_one_shot(chunks) and self._needs_fills_first:
            raise ValueError(f'missing="impute" with degree above 1 needs two passes. {ONE_SHOT}')
        with watched(self) as watcher:
            source = Stream(chunks, self.n_jobs, self._new_reader, watcher.within_pass)
            self._fit(source, objective, watcher)
        return self

    @available_if(_is_squared)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update to the exact fit of all the rows seen so far, in whatever order they came.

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
        objective, fitted = self._objective(), hasattr(self, "_model")
        if self._needs_fills_first:
            raise ValueError(
                'partial_fit cannot take missing="impute" with degree above 1, since the products '
                "depend on means that are not yet known. Use fit_stream, or SGDRegressor."
            )
        table = self._further_reader(X).table(X, y, sample_weight, self.n_jobs)
        basis = self._basis(table, objective)
        if fitted:
            self._check_source(table)
            self._require_same_terms(basis, table.n_targets)
            if self._moments is None:
                raise ValueError(
                    "partial_fit cannot go on from this fit, which kept no covariance matrix of "
                    "its rows. Use partial_fit from the first chunk on, or fit_stream."
                )
        if table.n_rows == 0 and table.n_dropped:
            return self._count_dropped(table)
        if table.n_rows == 0:
            table.require_rows()
        table = table.expanded(basis)
        _require_matrix(table, objective)
        with serial_blas(table.width):
            moments = table.moments()
            if not moments.weight:
                return self._count_dropped(table)
            so_far = self._design, getattr(self, "_moments", None)
            source, whole, kept = survey_after(*so_far, table, moments, bool(self.drop_first))
            assert whole is not None
            _require_matrix(source, objective, whole)
            self._check_design(source, is_open_ended=True)
            if basis is not None and not basis.movable:
                whole, kept = whole.in_basis(basis), kept and kept.in_basis(basis)
            problem = Problem(source, objective, self._tol(objective), max_iter=1)
            result = solve_moments(problem, whole, self._start(source, basis) if fitted else None)
            flat = np.ndim(self.coef_) == 1 if fitted else table.flat
            self._finish(problem, result, flat, kept, self._dropped_so_far(table), anew=not fitted)
        return self

    @property
    def _needs_fills_first(self) -> bool:
        """Whether moments depend on the fill values in a way that cannot be corrected later."""
        return self.missing == "impute" and self.degree > 1

    def _surveyed(self, source: Source, basis: Basis | None) -> Surveyed:
        """The source in its whole design and in this kind of basis, for as few passes as can be."""
        if source.design is None:
            return Surveyed(source.expanded(basis))
        is_resident, drop_first = source.resident is not None, bool(self.drop_first)
        if is_resident:
            self._check_design(source)  # before any work on a factor that is a mistake
        if self._needs_fills_first or (is_resident and not source.has_factors):
            surveyed = Surveyed(with_whole_design(source, drop_first).expanded(basis))
        else:
            surveyed = survey(source, basis, drop_first)
        if not is_resident:
            self._check_design(surveyed.source)
        return surveyed

    def _objective(self) -> Objective:
        parameters.check_number("tol", self.tol, "[0, inf)", also=["auto"])
        return super()._objective()

    def _tol(self, objective: Objective) -> float:
        if isinstance(self.tol, str):
            return 2e-5 if objective.loss.has_kink else 1e-9
        return float(self.tol)

    def _start(self, source: Source, basis: Basis | None) -> Start:
        """The last fit, as a start for one on this source, in this kind of basis."""
        model, old = self._model_in(source.design), self._model.basis
        epsilons = np.broadcast_to(np.array(self.epsilon_, object), len(model.thetas)).tolist()
        same_basis = old is None or basis is None or old.movable == basis.movable
        is_reusable = same_basis and source.design is None and self._design is None
        return Start(model, epsilons, self._moments if is_reusable else None)

    def _fit(self, source: Source, objective: Objective, watcher: Watcher) -> None:
        basis, is_warm = self._basis(source, objective), self.warm_start and hasattr(self, "_model")
        if is_warm:
            if source.n_features != self.n_features_in_:
                raise ValueError(
                    f"warm_start needs the {self.n_features_in_} columns of the last fit, but X "
                    f"has {source.n_features}."
                )
            self._require_same_terms(basis, source.n_targets)
        source, moments, kept = self._surveyed(source, basis)
        if not (source.repeatable or _has_matrix(source, objective, moments)):
            raise ValueError(f"Over {MAX_MOMENT_WIDTH:,} terms need several passes. {ONE_SHOT}")
        start = self._start(source, basis) if is_warm else None
        tol = self._tol(objective)
        problem = Problem(source, objective, tol, self.max_iter, self.warm_start, moments)

        def observe(value: float, result: Callable[[], FitResult]) -> bool:
            return watcher.after_pass(value, lambda: self._fitted(source, result(), source.flat))

        with serial_blas(source.width):
            result = solve(problem, start, observe)
        kept = kept or result.moments
        most = math.inf if self.warm_start else (_KEPT_WIDTH + source.n_targets) ** 2
        kept = kept if kept and kept.has_products and kept.n_values <= most else None
        self._finish(problem, result, source.flat, kept, source.n_dropped, anew=True)

    def _fitted(self, source: Source, result: FitResult, flat: bool) -> dict[str, Any]:
        attributes = self._attributes(source, result.model, result.powers, flat)
        epsilons = result.epsilons
        gaps = result.gaps if result.is_proved else [math.nan] * len(result.gaps)
        return attributes | {
            "intercept_": attributes["intercept_"][0] if flat else attributes["intercept_"],
            "n_iter_": len(result.history),
            "loss_history_": result.history,
            "converged_": result.reason == "converged",
            "optimality_gap_": gaps[0] if flat else np.array(gaps),
            "stop_reason_": result.reason,
            "epsilon_": epsilons[0] if flat or None in epsilons else np.array(epsilons),
            "n_samples_seen_": result.n_rows,
            "_loss": sum(result.values) / len(result.values),
            "_coef_cancels": result.model.cancels(result.powers, result.target_sizes),
            "_degenerate": (result.constant, result.collinear),
        }

    def _finish(
        self,
        problem: Problem,
        result: FitResult,
        flat: bool,
        kept: Moments | None,
        n_dropped: int,
        *,
        anew: bool,
    ) -> None:
        if result.obstacle is not None:
            warn(convergence_message(problem, result), ConvergenceWarning)
        own = {"_moments": kept and kept.compact(), "n_dropped_": n_dropped}
        self._commit(self._fitted(problem.source, result, flat) | own, anew=anew)
