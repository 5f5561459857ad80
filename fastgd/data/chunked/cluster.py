"""Dask arrays and frames. Blocks stay where they are, and each pass brings back only their sums."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastgd.data.cells import blaming
from fastgd.data.chunked.blocks import Blocks
from fastgd.data.chunked.dask_rows import (
    DaskRows,
    declared_labels,
    is_dask,
    is_frame,
    is_shuffled_anew,
    new_name,
    shuffled_apart,
    with_whole_rows,
)
from fastgd.data.chunked.mixing import interleaved, stratified_groups
from fastgd.data.design.reader import Reader, ReaderChoice
from fastgd.data.labels import as_text
from fastgd.data.memory.containers import as_values
from fastgd.data.memory.features import no_rows
from fastgd.data.memory.frames import labels_of
from fastgd.data.memory.table import Table
from fastgd.extras import require
from fastgd.warn import warn

T = TypeVar("T")
_FAN_IN = 8  # sums that one task adds


def _as_they_are(block: int, parts: dict[str, Any]) -> dict[str, Any]:
    return parts


def _require_declared(X: Any, labels: list[Any] | None) -> None:
    if labels is not None and as_text(found := labels_of(X, "X")) != as_text(labels):
        raise ValueError(f"X has the columns {found}, but the frame declares {labels}.")


def blocks_of(X: Any) -> Iterator[Any]:
    """A block without rows, which has the declared types, and then a frame's that have rows."""
    if not is_frame(X):
        yield np.empty((0, X.shape[1]))
        return
    yield X._meta
    yield from filter(len, (partition.compute() for partition in X.partitions))


class _BlockReader(NamedTuple):
    """Makes a table of a block, whose parts and columns Dask does not check against each other."""

    labels: list[Any] | None
    paired_by_index: list[str]
    reader: Reader

    def __call__(self, parts: dict[str, Any], n_jobs: int | None) -> Table:
        X = parts["X"]
        for name, other in parts.items():
            is_indexed = hasattr(X, "iloc") and hasattr(other, "iloc")
            if other.shape[0] != X.shape[0] or (is_indexed and not X.index.equals(other.index)):
                raise ValueError(
                    f"{name} is misaligned with X: their blocks hold different rows. Pass columns "
                    "of one frame, or call compute_chunk_sizes() on arrays."
                )
            if name in self.paired_by_index and not X.index.is_unique:
                raise shuffled_apart(name)
        _require_declared(X, self.labels)
        return self.reader.table(X, parts["y"], parts.get("sample_weight"), n_jobs)


def _naming(block: int) -> Any:
    return blaming(f"Block {block} of the Dask collection")


def _summarize(
    function: Callable[[Table], T], read: _BlockReader, block: int, parts: dict[str, Any]
) -> tuple[T | None, int]:
    """A block's value, if it has rows, and the number of rows that it left out."""
    with _naming(block):
        table = read(parts, 1)  # Dask already runs a task on each core
        return function(table) if table.n_rows else None, table.n_dropped


def _add(*summaries: tuple[Any, int]) -> tuple[Any, int]:
    present = [value for value, _ in summaries if value is not None]
    total = functools.reduce(operator.add, present) if present else None
    return total, sum(n_dropped for _, n_dropped in summaries)


