"""Every public call, on a seeded sample of shapes, containers and options that nothing is tuned to.

Set FASTGD_SWEEP_SEED to draw another sample.
"""

import itertools
import os
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn import linear_model, svm

import fastgd
from benchmarks import peers
from benchmarks.contests import fits, group, stochastic
from benchmarks.contests.epochs import streaming
from benchmarks.race import OURS, Contest
from benchmarks.workloads import Workload

WIDTHS = [1, 2, 3, 7, 17, 33, 250, 3000]
FORMS = ["C", "Fortran", "pandas", "Polars", "float32", "int32"]


def held_as(X, form):
    """The table in a container."""
    if form in ("pandas", "Polars"):
        return peers.optional(form.lower()).DataFrame(
            {f"x{j}": x.copy() for j, x in enumerate(X.T)}
        )
    return np.asfortranarray(X) if form == "Fortran" else X


def exact(X, y, given, weights=None):
    """``GDRegressor`` and the direct solvers that take this input."""
    calls = {OURS: partial(fastgd.GDRegressor().fit, given, y, weights)}
    models = {"Ridge": linear_model.Ridge(0.0), "LinearRegression": linear_model.LinearRegression()}
    if intelex := peers.optional("sklearnex.linear_model"):
        models["scikit-learn-intelex"] = intelex.LinearRegression()
    if X.size > 2 * 10**7 or X.shape[1] > 1000:
        del models["LinearRegression"]  # many times slower than the others
    calls |= {name: partial(model.fit, given, y, weights) for name, model in models.items()}
    if X.dtype == np.float32:  # the peers' float32 answers are seldom accurate enough
        calls["NumPy normal equations, float64"] = lambda: peers.normal_equations(
            X.astype(float), y.astype(float)
        )
    elif weights is None:
        calls["NumPy normal equations"] = lambda: peers.normal_equations(
            np.asarray(given, float), y
        )
    return Contest("", calls, peers.objective(X, y, weights=weights))


def after_fit(method, X, y, given):
    """``predict`` or ``score``, beside ``LinearRegression`` with the same coefficients."""
    ours, theirs = (
        fastgd.GDRegressor().fit(given, y),
        linear_model.LinearRegression().fit(given[:2], y[:2]),
    )
    theirs.coef_, theirs.intercept_ = ours.coef_, ours.intercept_
    arguments = (given,) if method == "predict" else (given, y)
    calls = {
        name: partial(getattr(m, method), *arguments)
        for name, m in ((OURS, ours), ("scikit-learn", theirs))
    }
    return Contest(
        "", calls, lambda out: np.mean((out - y) ** 2) if method == "predict" else 1 - out, 1e-6
    )


def function(name, X, y, given, **options):
    """Three epochs, beside the NumPy back end or, for single rows, scikit-learn."""
    rate = 0.05 / X.shape[1] / np.mean(np.square(X[:100], dtype=float))
    run = partial(getattr(fastgd, f"{name}_gradient_descent"), given, y, rate, 3, **options)
    calls = {OURS: run, "NumPy": partial(run, backend="numpy")}
    if name == "stochastic":
        theirs = linear_model.SGDRegressor(
            penalty=None, learning_rate="constant", eta0=rate, shuffle=False, max_iter=3, tol=None
        )
        calls = {OURS: run, "scikit-learn": partial(theirs.fit, given, y)}
    return Contest("", calls, peers.objective(X, y), 1e-4)


def cost(X, y, given):
    """J at one theta."""
    theta = np.ones(X.shape[1] + 1)
    calls = {
        OURS: partial(fastgd.cost, given, y, theta),
        "NumPy": lambda: (r := np.asarray(given) @ theta[1:] + 1 - y) @ r / (2 * len(y)),
    }
    return Contest("", calls, float)


def in_chunks(method, X, y, given):
    """Eight chunks, beside scikit-learn's ``partial_fit``."""
    cuts = np.linspace(0, len(y), 9).astype(int)
    chunks = [(given[a:b], y[a:b]) for a, b in itertools.pairwise(cuts)]

    def loop(make):
        model = make()
        return [model.partial_fit(*chunk) for chunk in chunks][-1]

    theirs = partial(
        linear_model.SGDRegressor,
        eta0=0.1 / X.shape[1] / np.mean(np.square(X[:100], dtype=float)),
        random_state=0,
    )
    ours = partial(loop, partial(fastgd.SGDRegressor, random_state=0))
    if method == "fit_stream":
        ours = partial(fastgd.GDRegressor().fit_stream, chunks)
    calls = {OURS: ours, "scikit-learn": partial(loop, theirs)}
    return Contest("", calls, peers.objective(X, y), 0.25, ("scikit-learn",))


# For each call: its contest, the tables that suit it, and the most values its peers can bear.
ANY = ["raw", "heavy", "collinear"]
CALLS = {
    "fit": (exact, ANY, 6e7),
    "fit, weights": (lambda X, y, given: exact(X, y, given, np.linspace(0.1, 2, len(y))), ANY, 2e7),
    "fit, ten targets": (
        lambda X, y, given: exact(X, np.outer(y, np.arange(1.0, 11)), given),
        ANY,
        6e6,
    ),
    "predict": (partial(after_fit, "predict"), ["raw"], 6e7),
    "score": (partial(after_fit, "score"), ["raw"], 2e7),
    "cost": (cost, ["raw"], 6e7),
    "batch": (partial(function, "batch"), ["normal"], 6e7),
    "stochastic": (partial(function, "stochastic"), ["normal"], 2e7),
    "minibatch": (
        partial(function, "minibatch", batch_size=100, shuffle=True, random_state=0),
        ["normal"],
        6e6,
    ),
    "partial_fit": (partial(in_chunks, "partial_fit"), ["normal"], 6e6),
    "fit_stream": (partial(in_chunks, "fit_stream"), ["raw"], 6e6),
}


