"""Measure rowmark beside its peers: python main.py [CASE ...]. Updates the site's result file."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import scale
import trial
from processes import ROOT, kill_tree, ray_environment, wait_until

RESULTS = ROOT / "doc/reference/benchmark.json"
ROUNDS = int(os.environ.get("ROUNDS", 3))
ONLY = os.environ.get("ONLY", "")
CONTENDERS = {
    "plain Ray Data": {"engine": "plain"},
    "built-in, ID column": {"engine": "built-in", "ids": True},
    "built-in, generated IDs": {"engine": "built-in"},
    "Daft": {"engine": "daft"},
    "rowmark, positions": {"engine": "rowmark"},
    "rowmark, ID column": {"engine": "rowmark", "ids": True},
}
WITH_IDS = ["built-in, ID column", "Daft", "rowmark, ID column"]


def write_input(name, rows, count, strings=False):
    folder, size, random = Path(name).resolve(), rows // count, np.random.default_rng(0)
    paths = [str(folder / f"{index:05d}.parquet") for index in range(count)]
    if not folder.exists():
        folder.mkdir()
        for index, path in enumerate(paths):
            ids = numbers = np.arange(index * size, (index + 1) * size)
            if strings:
                ids = pa.array(np.frombuffer(random.bytes(16 * size).hex().encode(), "S32")).cast(
                    pa.string()
                )
            pq.write_table(pa.table({"id": ids, "n": numbers}), path)
    return paths


def interleave(trials):
    """Run each trial once in every round, and keep medians. A capped trial doesn't run again."""
    runs = {
        name: [] for name in trials if not ONLY or any(word in name for word in ONLY.split("|"))
    }
    for index in range(ROUNDS):
        for name, done in runs.items():
            if not any(run.get("capped") for run in done):
                done.append(trials[name](index))
                print(f"  {name}: {done[-1]}", flush=True)
    summary = {}
    for name, done in runs.items():
        done = [run for run in done if run.get("capped")] or done
        worst = {"missing", "duplicated", "torn", "capped"}
        summary[name] = {
            key: (max if key in worst else median)(r[key] for r in done) for key in done[0]
        }
        summary[name]["all_seconds"] = [round(run["seconds"], 2) for run in done]
    return summary


