"""How busy the workers stay, with a model that sleeps: python busy.py CASE [ENGINE]."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from processes import wait_until
from proxy import proxy
from ray.cluster_utils import Cluster
from s3_server import BUCKET, S3Server

import rowmark
from rowmark._core.storage import open_store

ROWS, WORK_S = 12_800, 384
CASES = ["equal rows", "costly last 5%", "one slow worker", "one GPU, then eight"]


class Sleep:
    def __init__(self, folder, workers, has_slow_worker=False):
        self.folder, self.factor = Path(folder), 1
        (self.folder / f"{os.getpid()}.up").touch()
        wait_until(lambda: len(list(self.folder.glob("*.up"))) >= workers, "the other workers")
        if has_slow_worker and min(self.folder.glob("*.up")).stem == str(os.getpid()):
            self.factor = 10

    def __call__(self, batch):
        if not (self.folder / "first").exists():
            (self.folder / "first").touch()
        time.sleep(self.factor * batch["cost"].sum())
        return {"n": batch["n"]}


def schedule(case, engine):
    cost = np.where((np.arange(ROWS) >= 0.95 * ROWS) & (case == CASES[1]), 20.0, 1.0)
    table = pa.table({"n": range(ROWS), "cost": cost * WORK_S / cost.sum()})
    pq.write_table(table, source := os.path.abspath("in.parquet"))
    gpus = 1 if case == CASES[3] else 8
    cluster = Cluster(True, head_node_args={"num_cpus": 2, "num_gpus": gpus}, connect=True)
    arguments = {"folder": os.getcwd(), "workers": gpus, "has_slow_worker": case == CASES[2]}
    options = {"fn_constructor_kwargs": arguments, "batch_size": 8, "num_gpus": 1, "num_cpus": 0}

    def run():
        if engine == "rowmark":
            rowmark.run(source, Sleep, "out", **options)
        else:
            pool = ray.data.ActorPoolStrategy(min_size=gpus, max_size=8)
            rows = ray.data.read_parquet(source).repartition(target_num_rows_per_block=64)
            rows.map_batches(Sleep, compute=pool, **options).write_parquet(os.path.abspath("out"))
        return time.time()

    job = ThreadPoolExecutor().submit(run)
    wait_until(lambda: job.done() or Path("first").exists(), "the first call")
    first, alone = Path("first").stat().st_mtime, 0
    if gpus == 1:
        cluster.add_node(num_cpus=0, num_gpus=7)
        alone = time.time() - first
    perfect = alone + (WORK_S - alone) / (7.1 if case == CASES[2] else 8)
    seconds = job.result() - first
    assert sorted(pq.read_table("out")["n"].to_pylist()) == list(range(ROWS))
    ray.shutdown()
    cluster.shutdown()
    return perfect, seconds


def slow_storage():
    """One worker on 60 files, with 50 ms added to each S3 request."""
    server = S3Server(os.path.abspath("s3"))
    os.environ.update(server.environment)
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"n": range(80), "cost": [0.01] * 80}), sink)
    for index in range(60):
        open_store(f"s3://{BUCKET}/in").write(f"{index}.parquet", sink.getvalue().to_pybytes())
    ray.init("local", num_cpus=1, include_dashboard=False)
    with proxy(server.port, lambda request: time.sleep(0.05)) as url:
        config = rowmark.CheckpointConfig(storage_options={"endpoint": url}, commit_interval_s=2)
        options = {"fn_constructor_kwargs": {"folder": os.getcwd(), "workers": 1}, "batch_size": 8}
        rowmark.run(f"s3://{BUCKET}/in", Sleep, f"s3://{BUCKET}/out", config=config, **options)
    seconds = time.time() - Path("first").stat().st_mtime
    server.stop()
    return 48, seconds


def many_calls():
    """One worker with 256 calls of 100 ms in flight."""
    rows, first = 51_200, Path("first").resolve()
    Path("in.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(rows)))

    async def ask(row):
        if row["n"] == 0:
            first.touch()
        await asyncio.sleep(0.1)
        return {"n": row["n"], "answer": "yes"}

    ray.init("local", num_cpus=1, include_dashboard=False)
    rowmark.run("in.jsonl", ask, "out", batch_format="row", max_concurrency=256)
    return rows / 256 * 0.1, time.time() - first.stat().st_mtime


class TimeGaps:
    """Takes 10 ms for a call, and saves the seconds inside its calls and between them."""

    def __init__(self, make, result):
        self.make, self.result, self.times = make, result, []

    def __call__(self, batch):
        self.times.append(time.perf_counter())
        time.sleep(0.01)
        result = self.make(batch)
        self.times.append(time.perf_counter())
        return result

    def __del__(self):
        spans = np.diff(self.times[2:-1])  # The first call is a warm-up.
        Path(self.result).write_text(json.dumps([spans[::2].sum(), spans[1::2].sum()]))


def between_calls(columns, make):
    numbers = np.arange(256 * 600)
    table = pa.table({"n": numbers, "text": [f"review {n}, which is fine" for n in numbers]})
    pq.write_table(table.select(columns), "in.parquet")
    ray.init("local", num_cpus=1, include_dashboard=False)
    arguments = {"make": make, "result": os.path.abspath("gaps")}
    rowmark.run("in.parquet", TimeGaps, "out", fn_constructor_kwargs=arguments)
    return json.loads(Path("gaps").read_text())


def _embed(batch):
    return {"n": batch["n"], "embedding": np.ones((len(batch["n"]), 384), "f4")}


def _in_a_new_process(*arguments):
    *arguments, _round = arguments
    folder = Path(tempfile.mkdtemp(dir="."))
    result = subprocess.run([sys.executable, __file__, *arguments], cwd=folder, capture_output=True)
    assert not result.returncode, result.stderr.decode()[-3000:]
    perfect, seconds = json.loads((folder / "result").read_text())
    return {"seconds": seconds, "percent": 100 * perfect / seconds}


def between_calls_trials():
    def run(name, index):
        result = _in_a_new_process(name, index)
        return {"seconds": result["seconds"], "percent": 1e4 / result["percent"]}

    return {name: partial(run, name) for name in BETWEEN}


def scheduling_trials():
    engines = ["rowmark", "plain Ray Data"]
    return {f"{c}: {e}": partial(_in_a_new_process, c, e) for c in CASES for e in engines}


def overlap_trials():
    return {name: partial(_in_a_new_process, name) for name in OVERLAP}


OVERLAP = {"rowmark, slow storage": slow_storage, "rowmark, async calls": many_calls}
BETWEEN = {
    "numbers": partial(between_calls, ["n"], lambda batch: {**batch, "double": batch["n"] * 2}),
    "text to embeddings": partial(between_calls, ["n", "text"], _embed),
}

if __name__ == "__main__":
    result = (OVERLAP | BETWEEN).get(sys.argv[1], partial(schedule, *sys.argv[1:]))()
    Path("result").write_text(json.dumps(result))
