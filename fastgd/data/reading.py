"""From the user's arguments to a ``Source``, and to the design of all its rows."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from fastgd.data.chunked.cluster import Cluster
from fastgd.data.chunked.dask_rows import is_dask
from fastgd.data.design.change import Survey
from fastgd.data.design.reader import ReaderChoice
from fastgd.data.gpu.device import DeviceTable, is_on_device
from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.polynomial import Basis
from fastgd.data.source import Chunk, Source

S = TypeVar("S", bound=Source)


def as_source(X: Any, y: Any, weights: Any, n_jobs: int | None, choose: ReaderChoice) -> Source:
    """Check shapes and types, and describe the rows where they lie."""
    if is_dask(X):
        return Cluster(X, y, weights, n_jobs, choose)
    reader = choose([X])
    if reader.design is None and is_on_device(X):
        return DeviceTable.read(X, y, weights)
    return reader.table(X, y, weights, n_jobs).require_rows()


def with_whole_design(source: S, drop_first: bool) -> S:
    """A source that is still discovering its design, in that of all its rows. This is a pass."""
    design = source.reduce(attrgetter("design"))
    return source.in_design(replace(design, drop_first=drop_first))


def _survey_of(chunk: Chunk) -> Survey:
    assert chunk.design is not None
    is_too_wide = chunk.width > MAX_MOMENT_WIDTH and not chunk.has_factors
    return Survey(chunk.design, chunk.moments(diagonal=is_too_wide))


def survey(source: Source, basis: Basis | None) -> Survey:
    """The design and the moments of a source that is still discovering them, in one pass."""
    return source.expanded(basis).reduce(_survey_of)
