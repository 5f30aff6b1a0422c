"""Ask an autoscaler for more nodes, with pending tasks that no present node may run.

Pending workers would take the CPUs that Ray Data needs. Ray's ``request_resources`` holds one
request for the whole cluster, so it would replace the request of another job.
"""

import time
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


class Demand:
    """Withdraws what the autoscaler refuses, or Ray would warn of a stuck job every 5 s."""

    def __init__(self, placement: Placement) -> None:
        def rowmark_more_workers() -> None:
            """Do nothing: a worker starts on the node that this task brings."""

        self._placement, self._task = placement, ray.remote(rowmark_more_workers)
        self._tasks: list[ray.ObjectRef[Any]] = []
        self._excluded = ""
        self._limit = inf  # Workers that the cluster can hold, by its latest refusal.
        self._due = self._limit_until = 0.0
        self._retry_s = FIRST_RETRY_S

    def update(self, wanted: int, present: int, nodes: Collection[str]) -> None:
        """Ask for nodes for ``wanted`` workers in all. The ``present`` ones have asked already."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + EVERY_S
        if now >= self._limit_until:
            self._limit = inf
        if self._tasks and (refused := self._count_refused()):
            if self._limit == inf:
                self._limit_until, self._retry_s = now + self._retry_s, 4 * self._retry_s
            self._limit, self._due = present + max(0, len(self._tasks) - refused), now + SETTLE_S
            say(f"the cluster can't grow past {self._limit} workers, so the job asks for no more")
        if (excluded := f"!in({','.join(sorted(nodes))})") != self._excluded:
            self.withdraw()
            self._excluded = excluded
        count = int(max(0, min(wanted, self._limit, self._placement.max_workers) - present))
        self.withdraw(keep=count)
        options = self._placement.options | {"runtime_env": None}
        options["label_selector"] = {NODE_ID: excluded, **self._placement.labels}
        task = self._task.options(**options)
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
        keys = {c.label_key for s in request.label_selectors for c in s.label_constraints}
        return NODE_ID in keys and request.resources_bundle.keys() == self._placement.needs.keys()
