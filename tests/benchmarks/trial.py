"""One timed run of one contender, with a check of its output."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from processes import ROOT, kill_tree, wait_until


def start(job, folder):
    python = ROOT / ".venv/daft/bin/python" if job["engine"] == "daft" else sys.executable
    folder.mkdir(exist_ok=True)
    for name in ("started", "seconds"):
        (folder / name).unlink(missing_ok=True)
    settings = {
        "fn": "trivial",
        "ids": False,
        "cpus": 2,
        "batch_size": 1 << 17,
        "folder": str(folder),
    } | job
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            [python, Path(__file__).with_name("contender.py"), json.dumps(settings)],
            env=os.environ | {"PYTHONPATH": str(ROOT / "doc/examples"), "DAFT_PROGRESS_BAR": "0"},
            stdout=log,
            stderr=log,
        )
    wait_until(lambda: (folder / "started").exists() or process.poll() is not None, "Ray to start")
    return process


def run(job, folder, rows, cap_s=120):
    """Run to the end or to the cap. ``rows`` is the range of ``n`` that the output must hold."""
    os.sync()  # So that nobody pays for the last contender's writes.
    process = start(job, folder)
    deadline, done = time.monotonic() + cap_s, folder / "seconds"
    while not done.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)
    if not done.exists() and process.poll() is not None:
        raise RuntimeError(f"{job['engine']} failed:\n{(folder / 'log').read_text()[-3000:]}")
    seconds = done.exists() and wait_until(done.read_text, "the time")
    kill_tree(process.pid)
    process.wait()
    if not seconds:
        return {"seconds": cap_s, "capped": True}
    size = sum(path.stat().st_size for path in folder.glob("checkpoint/**/*") if path.is_file())
    result = json.loads(seconds)
    return result | {
        "million_rows_per_s": len(rows) / (result["seconds"] - result["start_s"]) / 1e6,
        "bytes_per_row": size / len(rows),
        **audit(folder, rows),
    }


def audit(folder, rows):
    parts, torn = [], 0
    for path in (folder / "out").glob("*.parquet"):
        try:
            parts.append(pq.ParquetFile(path).read(["n"])["n"].to_numpy() - rows.start)
        except pa.ArrowInvalid:
            torn += 1
    counts = np.bincount(np.concatenate(parts), minlength=len(rows))
    return {
        "missing": int((counts == 0).sum()),
        "duplicated": int((counts - 1).clip(0).sum()),
        "torn": torn,
    }


def restore(saved, folder):
    """Put a prepared checkpoint and output back. Links are safe, as nobody edits a file."""
    shutil.rmtree(folder, ignore_errors=True)
    if saved and saved.exists():
        shutil.copytree(saved, folder, copy_function=os.link)
