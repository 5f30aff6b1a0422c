"""A driver to kill. ``python driver.py SETTINGS`` takes the arguments of ``run`` as JSON."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import jobs

import rowmark
from rowmark._storage import to_url

ROWS = 400
ID_COLUMNS = {
    "parquet": None,
    "jsonl": None,
    "parquet ids": "n",
    "dataset": "name",
    "from_items": ["group", "member"],
    "from_pandas": "raw",
    "pipeline": "n",
}


def prepare(folder="in"):
    lines = "".join(json.dumps({"n": n}) + "\n" for n in range(ROWS))
    Path("in.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return jobs.write_input(folder, ROWS)


def run(kind="parquet", fn="copy", source="in", output="out", calls="calls", interval=0, **faults):
    import ray.data

    source = {
        "jsonl": lambda: "in.jsonl.gz",
        "dataset": lambda: ray.data.read_parquet(to_url(source)),
        "from_items": lambda: ray.data.from_items(
            jobs.table(range(ROWS)).to_pylist(), override_num_blocks=4
        ),
        "from_pandas": lambda: ray.data.from_pandas(jobs.table(range(ROWS)).to_pandas()),
    }.get(kind, lambda: source)()
    return rowmark.run(
        source,
        jobs.Observed(getattr(jobs, fn), calls, **faults),
        output,
        config=jobs.config(id_column=ID_COLUMNS[kind], commit_interval_s=interval),
        pipeline=(lambda rows: rows.map(lambda row: row)) if kind == "pipeline" else None,
        batch_size=5,
    )


def start(address, stderr=None, **settings):
    command = [sys.executable, __file__, json.dumps(settings)]
    return subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": address}, stderr=stderr)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
