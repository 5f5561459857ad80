"""X, y and weights from Dask, joined into one graph whose blocks hold the same rows of each.

Dask optimises each collection for itself. Two selections from one merge would then be shuffled
apart, and two from one Parquet folder would be cut into different partitions.
"""

import itertools
import uuid
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from fastgd.data.memory.containers import as_values
from fastgd.extras import require
from fastgd.lazy import lazy

# The tasks of Dask's shuffles that leave a partition's rows in the order of their arrival.
_UNORDERED_SHUFFLES = {"diskshuffle", "p2pshuffle", "hashjoinp2p"}


def is_dask(X: Any) -> bool:
    """Whether this is a Dask array, frame or series."""
    return type(X).__module__.startswith("dask.")


def is_frame(X: Any) -> bool:
    """Whether this is a Dask frame or series. Attributes cannot tell: columns are among them."""
    return type(X).__module__.startswith("dask.dataframe")


def labels_of(X: Any) -> list[Any] | None:
    """The names of the columns of a Dask frame, or None for an array."""
    return list(X.columns) if is_frame(X) else None


def with_whole_rows(array: Any) -> Any:
    """A Dask array whose blocks span all of its columns."""
    return array.rechunk({1: -1}) if array.ndim == 2 and len(array.chunks[1]) > 1 else array


def block_lengths(collection: Any) -> tuple[int, ...] | None:
    """The rows in each block, if Dask knows them."""
    if is_frame(collection) or np.isnan(collection.chunks[0]).any():
        return None
    return tuple(collection.chunks[0])


def _shuffles(collection: Any) -> set[str]:
    """The names of the unordered shuffles that a collection's rows come through."""
    if not is_dask(collection):
        return set()
    key_split = require("dask.utils", "dask").key_split
    names = {key[0] for key in collection.__dask_graph__() if isinstance(key, tuple)}
    return {name for name in names if key_split(name) in _UNORDERED_SHUFFLES}


def _require_same_shuffles(X: Any, others: dict[str, Any]) -> None:
    """Refuse rows that were shuffled apart before they came here, which no later check can see."""
    shuffles = _shuffles(X)
    for name, other in others.items():
        # Frames with known divisions have a real index, which is compared block by block.
        is_indexed = all(is_frame(part) and part.known_divisions for part in (X, other))
        if not is_indexed and _shuffles(other) != shuffles:
            raise ValueError(
                f"{name} may be misaligned with X: they do not come through the same merge or "
                "shuffle, and Dask orders the rows anew in each. Pass columns of one Dask frame, "
                "without converting them to arrays or persisting them apart."
            )


def _in_partitions_of(X: Any, other: Any) -> Any:
    """A frame or series cut where X is, or None if their rows can only be paired by position."""
    if not (is_frame(X) and is_frame(other)):
        return None
    if X.known_divisions and other.known_divisions and X.divisions != other.divisions:
        return other.repartition(divisions=X.divisions, force=True)
    return other if other.npartitions == X.npartitions else None


def _as_array(values: Any, name: str) -> Any:
    """Targets or weights of any kind as a Dask array."""
    if is_frame(values):
        blank = np.empty((0, *values.shape[1:]))
        return values.map_partitions(as_values, name, meta=blank, enforce_metadata=False)
    if is_dask(values):
        return values
    return require("dask.array", "dask").from_array(values, chunks=-1, name=False)


def _by_name(*partitions: Any, names: list[str]) -> dict[str, Any]:
    return dict(zip(names, partitions, strict=True))


def _call(function: Callable[..., Any], block: int, frames: Any = None, **arrays: Any) -> Any:
    return function(block, (frames or {}) | arrays)


def _length(block: int, parts: dict[str, Any]) -> int:
    return int(parts["X"].shape[0])


def new_name() -> str:
    """A name for tasks that no other computation on the cluster has."""
    return f"fastgd-{uuid.uuid4().hex}"


