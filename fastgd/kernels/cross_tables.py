"""Products with a cross table C, stored as CSR by the levels of the factor that is eliminated."""

import numpy as np

from fastgd.kernels.machine.arrays import Array, Floats
from fastgd.kernels.machine.jit import kernel


@kernel
def there_and_back(
    indptr: Array,
    indices: Array,
    values: Floats,
    x: Floats,
    gains: Floats,
    start: int,
    stop: int,
    t: Floats,
    out: Floats,
) -> None:
    """For rows ``start`` to ``stop``, set t to gains * (t + C x), and add C' t to ``out``."""
    for row in range(np.uintp(start), np.uintp(stop)):
        places = range(np.uintp(indptr[row]), np.uintp(indptr[row + np.uintp(1)]))
        total = t[row]
        for place in places:
            total += values[place] * x[np.uintp(indices[place])]
        t[row] = total = total * gains[row]
        for place in places:
            out[np.uintp(indices[place])] += values[place] * total


@kernel
def add_column_squares(
    indptr: Array, indices: Array, values: Floats, gains: Floats, out: Floats
) -> None:
    """Add the diagonal of C' diag(gains) C to ``out``."""
    for row in range(gains.size):
        for place in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            out[np.uintp(indices[place])] += values[place] * gains[row] * values[place]
