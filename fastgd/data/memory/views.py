"""Moments of other columns than a table's own: a choice of its terms, or combinations of them."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fastgd.data.memory.features import BLOCK_VALUES
from fastgd.data.moments import Moments
from fastgd.data.source import Bend, View
from fastgd.kernels.layouts import Sparse
from fastgd.kernels.losses import curvature

if TYPE_CHECKING:
    from fastgd.data.memory.table import Table


def _blocks(table: "Table", view: View) -> Iterator[tuple[Any, Any]]:
    """The view's columns, a block of rows at a time, each with the rows that it holds."""
    features, columns = table.features, view.columns
    whole, held = features.terms.whole if features.terms else None, float(table.width)
    if columns is not None and isinstance(features.rows, Sparse):
        held = table.row_entries / 8  # long blocks, since each costs a matrix of products
    elif columns is not None and whole is not None and not table.rows.size:
        held = len(columns)
    size = int(BLOCK_VALUES // max(held, 0.125)) + 1
    for start in range(0, table.n_rows, size):
        stop = min(start + size, table.n_rows)
        rows: Any = table.rows[start:stop] if table.rows.size else slice(start, stop)
        if view.combinations is not None:
            yield features.take(table.rows, start, stop, view.center) @ view.combinations, rows
        elif whole is None:
            yield features.take(table.rows, start, stop)[:, columns], rows
        else:
            yield whole[rows][:, columns], rows


def viewed_moments(table: "Table", view: View, bend: Bend | None) -> Moments:
    """Moments of the chosen terms as they are, or of the combinations of the centred terms."""
    if bend is not None:
        fitted = table.features.predict(bend.center, bend.theta[None])[:, 0]
        weights = curvature(fitted - table.y[:, bend.target], bend.loss, bend.damping)
        table = table.reweighted(weights)
    parts = (table.with_terms(terms, rows).moments() for terms, rows in _blocks(table, view))
    return functools.reduce(operator.add, parts)
