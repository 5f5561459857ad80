import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from fastgd import GDRegressor, SGDRegressor, plot

matplotlib.use("agg")


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def line(base):
    return base[0][:, 0], base[1]


def test_fit_draws_the_curve(line, ax):
    x, y = line
    model = GDRegressor(degree=3).fit(x[:, None], y)
    grid, curve = plot.fit(model, x, y, ax=ax).lines[0].get_data()
    assert_allclose(curve, model.predict(grid[:, None]))
    assert_array_equal(ax.collections[0].get_offsets(), np.c_[x, y])


def test_residuals_of_a_large_table_are_a_sample(rng, ax):
    x = rng.random(10**6)
    result = fastgd.batch_gradient_descent(x, x**2)
    fitted, residual = plot.residuals(result, x, x**2, ax=ax).collections[0].get_offsets().T
    assert len(fitted) == plot.MOST_POINTS
    assert_allclose(
        fitted + residual, ((fitted - result.theta[0]) / result.theta[1]) ** 2, atol=1e-12
    )


def test_history_of_several_runs(base):
    model = SGDRegressor(max_iter=4, tol=None).fit(*base, X_val=base[0][:9], y_val=base[1][:9])
    result = fastgd.batch_gradient_descent(*base)
    ax = plot.history({"a": result, "b": model})
    expected = result.cost_history, model.loss_history_, model.validation_loss_history_
    for drawn, costs in zip(ax.lines, expected, strict=True):
        assert_array_equal(drawn.get_ydata(), costs)
    assert ax.get_yscale() == "log"
    matplotlib.pyplot.close()


def test_paths_lie_on_the_cost_surface(line, ax):
    result = fastgd.batch_gradient_descent(*line, 0.1, 20, record_path=True)
    assert_array_equal(plot.cost_surface(result, *line, ax=ax).lines[0].get_xydata(), result.path)
    solid = plot.cost_surface(result, *line, kind="3d", ax=Figure().add_subplot(projection="3d"))
    assert_allclose(solid.lines[0].get_data_3d()[2], fastgd.cost(*line, result.path))


def test_names_stay_text(base, ax):
    X, y = (
        pd.DataFrame(base[0], columns=["a", r"$\bad{$", "c"]),
        pd.Series(base[1], name="$ per $^"),
    )
    model = GDRegressor().fit(X, y)
    plot.fit(model, X, y, feature=r"$\bad{$", ax=ax).figure.draw_without_rendering()
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"$\bad{$", "$ per $^")
    plot.history({"_$^$": model}, ax=ax).figure.draw_without_rendering()
    assert ax.get_legend().get_texts()[0].get_text() == "_$^$"


def test_a_surface_needs_one_column(base):
    with pytest.raises(ValueError, match="one column"):
        plot.cost_surface(None, *base)
