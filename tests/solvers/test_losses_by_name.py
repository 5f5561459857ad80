import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastgd import GDRegressor, SGDRegressor
from fastgd.solvers.losses import LOSSES, Loss
from tests.oracles import dual_pieces, losses


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_depends_on_epsilon_says_what_auto_means(name):
    loss = LOSSES[name]()
    assert loss.uses_epsilon == (loss.shape(1.0) != loss.shape(2.0))


@pytest.mark.parametrize("name", LOSSES)
def test_the_two_independent_definitions_agree(name):
    r, u = np.linspace(-2, 2, 41), np.linspace(-5, 5, 10_001)[:, None]
    pieces = (
        np.max(np.clip(u, low, high) * (r - shift) - s * np.clip(u, low, high) ** 2 / 2, axis=0)
        for low, high, shift, s in dual_pieces(name, 0.3, 0.8)
    )
    assert_allclose(sum(pieces), losses(r, name, 0.3, 0.8), atol=1e-6)


@pytest.mark.parametrize("make", [GDRegressor, SGDRegressor])
def test_a_new_loss_has_its_own_automatic_epsilon(monkeypatch, base, make):
    class WideHuber(Loss):
        name = "wide_huber"
        automatic_epsilon = 2.5
        shape = LOSSES["huber"].shape

    monkeypatch.setitem(LOSSES, WideHuber.name, WideHuber)
    model = make("wide_huber", random_state=0).fit(*base)
    assert model.epsilon_ == pytest.approx(2.5 * 0.1, rel=0.15)
    assert_allclose(model.coef_, [1, 2, 3], atol=0.02)
