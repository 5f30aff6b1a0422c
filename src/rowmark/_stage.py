"""Staging: write the rows that a worker holds as a part that no reader sees yet."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowmark._checkpoint import STAGED, epoch_of, unique_name
from rowmark._committer import Receipt, key_to_hex
from rowmark._errors import SchemaError, StorageError
from rowmark._keys import Block
from rowmark._log import checksum
from rowmark._rowsets import EMPTY, row_set
from rowmark._schema import conform, propose
from rowmark._storage import Store


class Held:
    """Finished batches that wait for the next commit."""

    def __init__(self) -> None:
        self.batches: list[Block] = []
        self.results: list[pa.Table] = []
        self.failures: list[tuple[Block, dict[str, Any]]] = []
        self.since: float | None = None
        self.rows = self.size = 0

    def __bool__(self) -> bool:
        return self.since is not None

    def add(self, batch: Block, results: list[pa.Table]) -> None:
        self.since = self.since or time.monotonic()
        self.batches.append(batch)
        self.results += filter(len, results)
        self.rows += len(batch)
        # The inputs count too: they stay in memory in case the commit finds an overlap.
        self.size += max(batch.rows.nbytes, sum(table.nbytes for table in results))

    def fail(self, row: Block, error: str, traceback: str) -> None:
        self.since = self.since or time.monotonic()
        place = row.locate(0)
        if "id" in place:
            place["id"] = [v.hex() if isinstance(v, bytes) else v for v in place["id"]]
        texts = {"name": row.name(0), "error": error[:1000], "traceback": traceback}
        texts = {k: v.encode(errors="backslashreplace").decode() for k, v in texts.items()}
        self.failures.append((row, {"key": key_to_hex(row.keys), **place, **texts}))

    def inputs(self) -> list[Block]:
        return self.batches + [row for row, _ in self.failures]


def stage(
    held: Held,
    output: Store,
    marker: str,
    pin: Callable[[Callable[[], pa.Schema]], pa.Schema],
    declared: pa.Schema | None,
) -> Receipt:
    name = unique_name("part", epoch_of(marker))
    rows = row_set(np.concatenate([b.keys for b in held.batches])) if held.batches else EMPTY
    failures = [failure for _, failure in held.failures]
    if not held.results:
        return Receipt(name, rows, failures=failures)
    schema = pin(lambda: propose(held.results, declared))
    table = pa.concat_tables(conform(result, schema) for result in held.results)
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(table, sink)
    except pa.ArrowException as error:
        raise SchemaError(f"Parquet can't store fn's result: {error}. Change the column.") from None
    data = memoryview(sink.getvalue()).cast("B")
    etag = output.write(STAGED.format(name), data)
    return Receipt(name, rows, len(table), len(data), checksum(data), etag, failures)


def check_shared(store: Store, name: str) -> None:
    if store.info(name) is None:
        raise StorageError(
            f"A worker node doesn't see the driver's files in {store.url!r}. Use S3, or a file "
            "system that every node mounts at the same path."
        )
