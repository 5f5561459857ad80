"""``GDRegressor``: whole calls of ``fit``, at equal accuracy."""

from functools import partial

import numpy as np
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from benchmarks import peers, tables, workloads
from benchmarks.contests import group
from benchmarks.race import OURS, Contest, clock, peak_bytes
from fastgd import GDRegressor


def tables_of(some, share, real=()):
    """Labelled generated tables, and then those real ones that are at hand."""
    for workload in some:
        yield str(workload.scaled(share)), *workload.scaled(share).make()
    for name in real if tables.folder() else ():
        yield name, *tables.load(name)


@group("Least squares, against the fastest direct solver", mean=3, least=2, quick=True)
def least_squares(share):
    """The default fit."""
    for label, X, y in tables_of(workloads.FITS, share):
        calls = {OURS: partial(GDRegressor().fit, X, y), **peers.exact_solvers(X, y)}
        yield Contest(label, calls, peers.objective(X, y))


@group("Least squares, against StandardScaler + SGDRegressor", least=30)
def least_squares_by_sgd(share):
    """The peer is given 20 epochs at most, and counts however far off it ends."""
    for label, X, y in tables_of(workloads.FITS, share):
        theirs = partial(
            peers.on_scaled, linear_model.SGDRegressor(max_iter=20, random_state=0), X, y
        )
        calls = {OURS: partial(GDRegressor().fit, X, y), "scikit-learn": theirs}
        yield Contest(label, calls, peers.objective(X, y), lenient=("scikit-learn",))


@group("Degree 3, against PolynomialFeatures + Ridge", least=4)
def polynomial(share):
    """The aim for memory is a tenth."""
    for label, X, y in tables_of([workloads.CUBIC], share):
        theirs = make_pipeline(PolynomialFeatures(3, include_bias=False), linear_model.Ridge(0.0))
        calls = {
            OURS: partial(GDRegressor(degree=3).fit, X, y),
            "scikit-learn": partial(theirs.fit, X, y),
        }
        yield Contest(label, calls, lambda model, X=X, y=y: np.mean((model.predict(X) - y) ** 2))
        ours, peer = (peak_bytes(call) / 1e6 for call in calls.values())
        yield f"Peak memory: {ours:,.1f} MB against {peer:,.0f} MB."


@group("A tiny fit, against LinearRegression", least=1, quick=True)
def tiny(share):
    """Nearly all of it is overhead."""
    for label, X, y in tables_of([workloads.TINY], share):
        calls = {
            OURS: partial(GDRegressor().fit, X, y),
            "LinearRegression": partial(linear_model.LinearRegression().fit, X, y),
        }
        yield Contest(label, calls, peers.objective(X, y))


def largest_alpha(X, y):
    """The L1 penalty at which every coefficient is zero."""
    return abs(X.T @ (y - y.mean())).max() / len(y)


def lasso_contest(label, X, y, share_of_largest, l1_ratio):
    """An elastic net against every coordinate descent."""
    alpha = share_of_largest * largest_alpha(X, y)
    ours = GDRegressor(penalty="elasticnet", alpha=alpha, l1_ratio=l1_ratio)
    calls = {OURS: partial(ours.fit, X, y), **peers.lasso_solvers(X, y, alpha, l1_ratio)}
    loss = peers.objective(X, y, l1=alpha * l1_ratio, l2=alpha * (1 - l1_ratio))
    return Contest(f"{label}, l1_ratio {l1_ratio}", calls, loss, 1e-7)


@group("Lasso and elastic net, against scikit-learn, skglm and glum", least=2)
def lasso(share):
    """The penalty is a thousandth of that which leaves no coefficient."""
    for table in tables_of(workloads.ROBUST, share, ["flights"]):
        for l1_ratio in 1.0, 0.5:
            yield lasso_contest(*table, 1e-3, l1_ratio)


@group("A path of 30 alphas with warm_start, against 30 cold fits")
def lasso_path(share):
    """A warm fit needs one read of the rows, to see that they are the same."""
    for label, X, y in tables_of([*workloads.ROBUST[:1], workloads.WIDE], share):
        alphas = largest_alpha(X, y) * np.geomspace(1, 1e-3, 30)

        def path(warm, X=X, y=y, alphas=alphas):
            model = GDRegressor(penalty="l1", warm_start=warm)
            return [model.set_params(alpha=alpha).fit(X, y) for alpha in alphas][-1]

        calls = {OURS: partial(path, True), "cold": partial(path, False)}
        yield Contest(label, calls, peers.objective(X, y, l1=alphas[-1]))


def huber_contest(label, X, y):
    """The default fit, which finds its own epsilon; the peers are scored at that one."""
    ours = GDRegressor("huber").fit(X, y)
    calls = {OURS: partial(ours.fit, X, y), **peers.huber_solvers(X, y, ours.epsilon_)}
    return Contest(
        label, calls, peers.objective(X, y, "huber", epsilon=ours.epsilon_), 1e-7, tuple(calls)[1:]
    )


@group("Huber, against HuberRegressor and skglm", least=10)
def huber(share):
    """With the automatic epsilon. Peers count even where they end less accurate."""
    return (huber_contest(*table) for table in tables_of(workloads.ROBUST, share, ["flights"]))


def quantile_contest(label, X, y, quantile=0.9):
    """One quantile, against every peer."""
    calls = {
        OURS: partial(GDRegressor("quantile", quantile=quantile).fit, X, y),
        **peers.quantile_solvers(X, y, quantile),
    }
    loss = peers.objective(X, y, "quantile", quantile=quantile)
    return Contest(label, calls, loss, 1e-4, tuple(calls)[1:])


@group("Quantile, against pyqreg2, statsmodels and QuantileRegressor", least=20)
def quantile(share):
    """The 0.9 quantile. Peers count even where they end less accurate."""
    some = [workloads.ROBUST[0]._replace(rows=5000), *workloads.ROBUST]
    return (quantile_contest(*table) for table in tables_of(some, share, ["flights"]))


@group("Growth at ten times the rows")
def growth(share):
    """Time should grow tenfold at most, and extra memory no faster."""
    for workload in workloads.FITS:
        measured = []
        for size in workload.scaled(share / 10), workload.scaled(share):
            fit = partial(GDRegressor().fit, *size.make())
            measured.append((min(clock(fit)[0] for _ in range(3)) * 1e3, peak_bytes(fit) / 1e6))
        (small, lean), (large, full) = measured
        yield f"To {size}: {small:.1f} to {large:.1f} ms, and {lean:.1f} to {full:.1f} MB."
