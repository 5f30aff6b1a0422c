"""Answer the workers' messages in the driver, and decide when the run must stop."""

from typing import Any, NamedTuple

import pyarrow as pa

from rowmark._books import Books, MultipliedRows
from rowmark._committer import Committer, Receipt
from rowmark._config import CheckpointConfig
from rowmark._errors import FailedRowsError, ModelError, RowmarkError
from rowmark._plan import rows_per_block
from rowmark._rowsets import RowSet
from rowmark._watch import Watch

HOPELESS = 100  # This many new failures, with no success, mean a broken model.
Message = tuple[str, tuple[Any, ...]]


class Orders(NamedTuple):
    """What a worker learns when it begins a block."""

    replay: bool
    suspects: RowSet
    schema: pa.Schema | None


class Stop:
    """The answer to a request that the run can no longer serve."""


class Coordinator:
    def __init__(self, committer: Committer, books: Books, config: CheckpointConfig) -> None:
        self.committer, self.books = committer, books
        self.watch = Watch(config.stall_timeout_s)
        self.error: BaseException | None = None
        self._limit = config.max_failed_rows
        self._failed_before = set(committer.checkpoint.ledger.failures)
        self._block_sizes: dict[bytes, int] = {}

    def stop(self, error: BaseException) -> None:
        """Wind the run down. Commits go on, so that workers can save what they hold."""
        self.error = self.error or error

    @property
    def rows_done(self) -> int:
        """Count the rows that this run has committed, and those that workers hold."""
        return len(self.committer.finished) + sum(t.held for t in self.watch.active.values())

    def handle(self, messages: list[Message]) -> list[Any]:
        """Answer everything that has arrived. Receipts share one log entry."""
        receipts: list[Receipt] = [args[0] for verb, args in messages if verb == "commit"]
        overlaps, answers = iter(self.committer.commit(receipts)), []
        for verb, args in messages:
            if verb == "commit":
                self.watch.committed(ticket=args[1])
            answers.append(next(overlaps) if verb == "commit" else self._guarded(verb, *args))
        self.committer.check_publishing()
        if receipts:
            self._guarded("check_failures")
        self._guarded("check_stall")
        return answers

    def _guarded(self, verb: str, *args: Any) -> Any:
        try:
            return getattr(self, f"_{verb}")(*args)
        except (RowmarkError, MultipliedRows) as error:
            self.stop(error)
            return Stop()

    def _admit(self, kind: str, rows: RowSet, workers: int, batch_size: int) -> Any:
        """Return the rows that need work, and the size of block to cut them into."""
        self.watch.moved()
        todo = self.books.admit(kind, rows)
        size = rows_per_block(self.books.admitted, workers, batch_size)
        return todo, self._block_sizes.setdefault(rows.least(), size)  # The same on a replay.

    def _begin(self, ticket: str, delivery: tuple[str, RowSet, str] | None) -> Orders | Stop:
        if self.error:
            self.watch.end(ticket)
            return Stop()
        try:
            task = self.watch.begin(ticket)
            if delivery:
                self.books.deliver(*delivery, replay=task.attempts > 1)
        except BaseException:
            self.watch.end(ticket)
            raise
        return Orders(task.attempts > 1, task.suspects, self.committer.schema)

    def _finished(self, rows: RowSet) -> RowSet:
        return self.committer.finished.overlap(rows)

    def _pin(self, schema: pa.Schema | None) -> pa.Schema | None:
        return self.committer.pin(schema)

    def _pulse(self, *report: Any) -> None:
        self.watch.pulse(*report)

    def _end(self, ticket: str) -> None:
        self.watch.end(ticket)

    def _fail(self, error: BaseException) -> None:
        self.stop(error)

    def _check_stall(self) -> None:
        self.watch.check()

    def _check_failures(self) -> None:
        failed = self.committer.failed
        if len(failed) > self._limit:
            raise FailedRowsError(
                f"fn raised on {len(failed)} {'row' if len(failed) == 1 else 'rows'}, and "
                f"max_failed_rows is {self._limit}. Fix fn or the row, or raise max_failed_rows, "
                f"then run again. {self._last_failure()}"
            )
        if not self.rows_done and len(failed.keys() - self._failed_before) >= HOPELESS:
            self.refuse_hopeless()

    def refuse_hopeless(self) -> None:
        raise ModelError(
            f"fn raised on all {len(self.committer.failed)} rows that it tried. Fix fn, then run "
            f"again. If the rows are at fault, each rerun gets {HOPELESS} further. "
            f"{self._last_failure()}"
        )

    def _last_failure(self) -> str:
        failure = next(reversed(self.committer.failed.values()))
        return f"On {failure['name']}:\n\n{failure['traceback']}"
