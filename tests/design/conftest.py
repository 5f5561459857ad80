import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def trips(rng):
    """A frame with text, a category and gaps between its numbers; its targets; and weights."""
    m = 1500
    X = pd.DataFrame(
        {
            "km": rng.uniform(1, 30, m),
            "city": rng.choice(["Oslo", "Bern", "Åre", "Rome", "missing", None], m),
            "wait": np.where(rng.random(m) < 0.2, np.nan, rng.normal(5, 2, m)),
            "driver": pd.Categorical(rng.choice([f"d{k}" for k in range(40)], m)),
            "hour": rng.integers(0, 24, m),
        }
    )
    effects = (
        rng.normal(size=7)[X["city"].factorize()[0]] + rng.normal(size=40)[X["driver"].cat.codes]
    )
    y = 3 + 0.5 * X["km"] + X["wait"].fillna(9) + effects + rng.standard_t(4, m)
    return X, y.to_numpy(), rng.uniform(0.2, 3, m)
