"""Real tables, from the folder that the FASTGD_DATA environment variable names."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

NAMES = ["portland", "housing", "hour", "cpusmall", "flights", "flights-onehot", "flights-time"]
FLIGHT_COLUMNS = ["month", "day", "hour", "dep_delay", "air_time", "distance"]


def folder() -> Path | None:
    """Where the tables are, if anywhere."""
    return Path(os.environ["FASTGD_DATA"]) if os.environ.get("FASTGD_DATA") else None


def raw_flights(*factors: str) -> tuple[Any, Any]:
    """A frame of the numbers and these text columns, without the rows that miss a number; and y."""
    import pandas as pd

    frame = pd.read_parquet(folder() / "flights.parquet")
    frame = frame.dropna(subset=[*FLIGHT_COLUMNS, "arr_delay"])
    return frame[[*FLIGHT_COLUMNS, *factors]], frame["arr_delay"].to_numpy()


@functools.cache
def load(name: str) -> tuple[Any, Any]:
    """X and y, unscaled, without the rows that miss a used cell."""
    import pandas as pd
    from sklearn.datasets import load_svmlight_file

    data = folder()
    if name == "cpusmall":
        return load_svmlight_file(data / "cpusmall.libsvm")
    if name.startswith("flights"):
        frame = pd.read_parquet(data / "flights.parquet").dropna(
            subset=[*FLIGHT_COLUMNS, "arr_delay"]
        )
        X, y = (
            np.array(frame[FLIGHT_COLUMNS], float, order="C"),
            np.array(frame["arr_delay"], float),
        )
        if name == "flights":
            return X, y
        dummies = pd.get_dummies(frame[["carrier", "origin", "dest"]], sparse=True, dtype=float)
        parts = [sparse.csr_matrix(X), dummies.sparse.to_coo()]
        if name == "flights-time":
            times = pd.to_datetime(frame["time_hour"], utc=True) - pd.Timestamp(0, tz="UTC")
            parts.append(sparse.csr_matrix(times.dt.total_seconds().to_numpy()[:, None]))
        return sparse.hstack(parts, format="csr"), y
    frame = pd.read_csv(data / f"{name.removesuffix('-numeric')}.csv").dropna()
    target = {"portland": "price", "hour": "cnt"}.get(name, "median_house_value")
    unused = {"hour": ["dteday", "casual", "registered"], "housing-numeric": ["ocean_proximity"]}
    X = pd.get_dummies(frame.drop(columns=[target, *unused.get(name, [])]))
    return np.array(X, float, order="C"), np.array(frame[target], float)
