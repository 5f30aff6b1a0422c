"""The books: every row that a run reads ends up skipped, committed or failed, once."""

from collections.abc import Callable

import pyarrow as pa

from rowmark._committer import Committer, keys_from_hex
from rowmark._errors import JobChangedError, PipelineError
from rowmark._rowsets import EMPTY, GrowingSet, Roll, RowSet, row_set

ONE_FOR_ONE = "A pipeline must give one row out for each row in. Filter and multiply rows in fn."


class MultipliedRows(Exception):
    """One ID reached ``fn`` in two blocks. Either the source or the pipeline repeats it."""


class Books:
    def __init__(self, committer: Committer, finished_before: RowSet) -> None:
        self._committer = committer
        self.finished_before = Roll(finished_before)
        self.skipped = 0
        # Ray may replay a read, so an ID that shows up again proves nothing until an audit.
        self.needs_audit = False
        self._todo = GrowingSet()
        self._delivered = GrowingSet()

    @property
    def admitted(self) -> int:
        return len(self._todo)

    def admit(self, kind: str, rows: RowSet) -> RowSet:
        """Enter rows that the run has read, and return those of them that need work.

        The answer ignores this run's commits. A replayed read must give the same blocks again.
        """
        if self._committer.id_kind not in (None, kind):
            raise JobChangedError(
                f"The IDs changed from {self._committer.id_kind} to {kind}, so the checkpoint "
                "can't tell which rows it has finished. Cast them back, or choose a new output."
            )
        self._committer.id_kind = kind
        todo, skipped = self.finished_before.tick(rows)
        fresh = todo - self._todo.overlap(todo)
        self.needs_audit |= skipped + len(fresh) < len(rows)
        self._todo.add(fresh)
        self.skipped += skipped
        return todo

    def close(self) -> None:
        """Forget the finished rows once the run has read every ID, to leave memory for workers."""
        self.finished_before = Roll(EMPTY)
        pa.default_memory_pool().release_unused()

    def deliver(self, kind: str, rows: RowSet, names: str, *, replay: bool) -> None:
        """Enter rows that came out of the pipeline."""
        if kind != self._committer.id_kind or len(self._todo.overlap(rows)) < len(rows):
            raise PipelineError(f"The pipeline changed an ID among {names}. Keep IDs as they are.")
        again = self._delivered.overlap(rows)
        if again and not replay:
            raise MultipliedRows(f"The pipeline multiplied a row among {names}. {ONE_FOR_ONE}")
        self._delivered.add(rows - again)

    def balance(self, name_one: Callable[[RowSet], str]) -> None:
        committer = self._committer
        if missing := self.admitted - len(committer.finished) - len(committer.failed):
            failed = row_set(keys_from_hex(list(committer.failed)))
            lost = self._todo.whole() - committer.finished.whole() - failed
            raise PipelineError(
                f"{missing} of the {self.admitted} rows that this run read never reached fn, "
                f"such as {name_one(lost)}. {ONE_FOR_ONE}"
            )
