"""What is minimised."""

from typing import NamedTuple

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import Source
from fastgd.kernels.losses import LossShape, value
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_UU, SUM_UZ
from fastgd.solvers.losses import Loss
from fastgd.solvers.model import Model
from fastgd.solvers.penalty import Penalty


class Objective(NamedTuple):
    """The weighted mean of the loss over the rows, plus the penalty."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool

    @property
    def is_quadratic(self) -> bool:
        """Whether its minimum solves a linear system."""
        return self.loss.is_quadratic and self.penalty.is_smooth


def mean_losses(source: Source, weight: float, model: Model, shapes: list[LossShape]) -> Floats:
    """Each target's weighted mean loss, in one pass."""
    rows = source.in_basis(model.basis)
    means = rows.gradient(model.center, model.thetas, shapes, False)[:, rows.width :] / weight
    pairs = zip(means, shapes, strict=True)
    return np.array([value(sums[SUM_UZ], sums[SUM_UU], shape) for sums, shape in pairs])


def mean_squared_losses(moments: Moments, model: Model) -> Floats:
    """``mean_losses`` for the squared error, from moments in the model's basis."""
    return 0.5 * moments.gradient(model.center, model.thetas)[:, moments.width + SUM_UZ]
