"""One target's descent on a smooth loss. It picks the method and climbs the ladder."""

import enum
import math
from typing import Protocol

from fastgd.kernels.losses import SQUARED, LossShape
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum import stopping
from fastgd.solvers.optimum.kinds import WORKING_SET, Rung
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.conjugate_gradients import ConjugateGradients
from fastgd.solvers.optimum.methods.lbfgs import LBFGS
from fastgd.solvers.optimum.methods.line_search import within
from fastgd.solvers.optimum.passes import Passes
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.preconditioners.hessian import Weighting
from fastgd.solvers.optimum.problem import AMPLE_PASSES
from fastgd.solvers.optimum.target import Evaluating, Target

_NEWTON_STEPS = 3  # that a descent commonly still takes after a new Hessian
_STREAM_REFACTOR_COST = (
    2  # passes that a new Hessian is taken to cost, where reading is the expense
)
_WORKING_SET_REFACTOR_COST = 2  # one pass for the diagonal, and one for the set
_RESERVED_PASSES = 50  # of an ample budget, for the last resort
_TRIAL_STEPS = 8  # of conjugate gradients, after which their rate is known
_TRIAL_SHARE = 0.125  # of the next rung's cost is spent first too, since they often pause
_MAX_RESTARTS = 4  # of conjugate gradients, whose updated value and gradient drift from the true
_MAX_IDLE_STEPS = 4  # in a row that predict no more than rounding, before a stall
_FIRST_DAMPING = 0.03  # as in ``hessian_weights``; tuned on the benchmarks
_DAMPING_RANGE = 1e-6, 1.0
_DAMPING_FACTOR = 4.0
_TOO_SHORT = 1.5  # a step that gains this many times its prediction could have been twice as long


class Verdict(enum.Enum):
    """What is to follow a point."""

    CONTINUE = enum.auto()
    DONE = enum.auto()
    SLOW = enum.auto()  # a stronger preconditioner would pay
    STALLED = enum.auto()  # this one can do no more


class Monitor(Protocol):
    """Decides when a descent ends."""

    goal: float  # the predicted decrease that it is waiting for

    def __call__(self, descent: "Descent", method: Method, decrease: float) -> Verdict:
        """Judge the method's point, given the decrease that it predicts for its next step."""


def _rate(first: float, last: float, steps: int) -> float:
    """The mean factor by which each step has shrunk the predicted decrease."""
    return (last / first) ** (1 / steps) if steps and last < first else 1.0


