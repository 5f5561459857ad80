"""The whole course of one target's fit, from its start to its proof."""

import math
from typing import NamedTuple

import numpy as np

from fastgd.kernels.losses import SQUARED
from fastgd.solvers.optimum import continuation, stopping
from fastgd.solvers.optimum.descent import Descent
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.methods import row_reduction
from fastgd.solvers.optimum.methods.interior_point import InteriorPoint
from fastgd.solvers.optimum.methods.line_search import within
from fastgd.solvers.optimum.monitors import GapCertificate
from fastgd.solvers.optimum.passes import Passes
from fastgd.solvers.optimum.residuals import Typical, rounded_up
from fastgd.solvers.optimum.robust_scale import fit_scale
from fastgd.solvers.optimum.target import Estimate, Evaluating, Target

_NORMAL_MEDIAN = 0.6745  # of the size of a standard normal value
# Where most rows can be fitted exactly, their residuals have no typical size. These shares of y's
# deviation, and of the first sigma, take its place: for ``tol``, and for an automatic epsilon.
_LEAST_RESIDUAL = 1e-4
_LEAST_SIGMA = 1e-6
_MAX_SHIFT = 4.0  # sigmas; a quantile of the sample that is further out may be an outlier
_OUTLIER = 1e4  # times y's deviation; the interior-point method comes back from there unharmed
_ROUNDINGS = 32.0  # times its rounding error, below which a residual has no meaningful size
_TINY = 1e-150  # a sigma whose square does not underflow
_INTERIOR_ITERATIONS = 15  # what the interior-point method commonly takes
_INTERIOR_PASSES = 5  # what an iteration costs beside its matrix
_L1_PASSES = 20  # with an exact matrix, a lasso that needs more is held back by rounding
_LEAST_REDUCTION = 4  # of the rows, for the smoothing that comes before it to repay itself
_FEW_ROWS = 150  # to a term; with fewer, too few rows lie near a kink for smoothing to be quick


class EarlierEpsilon(NamedTuple):
    """The epsilon of the fit that this one starts from."""

    epsilon: float
    is_kept: bool  # even if it is automatic


def _is_like(size: float, sigma: float) -> bool:
    """Whether a size agrees with a sigma that was rounded up to a power of two."""
    return 0.25 * sigma < size < 2 * sigma


