"""A cluster that starts empty, grows, drains and loses nodes."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import jobs
import ray
from processes import kill_node, wait_until
from ray.cluster_utils import Cluster

import rowmark

ROWS = 2000


def test_the_pool_follows_the_cluster_and_blames_no_row(tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("RAY_health_check_initial_delay_ms", "0")
    monkeypatch.setenv("RAY_health_check_period_ms", "500")
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    ray.init(address=cluster.address)
    observed = jobs.Observed(jobs.copy, "calls")

    def fn(batch):
        (tmp_path / ray.get_runtime_context().get_node_id()).touch()
        time.sleep(0 if (tmp_path / "hurry").exists() else 0.2)
        return observed(batch)

    def add_working_node():
        node = cluster.add_node(num_cpus=1)
        wait_until((tmp_path / node.node_id).exists, "a worker on the new node")
        return node

    settings = jobs.config(commit_interval_s=600)
    job = ThreadPoolExecutor().submit(
        rowmark.run, jobs.write_input(rows=ROWS), fn, "out", config=settings, batch_size=2
    )
    try:
        wait_until(lambda: "1 CPU; the cluster has none" in caplog.text, "the notice")
        first, second = add_working_node(), add_working_node()
        assert jobs.finished("out") == 0
        drain = f"ray drain-node --address {cluster.address} --node-id {first.node_id} --reason "
        drain += (
            "DRAIN_NODE_REASON_PREEMPTION --reason-message spot --deadline-remaining-seconds 99"
        )
        subprocess.run(drain.split(), check=True)
        saved = wait_until(lambda: jobs.visible("out"), "the draining worker to commit")

        for _ in range(5):  # One more than the deaths that condemn a row.
            kill_node(cluster, second)
            second = add_working_node()
        (tmp_path / "hurry").touch()
        assert job.result().rows_failed == 0
        assert jobs.visible("out") == jobs.expected(jobs.copy, ROWS)
        assert {jobs.calls("calls")[n] for n in saved} == {1}
    finally:
        ray.shutdown()
        cluster.shutdown()
