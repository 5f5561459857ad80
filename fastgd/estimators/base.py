"""What the two estimators share: checks, predictions, names, progress and pickling.

A fit works on its own objects and sets all of its attributes at the very end, so that an error or
an interrupt leaves the estimator as it was.
"""

import functools
import math
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fastgd import parameters
from fastgd.data.cells import as_numbers, check_finite
from fastgd.data.chunked import cluster, dask_rows
from fastgd.data.gpu import device
from fastgd.data.labels import as_text, require_same_labels, require_same_target_order
from fastgd.data.memory.containers import Matrix, as_matrix, check_shape, is_sparse
from fastgd.data.memory.features import Features
from fastgd.data.moments import Moments
from fastgd.data.polynomial import MAX_DEGREE, Basis, term_names
from fastgd.data.reading import as_source
from fastgd.data.source import Source
from fastgd.estimators import storage
from fastgd.estimators.callbacks import CallbackSupportMixin
from fastgd.estimators.summary import Summary, centered_form, summarize
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Array, Floats
from fastgd.solvers.losses import LOSSES
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective, mean_losses
from fastgd.solvers.optimum.null_space import collinear_terms
from fastgd.solvers.penalty import Penalty
from fastgd.warn import warn

_FLOAT = np.dtype(np.float64)
_DEFAULT_QUANTILE, _DEFAULT_L1_RATIO = 0.5, 0.15
_L1_SHARES = {"l2": 0.0, "l1": 1.0, None: 0.0}  # of the penalties that have no l1_ratio


def _are_names(labels: list[Any] | None) -> bool:
    """Whether scikit-learn would count these labels as feature names."""
    return labels is not None and all(isinstance(label, str) for label in labels)


def _as_coefficients(values: Any, name: str) -> Array:
    if values is None:
        raise ValueError(
            f"{name} is None, and must hold numbers. To start afresh, use a new estimator or "
            "sklearn.base.clone."
        )
    return as_numbers(values, name)


def _predict(model: Model, flat: bool, n_jobs: int | None, matrix: Matrix) -> Floats:
    fitted = Features(matrix, model.basis, n_jobs).predict(model.center, model.thetas)
    return fitted[:, 0] if flat else fitted