def timed(job, files, rows, finished=(), **options):
    """Make a trial. With ``finished``, it resumes from a run that got through those files."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    saved = folder.with_suffix(".saved")

    def run(index):
        if finished and not saved.exists():
            trial.run(job | {"files": finished}, folder, rows)
            folder.rename(saved)
        trial.restore(saved, folder)
        result = trial.run(job | {"files": files}, folder, rows, **options)
        trial.restore(None, folder)
        return result

    return run


def first_run():
    files = write_input("integers", 20_000_000, 20)
    jobs = dict(CONTENDERS)
    jobs["rowmark, Dataset source"] = {"engine": "rowmark", "ids": True, "dataset": True}
    trials = {name: timed(job, files, range(20_000_000)) for name, job in jobs.items()}
    return interleave(trials)


def model():
    sys.path.insert(0, str(ROOT / "doc/examples"))
    import paragraphs

    texts = [text for _, text in paragraphs.paragraphs()][:1024]
    pq.write_table(
        pa.table({"n": range(1024), "text": texts}), path := os.path.abspath("text.parquet")
    )
    job = {"fn": "model", "cpus": 3, "batch_size": 16}  # Plain Ray Data reads on the third CPU.
    jobs = {
        f"plain, {size}-row blocks": {"engine": "plain", "block_rows": size} for size in (128, 512)
    }
    jobs["rowmark, positions"] = {"engine": "rowmark"}
    return interleave(
        {name: timed(job | extra, [path], range(1024)) for name, extra in jobs.items()}
    )


def resume(files, rows, names, extra, **options):
    tail = range(rows - rows // 10, rows)
    trials = {
        "floor: plain, last 10%": timed({"engine": "plain"} | extra, files[18:], tail, **options)
    }
    for name in names:
        trials[name] = timed(CONTENDERS[name] | extra, files, range(rows), files[:18], **options)
    return trials, tail


def resume_integers():
    files = write_input("integers", 20_000_000, 20)
    trials, tail = resume(files, 20_000_000, list(CONTENDERS)[1:], {}, cap_s=40)
    trials["rowmark, last 10% alone"] = timed({"engine": "rowmark"}, files[18:], tail)
    return interleave(trials)


def resume_strings():
    files, extra = write_input("strings", 5_000_000, 20, strings=True), {"cpus": 4}
    trials, tail = resume(files, 5_000_000, WITH_IDS, extra, watch_memory=True)
    job = CONTENDERS["rowmark, ID column"] | extra
    trials["rowmark, last 10% alone"] = timed(job, files[18:], tail, watch_memory=True)
    return interleave(trials)


def after_a_kill():
    files, rows = write_input("slow", 4000, 4), range(4000)

    def killed(job):
        job = job | {"files": files, "fn": "slow", "batch_size": 50, "interval": 1}
        job["task_per_file"] = True  # Or the built-in would commit only at the very end.

        def run(index):
            folder = Path(tempfile.mkdtemp(dir=".")).resolve()
            (calls := folder / "calls").touch()
            process = trial.start(job, folder)
            wait_until(lambda: calls.stat().st_size >= (1700, 2700, 3400)[index % 3], "progress")
            kill_tree(process.pid)
            result = trial.run(job, folder, rows)
            return result | {"computed_twice": calls.stat().st_size - len(rows)}

        return run

    return interleave({name: killed(CONTENDERS[name]) for name in WITH_IDS})


def many_files():
    trials = {}
    for count in (300, 3000):
        folder = os.path.dirname(write_input(f"files-{count}", count * 1000, count)[0])
        trials[f"rowmark, {count:,} files"] = timed(
            {"engine": "rowmark"}, folder, range(count * 1000)
        )
    return interleave(trials)


def finished_job():
    files, folder = write_input("integers", 20_000_000, 20), Path("finished").resolve()
    trial.run({"engine": "rowmark", "files": files}, folder, range(20_000_000))
    script = f"""import sys, rowmark
def fn(batch): raise AssertionError
config = rowmark.CheckpointConfig(checkpoint_path="finished/checkpoint")
report = rowmark.run({files}, fn, "finished/out", config=config)
sys.exit("ray" in sys.modules or report.rows_skipped != 20_000_000)"""

    def run(index):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
        return {"seconds": time.perf_counter() - start}

    return interleave({"rowmark, positions": run})


def loading():
    return interleave(scale.loading_trials())


def committing():
    with scale.committing_trials() as trials:
        return interleave(trials)


def machine():
    cpu = next(
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    )
    script = "import daft, ray; print(f'Daft {daft.__version__} on Ray {ray.__version__}')"
    daft = subprocess.check_output(
        [ROOT / ".venv/daft/bin/python", "-c", script], text=True
    ).strip()
    return (
        f"{os.cpu_count()} cores of {cpu.split(': ')[1]}, "
        f"{psutil.virtual_memory().total >> 30} GiB, "
        f"Python {platform.python_version()}, Ray {version('ray')}, {daft}"
    )


CASES = [
    first_run,
    model,
    resume_integers,
    resume_strings,
    after_a_kill,
    many_files,
    finished_job,
    loading,
    committing,
]

if __name__ == "__main__":
    cases = {case.__name__: case for case in CASES}
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    with tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True) as scratch:
        os.environ.update(ray_environment(scratch))
        os.chdir(scratch)
        results["machine"] = machine()
        for name in sys.argv[1:] or cases:
            print(name, flush=True)
            results[name] = cases[name]()
            if ROUNDS >= 3 and not ONLY:  # A quick look leaves the published figures alone.
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
            ours = [run for who, run in results[name].items() if "rowmark" in who]
            assert not any(run.get("missing") or run.get("duplicated") for run in ours)
