"""What the driver counts and keeps while workers run."""

import tracemalloc

import jobs
import plain
import pyarrow as pa
import pyarrow.parquet as pq

import rowmark
from rowmark._step import Step


def test_progress_counts_a_row_once_while_held_and_once_committed(no_ray, monkeypatch):
    counts = []

    def flush(step, flush=Step.flush):
        step.pulse()
        counts.append(step._link.coordinator.rows_done)
        flush(step)
        counts.append(step._link.coordinator.rows_done)

    monkeypatch.setattr(Step, "flush", flush)
    rowmark.run(jobs.write_input(files=1), jobs.copy, "out", batch_size=50)
    assert counts == [50, 50, 100, 100]


def test_a_resume_frees_the_finished_ids_before_workers_start(monkeypatch):
    rows, in_use = 100_000, []

    class Engine(plain.PlainEngine):
        def execute(self, *arguments):
            in_use.append(tracemalloc.get_traced_memory()[0])
            super().execute(*arguments)

    plain.install(monkeypatch, Engine)
    pq.write_table(pa.table({"id": list(map(str, range(rows)))}), "old.parquet")
    pq.write_table(pa.table({"id": ["new"]}), "new.parquet")
    settings = {"config": jobs.config(id_column="id"), "batch_size": rows}
    rowmark.run("old.parquet", None, "out", **settings)
    tracemalloc.start()
    try:
        report = rowmark.run(["new.parquet", "old.parquet"], None, "out", **settings)
    finally:
        tracemalloc.stop()
    assert (report.rows_skipped, report.rows_processed) == (rows, 1)
    assert in_use[-1] < 8 * rows  # Each copy of the IDs takes 16 bytes a row.
