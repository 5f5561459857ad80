"""One read of a CSR matrix's structure. SciPy does not check it, and kernels must not trust it."""

import numpy as np

from fastgd.kernels.machine.arrays import Array, Indices
from fastgd.kernels.machine.jit import kernel

BAD_ROW, UNSORTED = 0, 1


@kernel
def inspect_structure(
    columns: Array, starts: Array, width: int, start: int, stop: int, found: Indices
) -> None:
    """Record the first row with an index out of range, and whether any row's indices fail to rise.

    ``starts`` must already be known to rise and to stay within ``columns``.
    """
    some = columns[starts[start] : starts[stop]]
    largest, falls = some.dtype.type(0), 0
    for place in range(some.size):
        largest = max(largest, some[place])
    following = some[1:]
    for place in range(following.size):
        falls += following[place] <= some[place]
    for row in range(start + 1, stop):  # a fall from one row to the next is no disorder
        first = np.int64(starts[row])
        if starts[start] < starts[row] < starts[row + 1]:
            falls -= columns[first] <= columns[first - 1]
    found[UNSORTED] |= falls > 0
    if some.size and largest >= np.uint64(width):
        for row in range(start, stop):
            for place in range(np.int64(starts[row]), np.int64(starts[row + 1])):
                if columns[place] >= np.uint64(width) and found[BAD_ROW] < 0:
                    found[BAD_ROW] = row


@kernel
def has_duplicates(columns: Array, starts: Array, last_seen: Indices) -> bool:
    """Whether a row stores a column twice. ``last_seen`` has a -1 for each column."""
    for row in range(starts.size - 1):
        for place in range(np.int64(starts[row]), np.int64(starts[row + 1])):
            if last_seen[columns[place]] == row:
                return True
            last_seen[columns[place]] = row
    return False
