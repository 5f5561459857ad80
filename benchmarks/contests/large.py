"""Streams and Dask. Files are made in a temporary folder, which is then removed."""

import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn import linear_model
from sklearn.preprocessing import StandardScaler

import fastgd
from benchmarks import peers
from benchmarks.contests import group
from benchmarks.contests.process import run_python
from benchmarks.race import OURS, Contest
from benchmarks.workloads import Workload

CHUNK = Workload("raw", 50_000, 100)  # 40 MB
MEASURE = """
import pathlib, sys, numpy, fastgd
files = sorted(pathlib.Path(sys.argv[1]).iterdir())[: int(sys.argv[2])]
fastgd.GDRegressor().fit_stream((a[:, 1:], a[:, 0]) for a in map(numpy.load, files))
status = pathlib.Path("/proc/self/status").read_text()
print(int(status.split("VmHWM:")[1].split()[0]) / 1000)
"""
SCAN_MEMORY = """
import pathlib, sys, fastgd, pyarrow.parquet
from benchmarks.contests.large import plain_batches
def megabytes(name):
    return int(pathlib.Path("/proc/self/status").read_text().split(name)[1].split()[0]) / 1000
folder, way = sys.argv[1:]
chunks = fastgd.scan(folder, "y") if way == "scan" else plain_batches(folder)
fastgd.GDRegressor().fit([[0.0], [1.0]], [0.0, 1.0])  # loads the libraries and the compiler
before = megabytes("VmRSS:")
fastgd.GDRegressor().fit_stream(chunks)
print(megabytes("VmHWM:") - before)
"""


def write_chunks(folder, count):
    """Save chunks with y in the first column, and return a function that reads them."""
    for k in range(count):
        if k < 25:  # generating is slower than everything that is measured
            X, y = CHUNK.make(k)
        np.save(f"{folder}/{k:04}.npy", np.c_[y, X])
    return lambda: ((a[:, 1:], a[:, 0]) for a in map(np.load, sorted(Path(folder).iterdir())))


@group("Peak memory of a stream with 100 columns")
def stream_memory(share):
    """It should be under 1 GB, and not grow. Measured on Linux only."""
    with tempfile.TemporaryDirectory() as folder:
        counts = [max(2, int(count * share)) for count in (25, 250)]
        write_chunks(folder, counts[1])
        run_python(MEASURE, folder, "2")  # compiling takes memory too
        for count in counts:
            peak = float(run_python(MEASURE, folder, str(count)))
            yield f"{count * 0.04:.0f} GB of rows: {peak:.0f} MB for the whole process."


