"""One run from start to finish: check, fence, recover, plan, execute, balance."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from rowmark._books import Books, MultipliedRows
from rowmark._checkpoint import STAGED, Checkpoint, unique_name
from rowmark._committer import Committer
from rowmark._config import Report, id_columns
from rowmark._coordinator import Coordinator
from rowmark._damage import Findings, examine, examine_rows, unreadable_entries
from rowmark._errors import JobChangedError, PipelineError, StorageError, SupersededError
from rowmark._files import InputFile
from rowmark._inputs import Inputs
from rowmark._job import check_job
from rowmark._keys import Block, refuse_duplicates
from rowmark._plan import Split, cut, rows_per_block
from rowmark._progress import say
from rowmark._recovery import recover
from rowmark._rowsets import RowSet, union
from rowmark._schema import check_declared
from rowmark._step import Work
from rowmark._storage import A, B, in_threads
from rowmark._survey import Survey

DRIVER_SURVEY_BYTES = 256 << 20
PUBLISHERS = 64


class Engine(Protocol):
    """What runs the work. Ray does in production, and plain loops do in the crash tests."""

    def workers(self) -> int: ...

    def map(self, call: Callable[[A], B], items: list[A]) -> Iterable[B]: ...

    def execute(self, coordinator: Coordinator, work: Work, splits: list[Split] | None) -> None:
        """Process the splits, or the caller's Dataset if there are none."""

    def blocks(self) -> Iterator[Block]:
        """Read the IDs of the caller's Dataset."""


