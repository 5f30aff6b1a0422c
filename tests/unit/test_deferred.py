"""Results that convert together give the output that each would give on its own."""

from contextlib import suppress

import jobs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmark
from rowmark._core.rows import results
from rowmark._runner.worker import deferred, to_batch

pytestmark = pytest.mark.usefixtures("no_ray")


def text(values):
    return np.array(values, object)


RESULTS = {
    "numbers": lambda n: n * 0.5,
    "vectors": lambda n: np.outer(n, [1, 2]).astype("f4"),
    "text": lambda n: text([f"é{value}" for value in n]),
    "a wider type": lambda n: n.astype("i1" if n[0] < 50 else "f4"),
    "a narrower type": lambda n: n.astype("f8" if n[0] < 50 else "i2"),
    "another width": lambda n: np.ones((len(n), 2 + (n[0] >= 50))),
    "a null among text": lambda n: text([None if value == 63 else "a" for value in n]),
    "a number among text": lambda n: text([1 if value == 63 else "a" for value in n]),
    "a lone surrogate": lambda n: text(["\ud800" if value == 63 else "a" for value in n]),
    "a short column": lambda n: n[n != 63],
    "too large for the declared type": lambda n: np.where(n == 63, 1 << 40, n),
}


def outcome(output, make, schema):
    def fn(batch):
        return {"n": batch["n"], "y": make(batch["n"])}

    config = jobs.config(max_failed_rows=1)
    report = rowmark.run("in", fn, output, config=config, batch_size=5, schema=schema)
    return report, pq.read_table(output).sort_by("n")


@pytest.mark.parametrize("name", RESULTS)
def test_waiting_changes_no_value_no_type_and_no_failure(name, monkeypatch):
    jobs.write_input()
    schema = pa.schema({"y": pa.int32()}) if "declared" in name else None
    together = outcome("together", RESULTS[name], schema)
    monkeypatch.setattr(to_batch, "deferred", lambda result, is_row: None)
    assert together == outcome("one by one", RESULTS[name], schema)


def test_a_model_may_fill_the_same_array_again():
    buffer = np.zeros(5, int)

    def fn(batch):
        buffer[:] = batch["n"]
        return {"n": buffer}

    rowmark.run(jobs.write_input(), fn, "out", batch_size=5)
    assert jobs.visible("out") == jobs.expected(jobs.copy, 100)


def test_many_small_batches_take_few_conversions(monkeypatch):
    conversions, convert = [], deferred.to_table
    monkeypatch.setattr(deferred, "to_table", lambda *a: conversions.append(a) or convert(*a))
    rowmark.run(
        jobs.write_input(rows=1000), lambda b: b, "out", batch_size=5, columns=["n", "name"]
    )
    assert 0 < len(conversions) < 10


@pytest.mark.parametrize("error", [MemoryError, pa.ArrowMemoryError])
def test_a_conversion_that_runs_out_of_memory_loses_no_row(error, monkeypatch):
    errors, copied = [error()], results._copied

    def fail_once(values):
        if len(values) > 10 and errors:
            raise errors.pop()
        return copied(values)

    def fn(batch):  # A result of another form makes those before it convert.
        return {"n": batch["n"].tolist() if batch["n"][0] == 50 else batch["n"]}

    monkeypatch.setattr(results, "_copied", fail_once)
    with suppress(RuntimeError):
        rowmark.run(jobs.write_input(), fn, "out", batch_size=10)
    rowmark.run("in", fn, "out", batch_size=10)
    assert not errors
    assert jobs.visible("out") == jobs.expected(jobs.copy, 100)
