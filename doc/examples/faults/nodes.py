import atexit
import time

import ray
from ray.cluster_utils import Cluster

# Two nodes on this machine.
head = {"num_cpus": 0, "include_dashboard": False}
cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)
atexit.register(cluster.shutdown)
node = cluster.add_node(num_cpus=1, resources={"fast_disk": 1})
ray.init(address=cluster.address)
atexit.register(ray.shutdown)


def lose(node):
    """SIGKILL a node, wait until Ray notices, and add another in its place."""
    cluster.remove_node(node, allow_graceful=False)
    while any(n["Alive"] and n["NodeID"] == node.node_id for n in ray.nodes()):
        time.sleep(0.1)
    cluster.add_node(num_cpus=1)
