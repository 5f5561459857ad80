import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from benchmarks import tables

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def base(rng):
    """1,000 rows of y = 5 + x1 + 2 x2 + 3 x3, with a little noise."""
    X = rng.standard_normal((1000, 3))
    return X, 5 + X @ [1.0, 2.0, 3.0] + 0.1 * rng.standard_normal(1000)


@pytest.fixture
def data_folder():
    if tables.folder() is None:
        pytest.skip("FASTGD_DATA does not name the folder of real tables")
    return tables.folder()
