"""Arrays, frames and sparse matrices, described in place so that kernels can read them."""

import itertools
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastgd.data.cells import CODES, as_numbers, place, precision_of
from fastgd.data.memory import frames
from fastgd.kernels.checks import BAD_ROW, UNSORTED, has_duplicates, inspect_structure
from fastgd.kernels.layouts import NARROW, Columns, Dense, Factors, Gaps, Narrow, Sparse, Targets
from fastgd.kernels.machine.arrays import Array, Floats
from fastgd.kernels.machine.threads import MAX_PARTS, in_parallel

if TYPE_CHECKING:
    from fastgd.data.design.design import Design

# Each type that is read as plain rows compiles its own kernels, so only common ones are.
FLOATS = frozenset(map(np.dtype, ["f8", "f4"]))
_COMMON = FLOATS | frozenset(map(np.dtype, ["i8", "i4", "u1"]))


class Encoded(NamedTuple):
    """What a design adds to the matrix of the user's numeric columns."""

    design: "Design"
    gaps: Gaps | None  # None if nothing is filled
    factors: Factors | None
    labels: list[Any] | None  # of all the user's columns
    precisions: Floats  # of the numeric ones
    n_dropped: int = 0


class Matrix(NamedTuple):
    """The user's X. ``arrays`` keeps alive the memory that ``layout`` points into."""

    layout: Dense | Sparse | Columns
    n_rows: int
    arrays: list[Array]
    whole: Any = None  # the array or CSR matrix, unless X is in separate columns
    labels: list[Any] | None = None
    frame: Any = None  # the user's table, which alone knows the columns' own types
    encoded: Encoded | None = None

    def precisions(self) -> Floats | float:
        """The relative spacing of the values in each column. Integers are read as float64."""
        if self.encoded is not None:
            return self.encoded.precisions
        if self.frame is not None:
            return frames.precisions_of(self.frame)
        return precision_of(self.arrays[0].dtype)


def is_sparse(X: Any) -> bool:
    """Whether this is a SciPy sparse matrix, without importing SciPy to find out."""
    return (
        type(X) is not np.ndarray
        and "scipy.sparse" in sys.modules
        and bool(sys.modules["scipy.sparse"].issparse(X))
    )


def _frozen(array: Array) -> Array:
    """A read-only view. Numba would compile again for each of writable and read-only."""
    view = array.view()
    view.setflags(write=False)
    return view


def _plain_size(array: Array) -> int:
    """The size of the values, if they are floats that kernels can read down each column."""
    plain = array.dtype in FLOATS and array.strides[0] == array.itemsize and array.flags.aligned
    return array.itemsize if plain else 0


def from_columns(columns: list[list[Array]]) -> Columns:
    """The layout of columns that each come in chunks."""
    chunks, sizes = [], set()
    for column in columns:
        row = 0
        for part in column:
            address = part.__array_interface__["data"][0]
            chunks.append((row, row + len(part), address, part.strides[0], CODES[part.dtype]))
            sizes.add(0 if row else _plain_size(part))
            row += len(part)
    first = np.array([0, *itertools.accumulate(map(len, columns))], np.int64)
    plain = sizes.pop() if len(sizes) == 1 else 0
    return Columns(np.array(chunks, np.int64).reshape(-1, 5), first, plain, len(columns))


