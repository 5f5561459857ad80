"""The columns of pandas, Polars and PyArrow tables, as NumPy arrays: views, where they can be."""

import functools
import re
import sys
from collections import Counter
from typing import Any

import narwhals as nw
import numpy as np

from fastgd.data.cells import TEXT_ADVICE, as_numbers
from fastgd.data.labels import as_text
from fastgd.kernels.machine.arrays import EPS, EPS32, Array, Floats

_SHORT_ROWS, _SHORT_VALUES = 2048, 2**20  # within both, copying a column beats asking where it is
# A frame becomes CSR if it stores under this share of its cells. Building that takes 36 bytes for
# each stored value, and a dense column 8 for each cell.
_SPARSE_SHARE = 0.25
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
    if len(set(names := as_text(labels))) < len(labels):
        twice = next(label for label, count in Counter(names).items() if count > 1)
        raise ValueError(f"{name} has more than one column named {twice!r}.")
    return labels


def holds_only_numbers(X: Any) -> bool:
    """Whether X is no table, or one whose types rule out a factor. This is the quick test."""
    if isinstance(X, np.ndarray):
        return True
    if _is(X, "pandas", "DataFrame"):
        return all(kind.kind in "fiub" for kind in set(X.dtypes.tolist()))
    if _is(X, "polars", "DataFrame"):
        return all(map(is_plain, set(X.dtypes)))
    if _is(X, "pyarrow", "Table") or _is(X, "pyarrow", "RecordBatch"):
        types = sys.modules["pyarrow"].types
        return all(types.is_floating(kind) or types.is_integer(kind) for kind in X.schema.types)
    return True


def natives_of(X: Any) -> list[Any]:
    """A table's columns, in its own library's type."""
    if _is(X, "pandas", "DataFrame"):
        return [column for _, column in X.items()]
    return list(X.get_columns() if _is(X, "polars", "DataFrame") else X.columns)


def as_narwhals(column: Any) -> nw.Series[Any]:
    """One column, behind the interface that is the same for every library."""
    if _is(column, "pyarrow", "Array"):
        column = sys.modules["pyarrow"].chunked_array([column])
    return nw.from_native(column, series_only=True)


def takeable(values: Any) -> Any:
    """An Arrow array or table without what ``take`` refuses: views, and nulls in dictionaries."""
    pa = sys.modules["pyarrow"]
    if isinstance(values, pa.Table | pa.RecordBatch):
        return pa.table(list(map(takeable, values.columns)), values.column_names)
    is_dictionary = pa.types.is_dictionary(values.type)
    if is_dictionary and any(part.dictionary.null_count for part in getattr(values, "chunks", [])):
        return values.cast(values.type.value_type)
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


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
        plain = short and all(map(is_plain, set(X.dtypes)))
        return X.to_numpy() if plain else None
    if not _is(X, "pandas", "DataFrame"):
        return None
    if not all(isinstance(kind, np.dtype) for kind in X.dtypes.tolist()):
        return None  # one array would hide the nulls of nullable columns, and fill sparse ones
    head = X if short else X.iloc[:1]
    block: Array = head.to_numpy()
    if block.dtype.kind not in "fiub":
        return None
    if np.may_share_memory(block, head.to_numpy()):
        return block if short else X.to_numpy()
    return block if short else None


def _is_zero(fill_value: Any) -> bool:
    return fill_value is not sys.modules["pandas"].NA and bool(fill_value == 0)


def as_sparse(X: Any, name: str) -> Any:
    """A pandas frame that is mostly sparse columns, as a SciPy matrix. Otherwise None."""
    if not _is(X, "pandas", "DataFrame"):
        return None
    sparse_type = sys.modules["pandas"].SparseDtype
    omits_zeros = [
        isinstance(kind, sparse_type) and kind.subtype.kind in "fiub" and _is_zero(kind.fill_value)
        for kind in X.dtypes
    ]
    if not any(omits_zeros):
        return None
    from scipy import sparse

    columns = list(zip(X.items(), omits_zeros, strict=True))
    counts = [column.array.npoints if omits else len(X) for (_, column), omits in columns]
    if sum(counts) >= _SPARSE_SHARE * X.size:
        return None
    rows, values = [], []
    for (label, column), omits in columns:
        if omits:
            rows.append(column.array.sp_index.indices)
            values.append(column.array.sp_values)
        else:
            rows.append(np.arange(len(X), dtype=np.int32))
            values.extend(chunks_of(column, name, label))
    stored = np.concatenate(values, dtype=np.float64), np.concatenate(rows), np.cumsum([0, *counts])
    return sparse.csc_array(stored, X.shape).tocsr()


def columns_of(X: Any, name: str) -> list[list[Array]]:
    """The chunks of each column of a table."""
    pairs = zip(natives_of(X), labels_of(X, name) or [], strict=True)
    return [chunks_of(column, name, label) for column, label in pairs]


def chunks_of(column: Any, name: str, label: Any = None) -> list[Array]:
    """The chunks of one column, of which there may be none. Nulls become NaN."""
    if _is(column, "pandas", "Series"):
        parts = _pandas_parts(column)
    else:
        parts = _polars_parts(column) if _is(column, "polars", "Series") else _arrow_parts(column)
    if parts is None and as_narwhals(column).null_count() == len(column) > 0:
        parts = [np.full(len(column), np.nan)]  # readers give any type to a column without values
    if parts is None:
        kind = column.dtype if hasattr(column, "dtype") else column.type
        where = name if label is None else f"{name}, column {label!r}"
        advice = TEXT_ADVICE if name == "X" else "Convert it to numbers first."
        raise ValueError(f"{where} has the type {kind}. {advice}")
    return [as_numbers(part, name, label) for part in parts if len(part)]


def _pandas_parts(column: Any) -> list[Array] | None:
    kind = column.dtype
    if hasattr(kind, "pyarrow_dtype"):
        return _arrow_parts(column.array.__arrow_array__())
    if kind.kind not in "fiubc" and kind != np.dtype(object):
        return None
    if (isinstance(kind, np.dtype) and kind.kind != "O") or not column.hasnans:
        return [column.to_numpy()]
    return [column.to_numpy(np.float64 if kind.kind in "fiub" else object, na_value=np.nan)]


def _polars_parts(column: Any) -> list[Array] | None:
    kind = column.dtype
    if not is_plain(kind):
        if kind.is_numeric() or kind.to_python() is type(None):
            column = column.cast(float)
        elif kind.to_python() not in (bool, object):
            return None
    chunks = column.get_chunks() if column.n_chunks() > 1 else [column]
    return [chunk.to_numpy() for chunk in chunks]


@functools.lru_cache
def is_plain(kind: Any) -> bool:
    """Whether a Polars type is a number that NumPy has too."""
    return (kind.is_float() or kind.is_integer()) and "128" not in str(kind)


def _arrow_parts(column: Any) -> list[Array] | None:
    types = sys.modules["pyarrow"].types
    tests = types.is_floating, types.is_integer, types.is_boolean, types.is_decimal, types.is_null
    if not any(test(column.type) for test in tests):
        return None
    return [part.to_numpy(zero_copy_only=False) for part in getattr(column, "chunks", [column])]