class Cluster(Blocks):
    """X as a Dask collection, with targets and weights for the same rows."""

    def __init__(
        self, X: Any, y: Any, weights: Any, n_jobs: int | None, choose: ReaderChoice
    ) -> None:
        if y is None:
            raise ValueError("Fitting requires y to be passed, but the target y is None.")
        if X.ndim != 2:
            raise ValueError("X must be 2-D. Reshape your data to a column for each feature.")
        self.n_jobs = n_jobs
        self.labels = declared_labels(X)
        self.n_features = int(X.shape[1])
        others = {"y": y} if weights is None else {"y": y, "sample_weight": weights}
        for name, part in others.items():
            others[name] = part if is_dask(part) else as_values(part, name)
            if others[name].ndim == 0:
                raise ValueError(f"{name} must have a value for each row of X; got {part!r}.")
        self.flat = others["y"].ndim == 1
        self.n_targets = 1 if self.flat else int(others["y"].shape[1])
        self.target_labels = None if self.flat else declared_labels(y)
        self._rows = DaskRows(X, others)
        self.reader = choose(blocks_of(X))
        self._dropped = [0]  # which copies share

    @property
    def n_dropped(self) -> int:
        """The rows that the latest sum left out for a gap."""
        return self._dropped[0]

    @property
    def _read(self) -> _BlockReader:
        return _BlockReader(self.labels, self._rows.paired_by_index, self.reader)

    def total(self, function: Callable[[Table], T]) -> T:
        """Add up a function's values over the blocks, in a tree of tasks on the workers."""
        rows, spec = self._rows, require("dask.task_spec", "dask")
        summarize = functools.partial(_summarize, function, self._read)
        tasks = rows.tasks(summarize, range(rows.n_blocks))
        level = list(tasks)
        while len(level) > 1:
            name, terms = new_name(), [spec.TaskRef(key) for key in level]
            level = []
            for first in range(0, len(terms), _FAN_IN):
                level.append((name, first))
                tasks[name, first] = spec.Task((name, first), _add, *terms[first : first + _FAN_IN])
        total: T | None
        total, self._dropped[0] = rows.compute(tasks, level)[0]
        if total is None:
            raise ValueError(no_rows(self.n_dropped))
        return total

    def _fetch(self, blocks: list[int]) -> Iterator[tuple[int, Table]]:
        """Those of these blocks that have rows, brought to this process together."""
        tasks = self._rows.tasks(_as_they_are, blocks)
        for block, parts in zip(blocks, self._rows.compute(tasks, list(tasks)), strict=True):
            with _naming(block):
                table = self._read(parts, self.n_jobs)
            if table.n_rows:
                yield block, table

    def for_each(self, function: Callable[[Table], None], shuffle_key: int | None = None) -> None:
        """Call a function on each block that has rows, or with a key on mixtures of blocks."""
        if shuffle_key is None:
            for block in range(self._rows.n_blocks):
                for _, table in self._fetch([block]):
                    with _naming(block):
                        function(table)
            return
        rng = np.random.default_rng(shuffle_key)
        for group in stratified_groups(self._rows.n_blocks, rng):
            self._for_each_mixture(function, dict(self._fetch(group)), rng)

    @staticmethod
    def _for_each_mixture(
        function: Callable[[Table], None], tables: dict[int, Table], rng: np.random.Generator
    ) -> None:
        try:
            for mixture in interleaved(list(tables.values()), rng):
                function(mixture)
        except ValueError:
            # A mixture has neither the names of the columns nor the numbers of the rows.
            for block, table in tables.items():
                with _naming(block):
                    table.check_values()
            raise


def _map_block(
    function: Callable[[Any], Any], labels: list[Any] | None, blank: Any, block: Any
) -> Any:
    if not block.shape[0]:
        return blank
    _require_declared(block, labels)
    return function(block)


def map_rows(function: Callable[[Any], Any], X: Any, columns: tuple[int, ...]) -> Any:
    """A lazy array of a function's values on each block, each with the shape (rows, *columns)."""
    blank = np.empty((0, *columns))
    apply = functools.partial(_map_block, function, declared_labels(X), blank)
    if not is_frame(X):
        chunks = X.chunks[0], *columns
        dropped = [] if columns else [1]
        return with_whole_rows(X).map_blocks(apply, chunks=chunks, drop_axis=dropped, meta=blank)
    if not X.known_divisions and is_shuffled_anew(X):
        warn(
            "X comes through a merge or shuffle, whose rows Dask orders anew each time, so these "
            "predictions will not line up with its other columns. Persist the frame first."
        )
    return X.map_partitions(apply, meta=blank, enforce_metadata=False)
