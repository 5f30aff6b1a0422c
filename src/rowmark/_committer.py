"""The committer: turns workers' receipts into log entries, then publishes their parts."""

from collections import deque
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rowmark._checkpoint import Checkpoint
from rowmark._ledger import Part, pack_schema
from rowmark._recovery import publish
from rowmark._rowsets import DIGEST, EMPTY, GrowingSet, Keys, RowSet, row_set


@dataclass(frozen=True)
class Receipt:
    """A worker's word that it staged a part, and which input rows the part covers."""

    name: str
    rows: RowSet
    rows_out: int = 0
    size: int = 0
    checksum: str = ""
    etag: str = ""
    failures: list[dict[str, Any]] = field(default_factory=list)


class Committer:
    """Commits for one run. The rows that reach it exclude those of earlier runs."""

    def __init__(self, checkpoint: Checkpoint, publisher: Executor) -> None:
        self.checkpoint, self._publisher = checkpoint, publisher
        self.id_kind = checkpoint.ledger.id_kind if checkpoint.ledger.parts else None
        self.schema = checkpoint.ledger.schema
        self.finished = GrowingSet()
        self.failed: dict[str, dict[str, Any]] = {}
        self.rows_written = 0
        self._publishing: deque[Future[None]] = deque()

    def pin(self, schema: pa.Schema | None) -> pa.Schema | None:
        """Return the output's schema. The first worker to offer one decides it."""
        if self.schema is None:
            self.schema = schema
        return self.schema

    def commit(self, receipts: list[Receipt]) -> list[RowSet]:
        """Commit a group of receipts in one entry.

        The answer to each is its overlap with committed rows. A receipt with any overlap commits
        nothing, and its worker computes the other rows again.
        """
        ledger, answers = self.checkpoint.ledger, []
        accepted: dict[str, Receipt] = {}
        for receipt in receipts:
            resent = receipt.name in ledger.parts or receipt.name in accepted
            answers.append(EMPTY if resent else self.finished.overlap(receipt.rows))
            if not resent and not answers[-1]:
                accepted[receipt.name] = receipt
                self.finished.add(receipt.rows)
        if accepted:
            self._log(list(accepted.values()))  # The commit point. Only now may parts show.
            for receipt in accepted.values():
                self.rows_written += receipt.rows_out
                if receipt.rows_out:
                    task = self._publisher.submit(publish, self.checkpoint, receipt.name)
                    self._publishing.append(task)
        return answers

    def check_publishing(self, *, wait: bool = False) -> None:
        while self._publishing and (wait or self._publishing[0].done()):
            self._publishing.popleft().result()

    def _log(self, receipts: list[Receipt]) -> None:
        ledger, fields = self.checkpoint.ledger, dict[str, Any]()
        filled = [receipt for receipt in receipts if receipt.rows]
        saved = self.checkpoint.save_rows([receipt.rows for receipt in filled])
        parts = [
            Part(r.name, r.size, r.checksum, r.etag, len(r.rows), r.rows_out, rows)
            for r, rows in zip(filled, saved, strict=True)
        ]
        if ledger.schema is None and self.schema is not None and any(p.rows_out for p in parts):
            fields["schema"] = pack_schema(self.schema)
        failed = {failure["key"]: failure for r in receipts for failure in r.failures}
        self.failed |= failed
        if failed:
            fields["failed"] = list(failed.values())
        known = ledger.failures if ledger.id_kind == self.id_kind else {}
        if recovered := self._finished_among([*known, *failed]):
            fields["recovered"] = recovered
            for key in recovered:
                self.failed.pop(key, None)
        self.checkpoint.append("commit", id_kind=self.id_kind, parts=parts, **fields)

    def _finished_among(self, failed: list[str]) -> list[str]:
        if not failed:
            return []
        keys = keys_from_hex(failed)
        finished = self.finished.overlap(row_set(keys)).contains(keys)
        return [failed[index] for index in np.flatnonzero(finished)]


def key_to_hex(key: Keys) -> str:
    return (key if key.dtype == DIGEST else key.astype(">u8")).tobytes().hex()


def keys_from_hex(texts: list[str]) -> Keys:
    data = bytes.fromhex("".join(texts))
    if len(data) == DIGEST.itemsize * len(texts):
        return np.frombuffer(data, DIGEST)
    return np.frombuffer(data, ">u8").astype(np.uint64)
