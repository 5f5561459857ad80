"""The four ways to run the functions' epochs: tuned, literal, pure Python and NumPy."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastgd.data.memory import order
from fastgd.data.memory.parts import CALL_WORK
from fastgd.data.memory.table import Table
from fastgd.data.moments import MAX_MOMENT_WIDTH, Moments
from fastgd.data.source import product_work
from fastgd.kernels.covariance import moment_epochs
from fastgd.kernels.layouts import IN_ORDER, Sparse
from fastgd.kernels.losses import SQUARED
from fastgd.kernels.machine.arrays import Floats, pad
from fastgd.kernels.machine.internals import cached
from fastgd.kernels.steps.rule import WEIGHTS, Rule, Scaling
from fastgd.kernels.sums.gradient import SUM_UZ
from fastgd.reference import loops, vectorized
from fastgd.solvers.classic.epochs import Epochs
from fastgd.solvers.stepper import Stepper, new_state

_CALL = 2**17  # what a pass from Python costs before it reads a row
_PATH_VALUES = 2**18  # of the thetas that one call reports


class Recipe(NamedTuple):
    """The update rule. ``scaling`` is the identity unless ``standardize``."""

    rate: float  # of the mean rule
    batch_size: int
    sequential: bool
    key: int | None  # of the first epoch's permutation, if rows are shuffled
    standardize: bool
    scaling: Scaling

    @property
    def rates(self) -> Floats:
        """The rate of each coefficient, and then of the intercept."""
        return self.rate * np.concatenate([self.scaling.gain, [1.0]])


def prefers_moments(table: Table, max_iter: int, sequential: bool) -> bool:
    """Whether batch epochs are cheaper on the covariance matrix than on the rows."""
    m, d, row_work = table.n_rows, table.width, table.row_work
    if d > MAX_MOMENT_WIDTH:
        return False
    entries = table.row_entries
    gathering = m * (1.5 * row_work + min(product_work(entries, True), product_work(d, False)))
    shortcut = gathering + _CALL + (max_iter + 20) * d * d
    return sequential or shortcut < max_iter * (m * row_work + _CALL)


def _most(table: Table, epoch_work: float) -> int:
    return int(max(1, min(CALL_WORK // epoch_work, _PATH_VALUES // table.width)))


def on_moments(table: Table, moments: Moments, recipe: Recipe) -> Epochs:
    """Batch epochs that read the rows once, or once more whenever the cost falls by far."""
    d, center = table.width, recipe.scaling.center
    covariance, mean = pad(moments.covariance[:d, :d], d), moments.mean_from(center)
    rates, work = recipe.rates, np.empty((2, d + 1))
    # The cost is expanded about an anchor: at first the best constant, where the moments give it.
    anchor = np.zeros(d + 1)
    anchor[d] = moments.mean[d]
    sums, least = moments.gradient(center, anchor[None])[0], 1e-30 * moments.variance[d]

    def advance(start: Floats, first: int, count: int) -> Floats:
        rows, done = np.empty((count, d + 2)), 0
        while True:
            theta, floor = (rows[done - 1, :-1] if done else start).copy(), 0.5 * sums[d + SUM_UZ]
            arguments = anchor, sums, floor, rates, recipe.sequential, theta, work, rows[done:]
            moment_epochs(covariance, mean, *arguments)
            # A cost far below the anchor's is the difference of much larger numbers.
            lost = rows[done:, -1] < 1e-5 * floor
            if floor <= least or not np.count_nonzero(lost):
                return rows
            done += int(lost.argmax())
            anchor[:] = rows[done - 1, :-1] if done else start
            sums[:] = table.gradient(center, anchor[None], [SQUARED])[0] / table.weight

    return Epochs(advance, _most(table, d * d))


def on_passes(table: Table, recipe: Recipe) -> Epochs:
    """Simultaneous batch epochs, each one pass over the rows."""
    d, center, rates = table.width, recipe.scaling.center, recipe.rates

    def advance(theta: Floats, first: int, count: int) -> Floats:
        sums = table.gradient(center, theta[None], [SQUARED])[0] / table.weight
        return np.concatenate([theta - rates * sums[: d + 1], [0.5 * sums[d + SUM_UZ]]])[None]

    return Epochs(advance, 1)


def on_steps(table: Table, recipe: Recipe) -> Epochs:
    """Stochastic and mini-batch epochs."""
    m, d, key = table.n_rows, table.width, recipe.key
    scaling = recipe.scaling if recipe.standardize else None
    stepper = Stepper(table, recipe.batch_size, scaling, sequential=recipe.sequential)
    whole = m <= min(stepper.piece_size, m if key is None else order.window_rows(table))
    whole &= not stepper.copies
    rule, state = Rule(recipe.rate, longest=max(256, d // 2)), new_state(d)

    def advance(theta: Floats, first: int, count: int) -> Floats:
        state[WEIGHTS, : d + 1], rows = theta, np.zeros((count, d + 2))
        if whole:
            orders = np.empty((count, 0), np.int64)
            if key is not None:
                orders = order.permutations(m, key + first, count)
            stepper.run(stepper.table, 0, orders, 0, m, rule, state, rows)
        else:
            rows[0, -1] = stepper.epoch(key if key is None else key + first, [rule], state[None])[0]
            rows[0, :-1] = state[WEIGHTS, : d + 1]
        rows[:, -1] /= m
        return rows

    return Epochs(advance, _most(table, m * (table.features.row_work + 64)) if whole else 1)


@functools.cache
def _compiled(loop: Any) -> Any:
    import numba

    return cached(numba.njit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, _nrt=False)(loop))


def on_reference(table: Table, recipe: Recipe, backend: str) -> Epochs:
    """Epochs of a reference implementation, on a plain float64 matrix."""
    m, d, size = table.n_rows, table.width, min(recipe.batch_size, table.n_rows)
    layout = table.features.matrix.layout
    if isinstance(layout, Sparse):
        raise ValueError(f'Sparse X needs backend="numba", but backend is "{backend}".')
    X: Any = table.features.matrix.whole
    if X is None:
        X = table.features.take(IN_ORDER, 0, m)
    X, root = np.require(X, np.float64, ["C", "A"]), np.sqrt(recipe.scaling.gain)
    y: Any = np.require(table.y[:, 0], np.float64, ["C", "A"])
    if recipe.standardize:
        X = (X - recipe.scaling.center) * root
    units = np.append(1.0, np.where(root > 0, root, 1.0))
    module = vectorized if backend == "numpy" else loops
    epoch = module.batch if size == m else module.stochastic if size == 1 else module.minibatch
    convert: Any = np.ndarray.tolist if backend == "python" else np.asarray
    if backend == "literal":
        epoch = _compiled(epoch)
    X, y, residuals = convert(X), convert(y), convert(np.empty(size))
    rows_in_order = None if backend == "numpy" else convert(np.arange(m))

    def advance(start: Floats, first: int, count: int) -> Floats:
        rows, theta = np.empty((count, d + 2)), convert(np.roll(start, 1) / units)
        for k in range(count):
            visits = rows_in_order
            if recipe.key is not None:
                visits = convert(order.epoch_order(table, recipe.key + first + k))
            rows[k, -1] = epoch(X, y, theta, recipe.rate, recipe.sequential, visits, residuals)
            rows[k, :-1] = theta
        rows[:, :-1] = np.roll(rows[:, :-1] * units, -1, axis=1)
        return rows

    return Epochs(advance, _most(table, m * (d + 4) * (4 if backend == "literal" else 256)))