@group("fit_stream, against a StandardScaler + SGDRegressor.partial_fit loop", least=3)
def stream(share):
    """One pass each, over files in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        chunks = write_chunks(folder, max(2, int(25 * share)))

        def loop():
            scaler, model = StandardScaler(), linear_model.SGDRegressor(random_state=0)
            for X, y in chunks():
                model.partial_fit(scaler.partial_fit(X).transform(X), y)
            coef = model.coef_ / scaler.scale_
            return peers.fitted(coef, model.intercept_ - scaler.mean_ @ coef)

        X, y = (np.concatenate(parts) for parts in zip(*chunks(), strict=True))
        calls, loss = (
            {OURS: partial(fastgd.GDRegressor().fit_stream, chunks), "scikit-learn": loop},
            peers.objective(X, y),
        )
        label = str(CHUNK._replace(rows=len(y)))
        yield Contest(
            label, calls, loss, lenient=("scikit-learn",), lowest=loss(peers.normal_equations(X, y))
        )


@group("A fit over Parquet, against PyArrow merely reading it", least=1 / 1.25)
def parquet(share):
    """Twenty features and the target."""
    import pyarrow as pa
    import pyarrow.dataset
    import pyarrow.parquet

    workload = Workload("raw", 4 * 10**6, 20).scaled(share)
    X, y = workload.make()
    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"y": y, **{f"x{j}": column for j, column in enumerate(X.T)}})
        pyarrow.parquet.write_table(table, f"{folder}/table.parquet", row_group_size=2**18)

        def read():
            for _ in pyarrow.dataset.dataset(folder).to_batches():
                pass

        calls = {
            OURS: lambda: fastgd.GDRegressor().fit_stream(fastgd.scan(folder, "y")),
            "PyArrow": read,
        }
        loss = peers.objective(X, y)
        yield Contest(str(workload), calls, loss, lowest=loss(peers.normal_equations(X, y)))


def write_parquet(folder, share):
    """Nine files of two million rows, which is 3 GB. Return a label for them."""
    import pyarrow as pa
    import pyarrow.parquet

    workload = Workload("raw", 2 * 10**6, 20).scaled(share)
    X, y = workload.make()
    table = pa.table({"y": y, **{f"x{j}": column for j, column in enumerate(X.T)}})
    for k in range(9):
        pyarrow.parquet.write_table(table, f"{folder}/{k}.parquet")
    return str(workload._replace(rows=9 * len(y)))


def plain_batches(folder):
    """The generator that a user would write."""
    import pyarrow.parquet

    for path in sorted(Path(folder).iterdir()):
        for batch in pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches():
            yield batch.drop_columns("y"), batch["y"]


@group("A fit over scan, against one over a plain generator of Parquet batches", least=1)
def scan(share):
    """The memory that each adds to the process is measured too, on Linux."""
    with tempfile.TemporaryDirectory() as folder:
        label, fit = write_parquet(folder, share), fastgd.GDRegressor().fit_stream
        calls = {
            OURS: lambda: fit(fastgd.scan(folder, "y")),
            "iter_batches": lambda: fit(plain_batches(folder)),
        }
        yield Contest(label, calls)
        ours, plain = (float(run_python(SCAN_MEMORY, folder, way)) for way in ("scan", "plain"))
        yield f"Memory added by the fit: {ours:.0f} MB with scan, {plain:.0f} MB without."


@contextlib.contextmanager
def local_cluster():
    """Two worker processes."""
    from distributed import Client

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    # Starting workers sets OMP_NUM_THREADS=1 in this process too, which later groups would obey.
    with mock.patch.dict(os.environ), Client(n_workers=2, **options) as client:
        yield client


@group("A pass over many Dask blocks, against Dask's own X.T @ X", least=1 / 1.2)
def dask_blocks(share):
    """Persisted blocks of 1,000 rows and 20 columns, so that scheduling is most of the cost."""
    import dask.array as da

    count = max(20, int(2000 * share))
    for place, scheduler in ("threads", contextlib.nullcontext), ("a local cluster", local_cluster):
        with scheduler():
            X = da.random.default_rng(0).normal(size=(1000 * count, 20), chunks=(1000, 20))
            noise = da.random.default_rng(1).normal(size=1000 * count, chunks=1000)
            X = X.persist()
            y = (X.sum(axis=1) + noise).persist()  # a perfect fit would take a second pass
            calls = {
                OURS: partial(fastgd.GDRegressor().fit, X, y),
                "X.T @ X": lambda X=X: (X.T @ X).compute(),
            }
            yield Contest(f"{count:,} blocks on {place}", calls)


@group("Dask, against dask-ml and dask.array.linalg.lstsq", least=5)
def dask(share):
    """Blocks persisted on a local cluster of two worker processes."""
    import dask.array as da

    workload = Workload("raw", 2 * 10**6, 50).scaled(share)
    X, y = workload.make()
    with local_cluster() as client:

        def spread(array):
            parts = np.array_split(array, 16)
            futures = zip(client.scatter(parts), parts, strict=True)
            return da.concatenate(
                [da.from_delayed(f, p.shape, p.dtype) for f, p in futures]
            ).persist()

        dX, dy, with_ones = spread(X), spread(y), spread(np.c_[np.ones(len(y)), X])

        def lstsq():
            theta = da.linalg.lstsq(with_ones, dy)[0].compute()
            return peers.fitted(theta[1:], theta[0])

        calls = {OURS: partial(fastgd.GDRegressor().fit, dX, dy), "dask lstsq": lstsq}
        if dask_ml := peers.optional("dask_ml.linear_model"):
            calls["dask-ml"] = partial(
                dask_ml.LinearRegression(C=1e12, solver="newton").fit, dX, dy
            )
        yield Contest(str(workload), calls, peers.objective(X, y))
