"""What the two estimators share: checks, predictions, names, progress and pickling.

A fit works on its own objects and sets all of its attributes at the very end, so that an error or
an interrupt leaves the estimator as it was.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from fastgd import parameters
from fastgd.data.cells import as_numbers, check_finite
from fastgd.data.chunked import cluster, dask_rows
from fastgd.data.chunked.stream import Stream, blaming_chunk, opened
from fastgd.data.design.change import Change
from fastgd.data.design.design import Design
from fastgd.data.design.reader import Reader
from fastgd.data.gpu import device
from fastgd.data.memory.containers import Matrix, check_shape, is_sparse
from fastgd.data.memory.features import Features
from fastgd.data.moments import Moments
from fastgd.data.polynomial import MAX_DEGREE, Basis
from fastgd.data.reading import as_source
from fastgd.data.source import Source
from fastgd.estimators import storage
from fastgd.estimators.callbacks import CallbackSupportMixin
from fastgd.estimators.columns import FittedColumns
from fastgd.estimators.scoring import is_stream, r_squared, rows_of
from fastgd.estimators.summary import Summary, centered_form, summarize
from fastgd.kernels.machine.arrays import Array, Floats
from fastgd.solvers.losses import LOSSES
from fastgd.solvers.model import Model
from fastgd.solvers.objective import Objective
from fastgd.solvers.optimum.null_space import collinear_terms
from fastgd.solvers.penalty import Penalty
from fastgd.warn import warn

_FLOAT = np.dtype(np.float64)
_DEFAULT_QUANTILE, _DEFAULT_L1_RATIO = 0.5, 0.15
_L1_SHARES = {"l2": 0.0, "l1": 1.0, None: 0.0}  # of the penalties that have no l1_ratio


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


def _predict_block(model: Model, flat: bool, reader: Reader, block: Any) -> Floats:
    return _predict(model, flat, 1, reader.matrix(block, 1))  # Dask runs a task on each core


class LinearModel(FittedColumns, CallbackSupportMixin, RegressorMixin, BaseEstimator):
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
    _model: Model  # accurate to compute with, where there are polynomial terms
    _moments: Moments | None
    _loss: float  # the objective of the fitted model, or NaN if it was not measured
    _coef_cancels = False  # whether ``coef_`` loses digits that ``_model`` keeps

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
        self._check_column_parameters()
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

    def _basis(self, source: Source, objective: Objective, movable: bool = True) -> Basis | None:
        design = source.design
        n_numbers = source.n_features if design is None else design.n_numbers
        if self.degree == 1 or not n_numbers:
            return None
        movable &= objective.fit_intercept and not objective.penalty
        basis = Basis.plain(n_numbers, int(self.degree), bool(self.interaction_only), movable)
        return basis if design is None else replace(basis, n_extra=design.n_extra)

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

    def _model_in(self, design: Design | None) -> Model:
        """The model as it stands, as a start for a fit in this design."""
        model, old = self._current(), self._design
        if design is old:
            return model
        plain = Design.plain(self.n_features_in_)
        if not np.array_equal((design or plain).is_factor, (old or plain).is_factor):
            raise ValueError("Other columns are factors than in the last fit. Start anew.")
        change = Change(old or plain, design or plain, model.basis)
        return model if change.is_identity else model.changed(change)

    def _attributes(
        self, source: Source, model: Model, powers: Floats, flat: bool
    ) -> dict[str, Any]:
        """The attributes that predictions need. ``powers`` are the model's, in solver order."""
        design = source.design
        if design is not None:
            if design.factors and not (design.drop_first or (self.penalty and self.alpha)):
                weights = [levels.weights for levels in design.factors]
                model = model.with_centered_levels(
                    design.spans(model.basis), weights, bool(self.fit_intercept)
                )
                powers = model.powers()
            powers = powers[:, np.append(design.order(model.basis), -1)]
        coef, intercept = powers[:, :-1].copy(), powers[:, -1].copy()
        return self._column_attributes(source) | {
            "coef_": coef[0] if flat else coef,
            "intercept_": intercept,
            "n_dropped_": source.n_dropped,
            "_design": design,
            "_model": model,
            "_published": powers.copy(),
        }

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
        if model is None:
            return Model(None, np.zeros(powers.shape[1] - 1), powers)
        if powers.shape[1] != self._published.shape[1]:
            raise ValueError(
                f"coef_ has {powers.shape[1] - 1} values for each target, but the model has "
                f"{self._published.shape[1] - 1} terms."
            )
        thetas = np.zeros((len(powers), model.thetas.shape[1]))
        thetas[:, np.append(self._order(), -1)] = powers
        return Model(model.basis and model.basis.of_x(), np.zeros(len(model.center)), thetas)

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
                and self._design is None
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
            reader = self._fitted_reader(cluster.blocks_of(X))
            predict = functools.partial(_predict_block, model, flat, reader)
            return cluster.map_rows(predict, X, () if flat else (len(model.thetas),))
        if self._design is None and device.is_on_device(X):
            self._check_columns(X.shape[-1], None)
            fitted = device.predict(X, model.basis, model.center, model.thetas)
            return fitted[:, 0] if flat else fitted
        matrix = self._fitted_reader([X]).matrix(X, self.n_jobs)
        if matrix.encoded is None:
            self._check_columns(matrix.layout.width, matrix.labels)
        else:
            self._check_columns(self.n_features_in_, matrix.encoded.labels)
        return _predict(model, flat, self.n_jobs, matrix)

    def predict_stream(self, chunks: Any) -> Iterator[Any]:
        """Predict for data that does not fit in memory, reading each chunk when it is needed.

        Parameters
        ----------
        chunks : iterable or callable
            An iterable, or a function that returns one, of X or of tuples that start with X.

        Returns
        -------
        iterator of ndarray
            The predictions for each chunk.
        """
        powers, numbered = self._powers(), opened(chunks)
        shape = (0,) if np.ndim(self.coef_) == 1 else (0, len(powers))

        def predict(index: int, chunk: Any) -> Any:
            X = rows_of(chunk)
            with blaming_chunk(index):
                return np.empty(shape) if getattr(X, "shape", ())[:1] == (0,) else self.predict(X)

        return (predict(index, chunk) for index, chunk in numbered)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R squared, averaged over the targets.

        Rows that ``missing`` leaves out of a fit are left out here too.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, Dask collection or stream
            Rows with the columns of the fit. A stream is as for ``fit_stream``, and is read once.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The true targets, unless X is a stream.
        sample_weight : array-like of shape (n_samples,), optional
            A weight for each row, unless X is a stream.

        Returns
        -------
        float
            1 for perfect predictions, 0 for those no better than the mean, NaN for a single row.
        """
        model = self._current()
        if y is None and sample_weight is None and is_stream(X):
            source: Source = Stream(X, self.n_jobs, self._fitted_reader)
        else:
            source = as_source(X, y, sample_weight, self.n_jobs, self._fitted_reader)
        self._check_source(source)
        if source.n_targets != len(model.thetas):
            raise ValueError(
                f"y has {source.n_targets} targets, but the model has {len(model.thetas)}."
            )
        return r_squared(source, model)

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
        if (moments := self._moments) is not None and moments.has_products:
            collinear = collinear_terms(moments)
        model, design, order = self._current(), self._design_or_plain(), self._order()
        cancels = model is self._model and (self._coef_cancels or model.cancels(model.powers()))
        centered = centered_form(model, design, self._column_names()) if cancels else []
        constant, collinear = (
            None if terms is None else np.flatnonzero(np.isin(order, terms))
            for terms in (constant, collinear)
        )
        return summarize(self, powers, self._loss, constant, collinear, centered)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.allow_nan = self.missing != "raise"
        tags.input_tags.sparse = self.missing == "raise"
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return storage.to_state(
            {name: value for name, value in vars(self).items() if name != "_feeder"}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(storage.from_state(state))
