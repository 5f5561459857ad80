import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

from benchmarks import tables
from fastgd import GDRegressor, scan

OPENERS = [str, pyarrow.dataset.dataset, pl.scan_parquet]


@pytest.fixture
def parquet(base, tmp_path):
    frame = pd.DataFrame(base[0], columns=["a", "^b.*$", "c"]).assign(
        y=base[1], w=np.arange(1000) % 3
    )
    frame.loc[5, "c"] = np.nan
    frame.to_parquet(tmp_path / "table.parquet", row_group_size=300)
    return tmp_path / "table.parquet", frame.dropna()


@pytest.mark.parametrize("opener", OPENERS)
def test_scan(parquet, opener):
    path, frame = parquet
    with pytest.raises(ValueError, match="Column 'c' is missing a value in row 5"):
        list(scan(opener(path), "y", missing="raise"))
    with pytest.raises(ValueError, match="column 'c', row 5 is NaN or missing"):
        GDRegressor().fit_stream(scan(opener(path), "y"))
    with pytest.raises(ValueError, match="no column 'z'"):
        scan(opener(path), "z")
    chunks = scan(opener(path), "y", sample_weight="w", missing="drop")
    model = GDRegressor().fit_stream(chunks)
    expected = GDRegressor().fit(frame.iloc[:, :3], frame["y"], frame["w"])
    assert (chunks.n_rows, chunks.n_dropped) == (999, 1)
    assert_allclose(model.coef_, expected.coef_)
    assert list(model.feature_names_in_) == ["a", "^b.*$", "c"]
    assert GDRegressor().fit_stream(scan(opener(path), "y", ["a"])).n_samples_seen_ == 1000


@pytest.mark.parametrize("opener", OPENERS)
def test_flights_in_file_order(data_folder, opener):
    chunks = scan(
        opener(data_folder / "flights.parquet"), "arr_delay", tables.FLIGHT_COLUMNS, missing="drop"
    )
    model = GDRegressor().fit_stream(chunks)
    assert chunks.n_dropped == 9430
    assert_allclose(model.coef_, GDRegressor().fit(*tables.load("flights")).coef_, rtol=1e-9)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.dataset", None)
    with pytest.raises(ImportError, match=r"pip install .*\[arrow\]"):
        scan("table.parquet", "y")


def write(folder, *files):
    folder.mkdir(parents=True, exist_ok=True)
    for k, columns in enumerate(files):
        pq.write_table(pa.table(columns), folder / f"{k}.parquet")
    return folder


def rows_of(chunks):
    """The features and the target side by side, in one pandas frame."""
    return pd.concat([X.to_pandas().assign(y=y.to_numpy()) for X, y in chunks], ignore_index=True)


@pytest.mark.parametrize("opener", OPENERS[:2])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1.0], pa.float32()), [1.7e9 + 1]),
        ([1], [0.5]),
        (pa.array([1], pa.int8()), [2**40]),
        ([2**24 + 1], pa.array([0.5], pa.float32())),
        ([-1], pa.array([2**63], pa.uint64())),
        ([True], [7]),
        (pc.cast(pa.array([1.25]), pa.decimal128(5, 2)), [0.001]),
    ],
    ids=lambda values: str(pa.array(values).type),
)
def test_types_that_differ_between_files_lose_nothing(tmp_path, opener, first, second):
    write(tmp_path, {"a": first, "y": [0.0]}, {"y": [1.0], "a": second})
    expected = [float(pa.array(values)[0].as_py()) for values in (first, second)]
    assert rows_of(scan(opener(tmp_path), "y"))["a"].tolist() == expected


def test_other_formats_are_widened_too(tmp_path):
    for k, values in enumerate([pa.array([1.0], pa.float32()), [1.7e9 + 1]]):
        pyarrow.feather.write_feather(pa.table({"a": values, "y": [0.0]}), tmp_path / f"{k}.arrow")
    dataset = pyarrow.dataset.dataset(tmp_path, format="arrow")
    assert rows_of(scan(dataset, "y"))["a"].tolist() == [1.0, 1.7e9 + 1]


def test_a_dataset_keeps_its_filter_and_its_own_schema(tmp_path):
    narrow = pa.array([1.0, 2.0], pa.float32())
    write(tmp_path, {"a": narrow, "b": [3, 4], "y": [0, 1]}, {"a": [0.1], "b": [5], "y": [1]})
    filtered = pyarrow.dataset.dataset(tmp_path).filter(pc.field("y") > 0)
    assert rows_of(scan(filtered, "y", ["b"]))["b"].tolist() == [4, 5]
    with pytest.raises(ValueError, match=r"'a' has the type double in .*1\.parquet"):
        scan(filtered, "y")
    chosen = pyarrow.dataset.dataset(tmp_path, pa.schema({"a": pa.float64(), "y": pa.int64()}))
    assert rows_of(scan(chosen, "y")).to_dict("list") == {"a": [1, 2, 0.1], "y": [0, 1, 1]}


