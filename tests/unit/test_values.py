"""A value comes out as it went in, or as fn returned it, or there is an error."""

import datetime as dt
import math
import tempfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rowmark

pytestmark = pytest.mark.usefixtures("no_ray")
FORMATS = ["numpy", "pandas", "pyarrow", "row"]
UTC = st.just(dt.UTC)
YEARS = dt.datetime(1700, 1, 1), dt.datetime(2200, 1, 1)
LEAVES = [
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    *(
        (pa.from_numpy_dtype(f"f{w // 8}"), st.floats(width=w, allow_nan=False) | st.just(math.nan))
        for w in (16, 32, 64)
    ),
    (pa.string(), st.text(max_size=3)),
    (pa.large_string(), st.text(max_size=3)),
    (pa.binary(), st.binary(max_size=3)),
    (pa.binary(2), st.binary(min_size=2, max_size=2)),
    (pa.decimal128(9, 2), st.decimals(-1000, 1000, places=2)),
    (pa.date32(), st.dates()),
    (pa.time64("us"), st.times()),
    (pa.time64("ns"), st.times()),
    (pa.timestamp("us"), st.datetimes()),
    (pa.timestamp("us", "Asia/Tokyo"), st.datetimes(*YEARS, timezones=UTC)),
    (pa.timestamp("ns", "UTC"), st.integers(-(2**62), 2**62)),
    (pa.duration("ns"), st.integers(-(2**62), 2**62)),
]


def nest(inner):
    def wrappers(pair):
        kind, values = pair[0], st.none() | pair[1]
        return st.sampled_from(
            [
                (pa.list_(kind), st.lists(values, max_size=2)),
                (pa.large_list(kind), st.lists(values, max_size=2)),
                (pa.list_(kind, 2), st.lists(values, min_size=2, max_size=2)),
                (pa.struct({"a": kind}), st.fixed_dictionaries({"a": values})),
                (pa.map_("string", kind), st.lists(st.tuples(st.just("k"), values), max_size=1)),
            ]
        )

    return inner.flatmap(wrappers)


@st.composite
def columns(draw):
    kind, values = draw(st.recursive(st.sampled_from(LEAVES), nest, max_leaves=2))
    return pa.array(draw(st.lists(st.none() | values, min_size=1, max_size=4)), kind)


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return "NaN" if value != value else (value, isinstance(value, bool))


def through(column, fn=lambda batch: batch, **options):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        pq.write_table(pa.table({"n": range(len(column)), "x": column}), f"{folder}/in.parquet")
        rowmark.run(f"{folder}/in.parquet", fn, f"{folder}/out", **options)
        return pq.read_table(f"{folder}/out").sort_by("n")


@pytest.mark.parametrize("batch_format", FORMATS)
@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(columns(), st.sampled_from(["x", "renamed"]), st.sampled_from([1, 2, 4]))
def test_any_column_survives_any_format(batch_format, column, name, batch_size):
    def copy(batch):
        return {"n": batch["n"], name: batch["x"]}

    if "map<" in str(column.type):
        name = "x"  # Python has a map as a list of pairs, and only its input column tells.
    found = through(column, copy, batch_format=batch_format, batch_size=batch_size)[name]
    assert comparable(found.to_pylist()) == comparable(column.to_pylist())


@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize("kind", [pa.binary(2), pa.dictionary("int32", "binary")], ids=str)
def test_lists_that_arrow_gives_numpy_no_form_for(batch_format, kind):
    column = pa.array([[b"ab"], []], pa.list_(kind))
    assert through(column, batch_format=batch_format)["x"].to_pylist() == [[b"ab"], []]


@pytest.mark.parametrize("batch_format", FORMATS)
def test_maps_in_a_list_of_fixed_size(batch_format):
    values = [None, [None, []], [[("k", "v")], []]]
    column = pa.array(values, pa.list_(pa.map_("string", "string"), 2))
    assert through(column, batch_format=batch_format, batch_size=1)["x"].to_pylist() == values


