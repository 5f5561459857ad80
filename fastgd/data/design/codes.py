"""A factor's column as integer codes and a dictionary, made by the library that holds it."""

import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from fastgd.data.cells import CODES
from fastgd.data.memory import frames
from fastgd.kernels.machine.arrays import Array, Indices

# Integers are their own codes if they span no more than this, or than there are rows.
_SMALL_RANGE = 2**16
_EXACT_INTEGERS = 2**53  # kernels read codes as float64


class Codes(NamedTuple):
    """Codes from ``lowest`` on stand for the ``size`` entries of a dictionary.

    Any other code, NaN included, is an empty cell. ``entries`` is asked only for those in use.
    """

    parts: list[Array]
    size: int
    entries: Callable[[Indices], Array]
    lowest: int = 0
    declared: Array | None = None  # the dictionary of an ordered type


def as_objects(values: list[Any]) -> Array:
    """A flat array, even of tuples."""
    return np.fromiter(values, object, len(values))


def _with_dictionary(parts: list[Array], dictionary: Any, is_ordered: bool = False) -> Codes:
    """``dictionary`` is a column of any library."""
    series = frames.as_narwhals(dictionary)
    if series.dtype.is_nested() or (len(series) and isinstance(series[0], dict | list)):
        raise TypeError(f"its values have the type {series.dtype}.")
    is_number = (series.dtype.is_integer() or series.dtype.is_float()) and not series.null_count()

    def entries(codes: Indices) -> Array:
        some = series if len(codes) == len(series) else series[codes]
        return some.to_numpy() if is_number else as_objects(some.to_list())

    declared = entries(np.arange(len(series))) if is_ordered else None
    return Codes(parts, len(series), entries, declared=declared)


def _integers_in_place(parts: list[Array]) -> Codes | None:
    """Whole numbers of a modest range as their own codes. None for any others."""
    lowest = min(np.fmin.reduce(part).item() for part in parts)
    highest = max(np.fmax.reduce(part).item() for part in parts)
    is_modest = highest - lowest < max(_SMALL_RANGE, sum(map(len, parts)))
    if not (is_modest and max(highest, -lowest) < _EXACT_INTEGERS):
        return None
    floats = (part for part in parts if part.dtype.kind == "f")
    if any((np.floor(part) < part).any() for part in floats):
        return None
    first = int(lowest)
    return Codes(parts, int(highest) - first + 1, lambda codes: codes + first, first)


def _from_numpy(values: Array) -> Codes:
    if values.dtype in CODES and len(values) and (codes := _integers_in_place([values])):
        return codes
    if values.dtype.kind == "O":  # whose values may not be comparable
        index: dict[Any, int] = {}
        codes_met = np.fromiter((index.setdefault(v, len(index)) for v in values), np.int32)
        return Codes([codes_met], len(index), as_objects(list(index)).take)
    distinct, inverse = np.unique(values, return_inverse=True)
    if values.dtype.kind in "mM":  # nanoseconds would become plain integers
        distinct = distinct.astype(f"{values.dtype.kind}8[us]")
    if values.dtype.kind not in "fiu":
        distinct = as_objects(distinct.tolist())
    return Codes([inverse.astype(np.int32)], len(distinct), distinct.take)


def _with_one_dictionary(chunks: list[Any]) -> list[Any]:
    """Arrow's own ``unify_dictionaries`` fails on nulls, and when the indices' type is outgrown."""
    pa = sys.modules["pyarrow"]
    if all(chunk.dictionary.equals(chunks[0].dictionary) for chunk in chunks[1:]):
        return chunks
    entries = pa.concat_arrays([chunk.dictionary for chunk in chunks]).dictionary_encode("encode")
    starts = itertools.accumulate((len(chunk.dictionary) for chunk in chunks), initial=0)
    return [
        entries[start:].take(chunk.indices) for start, chunk in zip(starts, chunks, strict=False)
    ]


def _from_arrow(column: Any) -> Codes:
    pa = sys.modules["pyarrow"]
    if pa.types.is_dictionary(column.type):
        chunks, is_ordered = _with_one_dictionary(column.chunks), column.type.ordered
    elif pa.types.is_integer(column.type) and not column.null_count and len(column):
        parts = [chunk.to_numpy() for chunk in column.chunks if len(chunk)]
        return _integers_in_place(parts) or _from_arrow(column.dictionary_encode())
    else:
        chunks, is_ordered = column.dictionary_encode("encode").chunks, False
    if not chunks or pa.types.is_null(chunks[-1].dictionary.type):
        return _from_numpy(np.full(len(column), np.nan))
    indices = (chunk.indices for chunk in chunks if len(chunk))
    parts = [
        (part.cast(pa.int32()).fill_null(-1) if part.null_count else part).to_numpy()
        for part in indices
    ]
    return _with_dictionary(parts, frames.takeable(chunks[-1].dictionary), is_ordered)


def _from_pandas(column: Any) -> Codes:
    pandas = sys.modules["pandas"]
    if isinstance(column.dtype, pandas.CategoricalDtype):
        values = column.array
        return _with_dictionary([values.codes], pandas.Series(values.categories), values.ordered)
    if isinstance(column.array, pandas.arrays.ArrowExtensionArray):
        return _from_arrow(column.array.__arrow_array__())
    if column.dtype in CODES:
        return _from_numpy(column.to_numpy())
    codes, distinct = column.factorize()
    return _with_dictionary([codes.astype(np.int32)], pandas.Series(distinct, dtype=distinct.dtype))


def _is_plain_integer(column: Any) -> bool:
    """Whether NumPy holds a Polars column's integers exactly. With nulls they become floats."""
    return column.dtype.is_integer() and frames.is_plain(column.dtype) and not column.null_count()


def _from_polars(column: Any) -> Codes:
    polars = sys.modules["polars"]
    if column.dtype == polars.String:
        # Polars' default categories are global, and would keep this column's text for ever.
        column = column.cast(polars.Categorical(polars.Categories.random()))
    kind = column.dtype
    if isinstance(kind, polars.Enum):
        codes = column.to_physical().fill_null(len(kind.categories))
        return _with_dictionary(frames.chunks_of(codes, "X"), kind.categories, is_ordered=True)
    if kind.is_float() or kind in (polars.Null, polars.Object) or _is_plain_integer(column):
        return _from_numpy(column.to_numpy())
    distinct = column.unique().drop_nulls()
    if not isinstance(kind, polars.Categorical):
        ranks = (column.rank("dense") - 1).fill_null(len(distinct))
        return _with_dictionary([ranks.to_numpy()], distinct.sort())
    # The dictionary may be shared with any number of other columns, so only its used part is read.
    used = distinct.to_physical().to_numpy()
    dictionary = np.full(int(used.max(initial=0)) + 1, None)
    dictionary[used] = distinct.to_list()
    codes = column.to_physical().fill_null(len(dictionary))
    return Codes(frames.chunks_of(codes, "X"), len(dictionary), dictionary.take)


def encode(column: Any) -> Codes:
    """The codes that a column already has, where they lie, or else new ones of 4 bytes."""
    if isinstance(column, np.ndarray):
        return _from_numpy(column)
    if nw.dependencies.is_pandas_series(column):
        return _from_pandas(column)
    if nw.dependencies.is_polars_series(column):
        return _from_polars(column)
    return _from_arrow(frames.as_narwhals(column).to_native())
