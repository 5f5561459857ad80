"""The residuals' standard deviation by Huber's "Proposal 2", fitted along with theta.

It is the sigma for which mean(clip(r, -c sigma, c sigma) ** 2) is what normal noise would give,
with c = 1.345 and r the residuals of the Huber fit at that width. Being defined by sums over the
rows, it does not depend on their order or their chunks.
"""

import math

from fastgd.solvers.losses import Huber
from fastgd.solvers.optimum.descent import Descent
from fastgd.solvers.optimum.monitors import DecreaseTest
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.target import Evaluating

_HUBER = Huber()
_CLIPPED_SQUARE = 0.39258  # the mean of min(r ** 2, epsilon ** 2) / epsilon ** 2 for normal noise
_LEAST_ROOM = 0.05  # of that mean, which the clipped rows must leave for the update to be stable
_MAX_CHANGE = 20.0  # the factor by which sigma may fall in a round
_SETTLED = 1e-4  # a relative change of sigma below this ends the search
# A relative error e in the objective moves sigma by less than sqrt(e). So each round is solved to
# this share of the square of sigma's last change, which at first is taken to be 30%.
_ACCURACY = 0.01
_FIRST_CHANGE = 0.3
_MAX_ROUNDS = 60
_BUDGET = 0.3  # of max_iter; only a sigma that is sinking to zero takes so long
_ROUND_PASSES = 20  # the most in one round; the next goes on from where it ended


def _updated_epsilon(point: Point) -> float:
    """The epsilon that would solve the equation, if theta and the clipped rows stayed the same."""
    epsilon = point.shape.high
    clipped = 1.0 - point.curved
    mean_square = point.derivative_size**2
    room = _CLIPPED_SQUARE - clipped
    if room > _LEAST_ROOM:
        return math.sqrt(max(0.0, mean_square - clipped * epsilon**2) / room)
    # Too many rows are clipped for any such epsilon. Take Huber's own update, and widen it by that.
    return math.sqrt(mean_square / _CLIPPED_SQUARE * (1 + max(0.0, -room) / _LEAST_ROOM))


def fit_scale(descent: Descent, sigma: float, least: float) -> Evaluating[float]:
    """Search from ``sigma``, but not below ``least``. The descent ends at that Huber fit."""
    target = descent.target
    change = _FIRST_CHANGE
    relaxation = 1.0  # the share of each update that is taken, in logarithms
    last_update = 0.0
    rounds_left = _MAX_ROUNDS
    passes = descent.passes
    last_pass = min(passes.count + _BUDGET * passes.max_iter, passes.max_iter - 1)
    target.set_epsilon(target.loss.epsilon_for(sigma))
    while True:
        epsilon = _HUBER.epsilon_for(sigma)
        accuracy = max(0.1 * target.tolerance.tol, _ACCURACY * min(change, _FIRST_CHANGE) ** 2)
        deadline = passes.count + _ROUND_PASSES
        yield from descent.run(_HUBER.shape(epsilon), DecreaseTest(accuracy), deadline)
        assert descent.point is not None

        lowest = max(1 / _MAX_CHANGE, least / sigma)
        update = math.log(max(_updated_epsilon(descent.point) / epsilon, lowest))
        if update * last_update < 0:  # beside a penalty, sigma can swing to and fro
            relaxation = min(relaxation, 1.0) / 2
        elif update < 0.8 * last_update < 0 and relaxation >= 1:
            relaxation *= 1.5  # where most rows can be fitted exactly, it sinks steadily to zero
        last_update = update
        ratio = max(math.exp(update * relaxation), lowest)
        change = abs(ratio - 1)
        rounds_left -= 1
        if change < _SETTLED or not rounds_left or passes.count >= last_pass:
            break
        sigma *= ratio
        target.set_epsilon(target.loss.epsilon_for(sigma))
        yield from descent.move_to(descent.next_iterate, _HUBER.shape(_HUBER.epsilon_for(sigma)))
    if target.shape != descent.point.shape:
        descent.forget_hessian()
    return sigma
