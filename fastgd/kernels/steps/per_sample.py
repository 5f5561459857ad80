"""One step for each row: w <- w - rate * u * gain * (x - center), with u the loss's derivative.

Each step needs the one before, and that chain is what makes SGD slow. Dense rows therefore go four
at a time. Their products with w and with each other need no step at all; four scalar equations
then give the exact steps, and w moves once.
"""

from typing import Any

import numpy as np

from fastgd.kernels.layouts import Dense, Narrow, Scratch, Sparse
from fastgd.kernels.losses import LossShape, clip, is_squared
from fastgd.kernels.machine.jit import generic, inline
from fastgd.kernels.machine.lanes import add_rows, firsts, pairs, totals
from fastgd.kernels.machine.simd import (
    LANES,
    Vector,
    at_most,
    fma,
    load,
    load_first,
    plus,
    prefetch,
    read,
    store,
    zeros,
)
from fastgd.kernels.rows import entries, entry, locate, request_ends, upcoming_four
from fastgd.kernels.steps.rule import (
    CENTERED,
    FLAT_TAIL,
    INTERCEPT,
    INVERSE,
    RATE,
    SCALE,
    SHIFT,
    TAIL,
    TOTAL,
    WEIGHTS,
    Rule,
    Run,
    Scaling,
    center_of,
    gain_of,
)


@inline
def _pull(rate: float, length: float, rule: Rule, scaling: Scaling | None) -> float:
    """A step is this, times ``_felt``, times its row.

    With a scaling, the step stops where the row is fitted exactly, which makes it stable for any
    rate, weight and row length (the truncated model of Asi and Duchi, 2019).
    """
    pull = rate * rule.loss.slope
    if scaling is not None and rule.slack >= 0.0:
        pull = at_most(pull, 1.0 / max(length + rule.slack, 1e-300))
    return -pull


@inline
def _felt(r: float, rate: float, pull: float, loss: LossShape) -> float:
    """As much of the residual as the loss responds to."""
    if is_squared(loss):
        return r
    share = rate / (1e-300 - pull)
    return clip(r - clip(r, -loss.dead, loss.dead), share * loss.low, share * loss.high)


@inline
def _rows(
    X: Dense, starts: Any, j: int, count: int, scaling: Scaling | None
) -> tuple[Vector, Vector]:
    """``count`` columns of four rows, and of the directions of their steps."""
    x = load_first(X.values, plus(starts, j), count)
    if scaling is None:
        return x, x
    x = x - load(scaling.center, j)
    return x, x * load(scaling.gain, j)


@generic
def step_rows(X: Dense | Sparse, run: Run, scratch: Scratch) -> None:
    """Take a planned run, and leave the residual that each row met in ``scratch``.

    ``scratch`` brings the targets, and the weights followed by zeros.
    """


