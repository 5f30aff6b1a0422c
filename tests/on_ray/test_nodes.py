"""A cluster of several nodes, one of which has a disk of its own."""

import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import ray
from processes import kill_tree, wait_until
from ray.cluster_utils import Cluster

import rowmark


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A folder that the worker node sees as empty."""
    folder = tmp_path_factory.mktemp("private")
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False}
    )
    join = f"mount -t tmpfs own {folder} && exec env RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 "
    join += (
        f"ray start --node-ip-address=127.0.0.1 --block --num-cpus=1 --address={cluster.address}"
    )
    node = subprocess.Popen(["unshare", "-rm", "sh", "-c", join], stdout=sys.stderr)
    ray.init(address=cluster.address)
    wait_until(lambda: ray.cluster_resources().get("CPU"), "the node to join")
    yield folder
    ray.shutdown()
    kill_tree(node.pid)
    cluster.shutdown()


@pytest.mark.parametrize("unshared", ["source", "output", "checkpoint"])
def test_a_path_that_a_node_does_not_share_is_caught_at_the_start(private, unshared):
    paths = {name: Path(name) for name in ("source", "output", "checkpoint")}
    paths[unshared] = private / unshared
    settings = jobs.config(checkpoint_path=paths["checkpoint"])
    with pytest.raises(
        rowmark.StorageError, match=f"doesn't see the driver's files in .*{unshared}"
    ):
        rowmark.run(
            jobs.write_input(paths["source"]), jobs.Unloadable, paths["output"], config=settings
        )


def test_shared_paths_pass(private):
    rowmark.run(jobs.write_input(), jobs.copy, "out")
    assert jobs.visible("out") == jobs.expected(jobs.copy, 100)
