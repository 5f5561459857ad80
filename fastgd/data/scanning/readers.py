"""The three kinds of table that ``scan`` reads in batches: files, other datasets, lazy frames."""

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, Protocol

import narwhals as nw

from fastgd.data.scanning.paths import File, find_files
from fastgd.data.scanning.schemas import saved_index, unified
from fastgd.extras import require

_BUFFER_BYTES = 2**16  # read at a time from a Parquet column, in place of a whole row group
_SCANNED_FILE = re.compile(r"Parquet SCAN \[(.+?)(?:, .*)?\]$", re.MULTILINE)  # in Polars' plans


class Reader(Protocol):
    """A table that need not fit in memory."""

    names: list[str]
    index: set[str]  # the columns that pandas saved for its index

    def check(self, columns: list[str]) -> None:
        """Raise unless these columns can be read without loss."""

    def batches(self, columns: list[str], size: int) -> Iterator[Any]:
        """These columns, as Arrow or Polars tables of about ``size`` rows."""


def _is_parquet(file_format: Any) -> bool:
    return isinstance(file_format, require("pyarrow.dataset", "arrow").ParquetFileFormat)


def _stored_schema(file: File) -> Any:
    """A file's own schema, or None if it has no rows: writers give those any types."""
    fragment = file.format.make_fragment(file.path, file.filesystem)
    try:
        is_empty = _is_parquet(file.format) and fragment.metadata.num_rows == 0
        return None if is_empty else fragment.physical_schema
    except require("pyarrow", "arrow").ArrowInvalid as error:
        raise ValueError(
            f"{file.path} cannot be read. For CSV or other text, give scan polars.scan_csv(path) "
            f"in place of the path. Arrow says: {error}"
        ) from error


def _stored_batches(file: File, columns: list[str], size: int) -> Iterator[Any]:
    """A file's columns in its own types. For Parquet, nothing is read ahead."""
    if not _is_parquet(file.format):
        fragment = file.format.make_fragment(file.path, file.filesystem)
        yield from fragment.to_batches(columns=columns, batch_size=size, batch_readahead=2)
        return
    options = {"filesystem": file.filesystem, "pre_buffer": False, "buffer_size": _BUFFER_BYTES}
    with require("pyarrow.parquet", "arrow").ParquetFile(file.path, **options) as parquet:
        yield from parquet.iter_batches(size, file.row_groups, columns)


def _coalesced(tables: Iterator[Any], size: int) -> Iterator[Any]:
    """Join the tables of small files, since each chunk costs a fit a set-up for every column."""
    concatenate = require("pyarrow", "arrow").concat_tables
    waiting, n_rows = [], 0
    for table in tables:
        waiting.append(table)
        n_rows += len(table)
        if n_rows >= size // 8:
            yield concatenate(waiting).combine_chunks()
            waiting, n_rows = [], 0
    if waiting:
        yield concatenate(waiting).combine_chunks()


class Files:
    """Files that are each read in their own types, and then widened to those of all.

    Arrow's scanner would cast them to the types of the first, and read ahead without a limit.
    """

    def __init__(self, files: list[File]) -> None:
        self._files: list[File] = []
        self._schemas: dict[str, Any] = {}  # each that differs, by the first file that has it
        for file in files:
            if (schema := _stored_schema(file)) is not None:
                self._add(file, schema)
        if not self._files:
            raise ValueError(f"There are no rows in the {len(files)} file(s) found.")
        schemas = self._schemas.values()
        self.names = list(dict.fromkeys(name for schema in schemas for name in schema.names))
        self.index = saved_index(self.names, (schema.pandas_metadata for schema in schemas))

    def _add(self, file: File, schema: Any) -> None:
        partition = {
            name: file.partition[name] for name in file.partition if name not in schema.names
        }
        for name, value in partition.items():
            schema = schema.append(require("pyarrow", "arrow").field(name, value.type))
        self._files.append(file._replace(partition=partition))
        if not any(map(schema.equals, self._schemas.values())):
            self._schemas[file.path] = schema

    def check(self, columns: list[str]) -> None:
        """Raise unless every file has these columns, in types that have a common one."""
        unified(columns, self._schemas)

    def batches(self, columns: list[str], size: int) -> Iterator[Any]:
        """These columns, as Arrow tables of about ``size`` rows."""
        return _coalesced(self._widened(unified(columns, self._schemas), size), size)

    def _widened(self, schema: Any, size: int) -> Iterator[Any]:
        pa, columns = require("pyarrow", "arrow"), schema.names
        for file in self._files:
            stored = [name for name in columns if name not in file.partition]
            for batch in _stored_batches(file, stored, size):
                table = pa.Table.from_batches([batch])
                for name in file.partition.keys() & columns:
                    table = table.append_column(name, pa.repeat(file.partition[name], len(table)))
                table = table.select(columns)
                # Only integers beyond 2 ** 53 are rounded, as the fit would round them.
                yield table if table.schema.equals(schema) else table.cast(schema, safe=False)


