"""A stream of chunks from Parquet files, an Arrow dataset or a Polars lazy frame."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import narwhals as nw
import numpy as np

from fastgd import parameters
from fastgd.extras import require

_CHUNK_VALUES = 2**23


@dataclass
class Scan:
    """The re-iterable chunks that ``scan`` returns.

    Attributes
    ----------
    n_rows : int
        The rows given in the latest pass.
    n_dropped : int
        The rows left out of the latest pass for a missing cell.
    """

    source: Any
    target: str | list[str]
    features: list[str]
    sample_weight: str | None
    missing: str
    n_rows: int = 0
    n_dropped: int = 0
    _gappy: set[str] = field(default_factory=set, repr=False)

    def _frames(self, columns: list[str]) -> Iterator[Any]:
        size = max(1024, _CHUNK_VALUES // len(columns))
        if nw.dependencies.is_polars_lazyframe(self.source):
            names = self.source.collect_schema().names()
            # By position, since Polars reads some names as patterns.
            chosen = require("polars", "polars").nth([names.index(name) for name in columns])
            yield from self.source.select(chosen).collect_batches(chunk_size=size)
            return
        options = {"batch_size": size, "batch_readahead": 2, "fragment_readahead": 1}
        for batch in self.source.to_batches(columns=columns, **options):
            yield require("pyarrow", "arrow").Table.from_batches([batch])

    def _complete(self, frame: Any, others: list[str]) -> Any:
        """The rows without a missing cell. NaN among the features is left for the fit to refuse."""
        wrapped, gaps = nw.from_native(frame), np.zeros(len(frame), bool)
        for name, dtype in wrapped.schema.items():
            column = wrapped.get_column(name)
            if dtype.is_float() and (self.missing == "drop" or name in others):
                found = np.isnan(column.to_numpy())
            elif column.null_count():
                found = np.asarray(frame[name].is_null())
            else:
                continue
            if found.any() and self.missing == "raise":
                raise ValueError(
                    f"Column {name!r} is missing a value in row {self.n_rows + found.argmax()}. "
                    'Use missing="drop" to skip such rows.'
                )
            gaps |= found
            self._gappy.update([name] * bool(found.any()))
        return frame.filter(~gaps) if gaps.any() else frame

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        self.n_rows = self.n_dropped = 0
        weights = [self.sample_weight] if self.sample_weight else []
        others = [*([self.target] if isinstance(self.target, str) else self.target), *weights]
        for whole in self._frames(list(dict.fromkeys(self.features + others))):
            frame = self._complete(whole, others)
            self.n_rows += len(frame)
            self.n_dropped += len(whole) - len(frame)
            if len(frame):
                yield tuple(_pick(frame, part) for part in (self.features, self.target, *weights))
        if self.n_dropped and not self.n_rows:
            raise ValueError(f"All {self.n_dropped:,} rows miss a value in {sorted(self._gappy)}.")


def _pick(frame: Any, names: str | list[str]) -> Any:
    if isinstance(names, str):
        return frame[names]
    if nw.dependencies.is_pyarrow_table(frame):
        return frame.select(names)
    return type(frame)([frame[name] for name in names])


def scan(
    source: Any,
    target: str | Sequence[str],
    features: Sequence[str] | None = None,
    *,
    sample_weight: str | None = None,
    missing: Literal["raise", "drop"] = "raise",
) -> Scan:
    """Make chunks for ``fit_stream`` from a table too large for memory, reading only what is used.

    Parameters
    ----------
    source : path, pyarrow.dataset.Dataset or polars.LazyFrame
        A path names a Parquet file or a folder of them.
    target : str or list of str
        The column or columns to predict.
    features : list of str, optional
        The columns to predict from. By default all the others.
    sample_weight : str, optional
        A column of weights.
    missing : {"raise", "drop"}, default="raise"
        Whether a null or NaN in a used column is an error, or its row is dropped and counted.

    Returns
    -------
    Scan
        A re-iterable of ``(X, y)`` or ``(X, y, weights)``, as Arrow or Polars tables and columns.
        After a pass, its ``n_rows`` and ``n_dropped`` count the rows given and left out.
    """
    parameters.check_choice("missing", missing, ["raise", "drop"])
    index: list[Any] = []
    if nw.dependencies.is_polars_lazyframe(source):
        names = source.collect_schema().names()
    else:
        datasets = require("pyarrow.dataset", "arrow")
        if isinstance(source, str | os.PathLike):
            options = datasets.ParquetFragmentScanOptions(pre_buffer=False)  # else whole files stay
            parquet = datasets.ParquetFileFormat(default_fragment_scan_options=options)
            source = datasets.dataset(source, format=parquet, partitioning="hive")
        if not isinstance(source, datasets.Dataset):
            raise TypeError(
                f"source must be a Parquet path, a Dataset or a LazyFrame; got {type(source)}."
            )
        names = source.schema.names
        index = (source.schema.pandas_metadata or {}).get("index_columns", [])
    targets = [target] if isinstance(target, str) else list(target)
    others = [*targets, *([sample_weight] if sample_weight else [])]
    if features is None:  # a saved pandas index is no feature
        features = [name for name in names if name not in others and name not in index]
    features = [features] if isinstance(features, str) else list(features)
    for name in features + others:
        if name not in names:
            raise ValueError(f"The source has no column {name!r}. Its columns are {names}.")
    if not features or set(features) & set(targets):
        raise ValueError(f"features must name columns other than the target; got {features}.")
    return Scan(
        source, target if isinstance(target, str) else targets, features, sample_weight, missing
    )
