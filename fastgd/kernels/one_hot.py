"""Finding the factors in CSR whose columns are mostly one-hot, and rewriting it as their codes."""

import numpy as np

from fastgd.kernels.layouts import Sparse
from fastgd.kernels.machine.arrays import Array, Floats, Indices
from fastgd.kernels.machine.jit import kernel


@kernel
def find_successors(X: Sparse, successors: Array) -> bool:
    """Lower each column's entry to the first column that follows it in some row.

    The entry of a column that stores anything but 1 becomes -1. Return whether all rows are sorted.
    """
    for row in range(X.starts.size - 1):
        following = X.width
        for back in range(np.int64(X.starts[row + 1]) - np.int64(X.starts[row])):
            place = np.uintp(np.int64(X.starts[row + 1]) - 1 - back)
            j = X.columns[place]
            if np.int64(j) >= following:
                return False
            successors[j] = min(successors[j], following if X.values[place] == 1 else -1)
            following = int(np.int64(j))
    return True


@kernel
def split_entries(
    X: Sparse, owners: Array, firsts: Indices, start: int, stop: int, numbers: Floats, codes: Array
) -> None:
    """Write rows as numbers and as codes, which count from 1 within each factor.

    Column j belongs to factor ``owners[j]``, or if that is negative is the number ``~owners[j]``.
    """
    for row in range(np.uintp(start), np.uintp(stop)):
        for place in range(np.uintp(X.starts[row]), np.uintp(X.starts[row + np.uintp(1)])):
            j = X.columns[place]
            owner = owners[j]
            if owner >= 0:
                codes[np.uintp(owner), row] = np.int64(j) - firsts[np.uintp(owner)] + 1
            else:
                numbers[np.uintp(~owner), row] = X.values[place]
