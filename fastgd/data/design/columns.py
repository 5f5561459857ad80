"""The user's X split into numeric columns and factors, before any design gives them terms."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from fastgd.data.cells import as_numbers, masked_as_nan, precision_of, refuse_masked
from fastgd.data.design.codes import Codes, encode
from fastgd.data.gpu.device import is_on_device
from fastgd.data.labels import as_text
from fastgd.data.memory import frames
from fastgd.data.memory.containers import Matrix, as_matrix, check_shape, from_columns, is_sparse
from fastgd.kernels.machine.arrays import Array, Floats, Mask
from fastgd.kernels.machine.threads import in_parallel

FROM_DTYPE = "from_dtype"
_LOOKAHEAD_CELLS = 2**24  # that a stream may hold back while a column has been empty throughout
_THREADED_ROWS = 2**14  # with fewer, encoding a column takes less than waking a thread


def _holds_text(column: nw.Series[Any]) -> bool:
    if column.dtype == nw.Object:
        return any(issubclass(kind, str) for kind in set(map(type, column.to_list())))
    return column.dtype == nw.String


def _is_blank(column: nw.Series[Any]) -> bool:
    """Whether a column's type says nothing. Readers give any to a column that has no values."""
    if column.dtype in (nw.Categorical, nw.Enum):
        return False
    if not len(column):  # as in the empty frame by which Dask declares its types
        return getattr(column.to_native(), "dtype", None) == np.dtype(object)
    return column.head(1).null_count() == 1 and column.null_count() == len(column)


def named_columns(categorical_features: Any, labels: list[Any] | None, n_features: int) -> Mask:
    """The columns that the user has named, by label, by position or with a mask."""
    named = np.zeros(n_features, bool)
    if isinstance(categorical_features, str):
        return named
    given = list(categorical_features)
    if given and all(isinstance(item, bool | np.bool_) for item in given):
        if len(given) != n_features:
            raise ValueError(
                f"categorical_features has {len(given)} flags, but X has {n_features} columns."
            )
        return np.array(given)
    positions = {label: j for j, label in enumerate(as_text(labels) or [])}
    for item, text in zip(given, as_text(given), strict=True):
        is_position = isinstance(item, int | np.integer) and -n_features <= item < n_features
        if is_position and positions.get(text, item) != item:
            raise ValueError(
                f"categorical_features names {item}, which is one column's position and another's "
                f"label. Write {text!r} for the label, or use a flag for each column."
            )
        if not (is_position or text in positions):
            columns = f"the columns {labels}" if labels else f"{n_features} columns without names"
            raise ValueError(f"categorical_features names {item!r}, but X has {columns}.")
        named[item if is_position else positions[text]] = True
    return named


def _as_array(X: Any) -> Array:
    """Rows that are no frame, as a matrix of any type."""
    if is_sparse(X) or is_on_device(X):
        raise ValueError(
            "Factors and gaps are not available for a sparse X, or on a GPU. Leave "
            "categorical_features and missing at their defaults, or pass a frame or a NumPy array."
        )
    X = masked_as_nan(X)
    refuse_masked(X, "X")
    array = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
    check_shape(array.shape, "X")
    return array


class Kinds(NamedTuple):
    """For each column, whether it is a factor, and whether only its holding text makes it one."""

    is_factor: Mask
    is_inferred: Mask

    @classmethod
    def find(cls, X: Any, later: Iterator[Any], categorical_features: Any) -> "Kinds":
        """From the first chunk of X, and from later ones for columns that are empty in it."""
        labels = frames.labels_of(X, "X")
        n_features = _as_array(X).shape[1] if labels is None else len(labels)
        named = named_columns(categorical_features, labels, n_features)
        is_factor, is_text = named.copy(), np.zeros(n_features, bool)
        unknown = [] if labels is None else np.flatnonzero(~named).tolist()
        cells = 0
        while unknown and frames.labels_of(X, "X") == labels:
            natives = frames.natives_of(X)
            columns = {j: frames.as_narwhals(natives[j]) for j in unknown}
            for j, column in columns.items():
                is_text[j] = _holds_text(column)
                is_factor[j] = is_text[j] or column.dtype in (nw.Categorical, nw.Enum)
            unknown = [j for j in unknown if _is_blank(columns[j])]
            cells += len(X) * n_features
            X = next(later, None) if unknown and cells < _LOOKAHEAD_CELLS else None
        return cls(is_factor, is_text)


class RawColumns(NamedTuple):
    """The numeric columns as a matrix, and the codes of the others."""

    numbers: Matrix
    precisions: Floats
    codes: list[Codes]
    labels: list[Any] | None


def split(X: Any, is_factor: Mask, n_jobs: int | None) -> RawColumns:
    """Describe X, whose columns must be as many as ``is_factor`` has, in place where that pays."""
    labels = frames.labels_of(X, "X")
    X = _as_array(X) if labels is None else X
    check_shape(X.shape, "X")
    if X.shape[1] != len(is_factor):
        raise ValueError(f"the columns changed. X had {len(is_factor)}, and has {X.shape[1]}.")
    places = np.flatnonzero(~is_factor).tolist()
    names = [labels[j] for j in places] if labels else places
    if not is_factor.any():
        numbers = as_matrix(X, n_jobs)
        return RawColumns(numbers, numbers.precisions() * np.ones(len(places)), [], labels)
    columns = list(X.T) if labels is None else frames.natives_of(X)
    if labels is None:
        parts = [[as_numbers(columns[j], "X", j)] for j in places]
    else:
        parts = [frames.chunks_of(columns[j], "X", labels[j]) for j in places]
    numbers = Matrix(from_columns(parts), len(X), [part for column in parts for part in column])
    is_block = places and places[-1] - places[0] < len(places)
    if labels is None and is_block and X.dtype.kind in "fiu":  # rows are quicker to read whole
        numbers = as_matrix(X[:, places[0] : places[-1] + 1], n_jobs)
    precisions = [max((precision_of(part.dtype) for part in column), default=0) for column in parts]
    factors = np.flatnonzero(is_factor).tolist()
    codes: list[Any] = [None] * len(factors)

    def encode_one(f: int) -> None:
        try:
            codes[f] = encode(columns[factors[f]])
        except (TypeError, NotImplementedError) as error:
            label = labels[factors[f]] if labels else factors[f]
            raise ValueError(f"X, column {label!r} cannot be a factor: {error}") from error

    in_parallel(encode_one, len(factors), n_jobs if len(X) >= _THREADED_ROWS else 1)
    return RawColumns(numbers._replace(labels=names), np.array(precisions, float), codes, labels)
