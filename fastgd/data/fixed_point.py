"""A matrix rounded to 16 bits, for preconditioners: a quarter of float64's memory and time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from fastgd.kernels import fixed_point
from fastgd.kernels.fixed_point import ALIGNMENT, LENGTH, PANEL, RUN, WORK_PITCH
from fastgd.kernels.machine.arrays import Array, Floats, aligned, pad
from fastgd.kernels.machine.threads import MAX_PARTS, in_parallel


def _aligned_count(count: int) -> int:
    return count + -count % ALIGNMENT


@dataclass
class FixedPoint:
    """A matrix A of ``n_rows`` by ``width``, laid out as kernels/fixed_point.py describes."""

    values: Array
    scales: Floats
    n_rows: int
    width: int
    n_jobs: int | None

    @classmethod
    def zeros(cls, n_rows: int, width: int, n_jobs: int | None) -> Self:
        """A matrix for kernels to fill."""
        # An odd number of cache lines to a row keeps the rows from competing for one cache set.
        stride = _aligned_count(width) | ALIGNMENT
        values = aligned(_aligned_count(n_rows), stride, dtype=np.int16)
        return cls(values, np.zeros((len(values), -(-width // RUN))), n_rows, width, n_jobs)

    @classmethod
    def stacked(cls, blocks: Sequence[Self], n_jobs: int | None) -> Self:
        """The rows of the blocks, one after another."""
        if len(blocks) == 1 and len(blocks[0].values) % ALIGNMENT == 0:
            return blocks[0]
        whole = cls.zeros(sum(block.n_rows for block in blocks), blocks[0].width, n_jobs)
        rows = slice(whole.n_rows)
        np.concatenate([block.values[: block.n_rows] for block in blocks], out=whole.values[rows])
        np.concatenate([block.scales[: block.n_rows] for block in blocks], out=whole.scales[rows])
        return whole

    def trimmed(self) -> Self:
        """A block for ``stacked`` alone, without the padding rows if they are most of it."""
        if 2 * self.n_rows > len(self.values):
            return self
        return replace(self, values=self.values[: self.n_rows].copy())

    def every(self, step: int) -> Self:
        """A copy of every ``step``-th row."""
        rows = slice(0, self.n_rows, step)
        some = self.zeros(len(self.values[rows]), self.width, self.n_jobs)
        some.values[: some.n_rows] = self.values[rows]
        some.scales[: some.n_rows] = self.scales[rows]
        return some

    @property
    def squared_lengths(self) -> Floats:
        """The squared length of each row, but for its rounding."""
        return ((LENGTH * self.scales[: self.n_rows]) ** 2).sum(axis=1)

    def _parts(self) -> list[slice]:
        """The rows, cut for the threads by their number alone."""
        size = _aligned_count(max(PANEL, len(self.values) // MAX_PARTS))
        return [slice(first, first + size) for first in range(0, len(self.values), size)]

    def scale_columns(self, gains: Floats) -> None:
        """Replace A by A diag(gains), rounded again."""
        parts = self._parts()

        def task(part: int) -> None:
            rows = parts[part]
            fixed_point.scale_columns(self.values[rows], self.scales[rows], gains, aligned(RUN))

        in_parallel(task, len(parts), self.n_jobs)

    def transposed(self) -> Self:
        """A', rounded again."""
        other = self.zeros(self.width, self.n_rows, self.n_jobs)
        parts = other._parts()

        def task(part: int) -> None:
            arguments = aligned(ALIGNMENT * WORK_PITCH), other.values, other.scales
            for column in range(len(other.values))[parts[part]][::ALIGNMENT]:
                fixed_point.transpose_columns(self.values, self.scales, column, *arguments)

        in_parallel(task, len(parts), self.n_jobs)
        return other

    def gram(self, dtype: DTypeLike = np.float64) -> Array:
        """The lower triangle of A A', in Fortran order. The padding rows add zeros to it."""
        size = len(self.values)
        upper = np.zeros((size, size), dtype)

        def task(panel: int) -> None:
            fixed_point.add_gram_panel(self.values, self.scales, panel * PANEL, upper)

        in_parallel(task, -(-size // PANEL), self.n_jobs)
        return upper.T

    def times(self, x: Floats) -> Floats:
        """A x."""
        parts, x, out = self._parts(), pad(x, self.width), aligned(len(self.values))

        def task(part: int) -> None:
            rows = parts[part]
            fixed_point.multiply(self.values[rows], self.scales[rows], x, out[rows])

        in_parallel(task, len(parts), self.n_jobs)
        return out[: self.n_rows]

    def transposed_times(self, x: Floats) -> Floats:
        """A' x."""
        parts, x = self._parts(), pad(x, len(self.values))
        outs = aligned(len(parts), _aligned_count(self.width))

        def task(part: int) -> None:
            rows = parts[part]
            arguments = self.values[rows], self.scales[rows], x[rows], outs[part]
            fixed_point.multiply_transposed(*arguments)

        in_parallel(task, len(parts), self.n_jobs)
        return outs.sum(axis=0)[: self.width]