class Descent:
    """It keeps its point and its preconditioner from one loss to the next."""

    def __init__(self, target: Target, ladder: Ladder, passes: Passes) -> None:
        self.target = target
        self.ladder = ladder
        self.passes = passes
        self.point: Point | None = None
        self.next_iterate = target.estimate.theta  # the last run's best guess at the minimum
        self._level = 0
        self._steps_on_rung: float = 0
        self._weighted: Preconditioner | None = None  # from the loss's own second derivatives
        self._damping = _FIRST_DAMPING

    @property
    def rung(self) -> Rung:
        """The rung of the ladder that the descent has reached."""
        rung = self.ladder.rung(self._level)
        assert rung is not None
        return rung

    def move_to(self, theta: Floats, shape: LossShape) -> Evaluating[Point]:
        """Evaluate theta, unless it is the present point, and go on from there."""
        point = self.point
        if (
            point is None
            or point.theta is not theta
            or point.shape != shape
            or point.value_is_inexact
        ):
            point = self.point = yield from self.target.evaluate(theta, shape)
        self.target.accept(point)
        return point

    def forget_hessian(self) -> None:
        """Go back to the Hessian of least squares, since the weights were those of another loss."""
        self._weighted = None

    def run(
        self, shape: LossShape, monitor: Monitor, deadline: float = math.inf
    ) -> Evaluating[bool]:
        """Descend until the monitor is content, and return whether it was.

        It gives up once the fit has made ``deadline`` passes, or the strongest rung has stalled.
        """
        stalls = restarts = 0
        while True:
            point = yield from self.move_to(self.target.estimate.theta, shape)
            method = self._method(point)
            verdict = yield from self._iterate(method, monitor, deadline)
            self.next_iterate = (
                method.next_iterate if verdict is Verdict.DONE else method.point.theta
            )
            assert self.point is not None
            if (
                self.point.value_is_inexact
                and verdict is not Verdict.SLOW
                and restarts < _MAX_RESTARTS
            ):
                restarts += 1
                continue  # which measures the point on the rows, and judges it again
            if verdict is Verdict.DONE:
                yield from self._measure()
                return True
            if self.passes.count >= deadline:
                return False
            stalls = stalls + 1 if verdict is Verdict.STALLED else 0
            # A stall of any other loss may be due to weights that have gone out of date.
            is_spent = stalls > (0 if shape is SQUARED else 1)
            if (is_spent or self._is_overdue()) and self._climb():
                stalls = 0
                if self.point.value_error:  # its gradient has drifted, and is not to prove anything
                    self.point = yield from self.target.evaluate(self.point.theta, shape)
            elif is_spent:
                if self.point.value_error:  # a stall leaves doubt, whatever the error's estimate
                    self.point = self.point._replace(value_error=math.inf)
                    self.target.accept(self.point, self.target.estimate.gap)
                yield from self._measure()
                return False
            self._weighted = None
            if shape is not SQUARED and self._refactor_cost() < math.inf:
                weighting = Weighting(self.target.index, self.point, self._damping)
                weighted = self.rung.kind.build(self.ladder.hessian.weighted(weighting))
                self._weighted = weighted if weighted.curvature > 0 else None

    def _measure(self) -> Evaluating[None]:
        """Replace a value that is in doubt by one from the rows. The bound on the gap stands."""
        theta, _, gap, value_is_inexact = self.target.estimate
        if value_is_inexact:
            self.target.accept((yield from self.move_to(theta, SQUARED)), gap)

    def _is_overdue(self) -> bool:
        assert self.point is not None
        if self.rung.kind.is_exact and self.point.shape is not SQUARED:
            return False  # weighting the Hessian anew already takes all the rows
        is_long = self._steps_on_rung >= self.rung.patience
        max_iter = self.passes.max_iter
        is_late = max_iter >= AMPLE_PASSES and self.passes.count >= max_iter - _RESERVED_PASSES
        return (is_long or is_late) and self.ladder.rung(self._level + 1) is not None

    def _is_hopeless(self, decreases: list[float], goal: float) -> bool:
        """Whether conjugate gradients, at their latest rate, would cost more than the next rung."""
        trial_steps = max(_TRIAL_STEPS, _TRIAL_SHARE * self.rung.patience)
        if len(decreases) <= trial_steps or self.rung.kind.is_exact:
            return False
        recent = len(decreases) // 2
        least = min(decreases)  # since they do not fall at every step
        rate = _rate(min(decreases[:-recent]), least, recent)
        return rate < 1 and least * rate**self.rung.patience > goal > 0

    def _climb(self) -> bool:
        if self.ladder.rung(self._level + 1) is None:
            return False
        self._level += 1
        self._steps_on_rung = 0
        return True

    def _method(self, point: Point) -> Method:
        """The method for this loss and penalty, on the present preconditioner."""
        if self._weighted is not None:
            preconditioner, scale = self._weighted, 1.0
        else:
            preconditioner = self.rung.for_curvature(point.curvature)
            scale = preconditioner.curvature / point.curvature
        method: type[Method] = ConjugateGradients if point.shape is SQUARED else LBFGS
        if not self.target.penalty.is_smooth:
            method = self.rung.kind.l1_method
        return method(self.target, point, preconditioner, scale)

    def _refactor_cost(self) -> float:
        """The steps that cost as much as weighting the Hessian anew."""
        if self.rung.kind is WORKING_SET:
            return _WORKING_SET_REFACTOR_COST
        if not self.rung.kind.is_exact:  # a diagonal would gain less than L-BFGS has learnt
            return self.rung.kind.passes
        if self.ladder.hessian.source.resident is None:
            return _STREAM_REFACTOR_COST
        return 1 + max(1, round(self.ladder.exact_passes))  # the weights take a pass too

    def _iterate(self, method: Method, monitor: Monitor, deadline: float) -> Evaluating[Verdict]:
        """Take steps with one method and one preconditioner."""
        is_quadratic = method.point.shape is SQUARED
        is_linear = isinstance(method, ConjugateGradients)  # whether it solves a linear system
        refactor_cost = math.inf if is_quadratic else self._refactor_cost()
        decrease = method.propose()
        decreases = [decrease]
        steps = idle_steps = 0
        while (verdict := monitor(self, method, decrease)) is Verdict.CONTINUE:
            # Going on at the rate so far must cost more than a new Hessian and the steps after it.
            rate = _rate(decreases[0], decrease, steps)
            is_slow = (
                steps >= refactor_cost
                and decrease * rate ** (refactor_cost + _NEWTON_STEPS) > monitor.goal
            )
            if is_linear and self._is_hopeless(decreases, monitor.goal):
                self._steps_on_rung = math.inf  # which makes the next rung overdue
            if idle_steps >= _MAX_IDLE_STEPS:
                return Verdict.STALLED
            if is_slow or self._is_overdue() or self.passes.count >= deadline:
                return Verdict.SLOW
            before = method.point
            step_length = yield from method.step()
            if not step_length:
                return Verdict.STALLED
            self.point = method.point
            self.target.accept(method.point)
            self._adapt_damping(step_length, before.value - method.point.value, decrease)
            steps += 1
            self._steps_on_rung += 1
            decrease = method.propose()
            decreases.append(decrease)
            idle_steps = idle_steps + 1 if decrease <= self._rounding_decrease(method) else 0
        return verdict

    def _adapt_damping(self, step_length: float, actual: float, predicted: float) -> None:
        """Levenberg and Marquardt's rule: more damping after too long a step, else less."""
        least, most = _DAMPING_RANGE
        # Near a kink, damping stays high for as long as it does not make the steps too short.
        if self.target.shape.has_kink and actual <= _TOO_SHORT * predicted:
            least = min(self._damping, _FIRST_DAMPING)
        factor = _DAMPING_FACTOR if step_length < 0.5 else 1 / _DAMPING_FACTOR
        self._damping = within(self._damping * factor, least, most)

    def _rounding_decrease(self, method: Method) -> float:
        """The decrease that a Newton step would predict from the gradient's rounding alone."""
        point, preconditioner = method.point, method.preconditioner
        noise = point.residual_error * math.sqrt(point.shape.slope * abs(point.curved))
        if not self.rung.kind.is_exact:
            return stopping.ASSUMED_EIGENVALUE * 0.5 * noise**2
        if self.target.penalty.is_smooth:
            noise += point.gradient_error * preconditioner.amplification * math.sqrt(method.scale)
        return 0.5 * noise**2
