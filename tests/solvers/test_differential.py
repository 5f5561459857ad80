"""A quick run of the differential test, whose problems and checks are in draws.py."""

import numpy as np
import pytest

from tests.solvers import draws

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).eps > 1e-18, reason="the independent answers need extended precision"
)
WRONG = {"false convergence", "gap too small", "wrong loss"}


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_convergence_and_the_gap_hold_for_disguised_problems(first):
    warned = []
    for seed in range(first, first + 50):
        problem = draws.draw(seed)
        found = draws.faults(problem, draws.fit(problem))
        assert not WRONG.intersection(found), seed
        if "warned" in found and not problem.is_limited:
            warned.append(seed)
    assert len(warned) <= 1, warned


@pytest.mark.parametrize("seeds", [range(60), range(60, 120), [1711]], ids=str)
def test_the_same_holds_on_the_routes_of_large_tables(seeds):
    for seed in seeds:
        problem = draws.large_draw(seed)
        found = draws.faults(problem, draws.fit(problem))
        assert not (WRONG | {"warned"}).intersection(found), seed


@pytest.mark.parametrize("seed", [6839, 7318, 7521, 9601])
def test_draws_with_faint_directions_or_fill_values_beside_cancelling_terms(seed):
    problem = draws.draw(seed)
    assert not WRONG.intersection(draws.faults(problem, draws.fit(problem)))


def test_the_check_notices_a_fit_that_is_slightly_off():
    X = np.random.default_rng(0).standard_normal((50, 3))
    problem = draws.Draw(X[:, :2], X[:, 2], None, 1.0, {}, "array", "as chosen", [])
    model = draws.fit(problem)
    model._model.thetas[0, 0] += 1e-3
    assert set(draws.faults(problem, model)) == WRONG
