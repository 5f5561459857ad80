"""Chunks from an iterable, read once for each pass.

The user's iterator is only ever advanced on the calling thread, since database cursors and the
like insist on that. It is the arithmetic that moves to another thread, so that the two overlap.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fastgd.data.cells import blaming
from fastgd.data.chunked.blocks import Blocks
from fastgd.data.design.reader import ReaderChoice
from fastgd.data.labels import as_text, require_same_target_order
from fastgd.data.memory.features import no_rows
from fastgd.data.memory.frames import labels_of
from fastgd.data.memory.table import Table
from fastgd.kernels.machine.blas import serial_blas
from fastgd.kernels.machine.threads import count_threads

T = TypeVar("T")
_EMPTY = "The stream is empty: it gave no rows."
_NOTHING = object()
ONE_SHOT = (
    "Pass a list, or a function that returns a fresh iterator: fit_stream(make_chunks), not "
    "fit_stream(make_chunks())."
)


def is_one_shot(chunks: Any) -> bool:
    """Whether the chunks can be read only once."""
    return isinstance(chunks, Iterator) and not callable(chunks)


def opened(chunks: Any) -> Iterator[tuple[int, Any]]:
    """Begin to read the user's chunks, with their numbers."""
    if not (callable(chunks) or isinstance(chunks, Iterable)):
        raise TypeError(f"chunks must be iterable, or return an iterator; got {type(chunks)}.")
    return enumerate(chunks() if callable(chunks) else chunks)


def _as_parts(index: int, chunk: Any) -> tuple[int, tuple[Any, Any, Any]]:
    if not (isinstance(chunk, tuple | list) and len(chunk) in (2, 3)):
        with blaming_chunk(index):
            raise ValueError(f"expected (X, y) or (X, y, weights); got {type(chunk)}.")
    return index, (chunk[0], chunk[1], chunk[2] if chunk[2:] else None)


def _drained(waiting: deque[T]) -> Iterator[T]:
    while waiting:
        yield waiting.popleft()


def blaming_chunk(index: int) -> AbstractContextManager[None]:
    """Name the chunk in any ``ValueError``."""
    return blaming(f"Chunk {index} of the stream")


def _buffers(table: Table) -> list[Any]:
    arrays = table.features.matrix.arrays
    return [
        a for a in (*arrays[:1], *arrays[-1:], table.y, table.weights) if isinstance(a, np.ndarray)
    ]


