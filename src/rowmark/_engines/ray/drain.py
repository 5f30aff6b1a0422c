"""Learn which nodes are draining.

Ray has no public call that tells. But it refuses a task that insists on a draining node.
"""

import time
from concurrent.futures import Future

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

EVERY_S = 5.0  # The shortest notice that a large cloud gives is 30 s.


class DrainProbe:
    def __init__(self) -> None:
        self._task = ray.remote(num_cpus=0, max_retries=0)(lambda: None)
        self._probes: dict[str, Future[None]] = {}
        self._next_at = time.monotonic() + EVERY_S

    def poll(self, nodes: set[str]) -> set[str]:
        """Return the nodes that have refused a probe since the last call."""
        ended = {node: probe for node, probe in self._probes.items() if probe.done()}
        for node in ended:
            del self._probes[node]
        if time.monotonic() >= self._next_at:
            self._next_at = time.monotonic() + max(EVERY_S, len(nodes) / 100)
            for node in nodes - self._probes.keys():
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                self._probes[node] = self._task.options(scheduling_strategy=there).remote().future()
        refusal = ray.exceptions.TaskUnschedulableError
        return {node for node, probe in ended.items() if isinstance(probe.exception(), refusal)}
