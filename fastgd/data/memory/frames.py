"""The columns of pandas, Polars and PyArrow tables, as NumPy arrays: views, where they can be."""

import functools
import re
import sys
from collections import Counter
from typing import Any

import numpy as np

from fastgd.data.cells import as_numbers
from fastgd.kernels.machine.arrays import EPS, EPS32, Array, Floats

_SHORT_ROWS, _SHORT_VALUES = 2048, 2**20  # within both, copying a column beats asking where it is
# The names that the three libraries give to floats of under 64 bits.
_SINGLE = re.compile(r"[Ff]loat(16|32)|float(?!64)")


def _is(X: Any, library: str, kind: str) -> bool:
    """``isinstance``, without importing a library that the user has not."""
    return isinstance(X, getattr(sys.modules.get(library), kind, ()))


def is_series(X: Any) -> bool:
    """Whether this is one column."""
    series = _is(X, "pandas", "Series") or _is(X, "polars", "Series")
    return series or _is(X, "pyarrow", "ChunkedArray") or _is(X, "pyarrow", "Array")


def labels_of(X: Any, name: str) -> list[Any] | None:
    """The names of a table's columns, or None if it is no table."""
    if isinstance(X, np.ndarray):
        return None
    if _is(X, "pandas", "DataFrame"):
        labels: list[Any] = X.columns.tolist()
    elif _is(X, "polars", "DataFrame"):
        labels = X.columns
    elif _is(X, "pyarrow", "Table") or _is(X, "pyarrow", "RecordBatch"):
        labels = X.column_names
    elif _is(X, "polars", "LazyFrame") or _is(X, "dask.dataframe", "DataFrame"):
        raise TypeError(
            "A lazy frame cannot be used here. Collect it first; or fit a Dask frame with fit, and "
            "a Polars one with fit_stream and fastgd.scan."
        )
    else:
        return None
    if len(set(labels)) < len(labels):
        twice = next(label for label, count in Counter(labels).items() if count > 1)
        raise ValueError(f"{name} has more than one column named {twice!r}.")
    return labels


def precisions_of(X: Any) -> Floats:
    """The relative spacing of the values in each column of a table, once they are read."""
    kinds = X.schema.types if type(X).__module__.startswith("pyarrow") else X.dtypes
    return np.array([EPS32 if _SINGLE.search(str(kind)) else EPS for kind in kinds])


def as_block(X: Any) -> Array | None:
    """A table as one array, if it is stored as one or is short. Otherwise None."""
    m, d = X.shape
    short = m <= _SHORT_ROWS and m * d <= _SHORT_VALUES
    if d == 0:
        return np.empty((m, 0))
    if _is(X, "polars", "DataFrame"):
        plain = short and all(map(_is_plain, set(X.dtypes)))
        return X.to_numpy() if plain else None
    if not _is(X, "pandas", "DataFrame"):
        return None
    if d == 1 and not isinstance(X.dtypes.iloc[0], np.dtype):  # a view that may hide its nulls
        return None
    head = X if short else X.iloc[:1]
    block: Array = head.to_numpy()
    if block.dtype.kind not in "fiub":
        return None
    if np.may_share_memory(block, head.to_numpy()):
        return block if short else X.to_numpy()
    return block if short and all(isinstance(kind, np.dtype) for kind in X.dtypes) else None


def columns_of(X: Any, name: str) -> list[list[Array]]:
    """The chunks of each column of a table."""
    if _is(X, "pandas", "DataFrame"):
        columns, read = X.items(), _pandas_parts
    elif _is(X, "polars", "DataFrame"):
        columns, read = zip(X.columns, X.get_columns(), strict=True), _polars_parts
    else:
        columns, read = zip(X.column_names, X.columns, strict=True), _arrow_parts
    return [_checked(read(column), column, name, label) for label, column in columns]


def chunks_of(column: Any, name: str) -> list[Array]:
    """The chunks of one column, of which there may be none. Nulls become NaN."""
    if _is(column, "pandas", "Series"):
        return _checked(_pandas_parts(column), column, name, None)
    read = _polars_parts if _is(column, "polars", "Series") else _arrow_parts
    return _checked(read(column), column, name, None)


def _checked(parts: list[Array] | None, column: Any, name: str, label: Any) -> list[Array]:
    if parts is None:
        kind = column.dtype if hasattr(column, "dtype") else column.type
        where = name if label is None else f"{name}, column {label!r}"
        raise ValueError(
            f"{where} has the type {kind}. Convert it to numbers first: "
            "one-hot encode categories and text, and turn dates into counts."
        )
    return [as_numbers(part, name, label) for part in parts if len(part)]


def _pandas_parts(column: Any) -> list[Array] | None:
    kind = column.dtype
    if hasattr(kind, "pyarrow_dtype"):
        return _arrow_parts(column.array.__arrow_array__())
    if kind.kind not in "fiubc" and kind != np.dtype(object):
        return None
    if (isinstance(kind, np.dtype) and kind.kind != "O") or not column.hasnans:
        return [column.to_numpy()]
    return [column.to_numpy(object, na_value=np.nan)]


def _polars_parts(column: Any) -> list[Array] | None:
    kind = column.dtype
    if not _is_plain(kind):
        if kind.is_numeric() or kind.to_python() is type(None):
            column = column.cast(float)
        elif kind.to_python() not in (bool, object):
            return None
    chunks = column.get_chunks() if column.n_chunks() > 1 else [column]
    return [chunk.to_numpy() for chunk in chunks]


@functools.lru_cache
def _is_plain(kind: Any) -> bool:
    """Whether a Polars type is a number that NumPy has too."""
    return (kind.is_float() or kind.is_integer()) and "128" not in str(kind)


def _arrow_parts(column: Any) -> list[Array] | None:
    types = sys.modules["pyarrow"].types
    tests = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal, types.is_null
    if not any(test(column.type) for test in tests):
        return None
    return [part.to_numpy(zero_copy_only=False) for part in getattr(column, "chunks", [column])]
