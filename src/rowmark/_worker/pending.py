"""The part that a worker is filling."""

import numpy as np
import pyarrow as pa

from rowmark._checkpoint.entries import Failure
from rowmark._checkpoint.stage import Receipt, stage
from rowmark._errors import SchemaError
from rowmark._messages import Staged
from rowmark._rows.content import sums_by_file
from rowmark._rows.keyed import KeyedRows
from rowmark._rows.sets import EMPTY, Keys, ranges_of, row_set, union
from rowmark._rows.types import Misfit, conform, output_schema
from rowmark._storage import Store

TABLE_BYTES = 1000  # What Arrow spends on each column of a table, however short.


class PendingPart:
    def __init__(self, schema: pa.Schema | None, declared: pa.Schema | None) -> None:
        self.schema, self._declared = schema, declared
        self.since: float | None = None
        self.rows = self.size = 0
        self.failures: list[Failure] = []
        self._failed_positions: list[int] = []
        self._results: list[pa.Table] = []
        self._fitting: pa.Schema | None = None  # The latest result's, which is often the next's.
        self._keys: list[Keys] = []
        self._positions: list[Keys] = []
        self._hashes: list[Keys] = []

    def add(self, rows: KeyedRows, results: list[pa.Table], now: float) -> None:
        results = [table for table in results if len(table)]
        for table in results:
            if self._fitting is None or table.schema != self._fitting:
                self.schema = output_schema(self.schema, table.schema, self._declared)
                self._fitting = table.schema
        self.since = now if self.since is None else self.since
        self._results += results
        self._keys.append(rows.keys)
        self._positions.append(rows.positions)
        if rows.hashes is not None:
            self._hashes.append(rows.hashes)
        self.rows += len(rows)
        self.size += sum(t.get_total_buffer_size() + TABLE_BYTES * t.num_columns for t in results)
        self.size += 16 * len(rows)

    def fail(self, position: int, failure: Failure, now: float) -> None:
        self.since = now if self.since is None else self.since
        self.failures.append(failure)
        self._failed_positions.append(position)

    def table(self) -> pa.Table | None:
        if not self._results:
            return None
        try:
            return pa.concat_tables(conform(table, self.schema) for table in self._results)
        except Misfit as error:
            raise SchemaError(
                f"fn's result doesn't fit the output: {error}. Return one kind of value in that "
                "column, then run again."
            ) from None

    def stage(self, output: Store, epoch: int) -> Staged:
        failed = ranges_of(np.array(self._failed_positions, np.uint64))
        if not self._keys:
            return Staged(Receipt(EMPTY, failures=self.failures), failed)
        table, positions = self.table(), np.concatenate(self._positions)
        file = None if table is None else stage(table, output, epoch)
        done = ranges_of(positions)
        if self._hashes:  # Rows without IDs, whose keys are their positions.
            content = sums_by_file(np.concatenate(self._hashes), positions)
            receipt = Receipt(done, file, content, self.failures)
        else:
            receipt = Receipt(row_set(np.concatenate(self._keys)), file, {}, self.failures)
        return Staged(receipt, union([done, failed]))