@pytest.mark.parametrize("batch_format", FORMATS)
def test_a_zone_survives_a_new_name(batch_format):
    column = pa.array([0, None], pa.timestamp("us", "Asia/Tokyo"))
    found = through(column, lambda b: {"n": b["n"], "y": b["x"]}, batch_format=batch_format)
    assert found["y"].type == column.type


@pytest.mark.parametrize("batch_format", FORMATS)
def test_nulls_in_and_among_tensors(batch_format):
    kind = pa.fixed_shape_tensor(pa.int64(), [1, 2])
    storage = pa.array([[2**62 + 1, None], [3, 4], None], kind.storage_type)
    found = through(pa.ExtensionArray.from_storage(kind, storage), batch_format=batch_format)
    assert found["x"].to_pylist() == [[[2**62 + 1, None]], [[3, 4]], None]


@pytest.mark.parametrize("batch_format", FORMATS)
@pytest.mark.parametrize(
    "column",
    [
        pa.array([1], pa.time64("ns")),
        pa.array([[1]], pa.list_(pa.time64("ns"))),
        pa.array([2**58], pa.timestamp("us")),
        pa.array([[2**58]], pa.list_(pa.timestamp("us"))),
    ],
    ids=lambda column: str(column.type),
)
def test_a_value_that_python_lacks_is_exact_or_explained(batch_format, column):
    try:
        assert through(column, batch_format=batch_format)["x"].combine_chunks().equals(column)
    except rowmark.InputError as error:
        assert batch_format != "pyarrow" and 'batch_format="pyarrow"' in str(error)


def test_sparks_end_of_time():
    rows = pa.table({"at": pa.array([dt.datetime(9999, 12, 31), None], pa.timestamp("us"))})
    pq.write_table(rows, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    rowmark.run("in.parquet", None, "out")
    assert pq.read_table("out").to_pylist() == rows.to_pylist()


def returning(*batches):
    def model(batch):
        return {"n": [batch["n"][0]] * 2, "y": batches[batch["n"][0]]}

    config = rowmark.CheckpointConfig(commit_interval_s=0)
    return through(pa.nulls(len(batches)), model, batch_size=1, config=config)["y"].to_pylist()


@pytest.mark.parametrize(
    "batches",
    [
        ([1, 2], [2**63, 3]),
        ([2**63, 3], [1, None]),
        ([[1], [2]], [[2**64 - 1], []]),
        ([-1, 2], np.array([3, 4], "u8")),
    ],
)
def test_signed_and_unsigned_batches_share_a_column(batches):
    assert returning(*batches) == [*batches[0], *batches[1]]


def test_what_fn_returns_stays_exact():
    stamp = pd.Timestamp("2026-01-02 03:04:05.000000006")
    assert returning([stamp, None]) == [stamp, None]
    assert returning(pd.array([2**53 + 1, None], "Int64")) == [2**53 + 1, None]
    assert returning(np.ones(2, "f2"), [70000.0, 2049.0]) == [1, 1, 70000, 2049]
    assert comparable(returning([math.nan, None])) == comparable([math.nan, None])
    assert returning([Decimal("1.5"), 2], [Decimal("100.25"), None])[:3] == [1.5, 2, 100.25]


@pytest.mark.parametrize(
    "batches",
    [
        [[0.5, True]],
        [[[0.5], [True]]],
        [[dt.date(2026, 1, 2), dt.datetime(2026, 1, 2, 3)]],
        [[dt.datetime(2026, 1, 2), dt.datetime(2026, 1, 2, tzinfo=dt.UTC)]],
        [[2**53 + 1, 0.5]],
        [[2**53 + 1, 1], [0.5, 0.5]],
        [["a", b"b"]],
        [[1, 1], ["007", "8"]],
        [[1, 1], [True, False]],
    ],
    ids=str,
)
def test_values_that_no_one_type_holds_are_an_error(batches):
    with pytest.raises(rowmark.SchemaError, match="'y'"):
        returning(*batches)
