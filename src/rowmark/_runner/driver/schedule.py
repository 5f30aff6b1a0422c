"""Keep every worker busy: hand out pieces, and move rows from the busiest to those that run low."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil

from rowmark._core.rows.sets import union
from rowmark._runner.driver.policy import UNANSWERED, first_health
from rowmark._runner.driver.suspects import Suspects
from rowmark._runner.driver.worker_state import WorkerState
from rowmark._runner.messages import ModelSpec
from rowmark._runner.sources.base import Piece


class Schedule:
    def __init__(self, model: ModelSpec, suspects: Suspects) -> None:
        self._model, self._suspects = model, suspects
        self._queue = deque[Piece]()
        self.for_new_workers: list[tuple[list[Piece], int]] = []
        self.rows_queued = 0
        self.batch_size = model.batch_size

    def add(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._queue.append(piece)
            self.rows_queued += len(piece.todo)

    def put_back(self, pieces: Sequence[Piece], replacements: int = 0) -> None:
        """The rows of a broken worker stay together, with the count of such workers."""
        isolated = union(p.todo for p in pieces) if replacements else self._suspects.isolated
        if some := [piece.only(isolated) for piece in pieces if piece.todo & isolated]:
            self.for_new_workers.append((some, replacements))
        others = [replace(piece, todo=piece.todo - isolated) for piece in reversed(pieces)]
        self._queue.extendleft(piece for piece in others if piece.todo)
        self.rows_queued += sum(len(piece.todo) for piece in pieces)

    @property
    def has_rows_for_any_worker(self) -> bool:
        return bool(self._queue)

    def fit_batches(self, rows: int, workers: int) -> None:
        """Shrink the batches of a job so small that whole ones would leave a worker idle."""
        calls = max(1, workers) * self._model.max_concurrency
        self.batch_size = max(1, min(self._model.batch_size, ceil(rows / calls)))

    def workers_needed(self, workers: Sequence[WorkerState]) -> int:
        unstarted = self.rows_queued + sum(worker.rows_unstarted for worker in workers)
        busy = sum(worker.update.busy or worker.is_giving for worker in workers)
        return busy + ceil(unstarted / self.rows_at_once)

    def hand_out(self, workers: Sequence[WorkerState]) -> None:
        workers = [worker for worker in workers if worker.update.loaded and not worker.ending]
        needy = [worker for worker in workers if self._rows_wanted(worker)]
        needy.sort(key=lambda worker: (worker.rows_unstarted, worker.update.busy))
        for worker in needy:
            pieces, rows, wanted = list[Piece](), 0, self._rows_wanted(worker)
            if worker.is_idle and not worker.update.calls_ended and self.for_new_workers:
                pieces, worker.replacements = self.for_new_workers.pop()
                worker.health = first_health(worker.replacements)
            while self._queue and rows < wanted:
                pieces.append(self._queue.popleft())
                rows += len(pieces[-1].todo)
            if pieces:
                self.rows_queued -= sum(len(piece.todo) for piece in pieces)
                worker.assign(pieces)
        self._rebalance(workers, [w for w in needy if w.rows_unstarted < self.rows_at_once])

    def _rows_wanted(self, worker: WorkerState) -> int:
        """A worker whose exception awaits an answer needs a row that nothing suspects."""
        if worker.rows_sent:
            return 0
        lacks_others = worker.health in UNANSWERED and worker.update.is_out_of_rows
        if lacks_others and not worker.waiting - self._suspects.isolated:
            return max(1, worker.update.rows_wanted)
        return worker.update.rows_wanted

    def _rebalance(self, workers: Sequence[WorkerState], low: list[WorkerState]) -> None:
        """Ask one worker to give for each that is about to run out, the fullest first."""
        low = [worker for worker in low if not worker.rows_sent]
        if not (low := low[sum(worker.is_giving for worker in workers) :]):
            return
        full = [worker for worker in workers if worker.update.rows_spare and not worker.is_giving]
        full = [worker for worker in full if not worker.waiting & self._suspects.isolated]
        full.sort(key=lambda worker: worker.update.rows_spare, reverse=True)
        for taker, giver in zip(low, full, strict=False):
            if taker.is_idle or giver.update.rows_spare >= 3 * self.rows_at_once:
                giver.orders.give = giver.is_giving = True

    @property
    def rows_at_once(self) -> int:
        return self.batch_size * self._model.max_concurrency
