"""``GDRegressor`` on thousands of columns: whole calls of ``fit``, at equal objective."""

import itertools
from functools import partial

import numpy as np
from sklearn import linear_model

from benchmarks import peers, workloads
from benchmarks.contests import group
from benchmarks.contests.fits import largest_alpha, quantile_contest, tables_of
from benchmarks.race import OURS, Contest, clock, peak_bytes
from benchmarks.workloads import Workload
from fastgd import GDRegressor


def converged(model, X, y):
    """The fitted model. A fit that would warn is a failure."""
    if not model.fit(X, y).converged_:
        raise ArithmeticError("The fit did not converge.")
    return model


@group("Ridge on thousands of correlated columns, against Ridge", mean=3, least=2)
def wide_ridge(share):
    """Alpha is 1e-6 on Fourier features, and ``Ridge``'s default on random walks."""
    shapes = [(20_000, 4000), (20_000, 6000), (6000, 20_000)]
    some = [Workload("Fourier", *shape) for shape in shapes]
    some += [Workload("walk", 6000, 4100), Workload("walk", 20_000, 6000)]
    for label, X, y in tables_of(some, share):
        # To reach the same objective, its iterative solvers take many times as long as Cholesky's.
        alpha = 1e-6 if "Fourier" in label else 1 / len(y)
        calls = {
            OURS: partial(converged, GDRegressor(alpha=alpha), X, y),
            "Ridge cholesky": partial(linear_model.Ridge(alpha * len(y)).fit, X, y),
        }
        yield Contest(label, calls, peers.objective(X, y, l2=alpha))


@group("Ridge on a table of 8 GB")
def huge_ridge(share):
    """The aim is to converge in under 1 GB beyond X."""
    for label, X, y in tables_of([Workload("Fourier", 100_000, 20_000, "float32")], share):
        model = GDRegressor(alpha=1e-6)
        extra = peak_bytes(partial(converged, model, X, y))
        seconds = clock(partial(converged, model, X, y))[0]
        yield f"{label}: {model.n_iter_} passes, {seconds:.1f} s, {extra / 1e6:,.0f} MB beyond X."
    Workload.make.cache_clear()


@group("Least squares on 6,000 rows of random walks, as the columns grow")
def widths(share):
    """Widths are 5% apart, and the aim is that no time is 1.5 times its neighbour's."""
    X, y = Workload("walk", 6000, 5500).make()
    columns = np.geomspace(3000, 5500, 14).round().astype(int)
    rounds = [
        [clock(partial(converged, GDRegressor(), X[:, :d], y))[0] for d in columns]
        for _ in range(3)
    ]
    seconds = np.min(rounds, axis=0)
    jump = max(max(a / b, b / a) for a, b in itertools.pairwise(seconds))
    yield "; ".join(f"{d:,}: {time:.2f} s" for d, time in zip(columns, seconds, strict=True)) + "."
    yield f"All converged. The largest jump is {jump:.2f}x."


@group("Sparse ridge, against SciPy's cg with a diagonal, and Ridge", least=3)
def sparse_ridge(share):
    """``Ridge``'s default penalty. The loosest tolerance that reaches the objective counts."""
    texts = [Workload(kind, 200_000, 100_000, entries=80) for kind in ("TF-IDF", "counts")]
    for label, X, y in tables_of([workloads.SPARSE, *texts], share, ["flights-onehot"]):
        l2 = 1 / len(y)
        calls = {OURS: partial(converged, GDRegressor(alpha=l2), X, y)}
        for tol in 1e-6, 3e-7, 1e-7, 1e-8:
            calls[f"cg tol={tol:g}"] = partial(peers.jacobi_cg, X, y, l2, tol)
        if "TF-IDF" in label:  # on the others, which are badly scaled, it takes up to a minute
            calls["Ridge sparse_cg"] = partial(linear_model.Ridge(tol=1e-7).fit, X, y)
        yield Contest(label, calls, peers.objective(X, y, l2=l2))


@group("Lasso on far more columns than rows, against celer, skglm and Lasso", mean=2, least=1)
def wide_lasso(share):
    """Alpha is a tenth and a hundredth of that which leaves no coefficient."""
    some = [
        workloads.SPARSE_LASSO,
        workloads.SPARSE_LASSO._replace(used=200),
        Workload("normal", 1000, 50_000, used=50),
        Workload("AR(1)", 1000, 50_000, used=500),
    ]
    for label, X, y in tables_of(some, share):
        for strength in 0.1, 0.01:
            alpha = strength * largest_alpha(X, y)
            ours = partial(converged, GDRegressor(penalty="l1", alpha=alpha), X, y)
            is_hard = np.count_nonzero(ours().coef_) > 0.9 * len(y)
            calls = {OURS: ours, **peers.working_set_solvers(X, y, alpha, is_hard)}
            yield Contest(f"{label}, {strength}", calls, peers.objective(X, y, l1=alpha), 1e-7)


@group("Quantile on 500 columns, against pyqreg2", least=10)
def wide_quantile(share):
    """The median and the 0.9 quantile."""
    for kind, quantile in ("raw", 0.5), ("raw", 0.9), ("heavy", 0.9):
        for label, X, y in tables_of([Workload(kind, 50_000, 500)], share):
            yield quantile_contest(f"{label} {kind}, {quantile}", X, y, quantile)
