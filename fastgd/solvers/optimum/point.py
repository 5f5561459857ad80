"""What one evaluation of the objective tells."""

import math
from typing import NamedTuple

from fastgd.kernels.losses import SQUARED, LossShape, value
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_CURVED, SUM_SMOOTHING_GAP, SUM_UU, SUM_UZ
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.penalty import Penalty

# A value that was not measured on the rows is reported only if it is this accurate, relatively.
_TRUSTED_ERROR = 1e-9


class Point(NamedTuple):
    """The objective at theta, with a smooth ``shape`` as its loss. u is the loss's derivative."""

    theta: Floats
    shape: LossShape
    value: float
    penalty: float  # the penalty's part of the value
    gradient: Floats  # of the loss and the L2 penalty; zero where theta is not free
    derivative_size: float  # the root mean square of u
    gradient_error: float  # entry j of the gradient is good to this times ``Coordinates.sizes[j]``
    residual_error: float  # ``Coordinates.residual_error``
    value_error: float = 0.0  # what comes of not having measured the value on the rows
    curved: float = 1.0  # the share of the weight where the loss is curved
    smoothing_gap: float = 0.0  # the part of the duality gap that is due to smoothing a kink
    kinked_value: float = math.nan  # the value with an infinite slope

    @classmethod
    def from_means(
        cls,
        theta: Floats,
        shape: LossShape,
        means: Floats,
        penalty: Penalty,
        coordinates: Coordinates,
    ) -> "Point":
        """From the result of ``Source.gradient`` divided by the total weight."""
        w = theta[:-1]
        gradient = means[: len(theta)] * coordinates.free
        if penalty.l2:
            gradient[:-1] += penalty.l2 * w
        sums = means[len(w) :].tolist()
        uz = sums[SUM_UZ]
        uu = uz if shape is SQUARED else sums[SUM_UU]
        penalty_value = penalty.value(w)
        size = math.sqrt(uu)
        return cls(
            theta=theta,
            shape=shape,
            value=value(uz, uu, shape) + penalty_value,
            penalty=penalty_value,
            gradient=gradient,
            derivative_size=size,
            gradient_error=coordinates.summation_error * size,
            residual_error=coordinates.residual_error(theta),
            curved=1.0 if shape is SQUARED else sums[SUM_CURVED],
            smoothing_gap=sums[SUM_SMOOTHING_GAP],
            kinked_value=uz + sums[SUM_SMOOTHING_GAP] + penalty_value,
        )

    @property
    def value_is_inexact(self) -> bool:
        """Whether the value must be measured on the rows before it is reported."""
        return self.value_error > _TRUSTED_ERROR * self.value

    @property
    def curvature(self) -> float:
        """The loss's mean second derivative; or, if few rows are curved, the mean IRLS weight."""
        reweighted = self.derivative_size**2 / (2 * self.value) if self.value > 0 else 0.0
        return max(self.shape.slope * self.curved, reweighted) or self.shape.slope