class Dataset:
    """An Arrow dataset that only its own scanner can read: one with a filter, for example."""

    def __init__(self, dataset: Any, file_schemas: dict[str, Any]) -> None:
        self._dataset, self._file_schemas = dataset, file_schemas
        self.names = dataset.schema.names
        schemas = dataset.schema, *file_schemas.values()
        self.index = saved_index(self.names, (schema.pandas_metadata for schema in schemas))

    def check(self, columns: list[str]) -> None:
        """Raise if the scanner would narrow a file's column to the type of the first file's."""
        declared = self._dataset.schema
        for path, schema in self._file_schemas.items():
            stored = [name for name in columns if name in schema.names]
            for field in unified(stored, {"the dataset": declared, path: schema}):
                if field.type != declared.field(field.name).type:
                    raise ValueError(
                        f"Column {field.name!r} has the type {schema.field(field.name).type} in "
                        f"{path}, which the dataset's {declared.field(field.name).type} cannot "
                        "hold. Give the dataset a schema with a wider type."
                    )

    def batches(self, columns: list[str], size: int) -> Iterator[Any]:
        """These columns, as Arrow tables of about ``size`` rows."""
        options = {"batch_size": size, "batch_readahead": 2, "fragment_readahead": 1}
        for batch in self._dataset.to_batches(columns=columns, **options):
            yield require("pyarrow", "arrow").Table.from_batches([batch])


class LazyFrame:
    """A Polars query. Polars itself refuses files whose types differ."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._polars = frame, require("polars", "polars")
        self.names = frame.collect_schema().names()
        # A lazy frame keeps none of pandas' metadata, and only its plan names its files.
        paths = filter(os.path.isfile, _SCANNED_FILE.findall(frame.explain(optimized=False)))
        saved = (self._polars.read_parquet_metadata(path).get("pandas", "null") for path in paths)
        self.index = saved_index(self.names, map(json.loads, saved))

    def check(self, columns: list[str]) -> None:
        """Nothing can be known before the query runs."""

    def batches(self, columns: list[str], size: int) -> Iterator[Any]:
        """These columns, as Polars frames of about ``size`` rows."""
        # By position, since Polars reads some names as patterns.
        chosen = self._polars.nth([self.names.index(name) for name in columns])
        yield from self._frame.select(chosen).collect_batches(chunk_size=size)


def _open_dataset(dataset: Any) -> Reader:
    """A dataset's files themselves, unless it holds more than Arrow would infer from them."""
    pa, datasets = require("pyarrow", "arrow"), require("pyarrow.dataset", "arrow")
    has_files = isinstance(dataset, datasets.FileSystemDataset) and dataset.files
    if not has_files or "<Buffer>" in dataset.files:
        return Dataset(dataset, {})
    inspect = functools.partial(dataset.format.inspect, filesystem=dataset.filesystem)
    declared, first = set(dataset.schema), set(inspect(dataset.files[0]))
    if not first <= declared:
        return Dataset(dataset, {})  # the user chose this schema, so its casts are wanted
    try:
        fragments = list(dataset.get_fragments())
    except ValueError:  # Arrow gives none for a dataset with a filter
        return Dataset(dataset, {path: inspect(path) for path in dataset.files})
    files = []
    for fragment in fragments:
        keys = datasets.get_partition_keys(fragment.partition_expression)
        partition = {name: pa.scalar(keys[name]) for name in dataset.schema.names if name in keys}
        groups = [part.id for part in fragment.row_groups] if _is_parquet(dataset.format) else None
        files.append(File(fragment.path, dataset.filesystem, dataset.format, partition, groups))
    if any(field.name not in files[0].partition for field in declared - first):
        return Dataset(dataset, {})  # the user added a column, which is null where a file lacks it
    return Files(files)


def open_reader(source: Any) -> Reader:
    """The reader for what the user gave to ``scan``."""
    if nw.dependencies.is_polars_lazyframe(source):
        return LazyFrame(source)
    if isinstance(source, require("pyarrow.dataset", "arrow").Dataset):
        return _open_dataset(source)
    paths = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise TypeError(
            "source must be a Parquet path or glob, a list of them, an Arrow dataset or a Polars "
            f"lazy frame; got {type(source)}."
        )
    return Files(find_files(paths))
