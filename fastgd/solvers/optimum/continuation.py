"""Losses with a narrow curved range, as a series of smoother ones, each started from the last."""

import math
from collections.abc import Callable

import numpy as np

from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.descent import Descent
from fastgd.solvers.optimum.methods.line_search import within
from fastgd.solvers.optimum.monitors import DecreaseTest, GapCertificate
from fastgd.solvers.optimum.target import Evaluating

_FIRST_ACCURACY = 1e-4  # of a stage that is only a start for the next
_HUBER_NARROWING = 8.0  # from one stage to the next
_KINK_NARROWING = 0.12, 0.75  # beyond these shares, a stage starts too far off or gains too little
_AIM = 0.55  # the share of the allowed gap that the last stage's smoothing should take
_MOST = 0.75  # and the share that it may take, which leaves the rest to the descent
_CURVED_AIM = 0.85  # of ``least_curved``; rows crowd towards the kink as it narrows
_STAGE_ACCURACY = 0.03  # of a stage, as a share of its smoothing gap


def narrow_smooth(descent: Descent, width: float, deadline: float) -> Evaluating[None]:
    """Come near the minimum of a smooth loss, from residuals of about this ``width``."""
    shape = descent.target.shape
    while width > _HUBER_NARROWING * shape.curved_width and descent.passes.count < deadline:
        yield from descent.run(shape.smoothed(width), DecreaseTest(_FIRST_ACCURACY), deadline)
        width /= _HUBER_NARROWING
    yield from descent.run(shape, DecreaseTest(_FIRST_ACCURACY), deadline)


def narrow_kink(
    descent: Descent,
    width: float,
    deadline: float,
    settle_tolerance: Callable[[], None],
    least_curved: float = 0.0,
) -> Evaluating[None]:
    """Narrow the smoothing of a kink until the duality gap is within the tolerance, or give up.

    ``settle_tolerance`` is called when the fit is near its end, and may tighten the tolerance.
    It also ends once the share of the weight where the loss is curved is down to ``least_curved``.
    """
    target = descent.target
    earlier: tuple[float, Floats] | None = None  # the last stage's width and solution

    def allowed() -> float:
        return target.allowed_gap(target.estimate.theta, target.estimate.value)

    while True:
        shape = target.shape.smoothed(width)
        if not (yield from descent.run(shape, DecreaseTest(0.0, _STAGE_ACCURACY), deadline)):
            return
        assert descent.point is not None
        if descent.point.smoothing_gap <= _MOST * allowed():
            settle_tolerance()
        if descent.point.smoothing_gap <= _MOST * allowed():
            has_ended = yield from descent.run(shape, GapCertificate(descent), deadline)
            if target.has_converged or not has_ended:
                return
        point = descent.point
        if width <= point.residual_error or not point.smoothing_gap > 0:
            return
        if least_curved and point.curved <= least_curved:
            return

        # The smoothing gap falls with the square of the width, while many rows are curved.
        ratio = within(math.sqrt(_AIM * allowed() / point.smoothing_gap), *_KINK_NARROWING)
        if least_curved:
            ratio = max(ratio, _CURVED_AIM * least_curved / point.curved)
        narrower = target.shape.smoothed(ratio * width)
        solution = descent.next_iterate
        if earlier is None:  # the same rows should stay in the middle of the curved range
            move = np.zeros_like(point.theta)
            move[-1] = narrower.middle - shape.middle
        else:  # while the same rows are curved, the solution moves in proportion to the width
            move = (solution - earlier[1]) * (1 - ratio) * width / (earlier[0] - width)
        yield from descent.move_to((solution + move) * (solution != 0), narrower)
        earlier = width, solution
        width *= ratio
