"""Watch the workers: who holds which rows, who keeps dying, and whether anything moves."""

import time
from dataclasses import dataclass

from rowmark._errors import StallError, WorkerCrashError
from rowmark._rowsets import EMPTY, RowSet

MAX_DEATHS = 4
PULSE_S = 0.5


@dataclass
class Task:
    """One block of work, through all the attempts that Ray makes at it."""

    attempts: int = 0
    deaths: int = 0  # In a row, on the same input rows.
    suspects: RowSet = EMPTY  # The rows in flight at the last death.
    in_flight: RowSet = EMPTY
    doing: str = "the start of a block"
    batches: int = 0
    held: int = 0


class Watch:
    def __init__(self, stall_timeout_s: float | None) -> None:
        self._timeout = stall_timeout_s
        self._tasks: dict[str, Task] = {}
        self.active: dict[str, Task] = {}
        self.moved()

    def moved(self) -> None:
        self._last_move = time.monotonic()

    def begin(self, ticket: str) -> Task:
        task = self._tasks.setdefault(ticket, Task())
        if ticket in self.active:  # The last attempt never ended, so its worker died.
            elsewhere = task.in_flight and task.suspects and not task.in_flight & task.suspects
            task.deaths = 1 if elsewhere else task.deaths + 1
            task.suspects = task.in_flight or task.suspects
            if task.deaths >= MAX_DEATHS:
                raise WorkerCrashError(
                    f"A worker died {task.deaths} times in a row, last on {task.doing}. Look for "
                    "a crash in native code or a lack of memory, then fix fn or make it drop "
                    "those rows, and run again."
                )
        task.attempts += 1
        task.in_flight, task.batches, task.held = EMPTY, 0, 0
        self.active[ticket] = task
        return task

    def pulse(self, ticket: str, batches: int, held: int, doing: str, rows: RowSet) -> None:
        if task := self.active.get(ticket):
            if batches > task.batches:
                self.moved()
            task.batches, task.held, task.doing = batches, held, doing
            task.in_flight = rows or task.in_flight

    def committed(self, ticket: str) -> None:
        if task := self.active.get(ticket):
            task.held = 0
        self.moved()

    def end(self, ticket: str) -> None:
        self.active.pop(ticket, None)
        self.moved()

    def check(self) -> None:
        # A worker reports a finished batch up to one pulse late.
        if self._timeout and time.monotonic() - self._last_move > self._timeout + PULSE_S:
            running = "".join(f"\n- {task.doing}" for task in list(self.active.values())[:10])
            idle = " nothing: no block has reached fn. Check the cluster's resources and pipeline."
            raise StallError(
                f"No batch finished for {self._timeout:g} s. Fix the hang or raise "
                f"stall_timeout_s, then run again. Workers were running{running or idle}"
            )
