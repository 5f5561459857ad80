"""What an estimator knows of its columns: how to read more rows of them, and their terms' names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from fastgd import parameters
from fastgd.data.design.columns import FROM_DTYPE, named_columns
from fastgd.data.design.design import Design
from fastgd.data.design.reader import Encoding, Reader
from fastgd.data.labels import as_text, require_same_labels, require_same_target_order
from fastgd.data.memory.containers import check_shape
from fastgd.data.memory.frames import labels_of
from fastgd.data.source import Source
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.solvers.model import Model
from fastgd.warn import warn

# The rows with which a factor may be called an identifier. Early chunks meet mostly new levels.
_IDENTIFIER_ROWS, _IDENTIFIER_ROWS_SO_FAR = 30, 100_000
_UNKNOWN_CHOICES = "warn", "ignore", "error"


def _are_names(labels: list[Any] | None) -> bool:
    """Whether scikit-learn would count these labels as feature names."""
    return labels is not None and all(isinstance(label, str) for label in labels)


class FittedColumns(ABC):
    """The part of an estimator that holds the labels and the design of its fit."""

    categorical_features: Any
    drop_first: bool
    handle_unknown: str
    missing: str

    n_features_in_: int
    _model: Model
    _design: Design | None = None  # None if the columns were all numbers, and gaps were refused
    _other_labels: list[str] | None = None  # X's labels as text, if they are not feature names
    _target_labels: list[str] | None = None

    @abstractmethod
    def _powers(self) -> Floats:
        """``coef_`` and ``intercept_`` as they now stand, a row for each target."""

    def _check_column_parameters(self) -> None:
        parameters.check_flag("drop_first", self.drop_first)
        parameters.check_columns("categorical_features", self.categorical_features, FROM_DTYPE)
        parameters.check_choice("handle_unknown", self.handle_unknown, _UNKNOWN_CHOICES)
        parameters.check_choice("missing", self.missing, ["raise", "impute", "drop"])

    def _new_reader(self, chunks: Iterable[Any]) -> Reader:
        """The reader for a fit that starts anew."""
        encoding = Encoding(self.categorical_features, bool(self.drop_first), self.missing)
        return encoding.choose_reader(chunks)

    def _fitted_reader(self, chunks: Iterable[Any]) -> Reader:
        """The reader for rows like the fit's. A design must not be applied to other columns."""
        if self._design is None:
            return Reader()
        parameters.check_choice("handle_unknown", self.handle_unknown, _UNKNOWN_CHOICES)
        X = next(iter(chunks))
        shape = X.shape if hasattr(X, "shape") else np.array(X, object).shape
        labels = labels_of(X, "X")
        check_shape(shape, "X")
        self._require_columns(shape[1], labels)
        return Reader(self._design, handle_unknown=self.handle_unknown)

    def _further_reader(self, X: Any) -> Reader:
        """The reader for more rows of a fit, which may bring new levels and gaps."""
        if not hasattr(self, "_model"):
            return self._new_reader([X])
        reader, design = self._fitted_reader([X]), self._design
        if design is None and Encoding(self.categorical_features, missing=self.missing).is_default:
            return reader
        so_far = self._design_or_plain()
        named = named_columns(
            self.categorical_features, self._fitted_labels(), len(so_far.is_factor)
        )
        is_changed = self.missing != so_far.missing or (named & ~so_far.is_factor).any()
        if is_changed or (so_far.factors and self.drop_first != so_far.drop_first):
            raise ValueError(
                "categorical_features, drop_first or missing has changed since the last fit. "
                "Start anew."
            )
        return reader if design is None else Reader.discovering(design)

    def _dropped_so_far(self, table: Source) -> int:
        """The rows left out of this chunk of ``partial_fit``, and of those before it."""
        return int(getattr(self, "n_dropped_", 0)) + table.n_dropped

    def _count_dropped(self, table: Source) -> Self:
        """End ``partial_fit`` on a chunk that has nothing to learn from."""
        if table.n_dropped:
            self.n_dropped_ = self._dropped_so_far(table)
        return self

    @staticmethod
    def _check_design(source: Source, is_open_ended: bool = False) -> None:
        """Raise or warn for factors that look like mistakes."""
        if source.design is not None:
            least_rows = _IDENTIFIER_ROWS_SO_FAR if is_open_ended else _IDENTIFIER_ROWS
            source.design.check(source.labels, least_rows)

    def _fitted_labels(self) -> list[str] | None:
        """The labels of the fit's columns as text, if it had any."""
        names = getattr(self, "feature_names_in_", None)
        return self._other_labels if names is None else list(names)

    def _require_columns(self, n_features: int, labels: list[Any] | None) -> None:
        """Require the columns of the fit. The messages are those of scikit-learn's estimators."""
        if (fitted := self._fitted_labels()) is not None and labels is not None:
            require_same_labels(fitted, as_text(labels))
        if n_features != self.n_features_in_:
            raise ValueError(
                f"X has {n_features} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )

    def _check_columns(self, n_features: int, labels: list[Any] | None) -> None:
        """Require the columns of the fit, and warn if only one of the two has names."""
        fitted, name = self._fitted_labels(), type(self).__name__
        if not hasattr(self, "n_features_in_"):  # the user has set coef_ by hand
            if n_features != (expected := self._powers().shape[1] - 1):
                raise ValueError(f"X has {n_features} columns, but coef_ has {expected}.")
            return
        self._require_columns(n_features, labels)
        if labels is None and hasattr(self, "feature_names_in_"):
            warn(f"X does not have valid feature names, but {name} was fitted with feature names")
        elif fitted is None and _are_names(labels):
            warn(f"X has feature names, but {name} was fitted without feature names")

    def _check_source(self, source: Source) -> None:
        """Require the columns of the fit, in X and in y."""
        self._check_columns(source.n_features, source.labels)
        require_same_target_order(self._target_labels, source.target_labels)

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

    def _design_or_plain(self) -> Design:
        return self._design or Design.plain(self.n_features_in_)

    def _order(self) -> Indices:
        """The place in the model of each entry of ``coef_``."""
        return self._design_or_plain().order(self._model.basis)

    @property
    def term_names_(self) -> Any:
        """A name for each coefficient."""
        names = self._design_or_plain().term_names(self._column_names(), self._model.basis)
        return np.array(names, dtype=object)[self._order()]

    @property
    def categories_(self) -> dict[Any, Array]:
        """The levels of each factor, by the column's name or else its position."""
        design = self._design_or_plain()
        columns = design.of_factors(
            getattr(self, "feature_names_in_", range(len(design.is_factor)))
        )
        return {name: levels.listed() for name, levels in zip(columns, design.factors, strict=True)}

    def _column_names(self) -> list[str]:
        numbered = [f"x{j}" for j in range(self.n_features_in_)]
        return list(getattr(self, "feature_names_in_", numbered))
