"""The arrays that kernels are given: their types, padding and alignment."""

import ctypes
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

EPS = 2.0**-52  # the spacing of float64 values at 1
EPS32 = 2.0**-23  # and of float32 values


def padded(count: int) -> int:
    """Round up to whole vectors, of float32 too."""
    return -(-count // 16) * 16


def aligned(*shape: int, dtype: Any = np.float64, make: Any = np.zeros) -> Array:
    """An array that starts on a cache line: a vector that straddles two costs two loads."""
    size = math.prod(shape)
    raw = make(size + 32, dtype)
    first = -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % 64 // raw.itemsize
    return raw[first : first + size].reshape(shape)


def pad(values: Floats, length: int) -> Floats:
    """A copy of vectors, aligned and followed by zeros, so that kernels can read whole vectors."""
    out = aligned(*values.shape[:-1], padded(length))
    out[..., : values.shape[-1]] = values
    return out
