import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures

from fastgd import GDRegressor, plot
from tests.design.explicit import CONTAINERS


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_a_factor_is_drawn_by_its_levels(trips, container, ax):
    X, y = container(trips[0]), trips[1]
    model = GDRegressor(missing="impute").fit(X, y)
    plot.fit(model, X, y, feature="city", ax=ax)
    names = [f"city[{label.get_text()}]" for label in ax.get_xticklabels()]
    assert names == list(model.term_names_[1:7])
    assert_allclose(np.diff(ax.lines[0].get_ydata()), np.diff(model.coef_[1:7]))
    grid, curve = plot.fit(model, X, y, feature="wait", ax=ax).lines[1].get_data()
    assert_allclose(np.diff(curve) / np.diff(grid), model.coef_[7])


def test_levels_stay_text(ax):
    X, y = pd.DataFrame({"$": [r"$\bad{$", "$^$"] * 5}), np.arange(10.0)
    plot.fit(GDRegressor().fit(X, y), X, y, ax=ax).figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_xticklabels()] == [r"$\bad{$", "$^$"]


def test_rows_that_were_dropped_are_not_drawn(trips, ax):
    X, y, _ = trips
    model = GDRegressor(missing="drop").fit(X, y)
    fitted, residual = plot.residuals(model, X, y, ax=ax).collections[0].get_offsets().T
    assert_allclose(fitted + residual, y[X["wait"].notna()])


def test_pipelines(trips, ax):
    X, y = trips[0].drop(columns="wait"), trips[1]
    encoder = make_column_transformer(
        (OneHotEncoder(), ["city", "driver", "hour"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, GDRegressor()).fit(X, y)
    assert_allclose(
        plot.fit(model, X, y, ax=ax).collections[0].get_offsets()[:, 0], model.predict(X)
    )
    grid, curve = plot.fit(model, X, y, feature="km", ax=ax).lines[1].get_data()
    assert_allclose(np.diff(curve) / np.diff(grid), model[-1].coef_[-1])
    assert len(plot.fit(model, X, y, feature="hour", ax=ax).lines[2].get_xdata()) == 24
    assert_allclose(plot.history(model, ax=ax).lines[3].get_ydata(), model[-1].loss_history_)


def test_a_pipeline_on_one_column(base, ax):
    x, y = base[0][:, 0], base[1]
    model = make_pipeline(PolynomialFeatures(3), GDRegressor()).fit(x[:, None], y)
    grid, curve = plot.fit(model, x, y, ax=ax).lines[0].get_data()
    assert_allclose(curve, model.predict(grid[:, None]))
