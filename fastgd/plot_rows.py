"""What to draw for a model that takes rows as they were read: one with a design, or a Pipeline.

Only the model's own ``predict`` can turn such rows into numbers. So a sample of them, and the rows
made up for a curve, stay in the user's container.
"""

from typing import Any

import narwhals as nw
import numpy as np
from sklearn.pipeline import Pipeline

from fastgd import parameters
from fastgd.data.design.codes import encode
from fastgd.data.design.columns import FROM_DTYPE, Kinds
from fastgd.data.design.levels import Levels
from fastgd.data.memory.containers import as_values, check_targets, is_sparse
from fastgd.data.memory.frames import as_narwhals, labels_of, natives_of, takeable
from fastgd.data.memory.selection import spread_rows
from fastgd.kernels.machine.arrays import Floats, Indices, Mask
from fastgd.lazy import lazy


def final_step(run: Any) -> Any:
    """The estimator at the end of a Pipeline. Anything else is returned as it is."""
    return final_step(run[-1]) if isinstance(run, Pipeline) else run


def takes_raw_rows(model: Any) -> bool:
    """Whether the model's columns need not be plain numbers."""
    return isinstance(model, Pipeline) or getattr(model, "_design", None) is not None


class RawSample:
    """Up to ``count`` rows, without those that lack a target or a prediction."""

    def __init__(self, model: Any, X: Any, y: Any, target: int, count: int) -> None:
        self._model, self._target, self.labels = model, target, labels_of(X, "X")
        X = X if hasattr(X, "shape") else np.array(X, object)
        X = takeable(X) if type(X).__module__.startswith("pyarrow") else X
        X, targets = np.asarray(X)[:, None] if len(X.shape) == 1 else X, as_values(y, "y")
        self.n_rows = int(X.shape[0])
        check_targets(targets, self.n_rows)
        targets = targets.reshape(self.n_rows, -1)
        parameters.check_integer("target", target, 0, targets.shape[1] - 1)
        rows = spread_rows(self.n_rows, min(count, self.n_rows), 1)
        fitted, observed = self._predict(self._take(X, rows)), targets[rows, target]
        kept = ~np.isnan(fitted + observed)
        self._rows = self._take(X, rows[kept])
        self.fitted, self.observed = fitted[kept], observed[kept]

    def _take(self, X: Any, rows: Indices) -> Any:
        if self.labels is None:
            return X.tocsr()[rows] if is_sparse(X) else np.asarray(X)[rows]
        return nw.from_native(X, eager_only=True)[rows, :].to_native()

    def _predict(self, X: Any) -> Floats:
        return np.asarray(self._model.predict(X)).reshape(X.shape[0], -1)[:, self._target]

    @lazy
    def is_factor(self) -> Mask:
        """For each column. Within a Pipeline, only its type can tell."""
        if (design := getattr(self._model, "_design", None)) is not None:
            return design.is_factor
        if self.labels is None:
            return np.zeros(self._rows.shape[1], bool)
        return Kinds.find(self._rows, iter([]), FROM_DTYPE).is_factor

    @lazy
    def _columns(self) -> list[Any]:
        if is_sparse(self._rows):
            raise ValueError("feature cannot be drawn for a Pipeline on a sparse X.")
        return list(self._rows.T) if self.labels is None else natives_of(self._rows)

    def _levels(self, j: int) -> tuple[list[str], Indices]:
        """The names of a factor's levels in the sample, and each row's level."""
        codes = encode(self._columns[j])
        slots = np.concatenate(codes.parts, dtype=float) - codes.lowest
        slots = np.where((slots >= 0) & (slots < codes.size), slots, codes.size).astype(np.int64)
        used, inverse = np.unique(np.append(slots, codes.size), return_inverse=True)
        values, totals = codes.entries(used[:-1]), np.bincount(inverse[:-1], minlength=len(used))
        levels = Levels.of(values, np.array([totals, totals], float), codes.declared, False)
        return levels.names(), levels.find(values)[inverse[:-1]]

    def _numbers(self, j: int) -> Floats:
        return as_values(self._columns[j], "X").astype(float)

    def _typical_row(self, j: int) -> int:
        """A row that has a factor's commonest level, or the value nearest to a column's mean."""
        if self.is_factor[j]:
            levels = self._levels(j)[1]
            return int(np.argmax(levels == np.bincount(levels).argmax()))
        values = self._numbers(j)
        is_known = ~np.isnan(values)
        distances = np.abs(values - values[is_known].sum() / max(1, is_known.sum()))
        return int(np.argmin(np.where(is_known, distances, np.inf)))

    def _predict_with(self, j: int, values: Any) -> Floats:
        """Predictions for these values of column j, beside typical ones of the others."""
        count, d = len(values), len(self._columns)
        if self.labels is None:
            rows = np.tile(self._rows[list(map(self._typical_row, range(d))), range(d)], (count, 1))
            rows = rows.astype(np.result_type(rows, values))
            rows[:, j] = values
            return self._predict(rows)
        frame = nw.from_native(self._rows, eager_only=True)
        columns = {
            name: frame.get_column(name)[[self._typical_row(k)] * count]
            for k, name in enumerate(frame.columns)
        }
        if isinstance(values, np.ndarray):
            values = nw.new_series("", values, backend=frame.implementation)
        columns[frame.columns[j]] = values
        aligned = {
            name: nw.maybe_reset_index(column).to_native() for name, column in columns.items()
        }
        return self._predict(nw.from_dict(aligned, backend=frame.implementation).to_native())

    def along(self, j: int, count: int) -> tuple[Floats, Floats, Floats]:
        """A numeric column, a grid over its range, and the predictions along that grid."""
        x = self._numbers(j)
        grid = np.linspace(np.nanmin(x), np.nanmax(x), count)
        is_whole = np.array_equal(x, np.floor(x), equal_nan=True)
        if is_whole and isinstance(self._model, Pipeline):  # which may take them as categories
            grid = np.unique(x[~np.isnan(x)])
        return x, grid, self._predict_with(j, grid)

    def by_level(self, j: int, count: int) -> tuple[list[str], Indices, Floats]:
        """The commonest levels' names, each row's place among them or -1, and their predictions."""
        names, levels = self._levels(j)
        shown = np.sort(np.argsort(-np.bincount(levels), kind="stable")[:count])
        places = np.full(len(names), -1)
        places[shown] = np.arange(len(shown))
        rows = np.unique(levels, return_index=True)[1][shown]
        column = self._columns[j]
        values = column[rows] if self.labels is None else as_narwhals(column)[rows]
        return [names[k] for k in shown], places[levels], self._predict_with(j, values)
