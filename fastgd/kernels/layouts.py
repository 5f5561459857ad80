"""How the data that kernels read lies in memory.

Gradients and predictions read ``Dense`` rows, ``Sparse`` rows and ``Columns`` where they lie.
Products of columns need them ``Staged``: each tile is first packed, centred, into a small
column-major buffer. Polynomial terms are made there too, and gaps are filled. ``Coded`` rows are
staged numbers beside factors, each a column of codes that stands for its one-hot columns.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastgd.kernels.machine.arrays import Array, Floats, Indices

IN_ORDER: Indices = np.empty(0, np.int64)  # the order that stands for 0, 1, 2, ...
NO_TERM = -1  # for a level or a gap that contributes nothing
NARROW = 4  # the most columns of ``Narrow`` rows


class Dense(NamedTuple):
    """Row i is ``values[i * stride :][:width]``."""

    values: Array
    stride: int
    width: int


class Narrow(Dense):
    """Up to four columns. A row would leave most of a vector idle, so each lane takes a row."""


class Sparse(NamedTuple):
    """CSR. Indices are unsigned, which spares Numba its test for negative ones."""

    values: Array
    columns: Array
    starts: Array
    duplicates: bool  # whether a row stores some column twice
    shift: Floats | None  # taken from each stored value of a column
    width: int


class Columns(NamedTuple):
    """Columns anywhere in memory, each in one or more chunks of any stride and numeric type."""

    chunks: Indices  # a row for each chunk: its first row, last row + 1, address, stride, kind
    first: Indices  # each column's first chunk
    plain: int  # the size of a value, if all are floats of one size in whole columns; otherwise 0
    width: int


class Terms(NamedTuple):
    """Products of z = (x - shift) * scale. Beyond z, term t is parent[t] times z[factor[t]]."""

    shift: Floats
    scale: Floats
    parent: Indices
    factor: Indices


class Gaps(NamedTuple):
    """What takes the place of NaN in each column. The last ``n_terms`` terms mark where it was."""

    fills: Floats
    terms: Indices  # each column's place among those, or NO_TERM
    n_terms: int


class Staged(NamedTuple):
    """Rows to be packed before use, with ``gaps`` filled and expanded into ``terms``, if any."""

    source: Dense | Sparse | Columns
    terms: Terms | None
    gaps: Gaps | None
    width: int


class Factors(NamedTuple):
    """Code c of factor f is the level ``lookup[slots[f] + c - lowest[f]]``, or NO_TERM.

    A code out of range, NaN included, takes the factor's last slot, which is for empty cells.
    """

    codes: Columns
    lowest: Floats
    slots: Indices  # where each factor's part of ``lookup`` starts, and where the last ends
    lookup: Array
    firsts: Indices  # the same for its levels, among those of all the factors


class Coded(NamedTuple):
    """The terms of ``numbers``, followed by a term for each level of each factor."""

    numbers: Staged
    factors: Factors
    width: int


Rows: TypeAlias = Dense | Sparse | Columns | Staged | Coded


class Targets(NamedTuple):
    """Target t of row i is ``values[i * stride + t * step]``."""

    values: Array
    stride: int
    step: int
    width: int


class Data(NamedTuple):
    """Rows, their targets, and their weights if ``weights`` is not empty."""

    X: Rows
    y: Targets
    weights: Floats


class Span(NamedTuple):
    """Positions ``start`` to ``start + count`` of an order."""

    order: Indices
    start: int
    count: int  # type: ignore[assignment]


class Scratch(NamedTuple):
    """One thread's working space. Each buffer holds ``rows`` values and some padding."""

    rows: int
    pitch: int
    tile: Array  # column j starts at j * pitch
    offsets: Indices  # where each row or column of a tile starts; at its end, the tile's levels
    targets: Floats
    weights: Floats
    residuals: Floats
