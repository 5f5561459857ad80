"""A stream of chunks from Parquet files, an Arrow dataset or a Polars lazy frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import narwhals as nw
import numpy as np

from fastgd import parameters
from fastgd.data.scanning.readers import Reader, open_reader

_CHUNK_VALUES = 6_000_000  # 48 MB
# Longer chunks are no quicker. Shorter ones spend more on each column's set-up than on its values.
_MOST_ROWS, _LEAST_ROWS = 2**17, 2**10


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

    reader: Reader
    target: str | list[str] | None
    features: list[str]
    sample_weight: str | None
    missing: str
    n_rows: int = 0
    n_dropped: int = 0
    _gappy: set[str] = field(default_factory=set, repr=False)

    def _complete(self, frame: Any) -> Any:
        """The rows without a missing cell."""
        gaps = np.zeros(len(frame), bool)
        for name in nw.from_native(frame, eager_only=True).columns:
            column = nw.from_native(frame[name], series_only=True)
            found = np.isnan(column.to_numpy()) if column.dtype.is_float() else column.is_null()
            found = np.asarray(found)
            if found.any() and self.missing == "raise":
                raise ValueError(
                    f"Column {name!r} is missing a value in row {self.n_rows + found.argmax()}. "
                    'Use missing="drop" to skip such rows.'
                )
            gaps |= found
            self._gappy.update([name] * bool(found.any()))
        return frame.filter(~gaps) if gaps.any() else frame

    def __iter__(self) -> Iterator[Any]:
        self.n_rows = self.n_dropped = 0
        weights = [self.sample_weight] if self.sample_weight else []
        columns = list(dict.fromkeys(self.features + _listed(self.target) + weights))
        size = min(_MOST_ROWS, max(_LEAST_ROWS, _CHUNK_VALUES // len(columns)))
        for whole in self.reader.batches(columns, size):
            frame = whole if self.missing == "keep" else self._complete(whole)
            self.n_rows += len(frame)
            self.n_dropped += len(whole) - len(frame)
            if len(frame) and self.target is None:
                yield _pick(frame, self.features)
            elif len(frame) and self.target is not None:
                yield tuple(_pick(frame, part) for part in (self.features, self.target, *weights))
        if self.n_dropped and not self.n_rows:
            raise ValueError(f"All {self.n_dropped:,} rows miss a value in {sorted(self._gappy)}.")


def _listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(() if names is None else names)


def _pick(frame: Any, names: str | list[str]) -> Any:
    if isinstance(names, str):
        return frame[names]
    if nw.dependencies.is_pyarrow_table(frame):
        return frame.select(names)
    return type(frame)([frame[name] for name in names])


def scan(
    source: Any,
    target: str | Sequence[str] | None = None,
    features: Sequence[str] | None = None,
    *,
    sample_weight: str | None = None,
    missing: Literal["keep", "raise", "drop"] = "keep",
) -> Scan:
    """Make chunks from a table that is too large for memory, reading only the columns used.

    Parameters
    ----------
    source : path, list of paths, pyarrow.dataset.Dataset or polars.LazyFrame
        A path is a Parquet file, a folder of them or a glob. Folders below it that are named like
        ``year=2024`` add a column. For CSV, pass ``polars.scan_csv(path)``.
    target : str or list of str, optional
        The column or columns to predict. Without one, chunks are X alone, for ``predict_stream``.
    features : list of str, optional
        The columns to predict from. By default all the others, but for pandas' saved index.
    sample_weight : str, optional
        A column of weights.
    missing : {"keep", "raise", "drop"}, default="keep"
        What a null or NaN in a used column does. "keep" leaves it to the estimator's own
        ``missing``. "drop" leaves its row out, and counts it.

    Returns
    -------
    Scan
        A re-iterable of ``(X, y)`` or ``(X, y, weights)``, as Arrow or Polars tables and columns.
        After a pass, its ``n_rows`` and ``n_dropped`` count the rows given and left out.
    """
    parameters.check_choice("missing", missing, ["keep", "raise", "drop"])
    reader = open_reader(source)
    names = reader.names
    targets = _listed(target)
    if target is None and sample_weight:
        raise ValueError("sample_weight needs a target.")
    others = [*targets, *([sample_weight] if sample_weight else [])]
    if features is None:
        features = [name for name in names if name not in others and name not in reader.index]
    features = _listed(features)
    for name in features + others:
        if name not in names:
            raise ValueError(f"The source has no column {name!r}. Its columns are {names}.")
    if not features or set(features) & set(targets):
        raise ValueError(f"features must name columns other than the target; got {features}.")
    reader.check(features + others)
    target = target if target is None or isinstance(target, str) else targets
    return Scan(reader, target, features, sample_weight, missing)
