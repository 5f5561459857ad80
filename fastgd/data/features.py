"""The terms of a matrix in memory: how kernels should read them, predictions, and what is wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastgd.data.containers import Matrix, place
from fastgd.data.polynomial import Basis
from fastgd.data.workspace import make_scratch, over_parts, pad, pad_center, tile_rows
from fastgd.kernels.arrays import Floats, Indices, aligned, padded
from fastgd.kernels.gradient import predict
from fastgd.kernels.pack import unpack
from fastgd.kernels.rows import IN_ORDER, Dense, Rows, Sparse, Staged
from fastgd.kernels.simd import LANES
from fastgd.lazy import lazy

LARGEST = 1e150  # squares, and sums of many squares, must not overflow
BLOCK_VALUES = 2**19
NO_ROWS = "X has no rows (0 samples), and at least 1 is required."


def check_finite(values: Floats, name: str, first_row: int = 0, labels: Any = None) -> None:
    """Raise for the first cell that is not a usable number."""
    usable = np.abs(values) <= np.float64(LARGEST)
    if not usable.all():
        row, *column = np.argwhere(~usable)[0].tolist()
        value = values[row, *column]
        label = labels[column[0]] if labels is not None else column[0] if column else None
        raise ValueError(f"{place(name, first_row + row, label)} {describe(value)}")


def describe(value: float) -> str:
    """Say what is wrong with an unusable value."""
    if np.isnan(value):
        return "is NaN or missing. Drop or fill such cells first."
    if np.isinf(value):
        return f"is infinity ({value}). Drop or replace such cells first."
    return f"is {value:.3g}, too large: its square would overflow. Rescale the column."


@dataclass(frozen=True)
class Features:
    """A matrix, expanded into polynomial terms if there is a basis."""

    matrix: Matrix
    basis: Basis | None
    n_jobs: int | None

    @lazy
    def staged(self) -> Staged:
        """The rows, to be packed a tile at a time."""
        layout = self.matrix.layout
        if self.basis is None:
            return Staged(layout, None, layout.width)
        return Staged(layout, self.basis.terms(), self.basis.width)

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.staged.width

    @property
    def in_place(self) -> Dense | Sparse | None:
        """The rows, if a kernel can read each of them where it lies."""
        layout = self.matrix.layout
        return layout if self.basis is None and isinstance(layout, Dense | Sparse) else None

    @property
    def fastest(self) -> Rows:
        """The layout for passes that can work on many rows at once."""
        rows = self.in_place
        # A row shorter than a vector would leave most of each instruction idle.
        narrow = isinstance(rows, Dense) and rows.width <= LANES // 2
        return self.staged if rows is None or narrow else rows

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""
        rows = self.in_place
        if isinstance(rows, Sparse):
            return float(rows.starts[-1]) / max(1, self.matrix.n_rows)
        return self.width

    @property
    def row_work(self) -> float:
        """The cost of reading a row, in dense values."""
        rows = self.in_place
        return 4 + self.row_entries * (8 if isinstance(rows, Sparse) else 2 if rows is None else 1)

    def take(self, order: Indices, start: int, stop: int, center: Floats | None = None) -> Floats:
        """Positions ``start`` to ``stop`` of an order as float64 rows, less ``center``."""
        X, count = self.staged, stop - start
        out = aligned(count + -count % LANES, X.width + -X.width % LANES, make=np.empty)
        scratch = make_scratch(X, min(padded(count), tile_rows(X)))
        center = np.zeros(padded(X.width)) if center is None else pad(center, X.width)
        unpack(X, order, start, stop, center, scratch, out)
        return out[:count, : X.width]

    def ranges(self, n_rows: int) -> Iterator[tuple[int, int]]:
        """Cut positions into blocks that are small enough to hold dense."""
        size = max(1, BLOCK_VALUES // self.width)
        return ((start, min(start + size, n_rows)) for start in range(0, n_rows, size))

    def predict(self, center: Floats, thetas: Floats, order: Indices = IN_ORDER) -> Floats:
        """(x - center) . w + b, with a column for each row (w, b) of ``thetas``."""
        X, n_rows = self.fastest, order.size or self.matrix.n_rows
        if n_rows == 0:
            raise ValueError(NO_ROWS)
        thetas, center = pad(thetas, X.width + 1), pad_center(X, center)
        if isinstance(X, Sparse):
            thetas[:, X.width] -= thetas[:, : X.width] @ center[: X.width]
        out, rows = np.empty((len(thetas), n_rows)), min(padded(n_rows), tile_rows(X))

        def run(start: int, stop: int, faults: Floats) -> None:
            scratch = make_scratch(X, rows)
            faults += not predict(X, order, start, stop, center, thetas, scratch, out)

        if any(over_parts(run, n_rows, self.row_work * len(thetas), (1,), self.n_jobs)):
            self.check_values()
        return out.T

    def check_values(self) -> None:
        """Raise for the first unusable value. Passes call this when a sum comes out not finite."""
        layout, n_rows = self.matrix.layout, self.matrix.n_rows
        if isinstance(layout, Sparse):
            for start in range(0, int(layout.starts[-1]), BLOCK_VALUES):
                values = layout.values[start : min(start + BLOCK_VALUES, int(layout.starts[-1]))]
                for at in start + np.flatnonzero(~(np.abs(values) <= np.float64(LARGEST))):
                    row = int(np.searchsorted(layout.starts, at, side="right")) - 1
                    cell = place("X", row, int(layout.columns[at]))
                    raise ValueError(f"{cell} {describe(layout.values[at])}")
        else:
            columns = Features(self.matrix, None, self.n_jobs)
            for start, stop in columns.ranges(n_rows):
                check_finite(columns.take(IN_ORDER, start, stop), "X", start, self.matrix.labels)
        if self.basis is not None:
            for start, stop in self.ranges(n_rows):
                usable = (np.abs(self.take(IN_ORDER, start, stop)) <= LARGEST).all(axis=1)
                if not usable.all():
                    raise ValueError(
                        f"{place('X', start + int(usable.argmin()))} is too large for degree="
                        f"{self.basis.degree}: its powers overflow. Rescale, or lower degree."
                    )
