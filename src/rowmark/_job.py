"""A job's identity, and the refusal to mix the output of two different jobs."""

import functools
import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from rowmark._config import CheckpointConfig, id_columns
from rowmark._errors import JobChangedError, PipelineError
from rowmark._ledger import Ledger


def digest(value: object) -> str:
    def stand_in(other: object) -> object:
        return os.fspath(other) if isinstance(other, os.PathLike) else type(other).__name__

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=stand_in).encode()).hexdigest()[
        :16
    ]


def describe_job(
    fn: Any, arguments: Mapping[str, Mapping[str, Any]], config: CheckpointConfig
) -> dict[str, Any]:
    """List what must stay the same between runs. Arguments may be secrets, so keep digests."""
    named = {f"{group}[{k!r}]": v for group, values in arguments.items() for k, v in values.items()}
    while isinstance(fn, functools.partial):
        named |= {f"partial[{k!r}]": v for k, v in [*enumerate(fn.args), *fn.keywords.items()]}
        fn = fn.func
    job = {
        "id_column": id_columns(config),
        "version": config.version,
        "fn": fn and getattr(fn, "__name__", type(fn).__name__),
    }
    for name, value in named.items():
        try:
            job[name] = digest(value)
        except (TypeError, ValueError):
            job[name] = "not JSON"
    return job


def check_job(
    ledger: Ledger, job: dict[str, Any], input_changes: list[str], accepted: str | None
) -> None:
    if not ledger.parts:
        return
    before, now = ledger.job["id_column"], job["id_column"]
    if len(before) != len(now):
        raise JobChangedError(
            f"id_column changed from {before or None} to {now or None}, so the checkpoint can't "
            "tell which rows it has finished. Change it back, or choose a new output."
        )
    changes = [
        f"{name} changed" + ("" if "[" in name else f" from {ledger.job[name]!r} to {job[name]!r}")
        for name in sorted(ledger.job.keys() | job.keys())
        if ledger.job.get(name) != job.get(name)
    ] + input_changes
    token = digest([ledger.job, job, input_changes, ledger.fault])[:12]
    if accepted == token:
        return
    remedy = f"To keep the finished rows and go on, pass CheckpointConfig(resume_from={token!r})."
    listed = "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if changes[5:] else "")
    if ledger.fault:
        also = f" Also, {listed}." if changes else ""
        raise PipelineError(
            f"In an earlier run: {ledger.fault} The output may hold only one of the copies.{also} "
            f"To start afresh, choose a new output. {remedy}"
        )
    if changes:
        raise JobChangedError(
            f"This job differs from the one that wrote the checkpoint: {listed}. "
            f"To start afresh, choose a new output. {remedy}"
        )
