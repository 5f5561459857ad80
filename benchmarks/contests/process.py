"""fastgd as a guest in a process: start-up, busy cores and the progress bar."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
from functools import partial

import fastgd
from benchmarks import peers, workloads
from benchmarks.contests import group
from benchmarks.race import OURS, Contest

FIRST_CALL = """
import sys, time, numpy
X = numpy.random.default_rng(0).random((1000, 10))
start = time.perf_counter()
import fastgd
call = getattr(fastgd, sys.argv[1])
call = call().fit if isinstance(call, type) else call
imported = time.perf_counter()
call(X, X[:, 0] + X[::-1, 1])
print(imported - start, time.perf_counter() - imported)
"""


def run_python(code, *arguments, **variables):
    """What a fresh interpreter prints."""
    environment = {**os.environ, **variables, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout


@group("Start-up")
def startup(share):
    """The aims are 5 s for the first call ever, and 0.5 s in later processes."""
    functions = [f"{name}_gradient_descent" for name in ("batch", "stochastic", "minibatch")]
    for name in [*functions, "GDRegressor", "SGDRegressor"]:
        with tempfile.TemporaryDirectory() as cache:
            runs = [run_python(FIRST_CALL, name, NUMBA_CACHE_DIR=cache).split() for _ in range(2)]
        (_, cold), (importing, warm) = (map(float, run) for run in runs)
        yield f"`{name}`: import {importing:.2f} s; first call {cold:.1f} s, then {warm:.2f} s."


@group("With every core busy, the default against n_jobs=1", least=1 / 1.5)
def busy(share):
    """Another process spins on each core."""
    X, y = workloads.EPOCHS[1].scaled(share).make()
    runs = {
        "GDRegressor": lambda n_jobs: fastgd.GDRegressor("huber", n_jobs=n_jobs).fit(X, y),
        "SGDRegressor": lambda n_jobs: fastgd.SGDRegressor(random_state=0, n_jobs=n_jobs).fit(X, y),
        "batches of 4096": lambda n_jobs: fastgd.minibatch_gradient_descent(
            X, y, 0.01, 10, batch_size=4096, n_jobs=n_jobs
        ),
    }
    with contextlib.ExitStack() as stack:
        for _ in range(peers.THREADS):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
            )
            stack.callback(spinner.kill)
        for name, run in runs.items():
            yield Contest(
                name,
                {OURS: partial(run, -1), "n_jobs=1": partial(run, 1)},
                peers.objective(X, y),
                0.0,
            )


@group("With a progress bar, against without", least=0.98)
def progress(share):
    """Fits that last long enough to want one."""
    X, y = workloads.NARROW.make()

    def shown(run):
        with contextlib.redirect_stderr(io.StringIO()):
            return run(True)

    runs = {
        "function": lambda verbose: fastgd.stochastic_gradient_descent(
            X, y, 0.001, 100, verbose=verbose
        ),
        "estimator": lambda verbose: fastgd.SGDRegressor(
            max_iter=50, tol=None, random_state=0, verbose=verbose
        ).fit(X, y),
    }
    for name, run in runs.items():
        yield Contest(name, {OURS: partial(shown, run), "silent": partial(run, False)})
