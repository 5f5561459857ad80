"""The levels of one factor: their order, their names, and finding them by value."""

import contextlib
import copy
import enum
import graphlib
import itertools
import numbers
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastgd.data.design.codes import as_objects
from fastgd.kernels.layouts import NO_TERM
from fastgd.kernels.machine.arrays import Array, Floats, Indices, Mask
from fastgd.lazy import lazy

MISSING = "missing"  # in the name of a term that stands for empty cells


def _is_empty(values: Array) -> Mask:
    """None, NaN, pandas' NA, and the "" that Arrow's CSV reader gives for an empty cell."""
    if values.dtype != object:
        return np.isnan(values)
    listed = values.tolist()
    if set(map(type, listed)) == {str}:
        return np.asarray(values == "")
    na = getattr(sys.modules.get("pandas"), "NA", None)
    return np.array([v is None or v is na or v == "" or v != v for v in listed], bool)


def _sort_key(value: Any) -> tuple[str, Any]:
    """Numbers first, and then the values of each other type."""
    kind = "" if isinstance(value, numbers.Real) else type(value).__name__
    return kind, str(value) if isinstance(value, enum.Enum) else value


def _as_written(value: Any) -> Any:
    """An integer that a gap in its column has made a float, as an integer again."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unique(values: Array) -> tuple[Array, Indices]:
    """``np.unique`` with its inverse, for values of mixed types too. It is quick on sorted runs."""
    if values.dtype != object:
        with np.errstate(invalid="ignore"):  # integers with gaps may have become floats: undo that
            whole = values.astype(np.int64)
        values = whole if (whole == values).all() else values
        order = np.argsort(values, kind="stable")
    else:
        keys = values.tolist()
        if set(map(type, keys)) != {str}:
            values = as_objects(list(map(_as_written, keys)))
            keys = list(map(_sort_key, keys))
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    values, is_first, inverse = values[order], np.full(len(order), True), np.empty_like(order)
    is_first[1:] = values[1:] != values[:-1]
    inverse[order] = np.cumsum(is_first) - 1
    return values[is_first], inverse


def _joined(first: Array, second: Array) -> Array:
    if not (len(first) and len(second)):
        return first if len(first) else second
    return np.concatenate(
        [first, second], dtype=first.dtype if first.dtype == second.dtype else "O"
    )


def _common_order(first: Array | None, second: Array | None) -> Array | None:
    """An order that agrees with two declared ones, or None if they contradict each other."""
    if first is None or second is None or np.array_equal(first, second):
        return second if first is None else first
    graph: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()
    for order in first.tolist(), second.tolist():
        for k, value in enumerate(order):
            graph.add(value, *order[max(0, k - 1) : k])
    with contextlib.suppress(graphlib.CycleError):
        return as_objects(list(graph.static_order()))
    return None


@dataclass(eq=False)
class Levels:
    """The ``values`` that were met, followed by a level for empty cells if any were."""

    values: Array
    totals: Floats  # the number of rows in each level, and below that their weight
    declared: Array | None  # the order of an ordered type
    is_inferred: bool  # whether the column is a factor only because it holds text

    @classmethod
    def none(cls, is_inferred: bool) -> Self:
        """Those of no rows. A factor always has some level, and here that is the empty cell's."""
        return cls(np.empty(0, object), np.zeros((2, 1)), None, is_inferred)

    @classmethod
    def of(cls, values: Array, totals: Floats, declared: Array | None, is_inferred: bool) -> Self:
        """From values in any order, with repeats. The last ``totals`` are for empty cells."""
        is_empty = _is_empty(values)
        distinct, inverse = _unique(values[~is_empty])
        if declared is not None:
            ranks = cls(declared, np.zeros((2, len(declared))), None, False).find(distinct)[:-1]
            ranks[ranks == NO_TERM] = len(declared)
            order = np.argsort(ranks, kind="stable")
            distinct, inverse = distinct[order], np.argsort(order)[inverse]
        has_missing = bool(totals[0, -1] or is_empty.any() or not len(distinct))
        levels = cls(distinct, np.zeros((2, len(distinct) + has_missing)), declared, is_inferred)
        places = np.full(len(values) + 1, len(distinct))
        places[:-1][~is_empty] = inverse
        levels.totals = levels._summed(places, totals)
        return levels

    def __len__(self) -> int:
        return int(self.totals.shape[1])

    @property
    def counts(self) -> Floats:
        """The number of rows in each level."""
        return self.totals[0]

    @property
    def weights(self) -> Floats:
        """The weight of each level."""
        return self.totals[1]

    @property
    def has_missing(self) -> bool:
        """Whether the last level is that of empty cells."""
        return len(self) > len(self.values)

    @lazy
    def _index(self) -> dict[Any, int]:
        return dict(zip(self.values.tolist(), itertools.count()))

    def find(self, values: Array) -> Indices:
        """The level of each value and then that of an empty cell; NO_TERM where there is none."""
        found = np.full(len(values) + 1, len(self.values) if self.has_missing else NO_TERM)
        are_numbers = values.dtype == self.values.dtype != object
        if values is self.values or (are_numbers and np.array_equal(values, self.values)):
            found[:-1] = np.arange(len(values))
            return found
        if are_numbers and len(self.values):
            order = np.argsort(self.values, kind="stable")
            nearest = order.take(np.searchsorted(self.values[order], values), mode="clip")
            places = np.where(self.values[nearest] == values, nearest, NO_TERM)
        else:
            looked_up = map(self._index.get, values.tolist(), itertools.repeat(NO_TERM))
            places = np.fromiter(looked_up, np.int64, len(values))
        unknown = np.flatnonzero(places == NO_TERM)
        places[unknown[_is_empty(values[unknown])]] = found[-1]
        found[:-1] = places
        return found

    def places_of(self, other: Self) -> Indices:
        """Which of these levels each of the other's is, or NO_TERM."""
        return self.find(other.values)[: len(other)]

    def _summed(self, places: Indices, totals: Floats) -> Floats:
        bins = places - NO_TERM
        return np.array(
            [np.bincount(bins, row, len(self) + 1)[1 : len(self) + 1] for row in totals]
        )

    def __add__(self, other: Self) -> Self:
        """The levels of both sets of rows."""
        places, declared = self.places_of(other), _common_order(self.declared, other.declared)
        if declared is self.declared and self.counts.all() and places.min() != NO_TERM:
            same = copy.copy(self)  # which keeps the index
            same.totals = self.totals + self._summed(places, other.totals)
            return same
        mine, theirs = (np.hsplit(part.totals, [len(part.values)]) for part in (self, other))
        totals = np.column_stack([mine[0], theirs[0], mine[1].sum(axis=1) + theirs[1].sum(axis=1)])
        return self.of(_joined(self.values, other.values), totals, declared, self.is_inferred)

    def listed(self) -> Array:
        """Every level's value, with None for empty cells."""
        return as_objects([*self.values.tolist(), None]) if self.has_missing else self.values.copy()

    def names(self) -> list[str]:
        """Every level as text. Beside empty cells, the text "missing" is quoted."""
        names = [str(_as_written(value)) for value in self.values.tolist()]
        if not self.has_missing:
            return names
        return [repr(name) if name == MISSING else name for name in names] + [MISSING]
