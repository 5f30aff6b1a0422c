"""Ask an autoscaler for more nodes, with pending tasks that no present node may run.

Pending workers would take the CPUs that Ray Data needs. Ray's ``request_resources`` holds one
request for the whole cluster, so it would replace the request of another job.
"""

import time
import uuid
from collections.abc import Collection
from importlib import import_module
from math import inf
from typing import Any

import ray

from rowmark._runner.ray.placement import Placement
from rowmark._text import say

NODE_ID = "ray.io/node-id"
EVERY_S = 2.0
SETTLE_S = 15.0  # The autoscaler decides every 5 s, and its last answer stands until then.
FIRST_RETRY_S = 600.0
LESS = 0.001  # Of a CPU or a GPU.


class Demand:
    """Withdraws what the autoscaler refuses, or Ray would warn of a stuck job every 5 s."""

    def __init__(self, placement: Placement) -> None:
        def rowmark_more_workers() -> None:
            """Do nothing: a worker starts on the node that this task brings."""

        self._placement, self._task = placement, ray.remote(rowmark_more_workers)
        self._options = placement.options | {"runtime_env": None} | _unusual_amount(placement)
        self._mark = uuid.uuid4().hex  # Among the excluded nodes, it marks our requests.
        self._tasks: list[ray.ObjectRef[Any]] = []
        self._excluded = ""
        self._limit = inf  # Workers that the cluster can hold, by its latest refusal.
        self._due = self._limit_until = 0.0
        self._retry_s = FIRST_RETRY_S

    def update(self, wanted: int, present: int, nodes: Collection[str]) -> None:
        """Ask for nodes for ``wanted`` workers in all. The ``present`` ones have asked already."""
        can_use_a_new_node = self._placement.needs and NODE_ID not in self._placement.labels
        if (now := time.monotonic()) < self._due or not can_use_a_new_node:
            return
        self._due = now + EVERY_S
        if now >= self._limit_until:
            self._limit = inf
        if self._tasks and (refused := self._count_refused()):
            if self._limit == inf:
                self._limit_until, self._retry_s = now + self._retry_s, 4 * self._retry_s
            self._limit, self._due = present + max(0, len(self._tasks) - refused), now + SETTLE_S
            say(f"the cluster can't grow past {self._limit} workers, so the job asks for no more")
        if (excluded := f"!in({','.join([self._mark, *sorted(nodes)])})") != self._excluded:
            self.withdraw()
            self._excluded = excluded
        count = int(max(0, min(wanted, self._limit, self._placement.max_workers) - present))
        self.withdraw(keep=count)
        labels = {**self._placement.labels, NODE_ID: excluded}
        task = self._task.options(**self._options | {"label_selector": labels})
        self._tasks += [task.remote() for _ in range(count - len(self._tasks))]

    def withdraw(self, keep: int = 0) -> None:
        while len(self._tasks) > keep:
            ray.cancel(self._tasks.pop())

    def _count_refused(self) -> int:
        """No public call gives the autoscaler's answer. Without it, the request stays open."""
        try:
            messages = import_module("ray.core.generated.autoscaler_pb2")
            gcs = import_module("ray._private.worker").global_worker.gcs_client
            reply = messages.GetClusterStatusReply.FromString(gcs.get_cluster_status(timeout_s=1))
            return sum(map(self._is_ours, reply.autoscaling_state.infeasible_resource_requests))
        except Exception:
            return 0

    def _is_ours(self, request: Any) -> bool:
        constraints = (c for each in request.label_selectors for c in each.label_constraints)
        return any(self._mark in constraint.label_values for constraint in constraints)


def _unusual_amount(placement: Placement) -> dict[str, float]:
    """With ``RAY_enable_infeasible_task_early_exit``, Ray fails all tasks of a refused size."""
    cpus, gpus = (placement.needs.get(name, 0) for name in ("CPU", "GPU"))
    if cpus > LESS:
        return {"num_cpus": cpus - LESS}
    return {"num_gpus": gpus - LESS} if LESS < gpus <= 1 else {}  # Ray allows no 1.999 GPUs.
