"""From the user's arguments to a ``Source``."""

from typing import Any

from fastgd.data.chunked.cluster import Cluster
from fastgd.data.chunked.dask_rows import is_dask
from fastgd.data.gpu.device import DeviceTable, is_on_device
from fastgd.data.memory.table import Table
from fastgd.data.source import Source


def as_source(X: Any, y: Any, weights: Any, n_jobs: int | None) -> Source:
    """Check shapes and types, and describe the rows where they lie."""
    if is_dask(X):
        return Cluster(X, y, weights, n_jobs)
    if is_on_device(X):
        return DeviceTable.read(X, y, weights)
    return Table.read(X, y, weights, n_jobs).require_rows()
