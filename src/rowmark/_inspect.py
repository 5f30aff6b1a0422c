"""Read a job's state. Nothing here writes a file or imports Ray."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import pyarrow as pa

from rowmark._checkpoint import Checkpoint
from rowmark._damage import examine, examine_rows, unreadable_entries
from rowmark._errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Status:
    """A job as its log shows it, over all of its runs.

    Args:
        state: ``"finished"``, ``"stopped"`` after an error or a signal, or ``"unfinished"``. The
            log can't tell a slow job from a killed one, so ``"unfinished"`` covers both.
        rows_finished: Input rows with committed output.
        rows_failed: Input rows on which ``fn`` raised, and that no later run has finished.
        rows_remaining: Input rows left to try, or ``None`` if the source gives no total.
        rows_written: Output rows.
        rows_per_second: The rate of the latest run, from its start to its last commit.
        runs: The number of runs that started work.
        last_commit: The time of the last commit, by the clock of the driver that made it.
    """

    state: Literal["finished", "stopped", "unfinished"]
    rows_finished: int
    rows_failed: int
    rows_remaining: int | None
    rows_written: int
    rows_per_second: float | None
    runs: int
    last_commit: datetime | None


def require_log(checkpoint: Checkpoint) -> None:
    if not checkpoint.log.length:
        raise ConfigError(
            f"Found no checkpoint for {checkpoint.output.url!r}. "
            "Pass the output path that you gave to rowmark.run."
        )


def _open_sound(output: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Checkpoint:
    checkpoint = Checkpoint.of(output, options)
    require_log(checkpoint)
    checkpoint.refuse(unreadable_entries(checkpoint))
    return checkpoint


def status(
    output: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Status:
    """Report how far a job has come. This reads only the log, and is safe beside a live run.

    Args:
        output: The output path of the job.
        storage_options: As in :class:`CheckpointConfig`.
    """
    ledger = _open_sound(output, storage_options).ledger
    ending, last, total = (ledger.ending or {}).get("kind"), ledger.last_commit, ledger.rows_total
    tried = ledger.rows_finished + len(ledger.failures)
    elapsed = (last or 0) - ledger.started
    return Status(
        state="finished" if ending == "finish" else "stopped" if ending else "unfinished",
        rows_finished=ledger.rows_finished,
        rows_failed=len(ledger.failures),
        rows_remaining=None if total is None else max(0, total - tried),
        rows_written=sum(part.rows_out for part in ledger.parts.values()),
        rows_per_second=ledger.rows_this_run / elapsed if elapsed > 0 else None,
        runs=len(ledger.runs),
        last_commit=None if last is None else datetime.fromtimestamp(last, UTC),
    )


def verify(
    output: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> list[str]:
    """Check every log entry and every byte of the output against its checksum.

    Args:
        output: The output path of the job.
        storage_options: As in :class:`CheckpointConfig`.

    Returns:
        One line for each problem. A sound output gives an empty list.
    """
    checkpoint = Checkpoint.of(output, storage_options)
    found = examine(checkpoint, thorough=True)
    examine_rows(checkpoint, found)
    if not found.damage:
        require_log(checkpoint)
    return found.damage + found.foreign


def failed_rows(
    output: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> pa.Table:
    """List the rows on which ``fn`` raised, and that no later run has finished.

    Args:
        output: The output path of the job.
        storage_options: As in :class:`CheckpointConfig`.

    Returns:
        A table with the columns ``id``, ``file``, ``position``, ``error`` and ``traceback``.
        A job with ``id_column`` fills ``id``, as a struct if it has several ID columns. Any other
        job fills ``file`` and ``position``, which counts the file's rows from 0.
    """
    ledger = _open_sound(output, storage_options).ledger
    failures = sorted(
        ledger.failures.values(), key=lambda f: f.get("id") or [f["file"], f["position"]]
    )
    columns: dict[str, pa.Array] = {"id": pa.nulls(len(failures))}
    if failures and (names := ledger.job["id_column"]):
        ids = [
            _id_array([failure["id"][index] for failure in failures], kind)
            for index, kind in enumerate(str(ledger.id_kind).split("+"))
        ]
        columns["id"] = ids[0] if len(ids) == 1 else pa.StructArray.from_arrays(ids, names)
    for name in ("file", "position", "error", "traceback"):
        kind = pa.int64() if name == "position" else pa.string()
        columns[name] = pa.array([failure.get(name) for failure in failures], kind)
    return pa.table(columns)


def _id_array(values: list[Any], kind: str) -> pa.Array:
    if kind == "binary":
        return pa.array(map(bytes.fromhex, values))
    return pa.array(values, pa.uint64() if kind == "integer" and max(values) >= 2**63 else None)
