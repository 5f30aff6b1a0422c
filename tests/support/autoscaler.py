"""A head with Ray's real autoscaler, whose fake node provider starts nodes on this machine.

Ray's own AutoscalingCluster does the same, but it ends every Ray process on the machine.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import ray
from harness import ending_new_processes
from processes import free_port, wait_until
from ray.autoscaler._private.fake_multi_node.node_provider import (
    FAKE_HEAD_NODE_ID,
    FakeMultiNodeProvider,
)
from ray.autoscaler._private.monitor import BASE_READONLY_CONFIG
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

SETTINGS = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID,
}


def _config(address, head_cpus, node, max_nodes):
    provider = {
        "type": "external",  # Ray's wheel lacks the defaults of the type "fake_multinode".
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "disable_node_updaters": True,
        "launch_multiple": True,
        "gcs_address": address,
    }
    head = {"resources": {"CPU": head_cpus}, "node_config": {}, "max_workers": 0}
    resources = {"object_store_memory": 100 << 20, **node}
    return BASE_READONLY_CONFIG | {
        "max_workers": max_nodes,
        "upscaling_speed": 1000,
        "idle_timeout_minutes": 5,
        "provider": BASE_READONLY_CONFIG["provider"] | provider,
        "available_node_types": {
            "ray.head.default": head,
            "node": {"resources": resources, "node_config": {}, "max_workers": max_nodes},
        },
    }


@contextmanager
def started(head_cpus, node=None, max_nodes=0, version=2):
    """Connect to a new cluster, which may add ``max_nodes`` nodes with the resources ``node``.

    KubeRay and ``ray up`` choose version 2 of the autoscaler, and a bare ``ray start`` version 1.
    """
    port = free_port()
    address = f"{ray.util.get_node_ip_address()}:{port}"
    start = f"ray start --head --block --include-dashboard false --port {port}"
    start += f" --num-cpus {head_cpus}"
    if max_nodes:
        path = Path("autoscaler.json").resolve()
        path.write_text(json.dumps(_config(address, head_cpus, node, max_nodes)))
        start += f" --autoscaling-config {path}"
    subprocess.run(["ray", "get-auth-token", "--generate"], capture_output=True)
    with ending_new_processes(), open(output := Path("head.log"), "w") as file:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (SETTINGS if max_nodes else {})
        environment["RAY_enable_autoscaler_v2"] = str(int(version == 2))
        head = subprocess.Popen(start.split(), env=environment, stdout=file, stderr=file)
        wait_until(lambda: "--block" in output.read_text() or head.poll() is not None, "the head")
        assert head.poll() is None, output.read_text()
        ray.init(address)
        try:
            yield
        except BaseException:
            print(log()[-5000:])
            raise
        finally:
            ray.shutdown()


def log(name="monitor.log"):
    return Path(ray._private.worker._global_node.get_logs_dir_path(), name).read_text()


def events():
    """Return what version 2 has told the drivers, which print it."""
    return log("events/event_AUTOSCALER.log")


def wait_for_decisions(count):
    def version():
        reply = ray._private.worker.global_worker.gcs_client.get_cluster_status(timeout_s=10)
        state = GetClusterStatusReply.FromString(reply).autoscaling_state
        return state.last_seen_cluster_resource_state_version

    seen = {version()}
    wait_until(lambda: seen.add(version()) or len(seen) > count, "the autoscaler")