@step_rows.register(Dense, Narrow)
def _step_dense(X: Dense, run: Run, scratch: Scratch) -> None:
    span, rule, scaling, _, plan, state = run
    v, total, d, one = state[WEIGHTS], state[TOTAL], X.width, rule.intercept
    b, b_total, averaging = v[d + INTERCEPT], 0.0, plan[FLAT_TAIL, 0] > 0.0
    ahead, loss = locate(X, span, scratch.offsets), rule.loss
    last = (d - 1) // LANES * LANES  # the only vector that may be short
    v_last = load(v, last)  # kept in a register, as every step waits for it
    for k in range(0, span.count, 4):
        starts = read(scratch.offsets, k, 4)
        dots, lengths, overlaps = zeros(4, v), zeros(4, v), zeros(6, v)
        first, second, pace = upcoming_four(X, scratch.offsets, k, ahead, True)
        for j in range(0, last, LANES):
            prefetch(X.values, plus(first, pace * j))
            x, direction = _rows(X, starts, j, LANES, scaling)
            dots += x * load(v, j)
            lengths += direction * x
            overlaps += pairs(direction, x)
        prefetch(X.values, plus(first, pace * last))
        request_ends(X, scratch.offsets, k, ahead)
        x, ending = _rows(X, starts, last, d - last, scaling)
        dots += x * v_last
        lengths += ending * x
        overlaps += pairs(ending, x)
        if d == 1:
            p, n, o = firsts(dots), firsts(lengths), firsts(overlaps)
        else:
            p, n, o = totals(dots), totals(lengths), totals(overlaps)

        y, w = read(scratch.targets, k, 4), read(scratch.weights, k, 4)
        rate, s, q = read(plan[RATE], k, 4), read(plan[SCALE], k, 4), read(plan[INVERSE], k, 4)
        rate = rate[0] * w[0], rate[1] * w[1], rate[2] * w[2], rate[3] * w[3]
        g0, g1 = _pull(rate[0], n[0], rule, scaling), _pull(rate[1], n[1], rule, scaling)
        g2, g3 = _pull(rate[2], n[2], rule, scaling), _pull(rate[3], n[3], rule, scaling)

        # Everything that does not wait for an earlier step is kept inside the brackets.
        r0, r1 = s[0] * p[0] + (b - y[0]), s[1] * p[1] + (b - y[1])
        r2, r3 = s[2] * p[2] + (b - y[2]), s[3] * p[3] + (b - y[3])
        e0 = _felt(r0, rate[0], g0, loss)
        r1 = fma(e0, (o[0] * q[0] * s[1] + one) * g0, r1)
        r2 = fma(e0, (o[1] * q[0] * s[2] + one) * g0, r2)
        r3 = fma(e0, (o[2] * q[0] * s[3] + one) * g0, r3)
        e1 = _felt(r1, rate[1], g1, loss)
        r2 = fma(e1, (o[3] * q[1] * s[2] + one) * g1, r2)
        r3 = fma(e1, (o[4] * q[1] * s[3] + one) * g1, r3)
        e2 = _felt(r2, rate[2], g2, loss)
        r3 = fma(e2, (o[5] * q[2] * s[3] + one) * g2, r3)
        e3 = _felt(r3, rate[3], g3, loss)

        c = e0 * g0, e1 * g1, e2 * g2, e3 * g3
        h = g0 * q[0], g1 * q[1], g2 * q[2], g3 * q[3]
        a = e0 * h[0], e1 * h[1], e2 * h[2], e3 * h[3]
        b += one * (c[0] + c[1] + c[2] + c[3])
        v_last = add_rows(v_last, ending * h * (e0, e1, e2, e3))  # only the last factor waits
        tail, flat = read(plan[TAIL], k, 4), read(plan[FLAT_TAIL], k, 4)
        credit = a[0] * tail[0], a[1] * tail[1], a[2] * tail[2], a[3] * tail[3]
        if averaging:
            b_total += c[0] * flat[0] + c[1] * flat[1] + c[2] * flat[2] + c[3] * flat[3]
            store(total, last, add_rows(load(total, last), ending * credit))
        for j in range(0, last, LANES):
            direction = _rows(X, starts, j, LANES, scaling)[1]
            store(v, j, add_rows(load(v, j), direction * a))
            prefetch(X.values, plus(second, pace * j))
            if averaging:
                store(total, j, add_rows(load(total, j), direction * credit))
        prefetch(X.values, plus(second, pace * last))
        met = scratch.residuals[np.uintp(k) :]
        met[0], met[1], met[2], met[3] = r0, r1, r2, r3
    store(v, last, v_last)
    v[d + INTERCEPT] = b
    total[d + INTERCEPT] += one * b_total


@step_rows.register(Sparse)
def _step_sparse(X: Sparse, run: Run, scratch: Scratch) -> None:
    span, rule, scaling, center_length, plan, state = run
    v, total, d, one = state[WEIGHTS], state[TOTAL], X.width, rule.intercept
    b, shift, centered = v[d + INTERCEPT], 0.0, v[d + CENTERED]
    averaging = plan[FLAT_TAIL, 0] > 0.0
    for k in range(span.count):
        places = entries(X, span, k)
        p = length = along = 0.0
        for place in places:
            j, x = entry(X, place)
            p += v[j] * x
            if scaling is not None:
                length += gain_of(scaling, j) * x * x
                along += gain_of(scaling, j) * x * center_of(scaling, j)
        r = plan[SCALE, k] * (p + shift * along - centered) + (b - scratch.targets[k])
        length += center_length - 2.0 * along
        rate = plan[RATE, k] * scratch.weights[k]
        pull = _pull(rate, length, rule, scaling)
        c = pull * _felt(r, rate, pull, rule.loss)
        a = c * plan[INVERSE, k]
        credit = a * plan[TAIL, k]
        for place in places:
            j, x = entry(X, place)
            v[j] += a * gain_of(scaling, j) * x
            if averaging:
                total[j] += credit * gain_of(scaling, j) * x
        b += one * c
        if scaling is not None:
            shift -= a
            centered += a * (along - center_length)
            total[d + SHIFT] -= credit
        total[d + INTERCEPT] += one * c * plan[FLAT_TAIL, k]
        scratch.residuals[k] = r
    v[d + INTERCEPT], v[d + SHIFT] = b, shift
