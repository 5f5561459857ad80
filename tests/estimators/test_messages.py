import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from fastgd import GDRegressor, SGDRegressor

ESTIMATORS = pytest.mark.parametrize("estimator", [GDRegressor, SGDRegressor])
CALLS = {
    "fit": lambda model, X, y: model.fit(X, y),
    "partial_fit": lambda model, X, y: model.partial_fit(X, y),
    "fit_stream": lambda model, X, y: model.fit_stream([(X, y)]),
    "pipeline": lambda model, X, y: make_pipeline(model).fit(X, y),
    "search": lambda model, X, y: GridSearchCV(model, {"degree": [1]}, cv=2).fit(X, y),
}


def assert_warns_here(call, message):
    with pytest.warns(UserWarning, match=message) as caught:
        call()
    assert {warning.filename for warning in caught} == {__file__}


@ESTIMATORS
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "options", [{"quantile": 0.95}, {"l1_ratio": 1, "alpha": 0.1}, {"penalty": "l1"}], ids=str
)
def test_a_wish_that_is_not_met_warns_at_the_users_line(base, estimator, call, options):
    message = f"{next(iter(options))}=.* has no effect"
    assert_warns_here(lambda: CALLS[call](estimator(**options), *base), message)


@pytest.mark.parametrize(("penalty", "l1_ratio"), [("l1", 1), ("l2", 0), ("l2", None)])
def test_an_l1_ratio_that_agrees_with_the_penalty_is_quiet(base, recwarn, penalty, l1_ratio):
    GDRegressor(penalty=penalty, l1_ratio=l1_ratio, alpha=0.1).fit(*base)
    assert not recwarn


@ESTIMATORS
@pytest.mark.parametrize("call", ["fit", "fit_stream", "pipeline"])
def test_convergence_warnings_point_at_the_users_line(base, estimator, call):
    model = estimator("quantile", max_iter=1, tol=0)
    assert_warns_here(lambda: CALLS[call](model, *base), "stopped after")


@ESTIMATORS
def test_warnings_of_names_point_at_the_users_line(base, estimator):
    (X, y), named = base, pd.DataFrame(base[0], columns=list("abc"))
    assert_warns_here(lambda: estimator().fit(named, y).score(X, y), "not have valid feature names")
    assert_warns_here(lambda: estimator().fit(X, y).predict(named), "has feature names")


@ESTIMATORS
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("coef_", None, "coef_ is None"),
        ("intercept_", None, "intercept_ is None"),
        ("coef_", np.array([1, np.nan, 1]), "coef_, column 1, row 0 is NaN"),
        ("coef_", np.ones(2), "coef_ has 2 values for each target, but the model has 3"),
        ("coef_", np.array(["1", "2", "3"]), "coef_ holds text"),
    ],
)
def test_unusable_coefficients_are_named(base, estimator, name, value, message):
    X, y = base
    model = estimator(warm_start=True).fit(X, y)
    setattr(model, name, value)
    for call in model.fit, model.partial_fit, model.score, lambda X, y: model.predict(X):
        with pytest.raises(ValueError, match=message):
            call(X, y)
