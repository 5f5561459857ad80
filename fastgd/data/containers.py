"""Arrays, frames and sparse matrices, described in place so that kernels can read them."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastgd.kernels.arrays import Array, Floats
from fastgd.kernels.checks import BAD_ROW, UNSORTED, has_duplicates, inspect_structure
from fastgd.kernels.pack import KINDS, SWAPPED
from fastgd.kernels.rows import Columns, Dense, Sparse
from fastgd.kernels.threads import MAX_PARTS, in_parallel

# Each type that is read as plain rows compiles its own kernels, so only common ones are.
FLOATS = frozenset(map(np.dtype, ["f8", "f4"]))
_COMMON = FLOATS | frozenset(map(np.dtype, ["i8", "i4", "u1"]))
_CODES = {np.dtype(kind).newbyteorder(): code + SWAPPED for code, kind in enumerate(KINDS)}
_CODES |= {np.dtype(kind): code for code, kind in enumerate(KINDS)}


@dataclass(frozen=True)
class Matrix:
    """The user's X. ``arrays`` keeps alive the memory that ``layout`` points into."""

    layout: Dense | Sparse | Columns
    n_rows: int
    arrays: list[Any]
    labels: list[Any] | None = None
    duplicates: bool = False  # whether a sparse row stores some column twice


def place(name: str, row: int, column: Any = None) -> str:
    """Name a cell in a message."""
    return f"{name}, row {row}" if column is None else f"{name}, column {column!r}, row {row}"


