"""The passes that each strategy takes. A pass is the unit of cost, and needs no clock."""

import pytest

from benchmarks.workloads import Workload
from fastgd import GDRegressor

NARROW = Workload("raw", 100_000, 30)
HEAVY = Workload("heavy", 70_000, 17)
WIDE = Workload("raw", 40_000, 400)
SHORT = Workload("raw", 200, 2000)
SPARSE = Workload("sparse", 50_000, 10_000, entries=20)
SPARSE_SHORT = Workload("uniform", 2000, 8000, entries=50)

# The table, the parameters, and the passes.
CASES = {
    "least squares": (NARROW, {}, 1),
    "collinear": (NARROW._replace(kind="collinear"), {}, 2),
    "cubic": (NARROW._replace(columns=4), {"degree": 3}, 1),
    "lasso": (NARROW, {"penalty": "l1", "alpha": 0.1}, 1),
    "sampled": (WIDE, {}, 5),
    "sampled lasso": (WIDE, {"penalty": "l1", "alpha": 0.1}, 1),
    "short ridge": (SHORT, {"alpha": 1.0}, 2),
    "short lasso": (SHORT, {"penalty": "l1", "alpha": 50.0}, 16),
    "sparse ridge": (SPARSE, {"alpha": 1e-3}, 10),
    "sparse lasso": (SPARSE_SHORT, {"penalty": "l1", "alpha": 0.03}, 7),
    "sparse huber": (SPARSE, {"loss": "huber", "alpha": 1e-3}, 25),
    "huber": (NARROW, {"loss": "huber"}, 4),
    "huber, heavy tails": (HEAVY, {"loss": "huber"}, 6),
    "huber lasso": (NARROW, {"loss": "huber", "penalty": "l1", "alpha": 0.1}, 12),
    "sampled huber": (WIDE, {"loss": "huber"}, 7),
    "median": (NARROW, {"loss": "quantile"}, 9),
    "quantile, heavy tails": (HEAVY, {"loss": "quantile", "quantile": 0.9}, 46),
    "tube": (NARROW, {"loss": "epsilon_insensitive", "epsilon": 0.1, "alpha": 1e-3}, 9),
    "squared tube": (NARROW, {"loss": "squared_epsilon_insensitive"}, 5),
}


@pytest.mark.parametrize("case", CASES)
def test_a_fit_takes_no_more_passes_than_it_did(case):
    workload, parameters, passes = CASES[case]
    model = GDRegressor(**parameters).fit(*workload.make())
    assert model.converged_
    # Sums round differently on other processors, which can move a long descent by a few steps.
    assert model.n_iter_ <= 1.15 * passes
