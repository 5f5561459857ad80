"""Moments of other columns than a table's own: a choice of its terms, or combinations of them."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fastgd.data.features import BLOCK_VALUES
from fastgd.data.moments import Moments
from fastgd.data.source import Bend, View
from fastgd.kernels.losses import curvature
from fastgd.kernels.rows import Sparse

if TYPE_CHECKING:
    from fastgd.data.table import Table


def _blocks(table: "Table", view: View) -> Iterator[tuple[Any, Any]]:
    """The view's columns, a block of rows at a time, each with the rows that it holds."""
    rows: Any
    X, features = table.features.rows, table.features
    if isinstance(X, Sparse) and view.columns is not None:
        whole = features.matrix.whole
        count = 1 + int(table.n_rows * table.row_entries) // (8 * BLOCK_VALUES)
        for rows in np.array_split(
            table.rows if table.rows.size else np.arange(table.n_rows), count
        ):
            yield whole[rows][:, view.columns], rows
        return
    for start, stop in features.ranges(table.n_rows):
        rows = table.rows[start:stop] if table.rows.size else slice(start, stop)
        if view.columns is not None:
            yield features.take(table.rows, start, stop).take(view.columns, axis=1), rows
        elif view.combinations is not None:
            yield features.take(table.rows, start, stop, view.center) @ view.combinations, rows


def viewed_moments(table: "Table", view: View, bend: Bend | None) -> Moments:
    """Moments of the chosen terms as they are, or of the combinations of the centred terms."""
    if bend is not None:
        fitted = table.features.predict(bend.center, bend.theta[None])[:, 0]
        weights = curvature(fitted - table.y[:, bend.target], bend.loss, bend.damping)
        table = table.reweighted(weights)
    parts = (table.with_terms(terms, rows).moments() for terms, rows in _blocks(table, view))
    return functools.reduce(operator.add, parts)
