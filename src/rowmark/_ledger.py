"""What the log says: the state of a job, rebuilt by applying each entry in order."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from rowmark._log import Entry


def pack_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def unpack_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


class Part(NamedTuple):
    """One committed unit of work. It has a file unless ``rows_out`` is 0."""

    name: str
    size: int
    checksum: str
    etag: str
    rows_in: int
    rows_out: int
    rows: Any  # Its input rows: base64 text, or [file, offset, length, checksum].


@dataclass
class Ledger:
    epoch: int = -1  # The number of the latest start entry.
    runs: set[int] = field(default_factory=set)
    output: str | None = None
    job: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    id_kind: str | None = None
    schema: pa.Schema | None = None
    input_schema: pa.Schema | None = None
    inputs: dict[int, dict[str, Any]] = field(default_factory=dict)  # By file number.
    parts: dict[str, Part] = field(default_factory=dict)
    forgotten: set[str] = field(default_factory=set)
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)  # By key, in hex.
    unreadable: set[int] = field(default_factory=set)
    rows_finished: int = 0
    rows_total: int | None = None
    ending: Entry | None = None  # The finish or stop entry of the latest run.
    started: float = 0
    last_commit: float | None = None
    rows_this_run: int = 0

    @property
    def freed(self) -> bool:
        return bool(self.ending and self.ending.get("freed"))

    def apply(self, number: int, entry: Entry | None) -> None:
        if entry is None:
            self.unreadable.add(number)
            return
        if entry.get("schema"):
            self.schema = unpack_schema(entry["schema"])
        getattr(self, f"_on_{entry['kind']}")(entry)

    def _on_start(self, entry: Entry) -> None:
        if not self.parts and self.job != entry["job"]:
            self.failures = {}
        self.epoch, self.output, self.job = entry["number"], entry["output"], entry["job"]
        self.runs.add(self.epoch)
        self.started, self.rows_this_run = entry["time"], 0
        self.fault = self.ending = None
        if not self.parts:  # With nothing committed, nothing binds the new job.
            self.schema = self.input_schema = None
            self.inputs = {}

    def _on_plan(self, entry: Entry) -> None:
        self.rows_total = entry["total"]
        self.inputs |= {file["number"]: file for file in entry.get("inputs", ())}
        if entry.get("input_schema"):
            self.input_schema = unpack_schema(entry["input_schema"])

    def _on_commit(self, entry: Entry) -> None:
        if self.id_kind != entry["id_kind"]:
            self.failures = {}
        self.id_kind, self.last_commit = entry["id_kind"], entry["time"]
        for part in map(Part._make, entry["parts"]):
            self.parts[part.name] = part
            self.rows_finished += part.rows_in
            self.rows_this_run += part.rows_in
        self.failures |= {f["key"]: f | {"epoch": self.epoch} for f in entry.get("failed", ())}
        for key in entry.get("recovered", ()):
            self.failures.pop(key, None)

    def _on_stop(self, entry: Entry) -> None:
        self.ending, self.fault = entry, entry.get("fault")

    def _on_finish(self, entry: Entry) -> None:
        # The run tried every unfinished row, so an older failure has left the source.
        self.failures = {k: f for k, f in self.failures.items() if f["epoch"] == self.epoch}
        self.ending, self.rows_total = entry, self.rows_finished + len(self.failures)

    def _on_repair(self, entry: Entry) -> None:
        self.ending = None
        self.unreadable -= set(entry["lost"])
        self.forgotten.update(entry["forget"])
        for name in self.parts.keys() & entry["forget"]:
            self.rows_finished -= self.parts.pop(name).rows_in