def is_sparse(X: Any) -> bool:
    """Whether this is a SciPy sparse matrix, without importing SciPy to find out."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(X))


def _frozen(array: Array) -> Array:
    """A read-only view. Numba would compile again for each of writable and read-only."""
    view = array.view()
    view.flags.writeable = False
    return view


def _numbers(values: Any, name: str, label: Any = None) -> Array:
    """An array of a type that kernels read, or an error that says what it holds."""
    if type(values) is np.ndarray and values.dtype in _CODES:
        return values
    if np.ma.is_masked(values):
        row, *column = np.argwhere(np.ma.getmaskarray(values))[0].tolist()
        raise ValueError(f"{place(name, row, *column)} is masked. Drop or fill masked cells first.")
    where = name if label is None else f"{name}, column {label!r}"
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{where} is not a rectangular table of numbers: {error}") from error
    kind = array.dtype.kind
    if kind == "b":
        return array.view(np.uint8)
    if array.dtype in _CODES:
        return array
    if kind == "c":
        raise ValueError(f"Complex data not supported: {where} holds complex numbers.")
    if kind not in "fO":
        what = {"M": "dates", "m": "durations", "V": "records"}.get(kind, "text")
        raise ValueError(f"{where} holds {what} ({array.dtype}). Convert it to numbers first.")
    if kind == "O":
        for index, cell in np.ndenumerate(array):
            if isinstance(cell, str | bytes | complex) or hasattr(cell, "timetuple"):
                cell_name = place(name, *(*index, label)[:2]) if index else name
                raise ValueError(f"{cell_name} holds {cell!r}, which is not a real number.")
    try:
        return array.astype(np.float32 if array.itemsize == 2 else np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{where} holds something that is not a number: {error}") from error


def _as_frame(X: Any) -> Any:
    """A Narwhals frame for a data frame or series of any library, and otherwise None."""
    if isinstance(X, np.ndarray | list | tuple):
        return None
    import narwhals as nw

    wrapped = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(
            "A lazy frame cannot be used here. Collect it first; or fit a Dask frame with fit, and "
            "a Polars one with fit_stream and fastgd.scan."
        )
    if isinstance(wrapped, nw.Series):
        return wrapped.to_frame()
    return wrapped if isinstance(wrapped, nw.DataFrame) else None


def _chunks(column: Any, label: Any, name: str) -> list[Array]:
    """A column of pandas, Polars or PyArrow as NumPy views of its chunks. Nulls become NaN."""
    if hasattr(column, "get_chunks"):
        parts = [
            chunk.to_numpy()
            for chunk in (column.get_chunks() if column.n_chunks() > 1 else [column])
        ]
    elif hasattr(column, "chunks") or hasattr(column.dtype, "pyarrow_dtype"):
        arrow = column if hasattr(column, "chunks") else column.array.__arrow_array__()
        parts = [chunk.to_numpy(zero_copy_only=False) for chunk in arrow.chunks]
    elif (isinstance(column.dtype, np.dtype) and column.dtype.kind != "O") or not column.hasnans:
        parts = [column.to_numpy()]
    else:
        parts = [column.to_numpy(object, na_value=np.nan)]
    return [_numbers(part, name, label) for part in parts if len(part)]


def _columns(frame: Any, name: str) -> list[list[Array]]:
    """The chunks of each column of a Narwhals frame."""
    import narwhals as nw

    native, schema = frame.to_native(), frame.schema
    for label, dtype in schema.items():
        if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object, nw.Unknown)):
            raise ValueError(
                f"{name}, column {label!r} has the type {dtype}. Convert it to numbers first: "
                "one-hot encode categories and text, and turn dates into counts."
            )
    return [_chunks(native[label], label, name) for label in schema]


def _one_block(frame: Any) -> Array | None:
    """A pandas frame as one array, when it is stored as one."""
    if not frame.implementation.is_pandas():
        return None
    head = frame.to_native().iloc[:1]
    first = head.to_numpy()
    whole = first.dtype.kind in "fiub" and np.may_share_memory(first, head.to_numpy())
    return frame.to_native().to_numpy() if whole else None


def _from_columns(columns: list[list[Array]]) -> Columns:
    chunks = []
    for column in columns:
        row = 0
        for part in column:
            chunks.append(
                (
                    row,
                    row + len(part),
                    part.__array_interface__["data"][0],
                    part.strides[0],
                    _CODES[part.dtype],
                )
            )
            row += len(part)
    first = np.cumsum([0, *map(len, columns)], dtype=np.int64)
    return Columns(np.array(chunks, np.int64).reshape(-1, 5), first, len(columns))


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


def _from_array(array: Array) -> Dense | Columns:
    dense = as_dense(array)
    if dense is not None:
        return dense
    m, d = array.shape
    chunks = np.empty((d, 5), np.int64)
    chunks[:] = 0, m, array.ctypes.data, array.strides[0], _CODES[array.dtype]
    chunks[:, 2] += array.strides[1] * np.arange(d)
    return Columns(chunks, np.arange(d + 1, dtype=np.int64), d)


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
    values = _numbers(X.data, name)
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
    return Matrix(Sparse(values, columns, starts, None, d), m, [values, X], duplicates=bool(twice))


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
    """Describe X without copying it. Its values are checked by the first pass that reads them."""
    labels = None
    if (frame := None if is_sparse(X) else _as_frame(X)) is not None and X.shape[1:]:
        labels = list(frame.columns)
        block = _one_block(frame)
        if block is None and labels:
            columns = _columns(frame, name)
            arrays = [part for column in columns for part in column]
            return Matrix(_from_columns(columns), len(frame), arrays, labels)
        X = np.empty((len(frame), 0)) if block is None else block
    elif frame is not None:
        X = as_values(X, name)
    array = X if is_sparse(X) else _numbers(X, name)
    if array.ndim == 1 and allow_flat:
        array = array.reshape(-1, 1)
    check_shape(array.shape, name)
    if is_sparse(array):
        return _from_sparse(array, name, n_jobs)
    return Matrix(
        _from_array(array), len(array), [X if isinstance(X, np.memmap) else array], labels
    )


def as_values(values: Any, name: str) -> Array:
    """Targets, weights or coefficients as one array."""
    if is_sparse(values):
        raise TypeError(f"{name} must be dense, but is a sparse matrix. Use {name}.toarray().")
    frame = _as_frame(values)
    if frame is None:
        return _numbers(values, name)
    columns = [parts or [np.empty(0)] for parts in _columns(frame, name)]
    joined = [parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in columns]
    return np.column_stack(joined) if getattr(values, "shape", ())[1:] else joined[0]


def as_weights(weights: Any, n_rows: int) -> Floats:
    """Checked sample weights. None gives an empty array, which kernels read as ones."""
    if weights is None:
        return _NO_WEIGHTS
    array = as_values(weights, "sample_weight")
    if array.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has the shape {array.shape}, but X has {n_rows} rows.")
    array = np.require(np.broadcast_to(array, n_rows), np.float64, ["C", "A"])
    if n_rows and not (array.min() >= 0 and array.max() < 1e150):
        row = int(np.argmin((array >= 0) & (array < 1e150)))
        raise ValueError(
            f"{place('sample_weight', row)} is {array[row]}. It must be finite and not negative."
        )
    return _frozen(array)


_NO_WEIGHTS = _frozen(np.empty(0))
