"""How a pass over rows in memory is cut into parts for the threads."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.data.memory.tiles import Tiling, make_scratch
from fastgd.kernels.layouts import Rows, Scratch
from fastgd.kernels.machine.arrays import Floats, Indices, aligned, padded
from fastgd.kernels.machine.threads import MAX_PARTS, in_parallel

# Work is counted in dense values read, each about a quarter of a nanosecond.
PART_WORK = 2**19  # less than this is not worth waking a thread for
CALL_WORK = 2**26  # the most in one compiled call, which Ctrl-C has to wait for


class Pass:
    """Takes kernels over the rows in ``order``, or over all, and keeps their scratch for reuse."""

    def __init__(
        self, X: Rows, tiling: Tiling, order: Indices, n_rows: int, n_jobs: int | None
    ) -> None:
        self._order, self._n_rows, self._n_jobs = order, n_rows, n_jobs
        self._space = X, tiling, padded(max(1, n_rows))
        self._spare: list[Scratch] = []

    def _run(self, kernel: Any, arguments: Any, start: int, stop: int, out: Floats) -> None:
        try:
            scratch = self._spare.pop()
        except IndexError:
            scratch = make_scratch(*self._space)
        kernel(*arguments, self._order, start, stop, scratch, out)
        self._spare.append(scratch)

    def total(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        shape: tuple[int, ...],
        row_work: float,
        merge: Callable[..., Any] = np.add,
    ) -> Floats:
        """Call ``kernel(*arguments, order, start, stop, scratch, out)``, and merge the outs."""
        n_rows, work = self._n_rows, self._n_rows * row_work
        if work < 2 * PART_WORK:
            out = aligned(*shape)
            self._run(kernel, arguments, 0, n_rows, out)
            return out
        # Each part has sums of its own, which must stay small beside both the work and memory.
        size = math.prod(shape)
        affordable = max(2, min(work // (256 * size), 2**25 // size))
        parts = 1 << int(min(MAX_PARTS, work // PART_WORK, affordable)).bit_length() - 1
        # A call takes at least a tile, since each tile has to go through all the sums.
        call_work = max(CALL_WORK, self._space[1].rows * row_work)
        pieces = parts * int(1 + work // (parts * call_work))
        outs = [aligned(*shape) for _ in range(parts)]
        for first in range(0, pieces, parts):

            def task(part: int, first: int = first) -> None:
                start, stop = (n_rows * (first + part + end) // pieces for end in (0, 1))
                self._run(kernel, arguments, start, stop, outs[part])

            in_parallel(task, parts, self._n_jobs)
        for out in outs[1:]:
            merge(outs[0], out, out=outs[0])
        return outs[0]