def special(share):
    """Other losses and penalties, sparse rows, 20M rows, and more columns than rows."""
    workload = Workload("raw", 2 * 10**7, 2).scaled(share)
    X, y = workload.make()
    yield replace(exact(X, y, X), label=f"fit, raw {workload}")
    for workload in (
        Workload("heavy", 300, 3),
        Workload("heavy", 70_000, 17),
        Workload("raw", 8000, 250),
    ):
        X, y = workload.make()
        yield fits.lasso_contest(f"fit, {workload.kind} {workload}", X, y, 0.01, 0.7)
        yield fits.huber_contest(f"fit, huber, {workload.kind} {workload}", X, y)
        yield fits.quantile_contest(f"fit, quantile, {workload.kind} {workload}", X, y)
    for workload in Workload("raw", 300, 3000), Workload("raw", 50, 250):
        X, y = workload.make()
        yield fits.lasso_contest(f"fit, {workload}", X, y, 0.05, 1.0)
        calls = {
            OURS: partial(fastgd.GDRegressor(alpha=1.0).fit, X, y),
            "Ridge": partial(linear_model.Ridge(len(y)).fit, X, y),
        }
        yield Contest(f"fit, ridge, {workload}", calls, peers.objective(X, y, l2=1.0))
    for workload in (
        Workload("uniform", 2 * 10**6, 3000, entries=2),
        Workload("sparse", 30_000, 20_000, entries=200),
    ):
        X, y = workload.scaled(share).make()
        calls = {OURS: partial(fastgd.GDRegressor(alpha=1e-3).fit, X, y)}
        for tol in 1e-5, 1e-7:
            calls[f"Ridge tol={tol:g}"] = partial(
                linear_model.Ridge(1e-3 * len(y), tol=tol).fit, X, y
            )
        yield Contest(f"fit, ridge, {workload}", calls, peers.objective(X, y, l2=1e-3))
        yield stochastic.same_settings(
            f"SGDRegressor, {workload}", X, y, "epsilon_insensitive", "elasticnet", 0.01
        )


def every_loss(share):
    """The two tube losses in ``GDRegressor``, and each loss and penalty in ``SGDRegressor``."""
    for workload in Workload("normal", 500, 7), Workload("normal", 60_000, 33).scaled(share):
        X, y = workload.make()
        for loss in "epsilon_insensitive", "squared_epsilon_insensitive":
            ours = fastgd.GDRegressor(loss, epsilon=0.1, alpha=1e-3)
            calls = {OURS: partial(ours.fit, X, y)}
            options = {"loss": loss, "epsilon": 0.1, "C": 1e3 / len(y), "random_state": 0}
            for tol in 1e-2, 1e-4:
                calls[f"LinearSVR tol={tol:g}"] = partial(
                    svm.LinearSVR(tol=tol, **options).fit, X, y
                )
            # LinearSVR penalises the intercept too, so it counts at any loss.
            score = peers.objective(X, y, loss, l2=1e-3)
            yield Contest(f"fit, {loss}, {workload}", calls, score, 1e-4, tuple(calls)[1:])
    shapes = (3000, 3), (2 * 10**6, 7), (100_000, 33), (2000, 3000)
    penalties = itertools.cycle(stochastic.PENALTIES)
    for shape, loss, penalty in zip(shapes, stochastic.LOSSES, penalties, strict=False):
        workload = Workload("normal", *shape).scaled(share)
        label, eta0 = f"SGDRegressor, {workload}", 0.05 / workload.columns
        yield stochastic.same_settings(label, *workload.make(), loss, penalty, eta0)


@group("The sweep: every call on untuned inputs, against the fastest peer", mean=4, least=1)
def sweep(share):
    """The aim is also 2x for every case above a million values."""
    rng = np.random.default_rng(int(os.environ.get("FASTGD_SWEEP_SEED", "0")))
    widths, forms = (
        itertools.cycle(rng.permutation(choices).tolist()) for choices in (WIDTHS, [*FORMS, "C"])
    )
    for name, (make, kinds, most) in CALLS.items():
        for values in 0, 10**5, most / 5, most:
            d, form = next(widths), next(forms)
            d = d if values > d * d else 33 if name.startswith(("fit", "partial")) else d
            rows = min(2 * 10**7, max(50, int(values * share / d)))
            workload = Workload(
                str(rng.choice(kinds)),
                int(float(f"{rows:.1g}")),
                d,
                form if form in ("float32", "int32") else "float64",
            )
            X, y = workload.make()
            contest = make(X, y, held_as(X, form))
            contest.label = f"{name}, {workload.kind} {workload}{f' {form}' * (form in FORMS[1:4])}"
            contest.floor = partial(peers.bare_read, [X]) if X.size > 10**6 else None
            yield contest
    yield from special(share)
    yield from every_loss(share)


@group("float32 against float64, where memory is the limit", least=1.7)
def single_precision(share):
    """Ten streaming batch epochs."""
    for d in 3, 17, 33, 250, 3000:
        workload = Workload("normal", int(float(f"{6e7 * share / d:.1g}")), d)
        X, y = workload.make()
        calls = {
            OURS: partial(streaming, X.astype("f4"), y.astype("f4"), 0.01, 10),
            "float64": partial(streaming, X, y, 0.01, 10),
        }
        yield Contest(str(workload), calls, peers.objective(X, y), 1e-6, epochs=10)
