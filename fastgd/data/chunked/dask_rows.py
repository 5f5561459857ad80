"""X, y and weights from Dask, joined into one graph whose blocks hold the same rows of each.

Dask optimises each collection for itself. Two selections from one merge would then be shuffled
apart, and two from one Parquet folder would be cut into different partitions.
"""

import itertools
import re
import uuid
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from fastgd.data.memory.containers import as_values
from fastgd.extras import require

# The tasks of the frames' shuffles and joins. The order in which they leave a partition's rows
# depends on their arrival, or on how the optimiser cut the input.
_REORDERING = re.compile(r"[a-z0-9]+shuffle|broadcastjoin|hashjoinp2p")


def is_dask(X: Any) -> bool:
    """Whether this is a Dask array, frame or series."""
    return type(X).__module__.startswith("dask.")


def is_frame(X: Any) -> bool:
    """Whether this is a Dask frame or series. Attributes cannot tell: columns are among them."""
    return type(X).__module__.startswith("dask.dataframe")


def declared_labels(X: Any) -> list[Any] | None:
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


def shuffles_of(collection: Any) -> set[str]:
    """The names of the shuffles and joins that a collection's rows come through."""
    if not is_dask(collection):
        return set()
    key_split = require("dask.utils", "dask").key_split
    names = {key[0] for key in collection.__dask_graph__() if isinstance(key, tuple)}
    return {name for name in names if _REORDERING.fullmatch(key_split(name))}


def is_shuffled_anew(frame: Any) -> bool:
    """Whether each computation orders the rows anew. A persisted shuffle keeps only its name."""
    graph, shuffles = frame.__dask_graph__(), shuffles_of(frame)
    tasks = tuple, require("dask.task_spec", "dask").Task
    return any(key[0] in shuffles and isinstance(graph[key], tasks) for key in graph)


def shuffled_apart(name: str) -> ValueError:
    """The error for rows that were shuffled apart before they came here."""
    return ValueError(
        f"{name} may be misaligned with X: they do not come through the same merge or shuffle, "
        "and Dask orders the rows anew in each. Put them in one Dask frame and pass its columns, "
        "without converting them to arrays or persisting them apart."
    )


def _in_partitions_of(X: Any, frame: Any, name: str) -> Any:
    """A frame or series, cut where the frame X is."""
    if X.known_divisions and frame.known_divisions and X.divisions != frame.divisions:
        return frame.repartition(divisions=X.divisions, force=True)
    if frame.npartitions != X.npartitions:
        raise ValueError(
            f"{name} is misaligned with X: they have {frame.npartitions} and {X.npartitions} "
            "partitions, and no divisions to match them by. Take both from one frame."
        )
    return frame


def _as_array(values: Any, name: str) -> Any:
    """Targets or weights of any kind as a Dask array."""
    if is_frame(values):
        blank = np.empty((0, *values.shape[1:]))
        return values.map_partitions(as_values, name, meta=blank, enforce_metadata=False)
    if is_dask(values):
        return values
    return require("dask.array", "dask").from_array(values, chunks=-1, name=False)


def _measured(array: Any) -> Any:
    """An array whose blocks have known lengths, which may take a pass to find."""
    return array if block_lengths(array) else array.copy().compute_chunk_sizes()