def as_dense(array: Array) -> Dense | None:
    """A matrix of a common type whose rows are each contiguous, as it lies. None for any other."""
    (m, d), flags = array.shape, array.flags
    if array.dtype not in _COMMON or not flags.aligned:
        return None
    if flags.c_contiguous:
        return Dense(_frozen(array.reshape(-1)), d, d)
    size, (down, across) = array.itemsize, array.strides
    if (across != size and d > 1) or down < d * size:
        return None
    flat = as_strided(array, ((m - 1) * down // size + d,), (size,), writeable=False)
    return Dense(flat, down // size, d)


def as_targets(y: Array) -> Targets | None:
    """A matrix of floats in either order, as it lies. None for any other."""
    if y.dtype not in FLOATS:
        return None
    if (rows := as_dense(y)) is not None:
        return Targets(rows.values, rows.stride, 1, rows.width)
    columns = as_dense(y.T)
    return None if columns is None else Targets(columns.values, 1, columns.stride, y.shape[1])


def _from_array(array: Array) -> Dense | Columns:
    if (dense := as_dense(array)) is not None:
        return Narrow(*dense) if dense.width <= NARROW else dense
    (m, d), (down, across), kind = array.shape, array.strides, CODES[array.dtype]
    chunks, first = np.empty((d, 5), np.int64), np.arange(d + 1, dtype=np.int64)
    chunks[:] = 0, m, 0, down, kind
    chunks[:, 2] = array.__array_interface__["data"][0] + across * first[:d]
    return Columns(chunks, first, _plain_size(array), d)


def _from_sparse(X: Any, name: str, n_jobs: int | None) -> Matrix:
    if X.format in ("csc", "bsr"):
        X.copy().check_format(full_check=True)  # SciPy's conversion trusts the indices too
    X = X.tocsr()
    (m, d), starts, indices = X.shape, X.indptr, X.indices
    if len(starts) != m + 1 or starts[0] != 0 or starts[-1] > min(len(indices), len(X.data)):
        raise ValueError(f"{name} is not valid CSR: indptr does not match its shape and indices.")
    falls = starts[1:] < starts[:-1]
    if falls.any():
        raise ValueError(f"{name} is not valid CSR: indptr decreases at row {falls.argmax()}.")
    values = as_numbers(X.data, name)
    values = _frozen(np.require(values, values.dtype.newbyteorder("="), ["C", "A"]))
    columns, starts = (
        _frozen(np.require(index, f"i{index.itemsize}", ["C", "A"]).view(f"u{index.itemsize}"))
        for index in (indices, starts)
    )
    parts = min(MAX_PARTS, 1 + int(starts[-1]) // 2**20)
    found = np.tile(np.array([-1, 0], np.int64), (parts, 1))

    def inspect(p: int) -> None:
        inspect_structure(columns, starts, d, m * p // parts, m * (p + 1) // parts, found[p])

    in_parallel(inspect, parts, n_jobs)
    for row in found[found[:, BAD_ROW] >= 0, BAD_ROW]:
        raise ValueError(f"{place(name, row)} has a column index out of range for {d} columns.")
    twice = found[:, UNSORTED].any() and has_duplicates(columns, starts, np.full(d, -1, np.int64))
    return Matrix(Sparse(values, columns, starts, bool(twice), None, d), m, [values], X)


def check_shape(shape: tuple[int, ...], name: str) -> None:
    """Require a matrix with some columns."""
    if len(shape) != 2:
        raise ValueError(
            f"{name} must be 2-D, but has the shape {shape}. Reshape your data with "
            "reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row."
        )
    if shape[1] == 0:
        raise ValueError(
            f"{name} has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )


def check_targets(y: Any, n_rows: int) -> None:
    """Require a target, or a row of them, for each row."""
    if y is None:
        raise ValueError("Fitting requires y to be passed, but the target y is None.")
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y must be 1-D, or 2-D with a column for each target; got {y.shape}.")
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows, but y has {len(y)}.")


def as_matrix(X: Any, n_jobs: int | None, *, name: str = "X", allow_flat: bool = False) -> Matrix:
    """Describe X, in place where that pays. The first pass that reads its values checks them."""
    labels = frames.labels_of(X, name)
    frame = None if labels is None else X
    if labels is not None:
        if (block := frames.as_block(X)) is None:
            if (stored := frames.as_sparse(X, name)) is not None:
                return _from_sparse(stored, name, n_jobs)._replace(labels=labels, frame=frame)
            columns = frames.columns_of(X, name)
            arrays = [part for column in columns for part in column]
            return Matrix(from_columns(columns), len(X), arrays, None, labels, frame)
        X = block
    array = X if is_sparse(X) else as_values(X, name)
    if array.ndim == 1 and allow_flat:
        array = array.reshape(-1, 1)
    check_shape(array.shape, name)
    if not isinstance(array, np.ndarray):
        return _from_sparse(array, name, n_jobs)
    held = X if isinstance(X, np.memmap) else array
    return Matrix(_from_array(array), len(array), [held], array, labels, frame)


def as_values(values: Any, name: str) -> Array:
    """Targets, weights or coefficients as one array."""
    if isinstance(values, np.ndarray):
        return as_numbers(values, name)
    if is_sparse(values):
        raise TypeError(f"{name} must be dense, but is a sparse matrix. Use {name}.toarray().")
    if frames.labels_of(values, name):
        if (block := frames.as_block(values)) is not None:
            return as_numbers(block, name)
        return np.array([_joined(parts) for parts in frames.columns_of(values, name)]).T
    if frames.is_series(values):
        return _joined(frames.chunks_of(values, name))
    return as_numbers(values, name)


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0)])


def as_weights(weights: Any, n_rows: int) -> Floats:
    """A weight for each row. None gives an empty array, which kernels read as ones."""
    if weights is None:
        return _NO_WEIGHTS
    array = as_values(weights, "sample_weight")
    if array.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has the shape {array.shape}, but X has {n_rows} rows.")
    return _frozen(
        np.require(array if array.ndim else np.full(n_rows, array), np.float64, ["C", "A"])
    )


_NO_WEIGHTS = _frozen(np.empty(0))
