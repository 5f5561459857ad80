"""One step for each row: w <- w - rate * u * gain * (x - center), with u the loss's derivative.

Each step needs the one before, and that chain is what makes SGD slow. Dense rows therefore go four
at a time. Their products with w and with each other need no step at all; four scalar equations
then give the exact steps, and w moves once.
"""

from typing import Any

import numpy as np

from fastgd.kernels.jit import generic, inline
from fastgd.kernels.losses import clip, is_squared
from fastgd.kernels.rows import Dense, Scratch, Span, Sparse, backwards, entries, entry, locate, upcoming
from fastgd.kernels.rule import (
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
    Scaling,
    center_of,
    gain_of,
)
from fastgd.kernels.simd import (
    LANES,
    Floats,
    Vector,
    add_rows,
    at_most,
    load,
    load_first,
    pairs,
    plus,
    prefetch,
    read,
    store,
    totals,
    zeros,
)


@inline
def _step(r: float, rate: float, length: float, rule: Rule, scaling: Scaling | None) -> float:
    """The multiple of its row by which w moves.

    With a scaling, the step stops where the row is fitted exactly, which makes it stable for any
    rate, weight and row length (the truncated model of Asi and Duchi, 2019).
    """
    pull = rate * rule.loss.slope
    if scaling is not None and rule.slack >= 0.0:
        pull = at_most(pull, 1.0 / max(length + rule.slack, 1e-300))
    if is_squared(rule.loss):
        return r * -pull
    z = r - clip(r, -rule.loss.dead, rule.loss.dead)
    return float(clip(z * -pull, -rate * rule.loss.high, -rate * rule.loss.low))


@inline
def _rows(X: Dense, starts: Any, j: int, scaling: Scaling | None) -> tuple[Vector, Vector]:
    """A vector's worth of four rows, and of the directions of their steps."""
    x = load_first(X.values, plus(starts, j), X.width - j)
    if scaling is None:
        return x, x
    x = x - load(scaling.center, j)
    return x, x * load(scaling.gain, j)


@generic
def step_rows(
    X: Dense | Sparse,
    span: Span,
    rule: Rule,
    scaling: Scaling | None,
    center_length: float,
    plan: Floats,
    state: Floats,
    scratch: Scratch,
) -> None:
    """Take a planned run, and leave the residual that each row met in ``scratch``.

    ``scratch`` brings the targets, and the weights followed by zeros.
    """


@step_rows.register(Dense)
def _step_dense(
    X: Dense,
    span: Span,
    rule: Rule,
    scaling: Scaling | None,
    center_length: float,
    plan: Floats,
    state: Floats,
    scratch: Scratch,
) -> None:
    v, total, d, one = state[WEIGHTS], state[TOTAL], X.width, rule.intercept
    b, b_total, averaging = v[d + INTERCEPT], 0.0, plan[FLAT_TAIL, 0] > 0.0
    ahead = locate(X, span, scratch.offsets)
    for k in range(0, span.count, 4):
        starts, (later, pace) = read(scratch.offsets, k, 4), upcoming(X, scratch.offsets, k, ahead)
        dots, lengths, overlaps = zeros(4, v), zeros(4, v), zeros(6, v)
        for j in range(0, d, LANES):
            prefetch(X.values, plus(later, pace * j))
            x, direction = _rows(X, starts, j, scaling)
            dots += x * load(v, j)
            lengths += direction * x
            overlaps += pairs(direction, x)
        p, n = totals(dots), totals(lengths)
        o01, o02, o03, o12, o13, o23 = totals(overlaps)
        y, weight = read(scratch.targets, k, 4), read(scratch.weights, k, 4)
        rate, s, q = read(plan[RATE], k, 4), read(plan[SCALE], k, 4), read(plan[INVERSE], k, 4)

        r0 = s[0] * p[0] + (b - y[0])
        r1 = s[1] * p[1] + (b - y[1])
        r2 = s[2] * p[2] + (b - y[2])
        r3 = s[3] * p[3] + (b - y[3])
        c0 = _step(r0, rate[0] * weight[0], n[0], rule, scaling)
        r1 += c0 * (o01 * q[0] * s[1] + one)
        r2 += c0 * (o02 * q[0] * s[2] + one)
        r3 += c0 * (o03 * q[0] * s[3] + one)
        c1 = _step(r1, rate[1] * weight[1], n[1], rule, scaling)
        r2 += c1 * (o12 * q[1] * s[2] + one)
        r3 += c1 * (o13 * q[1] * s[3] + one)
        c2 = _step(r2, rate[2] * weight[2], n[2], rule, scaling)
        r3 += c2 * (o23 * q[2] * s[3] + one)
        c3 = _step(r3, rate[3] * weight[3], n[3], rule, scaling)

        b += one * (c0 + c1 + c2 + c3)
        a = c0 * q[0], c1 * q[1], c2 * q[2], c3 * q[3]
        tail, flat = read(plan[TAIL], k, 4), read(plan[FLAT_TAIL], k, 4)
        credit = a[0] * tail[0], a[1] * tail[1], a[2] * tail[2], a[3] * tail[3]
        for j in backwards(d):
            direction = _rows(X, starts, j, scaling)[1]
            store(v, j, add_rows(load(v, j), direction * a))
            if averaging:
                store(total, j, add_rows(load(total, j), direction * credit))
        if averaging:
            b_total += c0 * flat[0] + c1 * flat[1] + c2 * flat[2] + c3 * flat[3]
        met = scratch.residuals[np.uintp(k) :]
        met[0], met[1], met[2], met[3] = r0, r1, r2, r3
    v[d + INTERCEPT] = b
    total[d + INTERCEPT] += one * b_total


@step_rows.register(Sparse)
def _step_sparse(
    X: Sparse,
    span: Span,
    rule: Rule,
    scaling: Scaling | None,
    center_length: float,
    plan: Floats,
    state: Floats,
    scratch: Scratch,
) -> None:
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
        c = _step(r, plan[RATE, k] * scratch.weights[k], length, rule, scaling)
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
