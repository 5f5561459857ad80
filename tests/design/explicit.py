"""The terms of a raw frame, built by pandas and scikit-learn, and the frame in each container."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from sklearn.preprocessing import PolynomialFeatures


def explicit(X, weights=None, drop_first=False, degree=1):
    """Dummies and imputed numbers, in the order of ``coef_``."""
    weights = np.ones(len(X)) if weights is None else weights
    parts, numbers = [], []
    for name, column in X.items():
        if column.dtype.kind in "fi":
            gaps = column.isna()
            numbers.append(column.fillna(np.average(column[~gaps], weights=weights[~gaps])))
            parts += [numbers[-1], *[gaps.rename(f"{name}[missing]")] * int(gaps.any())]
        else:
            options = {"dummy_na": column.hasnans, "drop_first": drop_first}
            parts.append(pd.get_dummies(column.astype(object), **options))
    terms = pd.concat(parts, axis=1).to_numpy(float)
    if degree == 1:
        return terms
    powers = PolynomialFeatures(degree, include_bias=False).fit_transform(np.array(numbers).T)
    return np.c_[terms, powers[:, len(numbers) :]]


def chunks(size, *parts):
    return [tuple(part[k : k + size] for part in parts) for k in range(0, len(parts[0]), size)]


def own_dictionaries(X):
    """An Arrow table whose chunks each have a dictionary of their own, in order of appearance."""
    table = pa.table(X.astype({"driver": "str"}))
    pieces = [table.slice(k, 400) for k in range(0, len(X), 400)]
    encoded = [
        piece.set_column(1, "city", piece["city"].dictionary_encode("encode")).set_column(
            3, "driver", piece["driver"].dictionary_encode()
        )
        for piece in pieces
    ]
    return pa.concat_tables(encoded)


def enums(X):
    frame = pl.from_pandas(X).with_columns(pl.col("driver").cast(pl.String))
    kinds = {name: pl.Enum(sorted(X[name].dropna().unique())) for name in ("city", "driver")}
    return frame.cast(kinds)


def with_empty_text(X):
    """As Arrow reads a CSV file."""
    return pa.table(X.assign(city=X["city"].fillna("")))


CONTAINERS = {
    "pandas": lambda X: X,
    "objects": lambda X: X.astype(object),
    "nullable": lambda X: X.convert_dtypes(),
    "python strings": lambda X: X.astype({"city": "string[python]"}),
    "unused categories": lambda X: X.assign(driver=X["driver"].cat.add_categories("a")),
    "pandas on arrow": lambda X: pa.table(X).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "polars in chunks": lambda X: pl.concat(map(pl.from_pandas, (X[:9], X[9:])), rechunk=False),
    "enums": enums,
    "arrow": pa.table,
    "record batch": pa.RecordBatch.from_pandas,
    "own dictionaries": own_dictionaries,
    "views": lambda X: pa.table(pl.from_pandas(X)),
    "empty text": with_empty_text,
}
