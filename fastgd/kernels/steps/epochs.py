"""Whole epochs of stochastic steps, in compiled code."""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.layouts import Data, Scratch, Span
from fastgd.kernels.losses import derive, value
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import generic, inline, kernel
from fastgd.kernels.machine.lanes import dot, totals
from fastgd.kernels.machine.simd import LANES, load, load_first, store, zeros
from fastgd.kernels.pack import pack
from fastgd.kernels.rows import gather, gather_weights, is_uncentered
from fastgd.kernels.steps.minibatch import MiniBatch, step_batches
from fastgd.kernels.steps.per_sample import step_rows
from fastgd.kernels.steps.rule import (
    CLOCK,
    STEPS,
    WEIGHTS,
    Rule,
    Run,
    Scaling,
    gain_of,
    open_run,
    plan_run,
    settle,
    start_plan,
)
from fastgd.kernels.steps.team import EPOCH


class PerSample(NamedTuple):
    """One row to a step, every coefficient moving at once."""

    size: int = 1


class Sequential(NamedTuple):
    """Batches of ``size`` rows, one coefficient moving after another. Squared loss only."""

    size: int
    center: Floats


@generic
def _take(
    method: PerSample | MiniBatch | Sequential, data: Data, run: Run, scratch: Scratch
) -> Any:
    """Take a planned run, and return the weighted sum of the losses that its rows met."""


@generic
def _announce(method: PerSample | MiniBatch | Sequential, epoch: int) -> None:
    """Tell any assistants which order the coming batches follow."""


_announce.register(PerSample, Sequential)(lambda method, epoch: None)


@_announce.register(MiniBatch)
def _announce_to_team(method: MiniBatch, epoch: int) -> None:
    method.team.board[EPOCH] = epoch


_take.register(MiniBatch)(step_batches)


@_take.register(PerSample)
def _take_rows(method: PerSample, data: Data, run: Run, scratch: Scratch) -> float:
    span, rule, _, _, plan, _ = run
    gather(data.y, 0, span, scratch.targets)
    gather_weights(data.weights, span, scratch.weights)
    if rule.per_weight != 1.0:
        for k in range(span.count):
            scratch.weights[k] *= rule.per_weight
    step_rows(data.X, run, scratch)
    uz = uu = zeros(1, plan)
    for k in range(0, span.count, LANES):
        z, u = derive(load_first(scratch.residuals, k, span.count - k), rule.loss)
        uz += load(scratch.weights, k) * u * z
        uu += load(scratch.weights, k) * u * u
    return float(value(totals(uz)[0], totals(uu)[0], rule.loss) / rule.per_weight)


@inline
def _sweep_row(
    k: int, d: int, rate: float, scaling: Scaling | None, w: Floats, scratch: Scratch
) -> float:
    """Once coefficient j has moved, the row's residual is r (1 - rate x_j ** 2)."""
    r = w[d] - scratch.targets[k]
    for j in range(d):
        r += w[j] * scratch.tile[np.uintp(j * scratch.pitch + k)]
    met = r * r
    w[d] -= rate * r
    r *= 1.0 - rate
    for j in range(d):
        x = scratch.tile[np.uintp(j * scratch.pitch + k)]
        pull = rate * gain_of(scaling, j) * x
        w[j] -= pull * r
        r *= 1.0 - pull * x
    return float(met)


@inline
def _sweep_batch(
    first: int,
    count: int,
    d: int,
    rate: float,
    scaling: Scaling | None,
    w: Floats,
    scratch: Scratch,
) -> float:
    r, met, total = scratch.residuals, 0.0, 0.0
    for k in range(count):
        r[k] = w[d] - scratch.targets[first + k]
    for j in range(d):
        for k in range(0, count, LANES):
            store(r, k, load(r, k) + load(scratch.tile, j * scratch.pitch + first + k) * w[j])
    for k in range(count):
        met += r[k] * r[k]
        total += r[k]
    w[d] -= rate * total / count
    for k in range(count + LANES):
        r[k] = r[k] - rate * total / count if k < count else 0.0
    for j in range(d):
        x = scratch.tile[j * scratch.pitch + first :]
        move = -rate * gain_of(scaling, j) * dot(x, r, count) / count
        w[j] += move
        for k in range(0, count, LANES):
            store(r, k, load(r, k) + load_first(x, k, count - k) * move)
    return met


@_take.register(Sequential)
def _take_sequential(method: Sequential, data: Data, run: Run, scratch: Scratch) -> float:
    span, rule, scaling, _, _, state = run
    pack(data.X, span, method.center, scratch)
    gather(data.y, 0, span, scratch.targets)
    d, w, met = data.X.width, state[WEIGHTS], 0.0
    for k in range(0, span.count, method.size):
        if method.size == 1:
            met += _sweep_row(k, d, rule.eta, scaling, w, scratch)
        else:
            count = min(method.size, span.count - k)
            met += _sweep_batch(k, count, d, rule.eta, scaling, w, scratch)
    return 0.5 * met


@kernel
def stochastic_epochs(
    method: PerSample | MiniBatch | Sequential,
    data: Data,
    orders: Indices,
    start: int,
    stop: int,
    rule: Rule,
    scaling: Scaling | None,
    plan: Floats,
    state: Floats,
    scratch: Scratch,
    path: Floats,
) -> None:
    """Step through positions ``start`` to ``stop`` of each row of ``orders`` in turn.

    Each row of ``path``, if it has any width, receives theta. Its last value gains the losses met.
    """
    d = data.X.width
    start_plan(rule, plan)
    for epoch in range(len(orders)):
        _announce(method, epoch)
        first = start
        while first < stop:
            count = plan_run(rule, state[CLOCK, STEPS], -((first - stop) // method.size), plan)
            span = Span(orders[epoch], first, min(count * method.size, stop - first))
            length = open_run(d, is_uncentered(data.X), scaling, plan, state)
            run = Run(span, rule, scaling, length, plan, state)
            path[epoch, -1] += _take(method, data, run, scratch)
            settle(d, count, rule, scaling, plan, state)
            first += span.count
        for j in range(path.shape[1] - 1):
            path[epoch, j] = state[WEIGHTS, j]
