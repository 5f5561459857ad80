"""What a stochastic step does besides following the gradient: schedule, penalty and averaging.

Steps are taken in runs. Within a run the coefficients are ``scale * v``, so weight decay is one
multiplication, and a change to ``v`` enters the running average at once with the weight of all the
steps still to come. ``settle`` ends the run and makes ``v`` the coefficients again. Only it touches
every column, so a sparse step costs its row's entries.
"""

from typing import NamedTuple

import numpy as np

from fastgd.kernels.layouts import Span
from fastgd.kernels.losses import SQUARED, LossShape
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import inline
from fastgd.kernels.machine.lanes import dot, totals
from fastgd.kernels.machine.simd import LANES, load, zeros


class Rule(NamedTuple):
    """The fixed settings. Step t, counted from 1, has the rate eta / (t + delay) ** power."""

    eta: float
    power: float = 0.0
    delay: float = 0.0
    loss: LossShape = SQUARED
    intercept: float = 1.0  # the implied column: 1, or 0 for none
    slack: float = -1.0  # a step is held to |residual| / (row length ** 2 + slack), unless negative
    decay: float = 0.0  # the L2 penalty, applied at every step
    l2: float = 0.0  # the L2 penalty, applied when a run is settled
    l1: float = 0.0
    momentum: float = 0.0
    lookahead: float = 1.0  # the share of the lag at which gradients are taken
    average_from: float = np.inf
    favor_recent: bool = False  # weight step t by t ** 3 in the average, to forget the start
    per_weight: float = 1.0  # multiplies every sample weight
    shortest: int = 256  # steps in a run
    longest: int = 256
    stride: float = np.inf  # the sum of rates that a run aims for


class Scaling(NamedTuple):
    """Standardisation without a copy: steps go along gain * (x - center)."""

    center: Floats
    gain: Floats


class Run(NamedTuple):
    """A planned run of steps, over the rows of ``span``."""

    span: Span
    rule: Rule
    scaling: Scaling | None
    center_length: float  # as ``open_run`` gives it
    plan: Floats
    state: Floats


# The changing state is one array. These rows hold d coefficients and then the slots below.
WEIGHTS = 0  # where the coefficients would come to rest if the gradient stopped
LAG = 1  # how far momentum has still to carry them there
TOTAL = 2  # the weighted sum of all past WEIGHTS
SHRUNK = 3  # how far the L1 penalty has moved each coefficient
CLOCK = 4
STATE_ROWS = 5
STEPS, MASS, OWED = 0, 1, 2  # in CLOCK: steps taken, weight in TOTAL, L1 penalty due to a column

# Slots. Centring makes a sparse row's step dense, but always along gain * center: the multiple of
# that vector is kept in SHIFT, and the whole vector's product with the centre in CENTERED.
INTERCEPT, SHIFT, CENTERED = 0, 1, 2

# Rows of a run's plan, with a column for each step.
RATE = 0
SCALE = 1  # before the step
INVERSE = 2  # of the scale after it
TAIL = 3  # the weight in TOTAL of a change to v
FLAT_TAIL = 4  # the same for the intercept, which does not decay
PLAN_ROWS = 5


@inline
def _fill_rates(rule: Rule, first: float, rates: Floats) -> None:
    """One ``pow`` for a stretch of steps, and a binomial series, exact to rounding, along it."""
    p, done = rule.power, 0
    c1 = -p
    c2 = -c1 * (p + 1) / 2
    c3 = -c2 * (p + 2) / 3
    c4 = -c3 * (p + 3) / 4
    c5 = -c4 * (p + 4) / 5
    c6 = -c5 * (p + 5) / 6
    while done < rates.size:
        t = first + done + rule.delay
        stretch = rates[done : done + 1 + int(min(t / (128.0 * max(1.0, p)), 1e9))]
        rate, unit = rule.eta / t**p, 1.0 / t
        for k in range(stretch.size):
            x = k * unit
            stretch[k] = rate * (1 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * (c5 + x * c6))))))
        done += stretch.size


@inline
def start_plan(rule: Rule, plan: Floats) -> None:
    """Fill in the rows that ``plan_run`` leaves alone when the rule does not vary them."""
    for k in range(plan.shape[1]):
        plan[RATE, k], plan[SCALE, k], plan[INVERSE, k] = rule.eta, 1.0, 1.0
        plan[TAIL, k] = plan[FLAT_TAIL, k] = 0.0