class DaskRows:
    """A task graph, and for each block of rows the keys of its parts.

    Frames travel in one dictionary for each partition. Arrays have a key each.
    """

    def __init__(self, X: Any, others: dict[str, Any]) -> None:
        self._task_spec = require("dask.task_spec", "dask")
        self._scheduler = require("dask.base", "dask").get_scheduler(collections=[X])
        self._graph: dict[Hashable, Any] = {}
        self._keys: dict[str, list[Hashable]] = {}
        _require_same_shuffles(X, others)
        self.n_blocks = X.npartitions if is_frame(X) else X.numblocks[0]
        self._lengths = block_lengths(X)
        cut = {name: _in_partitions_of(X, part) for name, part in others.items()}
        frames = {name: frame for name, frame in cut.items() if frame is not None}
        if is_frame(X):
            self._add_frames(X, frames)
        arrays = {} if is_frame(X) else {"X": X}
        for name in [name for name in others if name not in frames]:
            arrays[name] = self._in_blocks_of(X, _as_array(others[name], name), name)
        self._add_arrays(arrays)

    def _add_frames(self, X: Any, frames: dict[str, Any]) -> None:
        joined = X.map_partitions(
            _by_name,
            *frames.values(),
            names=["X", *frames],
            meta=(None, object),
            enforce_metadata=False,
        )
        # This drops unused columns from what is read. A full optimisation would also join small
        # files into larger partitions, differently for each reader.
        joined = joined.simplify()
        self._graph.update(joined.__dask_graph__())
        self._keys["frames"] = joined.__dask_keys__()

    def _add_arrays(self, arrays: dict[str, Any]) -> None:
        """Optimise the arrays together, so that a task which several of them need runs once."""
        if not arrays:
            return
        flatten = require("dask.core", "dask").flatten
        merge = require("dask.highlevelgraph", "dask").HighLevelGraph.merge
        arrays = {name: with_whole_rows(array) for name, array in arrays.items()}
        keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
        graph = merge(*(array.__dask_graph__() for array in arrays.values()))
        optimize = require("dask.array", "dask").optimize
        self._graph.update(optimize(graph, list(keys.values())))
        self._keys |= keys

    def _in_blocks_of(self, X: Any, values: Any, name: str) -> Any:
        """An array, cut where X is."""
        is_known = self._lengths and block_lengths(values)
        if values.numblocks[0] == self.n_blocks and not is_known:
            return values  # lengths cost a pass to find, and each pair of blocks is checked anyway
        if self._lengths is None:
            self._lengths = self._find_lengths(X)
        if block_lengths(values) is None:
            values = values.copy().compute_chunk_sizes()
        if values.shape[0] != sum(self._lengths):
            raise ValueError(
                f"{name} is misaligned with X: X has {sum(self._lengths)} rows, but {name} has "
                f"{values.shape[0]}."
            )
        return values.rechunk({0: self._lengths})

    def _find_lengths(self, X: Any) -> tuple[int, ...]:
        if not is_frame(X):
            return tuple(X.copy().compute_chunk_sizes().chunks[0])
        tasks = self.tasks(_length, range(self.n_blocks))
        return tuple(self.compute(tasks, list(tasks)))

    def tasks(self, function: Callable[..., Any], blocks: Iterable[int]) -> dict[Hashable, Any]:
        """For each block, the task ``function(block, parts)``, with X, y and weights by name."""
        task, name = self._task_spec.Task, new_name()
        return {
            (name, block): task((name, block), _call, function, block, **self._inputs(block))
            for block in blocks
        }

    def _inputs(self, block: int) -> dict[str, Any]:
        """A block's parts. A task that nothing else needs is nested, which spares scheduling it."""
        inputs = {}
        for name, keys in self._keys.items():
            key = keys[block]
            node = self._graph.get(key)  # a block that is persisted on a cluster has none
            is_private = isinstance(node, self._task_spec.Task) and self._uses[key] == 1
            inputs[name] = node if is_private else self._task_spec.TaskRef(key)
        return inputs

    @lazy
    def _uses(self) -> Counter[Hashable]:
        """How many tasks need each key, if every block gets a task."""
        wanted = list(self._keys.values())
        dependencies = require("dask.optimization", "dask").cull(self._graph, wanted)[1]
        return Counter(itertools.chain(*wanted, *dependencies.values()))

    def compute(self, tasks: dict[Any, Any], keys: list[Any]) -> list[Any]:
        """Run further tasks, with as much of the graph as they need."""
        cull = require("dask.optimization", "dask").cull
        graph = cull(ChainMap(tasks, self._graph), keys)[0]
        return list(self._scheduler(graph, keys))
