"""From paths, folders and globs to Parquet files, and to the columns that folders' names hold."""

import contextlib
import glob
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from fastgd.extras import require

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class File(NamedTuple):
    """Where some rows are stored. Arrow's own fragment would keep the file's footer in memory."""

    path: str
    filesystem: Any
    format: Any
    partition: dict[str, Any]  # an Arrow scalar for each column that a folder's name stands for
    row_groups: list[int] | None = None  # None for all


def _has_wildcard(text: str) -> bool:
    return glob.escape(text) != text


def _matches(pattern: str, n_fixed: int) -> list[str]:
    """What a glob names, less the likes of ``_SUCCESS`` and ``_temporary``, which Arrow skips."""
    found = [
        path
        for path in sorted(glob.glob(pattern, recursive=True))
        if not any(part.startswith("_") for part in PurePath(path).parts[n_fixed:])
    ]
    if not found:
        raise FileNotFoundError(f"No file matches {pattern}.")
    return found


def _files_below(path: str) -> Iterator[tuple[File, Sequence[str]]]:
    """Each file, with its folders below the fixed part of the path."""
    pa, datasets = require("pyarrow", "arrow"), require("pyarrow.dataset", "arrow")
    is_uri = "://" in path
    if is_uri:
        filesystem, path = require("pyarrow.fs", "arrow").FileSystem.from_uri(path)
    else:
        filesystem, path = None, os.path.expanduser(path)
    is_glob = not is_uri and _has_wildcard(path) and not os.path.exists(path)
    parts = PurePath(path).parts
    if is_glob:
        parts = tuple(itertools.takewhile(lambda part: not _has_wildcard(part), parts))
    files: dict[str, File] = {}  # by path, since ** matches both a folder and its files
    parquet = datasets.ParquetFileFormat()
    for match in _matches(path, len(parts)) if is_glob else [path]:
        # Given a schema, Arrow opens no file.
        listing = datasets.dataset(match, pa.schema([]), parquet, filesystem)
        files |= {name: File(name, listing.filesystem, parquet, {}) for name in listing.files}
    for name, file in files.items():
        yield file, PurePath(name).parts[len(parts) : -1]


def _typed(texts: list[str | None]) -> Any:
    """Partition values as an Arrow array: of numbers, if they all are."""
    pa = require("pyarrow", "arrow")
    values = pa.array(texts, pa.string())
    for kind in pa.int64(), pa.float64():
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(kind)
    return values


def find_files(paths: Sequence[str | os.PathLike[str]]) -> list[File]:
    """The Parquet files, with their Hive partition columns.

    Arrow's own discovery also takes folders above a file, and fails on a column that is in the
    files as well, as Polars writes it.
    """
    files = []
    values: dict[str, list[tuple[File, str | None]]] = defaultdict(list)
    for path in paths:
        for file, folders in _files_below(os.fspath(path)):
            files.append(file)
            for name, text in (folder.split("=", 1) for folder in folders if "=" in folder):
                values[unquote(name)].append((file, None if text == _HIVE_NULL else unquote(text)))
    for name, pairs in values.items():
        for (file, _), value in zip(pairs, _typed([text for _, text in pairs]), strict=True):
            file.partition[name] = value
    return files
