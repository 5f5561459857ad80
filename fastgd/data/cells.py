"""The values in the user's data: which are numbers, and what to say of those that are not."""

import contextlib
import datetime
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastgd.kernels.machine.arrays import EPS, EPS32, Array, Floats
from fastgd.kernels.pack import KINDS, SWAPPED

LARGEST = 1e150  # squares, and sums of many squares, must not overflow
CODES = {np.dtype(kind).newbyteorder(): code + SWAPPED for code, kind in enumerate(KINDS)}
CODES |= {np.dtype(kind): code for code, kind in enumerate(KINDS)}
TEXT_ADVICE = (
    "Convert it to numbers; or, to make it a factor of an estimator's, name it in "
    "categorical_features when fitting."
)
# Cells of an object array that are no real numbers, though NumPy converts many of them to floats.
_NOT_REAL = (
    *(str, bytes, complex, np.complexfloating),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64),
    np.ma.MaskedArray,
)


def place(name: str, row: int, column: Any = None) -> str:
    """Name a cell in a message."""
    return f"{name}, row {row}" if column is None else f"{name}, column {column!r}, row {row}"


@contextlib.contextmanager
def blaming(part: str) -> Iterator[None]:
    """Say in which part of the data any ``ValueError`` arose."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{part}: {error}",)
        raise


def refuse_masked(values: Any, name: str) -> None:
    """``np.asarray`` drops the mask of an array, and those of the rows in a list."""
    if isinstance(values, Sequence) and any(
        issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, values))
    ):
        masks = [([row], np.ma.getmask(item)) for row, item in enumerate(values)]
    else:
        masks = [([], values.mask)] if isinstance(values, np.ma.MaskedArray) else []
    for row, mask in masks:
        if mask.dtype == bool and mask.any():
            cell = place(name, *[*row, *np.argwhere(mask)[0].tolist()][:2])
            raise ValueError(f"{cell} is masked. Drop or fill masked cells first.")


def masked_as_nan(values: Any) -> Any:
    """A masked array with NaN in its masked cells. Anything else is returned as it is."""
    if not isinstance(values, np.ma.MaskedArray):
        return values
    return np.ma.filled(values.astype(float if values.dtype.kind in "fiub" else object), np.nan)


def _without_na(array: Array) -> Array:
    """Objects with NaN in the place of pandas' NA, which NumPy cannot convert."""
    pandas = sys.modules.get("pandas")
    return array if pandas is None else np.where(pandas.isna(array), np.nan, array)


def _refuse_other_objects(array: Array, name: str, label: Any) -> None:
    if not any(issubclass(kind, _NOT_REAL) for kind in set(map(type, array.flat))):
        return
    for index, cell in np.ndenumerate(array):
        if isinstance(cell, _NOT_REAL):
            cell_name = place(name, *(*index, label)[:2]) if index else name
            raise ValueError(f"{cell_name} holds {cell!r}, which is not a real number.")


def is_tensor(values: Any) -> bool:
    """Whether this is one of PyTorch's tensors, without importing PyTorch to find out."""
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def _without_autograd(tensor: Any) -> Any:
    """A PyTorch tensor that NumPy can view. Narrow floats become float32: NumPy lacks bfloat16."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if is_narrow else tensor.detach()


def as_numbers(values: Any, name: str, label: Any = None) -> Array:
    """An array of a type that kernels read, or an error that says what it holds."""
    if type(values) is np.ndarray and values.dtype in CODES:
        return values
    refuse_masked(values, name)
    where = name if label is None else f"{name}, column {label!r}"
    try:
        array = np.asarray(_without_autograd(values) if is_tensor(values) else values)
    except ValueError as error:
        raise ValueError(f"{where} is not a rectangular table of numbers: {error}") from error
    kind = array.dtype.kind
    if kind == "b":
        return array.view(np.uint8)
    if array.dtype in CODES:
        return array
    if np.can_cast(array.dtype, np.float32):  # float16, and JAX's bfloat16
        return array.astype(np.float32)
    if kind == "c":
        raise ValueError(f"Complex data not supported: {where} holds complex numbers.")
    if kind not in "fO":
        what = {"M": "dates", "m": "durations", "V": "records"}.get(kind, "text")
        advice = TEXT_ADVICE if what == "text" and name == "X" else "Convert it to numbers first."
        raise ValueError(f"{where} holds {what} ({array.dtype}). {advice}")
    if kind == "O":
        _refuse_other_objects(array, name, label)
        array = _without_na(array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{where} holds something that is not a number: {error}") from error


def precision_of(dtype: np.dtype[Any]) -> float:
    """The relative spacing of a type's values once they are read, as float32 or float64."""
    return EPS32 if dtype.kind == "f" and dtype.itemsize <= 4 else EPS


def all_finite(values: Array) -> bool:
    """``isfinite(values).all()``, in half the time for the few values that it is asked about."""
    return np.count_nonzero(np.isfinite(values)) == values.size


def check_finite(values: Floats, name: str, first_row: int = 0, labels: Any = None) -> None:
    """Raise for the first cell that is not a usable number."""
    usable = np.abs(values) <= np.float64(LARGEST)
    if np.count_nonzero(usable) < usable.size:
        row, *column = np.argwhere(~usable)[0].tolist()
        value = values[row, *column]
        label = labels[column[0]] if labels is not None else column[0] if column else None
        raise ValueError(f"{place(name, first_row + row, label)} {describe(value)}")


def describe(value: float) -> str:
    """Say what is wrong with an unusable value."""
    if np.isnan(value):
        return "is NaN or missing. Drop or fill such cells, as the estimators' missing= does."
    if np.isinf(value):
        return f"is infinity ({value}). Drop or replace such cells first."
    return f"is {value:.3g}, too large: its square would overflow. Rescale the column."
