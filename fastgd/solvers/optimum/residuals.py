"""The typical sizes of a target and of its residuals, which outliers cannot inflate."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastgd.data.source import Chunk
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

_SAMPLE_ROWS = 512  # of a chunk, which give its median size to about 5%
_LEVELS = (np.arange(255) + 0.5) / 255  # the quantiles that a sketch keeps
_MEDIAN = len(_LEVELS) // 2


def _quantiles(values: Floats, weights: Floats) -> Floats:
    if not weights.size:
        return np.sort(values)[(_LEVELS * len(values)).astype(np.intp)]
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    return values[order[np.searchsorted(cumulative, _LEVELS * cumulative[-1])]]


@dataclass(frozen=True)
class _Sketch:
    """Weighted quantiles of y and of the residuals, which can be merged."""

    weight: float
    targets: Floats
    residuals: Floats

    @classmethod
    def of(cls, target: int, center: Floats, theta: Floats, chunk: Chunk) -> Self:
        if not chunk.weight:
            return cls(0.0, _LEVELS, _LEVELS)
        some = chunk.for_target(target).spread(_SAMPLE_ROWS)
        y = -some.residuals(center, 0.0 * theta[None])[:, 0]
        residuals = some.residuals(center, theta[None])[:, 0]
        weights = some.row_weights
        return cls(chunk.weight, _quantiles(y, weights), _quantiles(residuals, weights))

    def __add__(self, other: Self) -> Self:
        if not (self.weight and other.weight):
            return self if self.weight else other
        weights = np.repeat([self.weight, other.weight], len(_LEVELS))
        targets = _quantiles(np.append(self.targets, other.targets), weights)
        residuals = _quantiles(np.append(self.residuals, other.residuals), weights)
        return type(self)(self.weight + other.weight, targets, residuals)


def _median_deviation(values: Floats, center: float) -> float:
    deviations = np.sort(np.abs(values[values != center] - center))
    return float(deviations[len(deviations) // 2]) if deviations.size else 0.0


class Typical(NamedTuple):
    """Medians and quantiles, by weight."""

    residual: float  # of |residual|
    level: float  # of y; or 0, if there is no intercept
    deviation: float  # of |y - level|, among the rows where that is not zero; or 0 if none is
    median: float  # of y
    spread: float  # as ``deviation``, but about that median even if there is no intercept
    residuals: Floats  # at evenly spaced quantiles

    @classmethod
    def measure(cls, hessian: Hessian, target: int, theta: Floats) -> "Typical":
        """From a sample of the Hessian's rows, which takes a pass only if they are not resident."""
        source, coordinates = hessian.source, hessian.coordinates
        if source.resident is None:
            hessian.before_pass()
        sketch = source.reduce(partial(_Sketch.of, target, coordinates.center, theta))
        median = float(sketch.targets[_MEDIAN])
        level = median * coordinates.fit_intercept
        deviation = _median_deviation(sketch.targets, level)
        spread = _median_deviation(sketch.targets, median)
        residual = float(np.sort(np.abs(sketch.residuals))[_MEDIAN])
        return cls(residual, level, deviation, median, spread, sketch.residuals)

    def quantile(self, share: float) -> float:
        """The residual that has this share of the weight below it."""
        return float(self.residuals[min(int(share * len(self.residuals)), len(self.residuals) - 1)])


def rounded_up(size: float) -> float:
    """The next power of two. A fit that starts from it seldom depends on the sample."""
    return math.ldexp(1.0, math.frexp(size)[1]) if size else 0.0