@inline
def plan_run(rule: Rule, taken: float, available: int, plan: Floats) -> int:
    """Plan the run that follows step ``taken``, and return its length."""
    count = rule.longest
    if rule.stride < np.inf:
        wanted = rule.stride * (taken + 1.0 + rule.delay) ** rule.power / rule.eta
        count = max(rule.shortest, int(min(wanted, count)))
    count = min(count, available)
    if rule.power != 0.0:
        _fill_rates(rule, taken + 1.0, plan[RATE][:count])
    if rule.decay != 0.0:
        scale = 1.0
        for k in range(count):
            scale *= max(1.0 - plan[RATE, k] * rule.decay, 1e-30)
            plan[SCALE, k + 1] = scale
            if scale < 1e-30:
                count = k + 1
                break
        for k in range(count):
            plan[INVERSE, k] = 1.0 / plan[SCALE, k + 1]
    if taken + count >= rule.average_from:
        tail = flat = 0.0
        for back in range(count):
            k = count - 1 - back
            age = taken + k + 2.0 - rule.average_from
            weight = 0.0 if age < 1.0 else age * age * age if rule.favor_recent else 1.0
            flat += weight
            tail += weight * plan[SCALE, np.uintp(k + 1)]
            plan[TAIL, np.uintp(k)], plan[FLAT_TAIL, np.uintp(k)] = tail, flat
    return count


@inline
def open_run(d: int, sparse: bool, scaling: Scaling | None, plan: Floats, state: Floats) -> float:
    """Credit the average with the run's starting point. Return |center| ** 2 for sparse rows."""
    v, total, tail = state[WEIGHTS], state[TOTAL], plan[TAIL, 0]
    if plan[FLAT_TAIL, 0] > 0.0:
        for j in range(d):
            total[j] += tail * v[j]
        total[d + INTERCEPT] += plan[FLAT_TAIL, 0] * v[d + INTERCEPT]
        state[CLOCK, MASS] += plan[FLAT_TAIL, 0]
    if scaling is None or not sparse:
        return 0.0
    sums = zeros(1, v)
    for j in range(0, d, LANES):
        sums += load(scaling.center, j) * load(scaling.gain, j) * load(scaling.center, j)
    v[d + CENTERED] = dot(v, scaling.center, d)
    state[LAG, d + CENTERED] = dot(state[LAG], scaling.center, d)
    return float(totals(sums)[0])


@inline
def gain_of(scaling: Scaling | None, j: int) -> float:
    """The factor on column j's steps."""
    return 1.0 if scaling is None else scaling.gain[j]


@inline
def center_of(scaling: Scaling | None, j: int) -> float:
    """Column j's centre."""
    return 0.0 if scaling is None else scaling.center[j]


@inline
def settle(
    d: int, count: int, rule: Rule, scaling: Scaling | None, plan: Floats, state: Floats
) -> None:
    """End a run of ``count`` steps: multiply out what was kept implicit, and apply the penalty."""
    for row in range(TOTAL + 1):
        vector = state[row]
        shift, factor = vector[d + SHIFT], plan[SCALE, count] if row == WEIGHTS else 1.0
        if row == LAG and rule.momentum > 0.0:
            factor = rule.momentum ** np.float64(count)
            vector[d + INTERCEPT] *= factor
        if shift != 0.0 or factor != 1.0:
            for j in range(d):
                vector[j] = factor * (
                    vector[j] + shift * gain_of(scaling, j) * center_of(scaling, j)
                )
            vector[d + SHIFT] = 0.0
    state[CLOCK, STEPS] += count
    if rule.l1 == 0.0 and rule.l2 == 0.0:
        return
    elapsed = 0.0
    for k in range(count):
        elapsed += plan[RATE, k]
    state[CLOCK, OWED] += rule.l1 * elapsed
    w, shrunk, owed = state[WEIGHTS], state[SHRUNK], state[CLOCK, OWED]
    for j in range(d):
        a = rule.l2 * elapsed * gain_of(scaling, j)
        x = w[j] / (1.0 + a * (1.0 + 0.5 * a))  # exp(-a)
        # The cumulative penalty of Tsuruoka, Tsujii and Ananiadou (2009): what a coefficient at
        # zero could not pay stays due, so gradient noise does not keep lifting it off zero.
        due = owed * gain_of(scaling, j)
        if x > 0.0:
            w[j] = max(0.0, x - max(0.0, due + shrunk[j]))
        else:
            w[j] = min(0.0, x + max(0.0, due - shrunk[j]))
        shrunk[j] += w[j] - x
