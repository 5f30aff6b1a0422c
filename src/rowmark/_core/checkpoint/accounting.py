"""Every row that a run reads ends up skipped, committed or failed, once."""

import numpy as np

from rowmark._core.checkpoint.commit import Committer
from rowmark._core.rows.keys import rows_from_hex
from rowmark._core.rows.sets import EMPTY, Digests, GrowingSet, RowSet, union
from rowmark._errors import JobChangedError


class Checklist:
    """A fixed set, with a tick on each row that has shown up. A digest's tick takes one byte."""

    def __init__(self, rows: RowSet) -> None:
        self.rows = rows
        self._ticks = np.zeros(len(rows) if isinstance(rows, Digests) else 0, bool)
        self._ticked_ranges = GrowingSet()

    def ticked(self, rows: RowSet) -> RowSet:
        """Return those of the rows that have a tick."""
        if rows and self.rows and isinstance(self.rows, Digests):
            at, found = self.rows.find(rows.keys())
            return Digests(rows.keys()[found & self._ticks.take(at, mode="clip")])
        return self._ticked_ranges.overlap(rows)

    def tick(self, rows: RowSet) -> tuple[RowSet, int]:
        """Return the rows that aren't on the list, and the number of new ticks."""
        if rows and self.rows and isinstance(self.rows, Digests):
            at, found = self.rows.find(rows.keys())
            fresh = int(np.count_nonzero(~self._ticks.take(at := at[found])))
            self._ticks[at] = True
            return Digests(rows.keys()[~found]), fresh
        known = rows & self.rows if self.rows else EMPTY
        unticked = known - self._ticked_ranges.overlap(known)
        self._ticked_ranges.add(unticked)
        return rows - known, len(unticked)


class RowAccounting:
    def __init__(self, committer: Committer, finished_before: RowSet) -> None:
        self.committer = committer
        self.finished_before = Checklist(finished_before)
        self.admitted = GrowingSet()  # Rows that the run has read, and that needed work then.
        self.skipped = 0
        self.has_repeats = False

    def admit(self, kind: str, rows: RowSet) -> RowSet:
        """Enter rows that the run has read, and return those that no earlier run finished."""
        self._check_kind(kind)
        self.committer.id_kind = kind
        todo, skipped = self.finished_before.tick(rows)
        fresh = todo - self.admitted.overlap(todo)
        self.has_repeats |= skipped + len(fresh) < len(rows)
        self.admitted.add(fresh)
        self.skipped += skipped
        return todo

    def close(self) -> None:
        """Forget the finished rows once the run has read every ID, to free their memory."""
        self.finished_before = Checklist(EMPTY)

    def already_read(self, kind: str, rows: RowSet) -> RowSet:
        self._check_kind(kind)
        return union([self.finished_before.ticked(rows), self.admitted.overlap(rows)])

    def not_admitted(self, kind: str, rows: RowSet) -> RowSet:
        return rows - self.admitted.overlap(rows) if kind == self.committer.id_kind else rows

    def settled(self) -> RowSet:
        """Return the rows that this run has committed, or logged as failed."""
        return union([self.committer.finished.whole(), rows_from_hex(self.committer.failed)])

    def balance(self) -> RowSet:
        """Return the rows that still need work. A run may finish only if there are none."""
        return self.admitted.whole() - self.settled()

    def _check_kind(self, kind: str) -> None:
        if self.committer.id_kind not in (None, kind):
            raise JobChangedError(
                f"The IDs changed from {self.committer.id_kind} to {kind}, so the checkpoint "
                "can't tell which rows it has finished. Cast them back, or choose a new output."
            )