class TargetFit:
    """Descent first, and the interior-point method if that cannot finish."""

    def __init__(self, target: Target, ladder: Ladder, passes: Passes) -> None:
        self.target = target
        self.ladder = ladder
        self.passes = passes
        self.descent = Descent(target, ladder, passes)
        self._far = math.inf  # the residual beyond which a row is an outlier
        self._settled_at = math.inf  # the typical residual when the tolerance was last settled

    def least_squares(self) -> Evaluating[None]:
        """Fit the squared error."""
        target = self.target
        if target.penalty.is_smooth:
            yield from self.descent.run(SQUARED, GapCertificate(self.descent))
            self._refine()
            return
        deadline = math.inf
        if self.ladder.plan.start == "moments":
            deadline = self._deadline(_L1_PASSES)
        elif self.ladder.has_small_matrix:
            deadline = self._deadline()
        yield from self.descent.run(SQUARED, GapCertificate(self.descent), deadline)
        yield from self._last_resort()

    def _refine(self) -> None:
        """Take the Newton step that the proof computed. It costs no pass, and gains digits."""
        point, target, rung = self.descent.point, self.target, self.descent.rung
        if point is None or not (target.has_converged and rung.kind.is_exact):
            return
        inverse = rung.least_squares()
        if inverse.hessian.share < 1 or not inverse.error < 1:
            return
        step = -inverse.solve(point.gradient)
        decrease = -0.5 * float(point.gradient.dot(step))
        rounding = point.residual_error * point.derivative_size
        refined = point._replace(
            theta=point.theta + step,
            value=point.value - decrease,
            value_error=point.value_error + inverse.error * decrease + rounding,
        )
        if not refined.value_is_inexact:
            target.accept(refined, target.estimate.gap)

    def robust(self, rms: float | None, earlier: EarlierEpsilon | None) -> Evaluating[None]:
        """Fit any other loss. ``rms`` is that of the residuals, if the start is least squares."""
        target, descent = self.target, self.descent
        typical = self._choose_start()
        sigma = rounded_up(typical.residual / _NORMAL_MEDIAN)
        if rms is not None and _is_like(rms, sigma):
            sigma = rms  # which is the more accurate, where there are no outliers
        sigma = yield from self._settle_epsilon(typical, sigma, earlier)

        # The optimum's loss may exceed the start's by as much as the start's penalty.
        shape = target.shape
        penalty_as_residual = target.penalty.value(target.estimate.theta[:-1]) / min(
            shape.high, -shape.low
        )
        width = max(
            sigma, min(penalty_as_residual, typical.deviation), _LEAST_RESIDUAL * typical.deviation
        )
        deadline = self._deadline()
        if not shape.has_kink:
            yield from continuation.narrow_smooth(descent, width, deadline)
            self._settle_tolerance()
            yield from descent.run(shape, GapCertificate(descent), deadline)
        else:
            if rms is not None and descent.point is None and target.coordinates.fit_intercept:
                self._shift_to_quantile(typical, width)
            if self._prefers_row_reduction():
                yield from self._reduce_rows(width, deadline)
            elif not self._prefers_interior_point():
                yield from continuation.narrow_kink(
                    descent, width, deadline, self._settle_tolerance
                )
        yield from self._last_resort()

    def _settle_epsilon(
        self, typical: Typical, sigma: float, earlier: EarlierEpsilon | None
    ) -> Evaluating[float]:
        """Fix the loss, and return the residuals' standard deviation as it is then known."""
        target, loss = self.target, self.target.loss
        least = max(_ROUNDINGS * target.coordinates.residual_error(target.estimate.theta), _TINY)
        sigma = max(sigma, least)
        if not loss.follows_residuals:
            target.set_epsilon(loss.epsilon_for(sigma))
        elif earlier is not None and earlier.is_kept:
            target.set_epsilon(earlier.epsilon)
        else:
            least = max(least, _LEAST_SIGMA * sigma)
            if earlier is not None and _is_like(earlier.epsilon / loss.epsilon_for(1.0), sigma):
                sigma = earlier.epsilon / loss.epsilon_for(1.0)
            sigma = yield from fit_scale(self.descent, sigma, least)
            self._limit_tolerance(typical._replace(residual=_NORMAL_MEDIAN * sigma))
            self._settled_at = target.tolerance.typical_residual
        return sigma

    def _choose_start(self) -> Typical:
        """Start from the median instead, if outliers have thrown the start far off."""
        target = self.target
        typical = Typical.measure(self.ladder.hessian, target.index, target.estimate.theta)
        if typical.residual > 2 * typical.deviation:
            theta = np.zeros_like(target.estimate.theta)
            theta[-1] = typical.level
            target.estimate = Estimate(theta)
            typical = typical._replace(residual=typical.deviation, residuals=np.zeros(1))
        self._limit_tolerance(typical)
        if typical.deviation and target.shape.is_lipschitz:
            self._far = _OUTLIER * typical.deviation
            target.tolerance.limit_rounding(typical.spread, typical.median)
        return typical

    def _shift_to_quantile(self, typical: Typical, width: float) -> None:
        """Move the intercept from the mean to where the smoothed loss has its best constant."""
        target = self.target
        shift = -typical.quantile(1 - target.loss.constant_quantile)
        theta = target.estimate.theta.copy()
        theta[-1] += within(shift, -_MAX_SHIFT * width, _MAX_SHIFT * width)
        theta[-1] += target.shape.smoothed(width).middle
        target.estimate = Estimate(theta)

    def _limit_tolerance(self, typical: Typical) -> None:
        least = _LEAST_RESIDUAL * (typical.spread or typical.deviation)
        size = within(typical.residual, least, 2 * typical.deviation)
        self.target.tolerance.typical_residual = rounded_up(size) or math.inf

    def _settle_tolerance(self) -> None:
        """Measure the typical residual again, unless it had hardly fallen the last time."""
        target = self.target
        before = target.tolerance.typical_residual
        if self._settled_at != before and not target.loss.is_quadratic:
            self._limit_tolerance(
                Typical.measure(self.ladder.hessian, target.index, target.estimate.theta)
            )
            after = target.tolerance.typical_residual
            self._settled_at = after if after >= 0.25 * before else math.nan

    def _prefers_interior_point(self) -> bool:
        coordinates = self.target.coordinates
        has_few_rows = coordinates.n_rows < _FEW_ROWS * len(coordinates.free)
        return has_few_rows and self.ladder.has_cheap_interior_point

    def _prefers_row_reduction(self) -> bool:
        """Whether the rows are dense, and those near the kink would be a small share of many."""
        source, m = self.ladder.hessian.source, self.target.coordinates.n_rows
        is_dense = source.row_entries == source.width and not source.has_factors
        is_reducible = m >= _LEAST_REDUCTION * row_reduction.curved_rows(source.width)
        return is_dense and is_reducible and self.ladder.has_cheap_interior_point

    def _reduce_rows(self, width: float, deadline: float) -> Evaluating[None]:
        """Smooth the kink until few rows lie near it, and finish on those."""
        target, ladder, descent = self.target, self.ladder, self.descent
        share = row_reduction.curved_rows(ladder.hessian.source.width) / target.coordinates.n_rows
        yield from continuation.narrow_kink(descent, width, deadline, self._settle_tolerance, share)
        if descent.point is not None and not target.has_converged:
            assert ladder.exact is not None
            self._settle_tolerance()
            method = row_reduction.RowReduction(target, ladder.table, ladder.exact.build)
            method.run(descent.point, self.passes.begin)

    def _deadline(self, passes: float = math.inf) -> float:
        """The pass count at which the interior-point method takes over, if it is available.

        That is once descent has cost as much as that method would, or after these ``passes``.
        """
        if not self.ladder.has_interior_point:
            return math.inf
        cost = _INTERIOR_ITERATIONS * (_INTERIOR_PASSES + self.ladder.exact_passes)
        half_of_the_rest = 0.5 * (self.passes.max_iter - self.passes.count)
        return self.passes.count + min(passes, cost, half_of_the_rest)

    def _last_resort(self) -> Evaluating[None]:
        """Run the interior-point method, if the fit has not converged and its rows can be had."""
        target, ladder = self.target, self.ladder
        if target.has_converged or not ladder.has_interior_point:
            return
        point = yield from self.descent.move_to(target.estimate.theta, target.shape)
        gap = stopping.value_bound(point, point.value, point.shape)
        target.accept(point, stopping.Gap(gap))
        if point.value > 0 and not target.has_converged:
            assert ladder.exact is not None
            method = InteriorPoint(target, ladder.table, ladder.exact.build)
            callbacks = self.passes.begin, self._settle_tolerance
            if method.run(self._far, *callbacks) and not target.has_converged:
                method.run(math.inf, *callbacks)  # the optimum may follow the outliers
