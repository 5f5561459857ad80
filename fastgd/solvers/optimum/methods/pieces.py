"""One target's objective as a sum of pieces, the form that the interior-point method works on.

The loss of a row and the L1 penalty of a coefficient are both sums of::

    f(t) = max of u * (t - shift) - softness * u ** 2 / 2, over low <= u <= high

The argument t is the residual or the coefficient. Stacked, the arguments are B theta - y.
"""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.losses import HUGE, LossShape, derive, value
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.target import Target

SIGNS = np.array([[1.0], [-1.0]])  # how the slacks, u - low and high - u, move with u
_REGULARIZATION = 1e-14  # late weights span so many decades that any more would hide directions


def row_losses(residuals: Floats, shape: LossShape) -> Floats:
    """The loss of each residual."""
    z, u = derive(residuals, shape)
    return value(u * z, u * u, shape)


class Pieces:
    """The pieces of one target's objective: those of the rows that have weight, then the L1's."""

    def __init__(self, target: Target, table: Table, start_value: float) -> None:
        self.target = target
        self.table = table.counted_only()
        coordinates, shape, l1 = target.coordinates, target.shape, target.penalty.l1
        self.shares = self.table.explicit_weights / coordinates.weight
        self.terms = np.flatnonzero(coordinates.free[:-1] & (l1 > 0))
        # No row's loss at the optimum exceeds the whole objective now, which bounds its derivative.
        largest = 2 * np.sqrt(2 * shape.slope * start_value * self.shares)
        low = np.maximum(shape.low * self.shares, -largest)
        high = np.minimum(shape.high * self.shares, largest)
        # A dead zone leaves a piece on either side of it.
        sides = [(0 * low, high, shape.dead), (low, 0 * high, -shape.dead)]
        sides = sides if shape.dead else [(low, high, 0.0)]
        self.n_sides = len(sides)
        bounds = np.full(len(self.terms), l1)
        self.low = np.concatenate([*(side[0] for side in sides), -bounds])
        self.high = np.concatenate([*(side[1] for side in sides), bounds])
        self.shift = np.concatenate([*(np.full(len(low), side[2]) for side in sides), 0 * bounds])
        softness = 0 * low if shape.has_kink else 1 / (shape.slope * self.shares)
        self.softness = np.concatenate([*[softness] * len(sides), 0 * bounds])
        self.n_row_pieces = len(sides) * len(low)
        self._untargeted = self.table.without_targets()

    def _stacked(self, table: Table, theta: Floats) -> Floats:
        rows = table.residuals(self.target.coordinates.center, theta[None])[:, 0]
        return np.concatenate([*[rows] * self.n_sides, theta[self.terms]])

    def arguments(self, theta: Floats) -> Floats:
        """The argument t of each piece."""
        return self._stacked(self.table, theta)

    def times(self, step: Floats) -> Floats:
        """B step."""
        return self._stacked(self._untargeted, step)

    def by_row(self, values: Floats) -> Floats:
        """Values for the pieces, added up for each row."""
        return values[: self.n_row_pieces].reshape(self.n_sides, -1).sum(axis=0)

    def gradient(self, theta: Floats, duals: Floats) -> Floats:
        """B' duals + l2 * w."""
        coordinates = self.target.coordinates
        gradient = self.table.row_sum(coordinates.center, self.by_row(duals))
        gradient[self.terms] += duals[self.n_row_pieces :]
        gradient[:-1] += self.target.penalty.l2 * theta[:-1]
        return gradient * coordinates.free

    def hessian(self, weights: Floats) -> Hessian:
        """B' diag(weights) B + l2."""
        ridge = np.full(self.table.width, self.target.penalty.l2)
        ridge[self.terms] += weights[self.n_row_pieces :]
        row_weights = self.by_row(weights)
        total = float(row_weights.sum())  # taken out, so that sums of squares cannot overflow
        rows = self.table.with_weights(row_weights / total)
        return Hessian(
            rows,
            self.target.coordinates,
            1 / total,
            ridge,
            regularization=_REGULARIZATION,
            n_jobs=rows.n_jobs,
        )

    def objective(self, theta: Floats, arguments: Floats) -> float:
        """The objective at theta, whose arguments these are."""
        losses = row_losses(arguments[: len(self.shares)], self.target.shape)
        return float(self.shares.dot(losses)) + self.target.penalty.value(theta[:-1])

    def fenchel_gap(
        self, arguments: Floats, duals: Floats, slacks: Floats, error: float = 0.0
    ) -> float:
        """The sum of f(t) less its lower bound by u, at worst if residuals are off by ``error``.

        No term of it can cancel another.
        """
        slope = arguments - self.shift - self.softness * duals
        if error:
            slope = slope + SIGNS * error * (np.arange(len(slope)) < self.n_row_pieces)
        move = np.clip(slope / np.maximum(self.softness, 1 / HUGE), -slacks[0], slacks[1])
        gaps = move * (slope - 0.5 * self.softness * move)
        return float((gaps.max(axis=0) if error else gaps).sum())