class LinearModel(CallbackSupportMixin, RegressorMixin, BaseEstimator):
    """The base of ``GDRegressor`` and ``SGDRegressor``."""

    loss: str
    epsilon: float | str
    quantile: float
    penalty: str | None
    alpha: float
    l1_ratio: float
    degree: int
    interaction_only: bool
    fit_intercept: bool
    max_iter: int
    warm_start: bool
    n_jobs: int | None
    random_state: Any
    verbose: int

    coef_: Any
    intercept_: Any
    n_features_in_: int
    _model: Model  # accurate to compute with, where there are polynomial terms
    _moments: Moments | None
    _loss: float  # the objective of the fitted model, or NaN if it was not measured
    _coef_cancels = False  # whether ``coef_`` loses digits that ``_model`` keeps
    _other_labels: list[str] | None = None  # X's labels as text, if they are not feature names
    _target_labels: list[str] | None = None

    def _objective(self) -> Objective:
        """Check the shared parameters, and return what they ask to minimise."""
        parameters.check_choice("loss", self.loss, LOSSES)
        limits = "(0, inf)" if LOSSES[self.loss]().needs_positive_epsilon else "[0, inf)"
        parameters.check_number("epsilon", self.epsilon, limits, also=["auto"])
        parameters.check_number("quantile", self.quantile, "(0, 1)")
        parameters.check_choice("penalty", self.penalty, ["l2", "l1", "elasticnet", None])
        parameters.check_number("alpha", self.alpha, "[0, inf)")
        unused = [] if self.penalty == "elasticnet" else [None]
        parameters.check_number("l1_ratio", self.l1_ratio, "[0, 1]", also=unused)
        parameters.check_integer("degree", self.degree, 1, MAX_DEGREE)
        parameters.check_integer("max_iter", self.max_iter, 1)
        parameters.check_integer("verbose", self.verbose, 0)
        parameters.check_n_jobs(self.n_jobs)
        parameters.check_seed(self.random_state)
        for name in "interaction_only", "fit_intercept", "warm_start":
            parameters.check_flag(name, getattr(self, name))
        self._warn_of_idle_parameters()
        alpha = float(self.alpha) if self.penalty else 0.0
        share = float(_L1_SHARES.get(self.penalty, self.l1_ratio))
        epsilon = None if isinstance(self.epsilon, str) else float(self.epsilon)
        loss = LOSSES[self.loss](epsilon, float(self.quantile))
        penalty = Penalty(l1=alpha * share, l2=alpha * (1.0 - share))
        return Objective(loss, penalty, bool(self.fit_intercept))

    def _warn_of_idle_parameters(self) -> None:
        """Warn of a value that asks for a model which the other parameters rule out."""
        if self.penalty in ("l1", "elasticnet") and self.alpha == 0:
            warn(f"penalty={self.penalty!r} has no effect while alpha=0: nothing is penalised.")
        if self.quantile != _DEFAULT_QUANTILE and not LOSSES[self.loss].uses_quantile:
            warn(
                f"quantile={self.quantile} has no effect with loss={self.loss!r}. "
                'Use loss="quantile".'
            )
        share = _L1_SHARES.get(self.penalty, self.l1_ratio)
        if self.l1_ratio not in (share, _DEFAULT_L1_RATIO, None):
            warn(
                f"l1_ratio={self.l1_ratio} has no effect with penalty={self.penalty!r}. "
                'Use penalty="elasticnet".'
            )

    def _basis(self, n_features: int, objective: Objective, movable: bool = True) -> Basis | None:
        if self.degree == 1:
            return None
        movable &= objective.fit_intercept and not objective.penalty
        return Basis.plain(n_features, int(self.degree), bool(self.interaction_only), movable)

    def _fitted_labels(self) -> list[str] | None:
        """The labels of the fit's columns as text, if it had any."""
        names = getattr(self, "feature_names_in_", None)
        return self._other_labels if names is None else list(names)

    def _check_columns(self, n_features: int, labels: list[Any] | None) -> None:
        """Require the columns of the fit. The messages are those of scikit-learn's estimators."""
        fitted, name = self._fitted_labels(), type(self).__name__
        if not hasattr(self, "n_features_in_"):  # the user has set coef_ by hand
            if n_features != (expected := self._powers().shape[1] - 1):
                raise ValueError(f"X has {n_features} columns, but coef_ has {expected}.")
            return
        if fitted is not None and labels is not None:
            require_same_labels(fitted, as_text(labels))
        if n_features != self.n_features_in_:
            raise ValueError(
                f"X has {n_features} features, but {name} is expecting {self.n_features_in_} "
                "features as input."
            )
        if labels is None and hasattr(self, "feature_names_in_"):
            warn(f"X does not have valid feature names, but {name} was fitted with feature names")
        elif fitted is None and _are_names(labels):
            warn(f"X has feature names, but {name} was fitted without feature names")

    def _check_source(self, source: Source) -> None:
        """Require the columns of the fit, in X and in y."""
        self._check_columns(source.n_features, source.labels)
        require_same_target_order(self._target_labels, source.target_labels)

    def _require_same_terms(self, basis: Basis | None, n_targets: int) -> None:
        """Refuse to go on from a model with other terms or targets."""
        model = self._current()
        shapes = {(b.degree, b.interaction_only) if b else (1, False) for b in (basis, model.basis)}
        if len(shapes) > 1:
            raise ValueError(
                "degree or interaction_only has changed since the last fit. Start anew."
            )
        if n_targets != len(model.thetas):
            raise ValueError(f"y has {n_targets} targets, but the model has {len(model.thetas)}.")

    def _attributes(
        self, source: Source, model: Model, powers: Floats, flat: bool
    ) -> dict[str, Any]:
        """The attributes that predictions need."""
        coef, intercept = powers[:, :-1].copy(), powers[:, -1].copy()
        return self._column_attributes(source) | {
            "coef_": coef[0] if flat else coef,
            "intercept_": intercept,
            "_model": model,
            "_published": powers.copy(),
        }

    @staticmethod
    def _column_attributes(source: Source) -> dict[str, Any]:
        """The attributes by which later calls check their columns."""
        attributes: dict[str, Any] = {"n_features_in_": source.n_features}
        if _are_names(source.labels):
            attributes["feature_names_in_"] = np.array(as_text(source.labels), dtype=object)
        elif source.labels is not None:
            attributes["_other_labels"] = as_text(source.labels)
        if source.target_labels is not None:
            attributes["_target_labels"] = as_text(source.target_labels)
        return attributes

    def _commit(self, attributes: dict[str, Any], *, anew: bool) -> None:
        """Set every fitted attribute in one step. The labels are those of a fit's first rows."""
        kept = dict(vars(self))
        for name in "feature_names_in_", "_other_labels", "_target_labels":
            (kept if anew else attributes).pop(name, None)  # all else is always set
        self.__dict__ = kept | attributes

    def _powers(self) -> Floats:
        """``coef_`` and ``intercept_`` as they now stand, a row for each target."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # for its message
        coef = self.coef_.toarray() if is_sparse(self.coef_) else self.coef_
        coef = np.atleast_2d(_as_coefficients(coef, "coef_"))
        intercept = _as_coefficients(getattr(self, "intercept_", None), "intercept_")
        if coef.ndim > 2 or intercept.shape not in ((), (1,), (len(coef),)):
            raise ValueError(
                f"coef_ must have a row, and intercept_ a value, for each target; got the shapes "
                f"{np.shape(self.coef_)} and {intercept.shape}."
            )
        powers = np.empty((len(coef), coef.shape[1] + 1))
        powers[:, :-1], powers[:, -1] = coef, intercept
        return powers

    def _current(self) -> Model:
        """The fitted model, or the one that the user has since written into the attributes."""
        powers, model = self._powers(), getattr(self, "_model", None)
        if model is not None and powers.tobytes() == self._published.tobytes():
            return model
        check_finite(powers[:, :-1], "coef_")
        check_finite(powers[:, -1], "intercept_")
        if model is not None and powers.shape[1] != model.thetas.shape[1]:
            raise ValueError(
                f"coef_ has {powers.shape[1] - 1} values for each target, but the model has "
                f"{model.thetas.shape[1] - 1} terms."
            )
        basis = model and model.basis
        plain = basis and Basis.plain(basis.n_features, basis.degree, basis.interaction_only, False)
        return Model(plain or None, np.zeros(powers.shape[1] - 1), powers)

    def predict(self, X: Any) -> Any:
        """Predict with the fitted model.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, Dask collection or CUDA array
            Rows with the columns of the fit.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions: a lazy Dask array for Dask input, and on the GPU for input there.
        """
        attributes = vars(self)
        if type(X) is np.ndarray and 0 < X.size <= 4096 and "feature_names_in_" not in attributes:
            # For a few rows, setting up a pass would cost many times the arithmetic.
            coef = attributes.get("coef_")
            if (
                type(coef) is np.ndarray
                and X.dtype == coef.dtype == _FLOAT
                and attributes.get("intercept_") is not None
                and not self._coef_cancels
                and X.shape[1:] == coef.shape == (attributes.get("n_features_in_"),)
            ):
                fitted = X.dot(coef) + self.intercept_
                if math.isfinite(fitted[0] if len(fitted) == 1 else fitted.sum()):
                    return fitted
        model = self._current()
        flat = len(model.thetas) == 1 and (is_sparse(self.coef_) or np.ndim(self.coef_) == 1)
        if dask_rows.is_dask(X):
            check_shape(X.shape, "X")
            self._check_columns(X.shape[1], dask_rows.declared_labels(X))
            predict = functools.partial(_predict, model, flat, 1)  # Dask runs a task on each core
            return cluster.map_rows(predict, X, () if flat else (len(model.thetas),))
        if device.is_on_device(X):
            self._check_columns(X.shape[-1], None)
            fitted = device.predict(X, model.basis, model.center, model.thetas)
            return fitted[:, 0] if flat else fitted
        matrix = as_matrix(X, self.n_jobs)
        self._check_columns(matrix.layout.width, matrix.labels)
        return _predict(model, flat, self.n_jobs, matrix)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R squared, averaged over the targets.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or Dask collection
            Rows with the columns of the fit.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_samples,), optional
            A weight for each row.

        Returns
        -------
        float
            1 for perfect predictions, 0 for those no better than the mean, NaN for a single row.
        """
        model, source = self._current(), as_source(X, y, sample_weight, self.n_jobs)
        self._check_source(source)
        if source.n_targets != len(model.thetas):
            raise ValueError(
                f"y has {source.n_targets} targets, but the model has {len(model.thetas)}."
            )
        spread = source.target_moments()
        errors = 2 * mean_losses(source, spread.weight, model, [SQUARED] * source.n_targets)
        pairs = zip(errors.tolist(), spread.variance[spread.width :].tolist(), strict=True)
        shares = [error / variance if variance > 0 else error > 0 for error, variance in pairs]
        return 1.0 - sum(shares) / len(shares) if spread.n_rows > 1 else math.nan

    @property
    def term_names_(self) -> Any:
        """A name for each coefficient."""
        basis = self._model.basis
        shape = (basis.degree, basis.interaction_only) if basis else (1, False)
        return np.array(term_names(self._column_names(), *shape), dtype=object)

    def _column_names(self) -> list[str]:
        numbered = [f"x{j}" for j in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))

    def summary(self) -> Summary:
        """Describe the fit.

        Returns
        -------
        str
            The terms and coefficients in the user's units, the rows used, the loss, the passes,
            why the fit stopped, and any constant or collinear terms. Where those coefficients
            cancel, it adds the centred form that ``predict`` uses.
        """
        powers = self._powers()
        constant, collinear = self._degenerate
        if (moments := self._moments) is not None and moments.covariance.ndim == 2:
            collinear = collinear_terms(moments)
        model = self._current()
        cancels = model is self._model and (self._coef_cancels or model.cancels(powers))
        centered = centered_form(model, self._column_names()) if cancels else []
        return summarize(self, powers, self._loss, constant, collinear, centered)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return storage.to_state(
            {name: value for name, value in vars(self).items() if name != "_feeder"}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(storage.from_state(state))
