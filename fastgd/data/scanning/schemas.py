"""One Arrow schema for many files, and the columns that are only pandas' saved index."""

import re
from collections.abc import Iterable
from typing import Any

from fastgd.extras import require

# What pandas, Dask and a round trip through CSV call an index that has no name of its own.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?|")


def saved_index(names: Iterable[str], pandas_metadata: Iterable[dict[str, Any] | None]) -> set[str]:
    """The columns that pandas wrote for an index, by their names and by the files' metadata."""
    found = {name for name in names if _UNNAMED_INDEX.fullmatch(name)}
    for metadata in filter(None, pandas_metadata):
        saved = metadata.get("index_columns", [])
        found.update(name for name in saved if isinstance(name, str))  # a range is no column
    return found


def common_type(first: Any, second: Any) -> Any:
    """The Arrow type that holds the values of both as exactly as a fit reads them, or None."""
    pa = require("pyarrow", "arrow")
    types = pa.types
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    pair = [kind.value_type if types.is_dictionary(kind) else kind for kind in (first, second)]
    if all(types.is_integer(kind) and kind != pa.uint64() for kind in pair):
        return pa.int64()
    numeric = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean
    if all(any(test(kind) for test in numeric) for kind in pair):
        return pa.float64()
    texts = types.is_string, types.is_large_string, types.is_string_view
    if all(any(test(kind) for test in texts) for kind in pair):
        return pa.large_string()
    try:
        schemas = [pa.schema({"column": kind}) for kind in pair]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def unified(columns: list[str], schemas: dict[str, Any]) -> Any:
    """The schema that holds these columns of every file. ``schemas`` is keyed by path."""
    pa, fields = require("pyarrow", "arrow"), {}
    for name in columns:
        widest, widest_path = pa.null(), ""
        for path, schema in schemas.items():
            positions = schema.get_all_field_indices(name)
            if len(positions) != 1:
                raise ValueError(
                    f"Column {name!r} is {'repeated in' if positions else 'missing from'} {path}. "
                    "Leave that file out, or name features that every file has."
                )
            kind = schema.field(positions[0]).type
            common = common_type(widest, kind)
            if common is None:
                raise ValueError(
                    f"Column {name!r} has the type {kind} in {path}, but {widest} in {widest_path}."
                )
            if common != widest:
                widest, widest_path = common, path
        if pa.types.is_dictionary(widest):  # the files' dictionaries together may need more indices
            widest = pa.dictionary(pa.int32(), widest.value_type, widest.ordered)
        fields[name] = widest
    return pa.schema(fields)
