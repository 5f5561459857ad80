"""The calibration script runs, and names constants that exist."""

from benchmarks import calibrate
from benchmarks.workloads import Workload


def test_each_constant_is_measured():
    rows = list(calibrate.measurements(600, 300, Workload("sparse", 1000, 500, entries=10)))
    assert len(rows) == 6
    for name, in_use, measured in rows:
        module, constant = name.split(".")
        assert getattr(getattr(calibrate, module), constant) == in_use
        assert measured != 0
