"""Dask arrays and frames. Blocks stay where they are, and each pass brings back only their sums."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastgd.data.chunked.blocks import Blocks
from fastgd.data.memory.containers import as_values
from fastgd.data.memory.features import NO_ROWS
from fastgd.data.memory.table import Table
from fastgd.extras import require

T = TypeVar("T")
_FAN_IN = 8


def is_dask(X: Any) -> bool:
    """Whether this is a Dask array, frame or series."""
    return type(X).__module__.startswith(("dask.", "dask_expr"))


def _by_rows(array: Any) -> Any:
    return array.rechunk({1: -1}) if array.ndim == 2 and len(array.chunks[1]) > 1 else array


def _blocks(collection: Any) -> list[Any]:
    if hasattr(collection, "chunks"):
        return list(_by_rows(collection).to_delayed().ravel())
    return list(collection.to_delayed())


def _sizes(collection: Any) -> tuple[int, ...] | None:
    """The rows in each block, if they are known."""
    known = hasattr(collection, "chunks") and not np.isnan(collection.chunks[0]).any()
    return tuple(collection.chunks[0]) if known else None


def _matching(X: Any, count: int, other: Any, name: str) -> list[Any]:
    """The blocks of y or of the weights that go with those of X."""
    sizes = _sizes(X)
    if other is None:
        return [None] * count
    if not is_dask(other):
        values = as_values(other, name)
        if sizes is None or (sum(sizes),) != values.shape[:1]:
            raise ValueError(f"{name} is misaligned with X. Pass it as a Dask collection like X.")
        return np.split(values, np.cumsum(sizes)[:-1])
    blocks = _blocks(other)
    if len(blocks) != count or (sizes and _sizes(other) not in (None, sizes)):
        raise ValueError(
            f"{name} is misaligned with X: their blocks hold different rows. Take both from one "
            f"frame, or use {name}.rechunk({{0: X.chunks[0]}})."
        )
    return blocks


def _read(X: Any, y: Any, weights: Any, n_jobs: int | None) -> Table:
    for name, other in ("y", y), ("sample_weight", weights):
        indexed = hasattr(X, "iloc") and hasattr(other, "iloc")
        if other is not None and (
            other.shape[0] != X.shape[0] or (indexed and not X.index.equals(other.index))
        ):
            raise ValueError(f"{name} is misaligned with X: a pair of blocks hold different rows.")
    return Table.read(X, y, weights, n_jobs)


def _apply(function: Callable[[Table], T], X: Any, y: Any, weights: Any) -> T | None:
    table = _read(X, y, weights, 1)  # Dask already runs a task on each core
    return function(table) if table.n_rows else None


def _add(*values: Any) -> Any:
    present = [value for value in values if value is not None]
    return functools.reduce(operator.add, present) if present else None


class Cluster(Blocks):
    """X, y and weights as Dask collections with matching blocks of rows."""

    def __init__(self, X: Any, y: Any, weights: Any, n_jobs: int | None) -> None:
        self.dask, self.n_jobs = require("dask", "dask"), n_jobs
        if y is None:
            raise ValueError("Fitting requires y to be passed, but the target y is None.")
        if X.ndim != 2:
            raise ValueError("X must be 2-D. Reshape your data to a column for each feature.")
        self.labels = list(X.columns) if hasattr(X, "columns") else None
        self.n_features = len(self.labels) if self.labels else int(X.shape[1])
        self.flat = np.ndim(y) == 1 if not is_dask(y) else y.ndim == 1
        self.n_targets = 1 if self.flat else int(np.shape(y)[1] if not is_dask(y) else y.shape[1])
        blocks = _blocks(X)
        others = (
            _matching(X, len(blocks), *pair) for pair in ((y, "y"), (weights, "sample_weight"))
        )
        self.blocks = list(zip(blocks, *others, strict=True))

    def total(self, function: Callable[[Table], T]) -> T:
        """Add up a function's values over the blocks, in a tree of tasks on the workers."""
        delayed = self.dask.delayed
        shared = delayed(function, traverse=False)
        values = [delayed(_apply)(shared, *block) for block in self.blocks]
        while len(values) > 1:
            values = [
                delayed(_add)(*values[k : k + _FAN_IN]) for k in range(0, len(values), _FAN_IN)
            ]
        total: T | None = values[0].compute()
        if total is None:
            raise ValueError(NO_ROWS)
        return total

    def for_each(self, function: Callable[[Table], None]) -> None:
        """Call a function on each block that has rows, fetching one at a time."""
        for block in self.blocks:
            X, y, weights = self.dask.compute(*block)
            if (table := _read(X, y, weights, self.n_jobs)).n_rows:
                function(table)


def _map(function: Callable[[Any], Any], block: Any, columns: tuple[int, ...]) -> Any:
    return function(block) if block.shape[0] else np.empty((0, *columns))


def map_rows(function: Callable[[Any], Any], X: Any, columns: tuple[int, ...]) -> Any:
    """A lazy array of a function's values on each block, each with the shape (rows, *columns)."""
    dask, arrays = require("dask", "dask"), require("dask.array", "dask")
    blocks, shared = _blocks(X), dask.delayed(function, traverse=False)
    sizes = _sizes(X) or [np.nan] * len(blocks)
    parts = [
        arrays.from_delayed(
            dask.delayed(_map)(shared, block, columns), (size, *columns), np.float64
        )
        for block, size in zip(blocks, sizes, strict=True)
    ]
    return arrays.concatenate(parts, allow_unknown_chunksizes=True)