def _in_blocks(array: Any, lengths: tuple[int, ...], name: str) -> Any:
    array = _measured(array)
    if len(array) != sum(lengths):
        raise ValueError(
            f"{name} is misaligned with X: X has {sum(lengths)} rows, but {name} has {len(array)}."
        )
    return array.rechunk({0: lengths})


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
    ``paired_by_index`` names the parts that were shuffled apart from X, and so are its rows only if
    each block's index is equal and unique.
    """

    def __init__(self, X: Any, others: dict[str, Any]) -> None:
        self._task_spec = require("dask.task_spec", "dask")
        self._scheduler = require("dask.base", "dask").get_scheduler(collections=[X])
        self._graph: dict[Hashable, Any] = {}
        self._keys: dict[str, list[Hashable]] = {}
        self._uses: Counter[Hashable] = Counter()  # how many tasks need each key
        shuffles = shuffles_of(X)
        self.paired_by_index = [name for name in others if shuffles_of(others[name]) != shuffles]
        for name in self.paired_by_index:
            if not all(is_frame(part) and part.known_divisions for part in (X, others[name])):
                raise shuffled_apart(name)
        if is_frame(X):
            self._join_to_frame(X, others)
        else:
            self._join_to_array(X, {name: _as_array(part, name) for name, part in others.items()})
        wanted = list(self._keys.values())
        dependencies = require("dask.optimization", "dask").cull(self._graph, wanted)[1]
        self._uses.update(itertools.chain(*wanted, *dependencies.values()))

    @property
    def n_blocks(self) -> int:
        """The number of blocks of rows."""
        return len(next(iter(self._keys.values())))

    def _join_to_frame(self, X: Any, others: dict[str, Any]) -> None:
        frames, arrays = {}, {}
        for name, part in others.items():
            if is_frame(part):
                frames[name] = _in_partitions_of(X, part, name)
            elif is_dask(part):
                arrays[name] = part
            else:  # from_pandas sorts the rows, so even a table that X was made from may differ
                raise ValueError(f"{name} may be misaligned with X. Make it a column of X's frame.")
        options = {"meta": (None, object), "enforce_metadata": False}
        joined = X.map_partitions(_by_name, *frames.values(), names=["X", *frames], **options)
        # Either drops unused columns from what is read. A full optimisation also joins small files
        # into partitions, as it has for any array, but differently for each reader.
        joined = joined.simplify() if frames else joined.optimize()
        self._graph.update(joined.__dask_graph__())
        self._keys["frames"] = joined.__dask_keys__()
        if arrays:
            tasks = self.tasks(_length, range(self.n_blocks))
            lengths = tuple(self.compute(tasks, list(tasks)))
            self._add_arrays({name: _in_blocks(a, lengths, name) for name, a in arrays.items()})

    def _join_to_array(self, X: Any, arrays: dict[str, Any]) -> None:
        for name, array in arrays.items():
            # Unknown lengths are taken to agree if the counts do. Each block is checked anyway.
            if array.numblocks[0] != X.numblocks[0] or (block_lengths(X) and block_lengths(array)):
                X = _measured(X)
                arrays[name] = _in_blocks(array, X.chunks[0], name)
        self._add_arrays({"X": X} | arrays)

    def _add_arrays(self, arrays: dict[str, Any]) -> None:
        """Optimise the arrays together, so that a task which several of them need runs once."""
        flatten = require("dask.core", "dask").flatten
        merge = require("dask.highlevelgraph", "dask").HighLevelGraph.merge
        arrays = {name: with_whole_rows(array) for name, array in arrays.items()}
        keys = {name: list(flatten(array.__dask_keys__())) for name, array in arrays.items()}
        graph = merge(*(array.__dask_graph__() for array in arrays.values()))
        optimize = require("dask.array", "dask").optimize
        self._graph.update(optimize(graph, list(keys.values())))
        for key in flatten(list(keys.values())):  # the optimiser drops blocks that are on workers
            if key not in self._graph:
                self._graph[key] = graph[key]
        self._keys |= keys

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
            node = self._graph[key]
            is_private = isinstance(node, self._task_spec.Task) and self._uses[key] == 1
            inputs[name] = node if is_private else self._task_spec.TaskRef(key)
        return inputs

    def compute(self, tasks: dict[Any, Any], keys: list[Any]) -> list[Any]:
        """Run further tasks, with as much of the graph as they need."""
        cull = require("dask.optimization", "dask").cull
        graph = cull(ChainMap(tasks, self._graph), keys)[0]
        return list(self._scheduler(graph, keys))