class Driver:
    def __init__(
        self,
        checkpoint: Checkpoint,
        job: dict[str, Any],
        work: Work,
        files: list[InputFile] | None,
        engine: Callable[[], Engine],
    ) -> None:
        self._checkpoint, self._job, self._work, self._engine = checkpoint, job, work, engine
        self._ledger, self._config = checkpoint.ledger, work.config
        self._inputs = None if files is None else Inputs(files, id_columns(work.config))
        self._fingerprint = self._inputs and self._inputs.fingerprint

    def run(self) -> Report:
        checkpoint = self._checkpoint
        examine(checkpoint).refuse(checkpoint)
        while True:  # Refusals come before the fence, so a mistake can't stop a healthy run.
            self._check()
            if report := self._nothing_to_do():
                return report
            checkpoint.bind()
            with suppress(SupersededError):
                start = checkpoint.append("start", job=self._job, output=checkpoint.output.url)
                break
            checkpoint.refresh()
        checkpoint.log.check_fence(start)
        try:
            with ThreadPoolExecutor(PUBLISHERS) as publisher:
                return self._work_through(Committer(checkpoint, publisher))
        except SupersededError:
            raise
        except BaseException as error:
            self._log_stop(error)
            raise

    def _check(self) -> None:
        self._checkpoint.check_owner()
        self._checkpoint.refuse(unreadable_entries(self._checkpoint))
        changes = self._inputs.changes(self._ledger) if self._inputs else []
        check_job(self._ledger, self._job, changes, self._config.resume_from)
        check_declared(self._work.schema, self._ledger.schema if self._ledger.parts else None)

    def _nothing_to_do(self) -> Report | None:
        ledger, ending = self._ledger, self._ledger.ending or {}
        same_files = ending.get("inputs") == self._fingerprint
        if ledger.freed:
            if not same_files or ledger.job != self._job:
                raise JobChangedError(
                    "The job or its input changed after delete_checkpoint_on_success freed the "
                    "row IDs, so nothing can tell which rows are new. Choose a new output."
                )
            recover(self._checkpoint, ledger.epoch + 1)
            say(
                "the job has finished and freed its row IDs, so this run does nothing",
                logging.WARNING,
            )
        elif (
            self._inputs
            and same_files
            and (ledger.job, ledger.failures) == (self._job, {})
            and not self._config.delete_checkpoint_on_success
        ):
            self._finished_rows()
            say(f"all {ending['rows']:,} rows have finished, so this run does nothing")
        else:
            return None
        return Report(rows_skipped=ending["rows"])

    def _finished_rows(self) -> list[RowSet]:
        found = Findings()
        sets = examine_rows(self._checkpoint, found)
        found.refuse(self._checkpoint)
        return sets

    def _work_through(self, committer: Committer) -> Report:
        checkpoint, ledger = self._checkpoint, self._ledger
        recover(checkpoint, ledger.epoch)
        books = Books(committer, union(self._finished_rows()))
        coordinator = Coordinator(committer, books, self._config)
        try:
            self._execute(coordinator)
        except MultipliedRows:
            refuse_duplicates(self._blocks())
            raise
        committer.check_publishing(wait=True)
        if books.needs_audit:
            refuse_duplicates(self._blocks())
        books.balance(self._name_one)
        if committer.failed and not ledger.parts:
            coordinator.refuse_hopeless()
        examine(checkpoint, follow=False).refuse(checkpoint)

        processed, failed = len(committer.finished), len(committer.failed)
        free = self._config.delete_checkpoint_on_success and not failed
        rows = books.skipped + processed
        checkpoint.append("finish", inputs=self._fingerprint, rows=rows, freed=free)
        recover(checkpoint, ledger.epoch + 1)
        say(
            f"finished: {processed:,} rows processed, {books.skipped:,} skipped, {failed:,} failed",
            logging.WARNING if failed else logging.INFO,
        )
        return Report(
            rows_processed=processed,
            rows_skipped=books.skipped,
            rows_failed=failed,
            rows_written=committer.rows_written,
        )

    def _execute(self, coordinator: Coordinator) -> None:
        checkpoint, books, splits = self._checkpoint, coordinator.books, None
        if inputs := self._inputs:
            pieces = inputs.plan(checkpoint, books, self._survey)
            if books.skipped:
                say(f"resuming: skipping {books.skipped:,} finished rows, {books.admitted:,} to go")
            if not pieces:
                return
            books.close()
            size = rows_per_block(books.admitted, self._engine().workers(), self._work.batch_size)
            splits = [Split(g, inputs.schema, id_columns(self._config)) for g in cut(pieces, size)]
        else:
            checkpoint.append("plan", total=None)
            if books.finished_before:
                say(f"resuming: skipping {len(books.finished_before):,} finished rows")
        marker = unique_name("run", self._ledger.epoch)
        checkpoint.output.write(STAGED.format(marker), b"")
        self._engine().execute(coordinator, replace(self._work, marker=marker), splits)

    def _survey(
        self, call: Callable[[InputFile], Survey], files: list[InputFile]
    ) -> Iterable[Survey]:
        """Survey in the driver while that is quick, and on the cluster beyond that."""
        share = 1 / 32 if self._config.id_column else 0  # Of Parquet, only the IDs need reading.
        heavy = sum(file.info.size * (share if file.is_parquet else 1) for file in files)
        if len(files) > 1 and heavy > DRIVER_SURVEY_BYTES:
            return self._engine().map(call, files)
        return in_threads(call, files, 4 if heavy else 32)

    def _blocks(self) -> Iterator[Block]:
        return self._inputs.blocks() if self._inputs else self._engine().blocks()

    def _name_one(self, rows: RowSet) -> str:
        blocks = (block.where(rows.contains(block.keys)) for block in self._blocks())
        return next((block.name(0) for block in blocks if block), "a row that has left the source")

    def _log_stop(self, error: BaseException) -> None:
        """Note why the run ended. This raises ``SupersededError`` if a rival caused the trouble."""
        fault = str(error) if isinstance(error, MultipliedRows) else None
        if not self._checkpoint.log.in_doubt and not self._ledger.ending:
            with suppress(StorageError):
                self._checkpoint.append("stop", reason=type(error).__name__, fault=fault)
        if fault:
            raise PipelineError(fault) from None
