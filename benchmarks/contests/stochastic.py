"""``SGDRegressor`` against scikit-learn's."""

import itertools
from functools import partial

from sklearn import linear_model

from benchmarks import peers, workloads
from benchmarks.contests import group
from benchmarks.contests.fits import tables_of
from benchmarks.race import OURS, Contest
from fastgd import SGDRegressor

LOSSES = ["squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"]
PENALTIES = {"l2": 0.0, "l1": 1.0, "elasticnet": 0.15}


def same_settings(label, X, y, loss, penalty, eta0, weights=None):
    """Two shuffled epochs of the same rule."""
    shared = {
        "penalty": penalty,
        "alpha": 1e-5,
        "epsilon": 0.1,
        "eta0": eta0,
        "max_iter": 2,
        "tol": None,
        "random_state": 0,
    }
    calls = {
        OURS: partial(
            SGDRegressor(loss, standardize=False, **shared).fit, X, y, sample_weight=weights
        ),
        "scikit-learn": partial(
            linear_model.SGDRegressor(loss, **shared).fit, X, y, sample_weight=weights
        ),
    }
    l1 = 1e-5 * PENALTIES[penalty]
    score = peers.objective(X, y, loss, l1, 1e-5 - l1, weights=weights)
    # Different shuffles end at different points; only fastgd is held to the other's loss.
    return Contest(f"{label}, {loss}, {penalty}", calls, score, 0.1, ("scikit-learn",), epochs=2)


@group("SGDRegressor, one shuffled dense epoch", mean=5, least=3)
def estimator_epochs(share):
    """Each loss with L2, and each penalty with the squared error."""
    pairs = [*itertools.product(LOSSES, ["l2"]), (LOSSES[0], "l1"), (LOSSES[0], "elasticnet")]
    for label, X, y in tables_of(workloads.EPOCHS, share):
        for loss, penalty in pairs:
            yield same_settings(label, X, y, loss, penalty, min(0.01, 0.2 / X.shape[1]))


@group("SGDRegressor, one shuffled sparse epoch", least=3)
def sparse_epochs(share):
    """Each penalty."""
    for label, X, y in tables_of([workloads.SPARSE], share):
        for penalty in PENALTIES:
            yield same_settings(label, X, y, LOSSES[0], penalty, 0.01)


@group(
    "SGDRegressor, default fit to within 1%, against StandardScaler + SGDRegressor",
    least=10,
    quick=True,
)
def default_sgd(share):
    """The peer is given 20 epochs at most, and counts however far off it ends."""
    for label, X, y in tables_of(workloads.FITS, share, ["flights"]):
        theirs = partial(
            peers.on_scaled, linear_model.SGDRegressor(max_iter=20, random_state=0), X, y
        )
        calls, loss = (
            {OURS: partial(SGDRegressor(random_state=0).fit, X, y), "scikit-learn": theirs},
            peers.objective(X, y),
        )
        yield Contest(
            label, calls, loss, 0.01, ("scikit-learn",), lowest=loss(peers.normal_equations(X, y))
        )


@group("SGDRegressor on one NumPy row", least=10, quick=True)
def one_row(share):
    """The cost of a call."""
    X, y = workloads.SMALL.make()
    models = {OURS: SGDRegressor().fit(X, y), "scikit-learn": linear_model.SGDRegressor().fit(X, y)}
    yield Contest(
        "predict", {name: partial(model.predict, X[:1]) for name, model in models.items()}
    )
    yield Contest(
        "partial_fit",
        {name: partial(model.partial_fit, X[:1], y[:1]) for name, model in models.items()},
    )
