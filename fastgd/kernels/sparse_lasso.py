"""A lasso on a few sparse columns, by orthant-wise conjugate gradients.

It minimises g . s + s . H s / 2 + l1 |w + s| over the step s. The Hessian is that of the columns A,
less their means, and a ridge: H = A'A - means means' + l2.
"""

from typing import NamedTuple

import numpy as np

from fastgd.kernels.losses import soft_threshold
from fastgd.kernels.machine.arrays import Array, Floats
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.lanes import dot

_FIRST_SWEEPS = 2  # of coordinate descent, which is quicker while most signs are still unknown
_ENTRY_PERIOD = 4  # steps between the looks at coefficients that are zero


class Model(NamedTuple):
    """The columns as CSC, and the other parts of the problem, with an entry for each column."""

    values: Floats
    rows: Array
    starts: Array
    means: Floats
    inverse_diagonal: Floats  # of H
    gradient: Floats
    start: Floats  # w
    l1: float
    l2: float


class State(NamedTuple):
    """An image of a vector v holds A v, followed by means . v."""

    w: Floats  # the start plus the step
    image: Floats  # of the step
    subgradient: Floats  # the least one
    direction: Floats
    direction_image: Floats


@inline
def _add_column(model: Model, j: int, factor: float, image: Floats) -> None:
    for place in range(model.starts[j], model.starts[j + 1]):
        image[model.rows[place]] += factor * model.values[place]
    image[image.size - 1] += factor * model.means[j]


@inline
def _slope(model: Model, state: State, j: int) -> float:
    """The derivative of the smooth part by coefficient j."""
    total = 0.0
    for place in range(model.starts[j], model.starts[j + 1]):
        total += model.values[place] * state.image[model.rows[place]]
    total -= model.means[j] * state.image[state.image.size - 1]
    return model.gradient[j] + total + model.l2 * (state.w[j] - model.start[j])


@inline
def _centered_square(image: Floats) -> float:
    return dot(image, image, image.size - 1) - image[image.size - 1] ** 2


@inline
def _objective(model: Model, state: State) -> float:
    """Its change since the start."""
    total = 0.5 * _centered_square(state.image)
    for j in range(state.w.size):
        step = state.w[j] - model.start[j]
        total += step * (model.gradient[j] + 0.5 * model.l2 * step)
        total += model.l1 * (abs(state.w[j]) - abs(model.start[j]))
    return total


@inline
def _sweep(model: Model, state: State) -> None:
    """Minimise over each coefficient in turn."""
    for j in range(state.w.size):
        inverse = model.inverse_diagonal[j]
        best = soft_threshold(state.w[j] - inverse * _slope(model, state, j), inverse * model.l1)
        if best != state.w[j]:
            _add_column(model, j, best - state.w[j], state.image)
            state.w[j] = best


@inline
def _update_subgradient(model: Model, state: State, may_enter: bool) -> tuple[float, float, float]:
    """Return its largest entry, its square, and its product with the last one, by the diagonal."""
    largest = square = with_last = 0.0
    for j in range(state.w.size):
        least = 0.0
        if state.w[j] != 0.0:
            least = _slope(model, state, j) + np.copysign(model.l1, state.w[j])
        elif may_enter:
            least = soft_threshold(_slope(model, state, j), model.l1)
        largest = max(largest, abs(least))
        square += least * least * model.inverse_diagonal[j]
        with_last += least * state.subgradient[j] * model.inverse_diagonal[j]
        state.subgradient[j] = least
    return largest, square, with_last


@inline
def _conjugate_step(model: Model, state: State, beta: float) -> bool:
    """Go to the lowest point along the next direction. Return whether any coefficient crossed zero.

    Those that do are set to zero, and so the objective may rise.
    """
    w, direction, image = state.w, state.direction, state.direction_image
    for i in range(image.size):
        image[i] = 0.0
    for j in range(w.size):
        kept = beta * direction[j] if w[j] != 0.0 else 0.0
        direction[j] = kept - model.inverse_diagonal[j] * state.subgradient[j]
        if direction[j] != 0.0:
            _add_column(model, j, direction[j], image)
    slope = dot(state.subgradient, direction, w.size)
    curvature = _centered_square(image) + model.l2 * dot(direction, direction, w.size)
    length = -slope / curvature if slope < 0.0 < curvature else 0.0
    for i in range(image.size):
        state.image[i] += length * image[i]
    has_crossed = False
    for j in range(w.size):
        moved = w[j] + length * direction[j]
        if moved * w[j] < 0.0:
            _add_column(model, j, -moved, state.image)
            moved, has_crossed = 0.0, True
        w[j] = moved
    return has_crossed


@kernel
def descend(model: Model, state: State, goal: float, max_steps: int) -> None:
    """Improve ``state.w`` until no entry of the least subgradient exceeds ``goal``."""
    sweeps, last_square, value = _FIRST_SWEEPS, np.inf, 0.0
    for step in range(max_steps):
        if sweeps:
            _sweep(model, state)
            sweeps, last_square, value = sweeps - 1, np.inf, _objective(model, state)
            continue
        may_enter = step % _ENTRY_PERIOD == 0
        largest, square, with_last = _update_subgradient(model, state, may_enter)
        if may_enter and largest <= goal:
            return
        beta = max(0.0, (square - with_last) / last_square)  # Polak and Ribière's
        last_square = square or np.inf
        if _conjugate_step(model, state, beta):
            earlier, value = value, _objective(model, state)
            sweeps = 1 if value > earlier else 0
