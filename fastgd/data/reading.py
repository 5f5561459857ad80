"""From the user's arguments to a ``Source``, and to the design of all its rows."""

import functools
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from fastgd.data.chunked.cluster import Cluster
from fastgd.data.chunked.dask_rows import is_dask
from fastgd.data.design.change import Survey
from fastgd.data.design.design import Design
from fastgd.data.design.reader import ReaderChoice
from fastgd.data.gpu.device import DeviceTable, is_on_device
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.data.polynomial import Basis
from fastgd.data.source import Chunk, Source

S = TypeVar("S", bound=Source)
T = TypeVar("T", Design, Survey)


def as_source(X: Any, y: Any, weights: Any, n_jobs: int | None, choose: ReaderChoice) -> Source:
    """Check shapes and types, and describe the rows where they lie."""
    if is_dask(X):
        return Cluster(X, y, weights, n_jobs, choose)
    reader = choose([X])
    if reader.design is None and is_on_device(X):
        return DeviceTable.read(X, y, weights)
    return reader.table(X, y, weights, n_jobs).require_rows()


class _Unmerged(Generic[T]):
    """Sums that are merged only with others of like size, as in a merge sort.

    A merge costs as much as its result holds. Adding each chunk's levels to all those before it
    would take a time that grows with the square of the number of chunks.
    """

    def __init__(self, *parts: T) -> None:
        self._parts: list[T] = list(parts)

    def __add__(self, other: "_Unmerged[T]") -> "_Unmerged[T]":
        parts = self._parts + other._parts
        while len(parts) > 1 and 2 * parts[-1].n_values >= parts[-2].n_values:
            parts[-2:] = [parts[-2] + parts[-1]]
        return _Unmerged(*parts)

    def merged(self) -> T:
        """The sum of all."""
        return functools.reduce(lambda later, earlier: earlier + later, reversed(self._parts))


def _design_of(chunk: Chunk) -> _Unmerged[Design]:
    assert chunk.design is not None
    return _Unmerged(chunk.design)


def with_whole_design(source: S, drop_first: bool) -> S:
    """A source that is still discovering its design, in that of all its rows. This is a pass."""
    return source.in_design(replace(source.reduce(_design_of).merged(), drop_first=drop_first))


def _survey_of(chunk: Chunk) -> _Unmerged[Survey]:
    assert chunk.design is not None
    is_too_wide = chunk.width > MAX_MOMENT_WIDTH and not chunk.has_factors
    return _Unmerged(Survey(chunk.design, chunk.moments(diagonal=is_too_wide)))


class Surveyed(NamedTuple):
    """A source in its whole design, and what is known of its rows."""

    source: Source
    moments: Moments | None = None
    # The same with any reference levels, since later rows may bring a level that comes before them.
    for_later: Moments | None = None


def _settled(source: Source, whole: Survey, drop_first: bool) -> Surveyed:
    chosen = whole.in_design(replace(whole.design, drop_first=True)) if drop_first else whole
    source = source.in_design(chosen.design).in_basis(whole.moments.basis)
    return Surveyed(source, chosen.moments, whole.moments)


def survey(source: Source, basis: Basis | None, drop_first: bool) -> Surveyed:
    """The design and the moments of a source that is still discovering them, in one pass."""
    return _settled(source, source.expanded(basis).reduce(_survey_of).merged(), drop_first)


def survey_after(
    design: Design | None,
    earlier: Moments | None,
    table: Source,
    moments: Moments,
    drop_first: bool,
) -> Surveyed:
    """The same for a table with these moments, together with earlier rows, if there were any."""
    if table.design is None:
        moments = moments if earlier is None else earlier + moments
        return Surveyed(table, moments, moments)
    whole = Survey(table.design, moments)
    if design is not None and earlier is not None:
        whole = Survey(replace(design, drop_first=False), earlier) + whole
    return _settled(table, whole, drop_first)
