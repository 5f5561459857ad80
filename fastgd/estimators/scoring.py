"""R squared in one pass, and telling a stream's chunks from a table."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import Chunk, Source
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.objective import mean_losses


def _is_chunk(item: Any) -> bool:
    """Whether this is (X, y) or (X, y, weights), and not a table given as rows of values."""
    is_short = isinstance(item, tuple | list) and 1 <= len(item) <= 3
    return is_short and len(getattr(item[0], "shape", None) or np.array(item[0], object).shape) == 2


def is_stream(X: Any) -> bool:
    """Whether this gives chunks, or is a table."""
    if isinstance(X, tuple | list):
        return not X or _is_chunk(X[0])
    return (callable(X) or isinstance(X, Iterable)) and not hasattr(X, "shape")


def rows_of(chunk: Any) -> Any:
    """The X of a chunk that may also have targets."""
    return chunk[0] if _is_chunk(chunk) else chunk


class _Errors(NamedTuple):
    """The moments of the targets, and each one's weighted sum of squared residuals."""

    targets: Moments
    squares: Floats

    @classmethod
    def of(cls, model: Model, chunk: Chunk) -> Self:
        squares = 2 * mean_losses(chunk, 1.0, model, [SQUARED] * chunk.n_targets)
        return cls(chunk.target_moments(), squares)

    def __add__(self, other: Self) -> Self:  # type: ignore[override]
        return type(self)(self.targets + other.targets, self.squares + other.squares)


def r_squared(source: Source, model: Model) -> float:
    """The mean over the targets, or NaN for a single row."""
    targets, squares = source.reduce(partial(_Errors.of, model))
    if not targets.weight:
        raise ValueError("sample_weight is zero for every row, so there is nothing to score.")
    pairs = zip(squares / targets.weight, targets.variance[targets.width :], strict=True)
    shares = [float(error / variance if variance > 0 else error > 0) for error, variance in pairs]
    return 1.0 - sum(shares) / len(shares) if targets.n_rows > 1 else math.nan
