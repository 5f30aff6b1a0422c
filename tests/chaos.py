"""SIGKILL drivers, workers and whole nodes at random, and check the promises after each kill.

python chaos.py [KILLS_PER_STORE [SEED]]
"""

import os
import random
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import driver
import jobs
import psutil
from harness import BUCKET, S3Server, kill_tree, ray_environment, wait_until

import rowmark

ROWS = 3000
WANTED = jobs.expected(jobs.mixed, ROWS)


class Chaos:
    def __init__(self, seed):
        from ray.cluster_utils import Cluster

        self.random = random.Random(seed)
        self.cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        self.nodes = [self.cluster.add_node(num_cpus=1) for _ in range(2)]

    def kill_worker(self):
        """Kill a process that works for the job: a step, a reader or the mailbox."""
        busy = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(
                    word in process.cmdline()[0] for word in ("ray::Map", "ray::Read", "Mailbox")
                ):
                    busy.append(process)
        with suppress(psutil.Error, IndexError):
            self.random.choice(busy).kill()
            return True
        return False

    def kill_node(self):
        node = self.nodes.pop(self.random.randrange(len(self.nodes)))
        for processes in node.all_processes.values():
            for info in processes:
                kill_tree(info.process.pid)
        self.cluster.remove_node(node, allow_graceful=False)
        self.nodes.append(self.cluster.add_node(num_cpus=1, wait=False))

    def run_job(self, place, kind, kills, budget):
        """Harass one job until it finishes."""
        output, calls = f"{place}/out", tempfile.mkdtemp(dir=".")
        source = jobs.write_input(f"{place}/in", ROWS, files=6)
        job = {"kind": kind, "fn": "mixed", "source": source, "output": output, "calls": calls}

        def start():
            with open("driver.log", "w") as log:
                return driver.start(self.cluster.address, log, **job, interval=0.1, delay=0.02)

        def has_reached(goal):
            return process.poll() is not None or jobs.calls(calls).total() >= goal

        process = start()
        while True:
            goal = jobs.calls(calls).total() + self.random.randrange(1, 400)
            wait_until(partial(has_reached, goal), "progress")
            if process.poll() is not None:
                break
            if kills.total() >= budget:
                continue
            victim = self.random.choice(["driver", "worker", "node"])
            if victim == "driver":
                process.kill()
                process.wait()
            elif victim == "node":
                self.kill_node()
            elif not self.kill_worker():
                continue
            kills[victim] += 1
            assert not jobs.visible(output) - WANTED, "a row shows twice"
            if victim == "driver":
                process = start()
        assert process.returncode == 0, Path("driver.log").read_text()
        found = jobs.visible(output)
        lost, repeated = (WANTED - found).total(), (found - WANTED).total()
        print(
            f"  {kind}: {lost} lost, {repeated} duplicated, after {kills.total()} kills so far",
            flush=True,
        )
        assert (lost, repeated, rowmark.verify(output)) == (0, 0, [])


def main(budget=28, seed=0):
    server = S3Server(Path("s3").resolve())
    os.environ.update(server.environment, PYTHONPATH=os.path.dirname(driver.__file__))
    os.environ.update(RAY_health_check_initial_delay_ms="0", RAY_health_check_period_ms="1000")
    try:
        chaos = Chaos(seed)
        for store, root in {"disk": os.getcwd(), "S3": f"s3://{BUCKET}"}.items():
            kills = Counter()
            for number in count():
                if kills.total() >= budget:
                    break
                kind = ["parquet", "dataset", "pipeline", "parquet ids"][number % 4]
                chaos.run_job(f"{root}/{number}", kind, kills, budget)
            print(f"{store}: {dict(kills)}, 0 rows lost, 0 duplicated", flush=True)
    finally:
        for child in psutil.Process().children():
            kill_tree(child.pid)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True) as scratch:
        os.environ.update(ray_environment(scratch))
        os.chdir(scratch)
        main(*map(int, sys.argv[1:]))