@pytest.mark.parametrize("opener", OPENERS[:2])
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": [1], "b": [1], "added": [1]}, r"'added' is missing from .*0\.parquet"),
        ({"a": [1]}, r"'b' is missing from .*1\.parquet"),
        ({"a": [1], "b": ["x"]}, r"'b' has the type string in .*1\.parquet, but int64 in .*0\."),
    ],
)
def test_files_that_disagree_are_named(tmp_path, opener, second, message):
    write(tmp_path, {"a": [0], "b": [0], "y": [0]}, second | {"y": [2]})
    with pytest.raises(ValueError, match=message):
        scan(opener(tmp_path), "y", missing="drop")
    assert_allclose(GDRegressor().fit_stream(scan(opener(tmp_path), "y", ["a"])).coef_, 2)


def test_a_dataset_may_declare_an_added_column_or_lie_in_memory(tmp_path):
    write(tmp_path, {"a": [0], "y": [0]}, {"a": [1], "added": [2], "y": [3]})
    schema, parquet = pq.read_schema(tmp_path / "1.parquet"), pyarrow.dataset.ParquetFileFormat()
    buffered = [parquet.make_fragment(pa.py_buffer((tmp_path / "1.parquet").read_bytes()))]
    for dataset in (
        pyarrow.dataset.dataset(tmp_path, schema),
        pyarrow.dataset.FileSystemDataset(buffered, schema, parquet),
    ):
        assert rows_of(scan(dataset, "y", missing="drop")).values.tolist() == [[1, 2, 3]]


def test_empty_files_and_null_columns_have_no_say_in_the_types(tmp_path):
    nothing = {"a": pa.array([], pa.string())}
    write(tmp_path, nothing, {"a": [None], "y": [0]}, {"a": [0.5], "y": [1]})
    chunks = scan(tmp_path, "y", missing="drop")
    assert (rows_of(chunks)["a"].tolist(), chunks.n_dropped) == ([0.5], 1)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", {"a": [0, 1, 2], "year": [2023, 2024, 2024], "rate": [0.5, 0.5, 1]}),
        ("**", {"a": [0, 1, 2], "year": [2023, 2024, 2024], "rate": [0.5, 0.5, 1]}),
        ("year=*/rate=0.5/*", {"a": [0, 1], "year": [2023, 2024], "rate": [0.5, 0.5]}),
        ("year=2024", {"a": [1, 2], "rate": [0.5, 1]}),
        ("year=2024/*/*.parquet", {"a": [1, 2], "rate": [0.5, 1]}),
        ("year=2024/rate=1/0.parquet", {"a": [2]}),
        (["year=2024/rate=1/0.parquet", "year=2023/rate=0.5"], {"a": [2, 0]}),
    ],
)
@pytest.mark.parametrize("start", ["absolute", "", "./", "../split=train/"])
def test_partition_columns_come_from_below_the_path(tmp_path, monkeypatch, start, path, expected):
    root = tmp_path / "split=train"
    for k, name in enumerate(["year=2023/rate=0.5", "year=2024/rate=0.5", "year=2024/rate=1"]):
        (write(root / name, {"a": [k], "y": [0]}) / "_SUCCESS").touch()
    write(root / "_temporary/rate=0.5", {"a": [9], "y": [0]})
    monkeypatch.chdir(root)
    start = f"{root}/" if start == "absolute" else start
    source = [start + p for p in path] if isinstance(path, list) else start + path or "."
    assert rows_of(scan(source, "y")).drop(columns="y").to_dict("list") == expected


def test_a_partition_column_may_be_in_the_files_too(tmp_path):
    pl.DataFrame({"year": [1, 2], "y": [3, 5]}).write_parquet(tmp_path, partition_by="year")
    assert_allclose(GDRegressor().fit_stream(scan(tmp_path, "y")).coef_, 2)


def test_a_name_that_exists_is_no_glob(tmp_path):
    write(tmp_path / "run[1]", {"a": [1], "y": [0]})
    assert len(rows_of(scan(tmp_path / "run[1]", "y"))) == 1
    with pytest.raises(FileNotFoundError, match="No file matches"):
        scan(tmp_path / "*.parquet", "y")


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("index", [None, "id", ["id", "shop"]], ids=str)
def test_pandas_saved_index_is_no_default_feature(tmp_path, opener, index):
    frame = pd.DataFrame({"id": [7, 3, 4], "shop": 1, "a": [1, 2, 4], "y": 0}, index=[5, 1, 2])
    frame = frame.set_index(index)[["a", "y"]] if index else frame[["a", "y"]]
    frame.to_parquet(tmp_path / "saved.parquet")
    assert scan(opener(tmp_path / "saved.parquet"), "y").features == ["a"]


def test_csv_is_read_through_polars(tmp_path):
    pd.DataFrame({"a": [1, 2, 4], "y": [2, 4, 8]}).to_csv(tmp_path / "table.csv")
    for source in tmp_path / "table.csv", tmp_path:
        with pytest.raises(ValueError, match=r"table\.csv .* polars\.scan_csv"):
            scan(source, "y")
    assert_allclose(GDRegressor().fit_stream(scan(pl.scan_csv(tmp_path / "*.csv"), "y")).coef_, [2])


@pytest.mark.parametrize("opener", OPENERS[:2])
def test_a_large_row_group_is_not_held_whole(rng, tmp_path, opener):
    table = pa.table(dict(zip("aby", rng.random((3, 3_000_000)), strict=True)))
    pq.write_table(table, tmp_path / "0.parquet", len(table), use_dictionary=False)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in scan(opener(tmp_path), "y")]
    assert max(held) < table.nbytes / 4
