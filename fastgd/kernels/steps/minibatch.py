"""One step for each batch of rows, along their mean gradient, with optional momentum.

Momentum is kept as a resting point W and a lag L, with the coefficients at W + L::

    W <- W + step,    L <- momentum * (L - step)

This is the heavy-ball rule with rate (1 - momentum) times the step's; taking gradients at
W + momentum * L makes it Nesterov's. Between steps W stands still and L shrinks by a common
factor, so columns that a sparse batch does not hold need no work.
"""

from typing import Any, NamedTuple

import numpy as np

from fastgd.kernels.layouts import Columns, Data, Dense, Narrow, Rows, Scratch, Span, Sparse, Staged
from fastgd.kernels.losses import value
from fastgd.kernels.machine.arrays import Indices
from fastgd.kernels.machine.jit import generic, inline
from fastgd.kernels.rows import entries, is_uncentered
from fastgd.kernels.steps.rule import (
    CENTERED,
    FLAT_TAIL,
    INTERCEPT,
    INVERSE,
    LAG,
    RATE,
    SCALE,
    SHIFT,
    TAIL,
    TOTAL,
    WEIGHTS,
    Run,
    center_of,
    gain_of,
)
from fastgd.kernels.steps.team import Team, lead
from fastgd.kernels.sums.gradient import SUM_U, SUM_UU, SUM_UZ, SUMS


class MiniBatch(NamedTuple):
    """Batches of ``size`` rows, every coefficient moving at once."""

    size: int
    team: Team
    columns: Indices  # those that a sparse batch holds
    listed: Any  # a flag for each column, clear between batches


@generic
def _list_columns(X: Rows, batch: Span, method: MiniBatch) -> Any:
    """List the columns that a batch holds, and return how many there are."""


@generic
def _column(X: Rows, method: MiniBatch, k: int) -> Any:
    """The k-th listed column."""


_list_columns.register(Dense, Narrow, Columns, Staged)(lambda X, batch, method: X.width)
_column.register(Dense, Narrow, Columns, Staged)(lambda X, method, k: k)
_column.register(Sparse)(lambda X, method, k: np.uintp(method.columns[k]))


@_list_columns.register(Sparse)
def _list_sparse(X: Sparse, batch: Span, method: MiniBatch) -> int:
    if len(method.team.parts) > 1:  # a batch worth sharing holds most columns: all stay listed
        return X.width
    count = 0
    for k in range(batch.count):
        for place in entries(X, batch, k):
            j = X.columns[place]
            method.columns[count] = j
            count += 1 - method.listed[j]
            method.listed[j] = 1
    for k in range(count):
        method.listed[method.columns[k]] = 0
    return count


@inline
def step_batches(method: MiniBatch, data: Data, run: Run, scratch: Scratch) -> float:
    """Take a planned run, and return the weighted sum of the losses that its rows met."""
    span, rule, scaling, center_length, plan, state = run
    X, d, one = data.X, data.X.width, rule.intercept
    v, lag, total = state[WEIGHTS], state[LAG], state[TOTAL]
    theta, g = method.team.theta[0], method.team.parts[0]
    implicit = scaling is not None and is_uncentered(X)
    met, fade = 0.0, 1.0  # the lag is fade * state[LAG]
    for k, done in enumerate(range(0, span.count, method.size)):
        batch = Span(span.order, span.start + done, min(method.size, span.count - done))
        count = _list_columns(X, batch, method)

        scale, look = plan[SCALE, k], fade * rule.lookahead
        shift = scale * v[d + SHIFT] + look * lag[d + SHIFT]
        for i in range(count):
            j = _column(X, method, i)
            theta[j] = scale * v[j] + look * lag[j]
            if implicit:
                theta[j] += shift * gain_of(scaling, j) * center_of(scaling, j)
        theta[d] = v[d + INTERCEPT] + look * lag[d + INTERCEPT]
        if implicit:
            theta[d] -= scale * v[d + CENTERED] + look * lag[d + CENTERED]

        lead(data, batch, method.team, scratch)
        u = g[d + SUM_U]
        met += value(g[d + SUM_UZ], g[d + SUM_UU], rule.loss)

        c, along = plan[RATE, k] * rule.per_weight / batch.count, 0.0
        if scaling is not None and (implicit or rule.slack >= 0.0):
            length = (rule.slack + center_length) * u * u
            for i in range(count):
                j = _column(X, method, i)
                length += gain_of(scaling, j) * g[j] * g[j]
                if implicit:
                    along += gain_of(scaling, j) * g[j] * center_of(scaling, j)
            length -= 2.0 * u * along
            if rule.slack >= 0.0 and c * length > g[d + SUM_UZ]:
                c = g[d + SUM_UZ] / length  # for one row, the step that fits it exactly

        a = -c * plan[INVERSE, k]
        credit, held = a * plan[TAIL, k], c / fade if rule.momentum > 0.0 else 0.0
        for i in range(count):
            j = _column(X, method, i)
            direction = gain_of(scaling, j) * g[j]
            g[j] = 0.0
            v[j] += a * direction
            if held != 0.0 or credit != 0.0:
                lag[j] += held * direction
                total[j] += credit * direction
        for j in range(d, d + SUMS):
            g[j] = 0.0
        v[d + INTERCEPT] -= c * one * u
        lag[d + INTERCEPT] += held * one * u
        total[d + INTERCEPT] -= c * plan[FLAT_TAIL, k] * one * u
        if implicit:
            for row, size in ((WEIGHTS, a), (LAG, held), (TOTAL, credit)):
                state[row, d + SHIFT] -= size * u
                state[row, d + CENTERED] += size * (along - u * center_length)
        fade *= rule.momentum
    return met
