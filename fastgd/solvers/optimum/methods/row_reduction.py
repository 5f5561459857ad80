"""The interior-point method on only the rows that lie near a kink (Portnoy and Koenker, 1997).

The other rows are merged into one for each straight piece of the loss: their weighted mean. By
Jensen's inequality that lowers the objective everywhere. It lowers it by nothing where each row
stays on its piece, so the reduced problem's gap and the rows that stray bound the true gap.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.losses import derive
from fastgd.kernels.machine.arrays import EPS, Array, Floats, Mask
from fastgd.solvers.optimum.methods.interior_point import InteriorPoint
from fastgd.solvers.optimum.methods.pieces import row_losses
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner, probes
from fastgd.solvers.optimum.preconditioners.diagonal import reciprocals
from fastgd.solvers.optimum.preconditioners.hessian import Hessian
from fastgd.solvers.optimum.stopping import Gap
from fastgd.solvers.optimum.target import Estimate, Target

# With this many curved rows to a term, the smoothed minimum misplaces a residual by about a
# quarter of the curved range's half-width. Few rows beyond that range then change sides.
_CURVED_ROWS_PER_TERM = 6
_CURVED_ROWS = 256  # beside those, for narrow tables
_KEPT = 1.2  # times the curved rows
_ROUNDS = 5  # each of which also keeps the rows that strayed in the last
_FAR = 2.0  # times the largest residual of a usual kept row, beyond which one starts as an outlier
_USUAL = 0.6  # the quantile of the rows' lengths; above the median, for the probes' noise
_INNER_SHARE = 0.7  # of the tolerance, which leaves the rest to rows that stray


def curved_rows(width: int) -> int:
    """How few curved rows the smoothing should leave before the others are merged."""
    return _CURVED_ROWS_PER_TERM * width + _CURVED_ROWS


class RowReduction:
    """One target's fit. ``invert`` gives the exact inverse of a Hessian."""

    def __init__(
        self, target: Target, table: Table, invert: Callable[[Hessian], Preconditioner]
    ) -> None:
        self.target = target
        self._table = table.for_target(target.index).counted_only()
        self._weights = self._table.explicit_weights
        self._invert = invert

    def run(self, start: Point, before_pass: Callable[[], None]) -> None:
        """Improve the target's estimate, from the minimum of a smoothed loss."""
        target, m = self.target, self._table.n_rows
        before_pass()
        from_middle = self._residuals(start.theta) - start.shape.middle
        sides = np.sign(derive(from_middle, target.shape)[0])
        distances = np.abs(np.abs(from_middle) - target.shape.dead)
        count = min(m - 1, int(_KEPT * curved_rows(self._table.width)))
        radius = max(np.partition(distances, count)[count], 0.5 * start.shape.curved_width)
        before_pass()
        is_kept = distances <= radius * self._mobility()
        theta = start.theta.copy()
        theta[-1] -= start.shape.middle * target.coordinates.fit_intercept

        for _ in range(_ROUNDS):
            if 2 * np.count_nonzero(is_kept) > m:
                return
            before_pass()
            inner = self._solve(self._reduced(is_kept, sides), theta, _FAR * radius)
            before_pass()
            estimate, has_strayed = self._on_all_rows(inner, is_kept, sides)
            if estimate.gap.size < target.estimate.gap.size:
                target.estimate = estimate
            if target.has_converged or not has_strayed.any():
                return
            is_kept |= has_strayed

    def _residuals(self, theta: Floats) -> Floats:
        return self._table.residuals(self.target.coordinates.center, theta[None])[:, 0]

    def _mobility(self) -> Floats:
        """How many times further than a usual row's residual each may move, and at least 1.

        That goes by the length of the standardised row, which random probes estimate in one pass.
        """
        coordinates = self.target.coordinates
        thetas = probes(len(coordinates.spread)) * reciprocals(coordinates.spread)
        images = self._table.without_targets().residuals(coordinates.center, thetas)
        lengths = np.sqrt(np.einsum("ij,ij->i", images, images))
        return np.maximum(1.0, lengths / (float(np.quantile(lengths, _USUAL)) or 1.0))

    def _reduced(self, is_kept: Mask, sides: Array) -> Table:
        """The kept rows, and the mean of the others on each side. Together that is one pass."""
        table, d = self._table, self._table.width
        rows = table.rows if table.rows.size else np.arange(table.n_rows)
        kept = table.subset(rows[is_kept])
        groups = (rows[~is_kept & (sides == side)] for side in (-1, 0, 1))
        merged = [table.subset(group).moments(diagonal=True) for group in groups if group.size]
        terms = np.vstack([kept.dense_terms(), *(group.mean[:d] for group in merged)])
        y = np.append(table.y[kept.rows, 0], [group.mean[d] for group in merged])
        weights = np.append(self._weights[is_kept], [group.weight for group in merged])
        return Table.read(terms, y, weights, table.n_jobs)

    def _solve(self, reduced: Table, theta: Floats, far: float) -> Estimate:
        """The minimum on the reduced rows. Residuals beyond ``far`` are those of merged rows."""
        inner = copy.copy(self.target)
        inner.tolerance = replace(inner.tolerance, tol=_INNER_SHARE * inner.tolerance.tol)
        residuals = reduced.residuals(inner.coordinates.center, theta[None])[:, 0]
        inner.estimate = Estimate(theta, self._objective(theta, residuals, reduced.weights))
        method = InteriorPoint(inner, reduced, self._invert, is_reduced=True)
        method.run(far, lambda: None, lambda: None)
        return inner.estimate

    def _objective(self, theta: Floats, residuals: Floats, weights: Floats) -> float:
        losses = row_losses(residuals, self.target.shape)
        mean = weights.dot(losses) / self.target.coordinates.weight
        return float(mean) + self.target.penalty.value(theta[:-1])

    def _on_all_rows(self, inner: Estimate, is_kept: Mask, sides: Array) -> tuple[Estimate, Mask]:
        """What a reduced problem's solution is worth, and the rows that have left their piece."""
        shape, coordinates = self.target.shape, self.target.coordinates
        residuals = self._residuals(inner.theta)
        has_strayed = ~is_kept & (np.sign(derive(residuals, shape)[0]) != sides)
        strayed, side = residuals[has_strayed], sides[has_strayed]
        slopes = np.where(side > 0, shape.high, shape.low) * (side != 0)
        excess = row_losses(strayed, shape) - slopes * (strayed - side * shape.dead)
        gap = inner.gap.size + self._weights[has_strayed].dot(excess) / coordinates.weight
        # A mean is rounded at the size of the values, before they are centred.
        gap += shape.upper_bound(EPS * float(np.abs(inner.theta).dot(coordinates.magnitudes)))
        objective = self._objective(inner.theta, residuals, self._weights)
        return Estimate(inner.theta, objective, Gap(float(gap), inner.gap.is_proved)), has_strayed
