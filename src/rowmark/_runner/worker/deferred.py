"""Results that wait as they are, and convert together.

Arrow takes as long to convert one row, or one small batch, as a hundred. A result may wait if
its form alone decides its types, so that the next one of that form can't fail to fit.
"""

import re
from collections.abc import Sequence
from sys import getsizeof
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rowmark._core.rows.results import to_table

_SURROGATE = re.compile("[\ud800-\udfff]")
_HOLDS_EVERY = {  # Types that hold every value of a Python class.
    str: (pa.string(), pa.large_string()),
    bytes: (pa.binary(), pa.large_binary()),
    int: (pa.int64(),),
    float: (pa.float64(),),
    bool: (pa.bool_(),),
}
ARRAY_BYTES = 300  # What Python spends on an array and its entry, however short.
SMALL_BATCH_BYTES = 1 << 20  # To join larger arrays costs more than it saves.


class PlainRow(NamedTuple):
    """One row of values that can't change."""

    values: dict[str, Any]
    form: list[object]
    size: int

    @staticmethod
    def of(row: dict[str, Any]) -> "PlainRow | None":
        if not all(map(_is_scalar, row.values())):
            return None
        size = sum(map(getsizeof, [row, *row.values()]))
        return PlainRow(dict(row), [*row, *map(type, row.values())], size)

    def table(self, others: Sequence["Deferred"], source: pa.Schema | None) -> pa.Table:
        rows = [row.values for row in (self, *others)]
        return pa.Table.from_pylist(rows) if others else to_table(rows, source)

    def always_fits(self, schema: pa.Schema) -> bool:
        kinds = ((schema.field(name).type, value) for name, value in self.values.items())
        return all(value is None or kind in _HOLDS_EVERY[type(value)] for kind, value in kinds)


class PlainBatch(NamedTuple):
    """Copies of small arrays of numbers or of text, all of one length."""

    values: dict[str, Any]
    form: list[object]
    size: int

    @staticmethod
    def of(batch: dict[str, Any]) -> "PlainBatch | None":
        form, size = list[object](), 0
        for name, array in batch.items():
            if type(array) is not np.ndarray or not array.ndim:
                return None
            if array.dtype.kind not in "biuf":
                items = array.tolist() if array.dtype.kind == "O" else ()
                if set(map(type, items)) != {str} or not _is_scalar(text := "".join(items)):
                    return None
                size += getsizeof(text) + getsizeof("") * len(items)
            form.append((name, array.dtype, array.shape[1:]))
            size += array.nbytes + ARRAY_BYTES
        length, *others = set(map(len, batch.values()))
        if size > SMALL_BATCH_BYTES or others or not length:
            return None
        return PlainBatch({name: array.copy() for name, array in batch.items()}, form, size)

    def table(self, others: Sequence["Deferred"], source: pa.Schema | None) -> pa.Table:
        every = [batch.values for batch in (self, *others)]
        joined = {name: np.concatenate([batch[name] for batch in every]) for name in self.values}
        return to_table(joined, source)

    def always_fits(self, schema: pa.Schema) -> bool:
        return all(field == schema.field(field.name) for field in self.table([], None).schema)


Deferred = PlainRow | PlainBatch


def deferred(result: object, is_row: bool) -> Deferred | None:
    """Return a copy that may wait, because ``fn`` may fill the same dict or arrays again."""
    if type(result) is not dict or set(map(type, result)) != {str}:
        return None
    return PlainRow.of(result) if is_row else PlainBatch.of(result)


def _is_scalar(value: object) -> bool:
    if type(value) is str:
        return value.isascii() or not _SURROGATE.search(value)
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return value is None or type(value) in (bool, float, bytes)
