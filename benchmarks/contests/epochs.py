"""The three functions. Times are for one epoch unless a title says otherwise."""

import itertools
from functools import partial
from unittest import mock

from sklearn.datasets import make_regression
from sklearn.linear_model import SGDRegressor

import fastgd
from benchmarks import peers, workloads
from benchmarks.contests import group
from benchmarks.race import OURS, Contest

EPOCHS = 4


def shapes(share):
    """Each table with a stable rate for single rows."""
    for workload in workloads.EPOCHS:
        workload = workload.scaled(share)
        yield workload, *workload.make(), 0.002 / (workload.columns + 1)


def streaming(*arguments, **options):
    """Batch descent that reads the rows in every epoch."""
    with mock.patch("fastgd.solvers.classic.backends.prefers_moments", return_value=False):
        return fastgd.batch_gradient_descent(*arguments, **options)


@group("Batch epoch, streaming, against a bare threaded read", least=1 / 1.2, quick=True)
def batch_floor(share):
    """How close the gradient kernel is to the speed of memory."""
    for workload, X, y, _ in shapes(share):
        calls = {
            OURS: partial(streaming, X, y, 0.1, 10),
            "bare read": partial(peers.bare_read, [X, y], 10),
        }
        yield Contest(str(workload), calls, epochs=10)


@group("Batch epoch, streaming, against NumPy and JAX", mean=2, quick=True)
def batch(share):
    """The kernel alone, without the shortcut through moments."""
    for workload, X, y, _ in shapes(share):
        run = partial(streaming, X, y, 0.1, EPOCHS)
        calls = {OURS: run, "NumPy": partial(run, backend="numpy")}
        if peers.optional("jax"):
            calls["JAX"] = peers.jax_epochs(X, y, 0.1, EPOCHS, len(y), False)
        yield Contest(str(workload), calls, peers.objective(X, y), epochs=EPOCHS)


@group("1,000 batch epochs on moments, whole call, against NumPy", least=100)
def batch_on_moments(share):
    """The shortcut. A tenth of the rows keeps NumPy's turn to seconds."""
    for workload in workloads.EPOCHS[:3]:
        workload = workload.scaled(share / 10)
        run = partial(fastgd.batch_gradient_descent, *workload.make(), 0.01, 1000)
        calls = {OURS: run, "NumPy": partial(run, backend="numpy")}
        yield Contest(str(workload), calls, peers.objective(*workload.make()))


def _stochastic(share, shuffle):
    for workload, X, y, rate in shapes(share):
        theirs = SGDRegressor(
            penalty=None,
            learning_rate="constant",
            eta0=rate,
            shuffle=shuffle,
            max_iter=EPOCHS,
            tol=None,
        )
        calls = {
            OURS: partial(
                fastgd.stochastic_gradient_descent,
                X,
                y,
                rate,
                EPOCHS,
                shuffle=shuffle,
                random_state=0,
            ),
            "scikit-learn": partial(theirs.fit, X, y),
        }
        # Different shuffles end at different points of the same noise.
        yield Contest(
            str(workload), calls, peers.objective(X, y), 0.1 if shuffle else 1e-9, epochs=EPOCHS
        )


@group("SGD epoch, in order, against scikit-learn", mean=4, least=3, quick=True)
def sgd(share):
    """One step for each row."""
    return _stochastic(share, False)


@group("SGD epoch, shuffled, against scikit-learn", mean=5, least=3, quick=True)
def sgd_shuffled(share):
    """One step for each row, with the cost of the shuffle."""
    return _stochastic(share, True)


@group("Mini-batch epoch, against NumPy and JAX", mean=2, least=1)
def minibatch(share):
    """Three batch sizes, in order and shuffled."""
    for workload, X, y, rate in shapes(share):
        for size, shuffle in itertools.product([32, 256, 4096], [False, True]):
            run = partial(
                fastgd.minibatch_gradient_descent,
                X,
                y,
                rate,
                2,
                batch_size=size,
                shuffle=shuffle,
                random_state=0,
            )
            calls = {OURS: run, "NumPy": partial(run, backend="numpy")}
            if peers.optional("jax"):
                calls["JAX"] = peers.jax_epochs(X, y, rate, 2, size, shuffle)
            label = f"{workload}, {size}{', shuffled' * shuffle}"
            yield Contest(label, calls, peers.objective(X, y), 0.1 if shuffle else 1e-9, epochs=2)


@group("All threads against one, beside how the bare read scales")
def threads(share):
    """The aim is 1.7 on two cores, or as far as the bare read goes."""
    for workload, X, y, rate in shapes(share):
        read = partial(peers.bare_read, [X, y], EPOCHS)
        yield Contest(
            f"{workload}, bare read", {OURS: read, "one thread": partial(read, 1)}, epochs=EPOCHS
        )
        runs = {
            "4096": partial(fastgd.minibatch_gradient_descent, X, y, rate, EPOCHS, batch_size=4096),
            "batch": partial(streaming, X, y, rate, EPOCHS),
        }
        for name, run in runs.items():
            calls = {OURS: run, "one thread": partial(run, n_jobs=1)}
            yield Contest(f"{workload}, {name}", calls, peers.objective(X, y), 0.0, epochs=EPOCHS)


@group("The literal loops, compiled, against pure Python, whole call", least=100, quick=True)
def literal(share):
    """The same source, with and without Numba."""
    X, y = workloads.SMALL.make()
    for method, update in [
        ("batch", "simultaneous"),
        ("stochastic", "sequential"),
        ("minibatch", "simultaneous"),
    ]:
        function = getattr(fastgd, f"{method}_gradient_descent")
        run = partial(function, X, y, 0.001, 50 if method == "stochastic" else 200, update=update)
        calls = {
            OURS: partial(run, backend="literal"),
            "pure Python": partial(run, backend="python"),
        }
        yield Contest(f"{workloads.SMALL}, {method}", calls, peers.objective(X, y))


@group("1,000 stochastic epochs on 200 x 1, whole call, against NumPy", least=200, quick=True)
def classroom(share):
    """The size of problem that a course sets."""
    X, y = make_regression(n_samples=200, n_features=1, n_informative=1, noise=50, random_state=0)
    for update in "simultaneous", "sequential":
        run = partial(fastgd.stochastic_gradient_descent, X, y, 0.01, update=update)
        yield Contest(
            update, {OURS: run, "NumPy": partial(run, backend="numpy")}, peers.objective(X, y)
        )
