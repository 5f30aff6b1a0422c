"""One timed run of one contender, with a check of its output."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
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
        "batch_size": None,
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


def memory(pid):
    """Return the MiB that the whole cluster uses, and the private MiB of its largest worker."""
    total = worker = 0
    with suppress(psutil.Error):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.Error):
                info = process.memory_full_info()
                total += info.pss
                worker = max(worker, info.uss if process.name().startswith("ray::") else 0)
    return total >> 20, worker >> 20


def run(job, folder, rows, watch_memory=False, cap_s=120):
    """Run to the end or to the cap. ``rows`` is the range of ``n`` that the output must hold."""
    os.sync()  # So that nobody pays for the last contender's writes.
    process, result, peaks = start(job, folder), {}, [(0, 0)]
    deadline, done = time.monotonic() + cap_s, folder / "seconds"
    while not done.exists() and process.poll() is None and time.monotonic() < deadline:
        if watch_memory:
            peaks.append(memory(process.pid))
        time.sleep(0.5 if watch_memory else 0.1)
    if watch_memory:
        result["peak_mib"], result["worker_mib"] = map(max, zip(*peaks, strict=True))
    if not done.exists() and process.poll() is not None:
        raise RuntimeError(f"{job['engine']} failed:\n{(folder / 'log').read_text()[-3000:]}")
    seconds = done.exists() and wait_until(done.read_text, "the time")
    kill_tree(process.pid)
    process.wait()
    if not seconds:
        return result | {"seconds": cap_s, "capped": True}
    size = sum(path.stat().st_size for path in folder.glob("checkpoint/**/*") if path.is_file())
    return result | {
        "seconds": float(seconds),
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
