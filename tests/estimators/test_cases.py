"""Data that gives wrong answers elsewhere, through both estimators with their defaults."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastgd import GDRegressor, SGDRegressor
from tests.oracles import excess


@pytest.fixture(params=[GDRegressor(), SGDRegressor(random_state=0)], ids=["GD", "SGD"])
def model(request):
    return clone(request.param)


def scaled_row(X, y):
    X[0] *= 1000
    y[0] = 5 + X[0] @ [1, 2, 3]
    return X, y


TRAPS = {
    "tiny": lambda X, y: (X * 1e-6, y * 1e-3),
    "huge": lambda X, y: (X * 1e6, y),
    "mixed scales": lambda X, y: (X * [1, 1e7, 1], y),
    "unix times": lambda X, y: (X * [1, 60, 1] + [0, 1.7e9, 0], y),
    "sparse unix times": lambda X, y: (sparse.csr_array(X * [1, 60, 1] + [0, 1.7e9, 0]), y),
    "one far row": scaled_row,
    "sparse intercept": lambda X, y: (sparse.csr_array(X), y + 95),
    "constant, ones and twin": lambda X, y: (
        np.c_[X, np.full(1000, 0.1), np.ones(1000), X[:, 0]],
        y,
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_traps(model, base, trap):
    X, y = TRAPS[trap](*base)
    assert excess(model.fit(X, y), X, y) < (1e-6 if isinstance(model, GDRegressor) else 0.01)
    assert trap != "constant, ones and twin" or not model.coef_[3:5].any()


def test_prices(model, rng):
    x = rng.uniform(500, 4000, (1000, 1))
    assert model.fit(x, 100 * x[:, 0] + 50_000).coef_[0] == pytest.approx(100)


def test_a_rare_dummy(model, rng):
    X = np.c_[rng.standard_normal(10**6), np.arange(10**6) % 200_000 == 7]
    y = X @ [1.0, 50.0] + 0.1 * rng.standard_normal(10**6)
    assert_allclose(model.fit(X, y).coef_, [1, 50], rtol=0.03)


@pytest.mark.parametrize(
    ("x", "degree"), [(np.arange(1990.0, 2021), 3), (np.arange(1950, 2050, dtype=np.int32), 5)]
)
def test_powers_of_years(model, x, degree):
    y = (x - 2000.0) ** 3 - 40 * x
    assert (
        model.set_params(degree=degree, max_iter=5000).fit(x[:, None], y).score(x[:, None], y)
        > 1 - 1e-9
    )


@pytest.mark.parametrize("weight", [1e-3, 1e3])
def test_only_the_ratios_of_weights_matter(model, base, weight):
    expected = model.fit(*base).coef_
    assert_allclose(model.fit(*base, sample_weight=np.full(1000, weight)).coef_, expected)


def test_rows_of_zero_weight_change_nothing(model, base):
    (X, y), weights = base, np.r_[np.zeros(500), np.ones(1000)]
    expected = model.fit(X, y).coef_
    model.fit(np.r_[X[:500] * 1e9, X], np.r_[y[:500] * 1e9, y], sample_weight=weights)
    assert_allclose(model.coef_, expected)


def test_float32_integers(model, rng):
    X = rng.integers(1000, 10_000, (2 * 10**6, 2)).astype(np.float32)
    assert_allclose(model.fit(X, (2 + X @ [3, -1]).astype(np.float32)).intercept_, 2, atol=1e-4)


@pytest.mark.parametrize("kind", ["noise-free", "constant", "zero", "one row", "wide"])
def test_perfect_fits_raise_no_warning(model, base, rng, kind):
    X = {"one row": base[0][:1], "wide": rng.standard_normal((20, 60))}.get(kind, base[0])
    y = {"constant": np.full(len(X), 0.3), "zero": np.zeros(len(X))}.get(
        kind, 5 + X[:, :3] @ [1, 2, 3]
    )
    assert_allclose(model.fit(X, y).predict(X), y, atol=1e-4)
    assert model.converged_


def test_huber_in_dollars(model, base):
    X, y = base[0], 1e5 * base[1]
    assert_allclose(model.set_params(loss="huber").fit(X, y).coef_, [1e5, 2e5, 3e5], rtol=0.02)


@parametrize_with_checks(
    [GDRegressor(), SGDRegressor()],
    expected_failed_checks=lambda model: {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows are other steps"
        for kind in ("dense", "sparse")
        if isinstance(model, SGDRegressor)
    },
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learns_contract(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline(model, base):
    pipeline = make_pipeline(StandardScaler(), model)
    search = GridSearchCV(pipeline, {f"{pipeline.steps[1][0]}__alpha": [10.0, 1e-4]}).fit(*base)
    assert list(search.best_params_.values()) == [1e-4]


def test_score_is_r_squared(model, base, rng):
    (X, y), weights = base, rng.random(1000)
    Y = np.c_[y**2, y]
    expected = r2_score(Y[::-1], model.fit(X, Y).predict(X), sample_weight=weights)
    assert model.score(X, Y[::-1], weights) == pytest.approx(expected)


def test_a_pickle_holds_plain_data_and_no_rows(model, base):
    stored = pickle.dumps(model.set_params(degree=2).fit(*base))
    modules = {text for _, text, _ in pickletools.genops(stored) if str(text).startswith("fastgd")}
    assert modules == {type(model).__module__}
    assert not any(value.tobytes() in stored for value in base[0].ravel())
    assert_allclose(pickle.loads(stored).predict(base[0]), model.predict(base[0]), rtol=0)


def test_a_later_format_is_refused(model):
    with pytest.raises(ValueError, match="Upgrade fastgd"):
        model.__setstate__(model.__getstate__() | {"_format": 99})


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("stored/*.pickle")), ids=lambda p: p.name
)
def test_estimators_stored_in_every_format_open_whole(path):
    for model, X, y, before, after in pickle.loads(path.read_bytes()):
        assert_allclose(model.predict(X), before, rtol=1e-10)
        assert "rows used" in model.summary()
        if after is not None:
            # After two rows, any more are a jump in scale, for which 0.1.0 did not allow.
            rtol = 1e-3 if "format-1" in path.name and model.n_samples_seen_ == 2 else 1e-8
            assert_allclose(model.partial_fit(X, -y).predict(X), after, rtol=rtol)


def test_callbacks_see_each_pass_and_can_stop(model, base):
    scores = []

    class Stopper(pytest.importorskip("sklearn.callback").FitCallback):
        setup = teardown = on_fit_task_begin = lambda self, estimator, context: None

        def on_fit_task_end(self, estimator, context, *, X=None, y=None, fitted_estimator=None):
            scores.append(fitted_estimator.score(X, y))
            return context.task_id == 2

    model.set_params(loss="huber", tol=1e-12).set_callbacks(Stopper()).fit(*base)
    assert (model.n_iter_, model.stop_reason_, len(scores)) == (3, "callback", 4)
    assert scores[2] == scores[3] == model.score(*base)


def test_verbose_shows_a_bar(model, base, capsys):
    model.fit(*base)
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=1).fit_stream([base])
    assert "left, loss 0.0" in capsys.readouterr().err