def _glimpse(table: Table) -> bytes:
    return b"".join(a[:: 1 + len(a) // 8].tobytes() for a in _buffers(table))


@dataclass
class _Reading:
    """The state that copies of a stream share."""

    opened: Iterator[tuple[int, Table]] | None = None  # the first pass, begun to learn the shape
    n_rows: int | None = None
    n_dropped: int = 0


class Stream(Blocks):
    """The chunks of ``fit_stream``. ``report`` is told the share of each pass that is done."""

    def __init__(
        self,
        chunks: Any,
        n_jobs: int | None,
        choose: ReaderChoice,
        report: Callable[[float], None] = lambda share: None,
    ) -> None:
        self.chunks, self.n_jobs, self.report = chunks, n_jobs, report
        self.repeatable, self.reading = not is_one_shot(chunks), _Reading()
        self._layout: Any = None
        self.target_labels = None
        parts, shown = self._parts(), deque[tuple[int, Any]]()

        def with_rows() -> Iterator[Any]:
            for index, chunk in parts:
                shown.append((index, chunk))
                if getattr(chunk[0], "shape", (1,))[:1] != (0,):
                    yield chunk[0]
                    shown[-1] = copy.deepcopy(shown[-1])  # the next chunk may refill its buffers

        first_rows = with_rows()
        if (X := next(first_rows, _NOTHING)) is _NOTHING:
            raise ValueError(_EMPTY)
        self.reader = choose(itertools.chain([X], first_rows))
        self._has_copies = len(shown) > 1  # which would hide that buffers are refilled
        tables = self._read(itertools.chain(_drained(shown), parts))
        index, first = next(tables)
        self.reading.opened = itertools.chain(_drained(deque([(index, first)])), tables)
        self.n_features, self.n_targets, self.flat = first.n_features, first.n_targets, first.flat
        self.labels, self.density = first.labels, first.row_entries / first.width

    @property
    def n_dropped(self) -> int:
        """The rows that the latest pass left out for a gap."""
        return self.reading.n_dropped

    def _parts(self) -> Iterator[tuple[int, tuple[Any, Any, Any]]]:
        return itertools.starmap(_as_parts, opened(self.chunks))

    def _read(self, parts: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Table]]:
        n_rows, expected = 0, self.reading.n_rows
        self.reading.n_dropped = 0
        for index, (X, y, weights) in parts:
            with blaming_chunk(index):
                self._require_same_labels(X)
                table = self.reader.table(X, y, weights, self.n_jobs)
                self.reading.n_dropped += table.n_dropped
                if table.n_rows == 0:
                    continue
                self._require_same_columns(table)
            n_rows += table.n_rows
            yield index, table
            self.report(n_rows / expected if expected else 0.0)
        if expected is None and n_rows == 0:
            raise ValueError(no_rows(self.n_dropped) if self.n_dropped else _EMPTY)
        if expected not in (None, n_rows):
            raise ValueError(
                f"The stream gave {expected:,} rows at first and {n_rows:,} when it was read "
                f"again, but this fit needs the same rows in several passes. {ONE_SHOT}"
            )
        self.reading.n_rows = n_rows

    def _require_same_labels(self, X: Any) -> None:
        """A design must not be applied to other columns."""
        if self.design is None or self._layout is None:
            return
        if (labels := as_text(labels_of(X, "X"))) not in (None, self._layout[0]):
            raise ValueError(f"the columns changed. X had {self._layout[0]}, and now has {labels}.")

    def _require_same_columns(self, table: Table) -> None:
        layout = as_text(table.labels) or table.n_features, table.n_targets
        self._layout = self._layout or layout
        if layout != self._layout:
            raise ValueError(
                f"the columns changed. X and y had {self._layout}, and now have {layout}."
            )
        self.target_labels = self.target_labels or table.target_labels
        require_same_target_order(self.target_labels, table.target_labels)

    def _pass(self) -> Iterator[tuple[int, Table]]:
        begun, self.reading.opened = self.reading.opened, None
        return begun or self._read(self._parts())

    def for_each(self, function: Callable[[Table], None], shuffle_key: int | None = None) -> None:
        """Call a function on each chunk that has rows, in the only order that a stream has."""
        for index, table in self._pass():
            with blaming_chunk(index):
                function(table)

    def total(self, function: Callable[[Table], T]) -> T:
        """Add up a function's values over the chunks, reading each while the last is worked on."""
        total: Any = None

        def work(index: int, table: Table) -> None:
            nonlocal total
            # The limit of the calling thread may not hold in the worker.
            with blaming_chunk(index), serial_blas(self.width, matrices=False):
                value = function(table)
            total = value if total is None else total + value

        overlap = not isinstance(self.chunks, Sequence) and count_threads(self.n_jobs) > 1
        overlap &= not (self._has_copies and self.reading.opened)
        glimpse = b""
        last: Table | None = None
        running: Future[None] | None = None
        with ThreadPoolExecutor(1, "fastgd-stream") as worker:
            for index, table in self._pass():
                # Some sources refill one buffer, and must not be read while it is in use.
                pairs = zip(_buffers(table), _buffers(last), strict=False) if last else ()
                overlap &= not any(np.may_share_memory(a, b) for a, b in pairs)
                if running is not None and last is not None:
                    running.result()
                    if not overlap and _glimpse(last) != glimpse:
                        raise ValueError(
                            f"Chunk {index} of the stream overwrote the one before it while that "
                            "was in use. Yield copies, or use n_jobs=1."
                        )
                running, glimpse = None, _glimpse(table) if overlap else b""
                if overlap and last is not None:
                    running = worker.submit(work, index, table)
                else:
                    work(index, table)
                last = table
            if running is not None:
                running.result()
        result: T = total
        return result
