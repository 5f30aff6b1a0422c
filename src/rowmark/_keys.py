"""Which row is which: keys from IDs or positions, and names for rows in messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rowmark._errors import IdError
from rowmark._rowsets import DIGEST, GrowingSet, Keys, Mask, RowSet, row_set

POSITION_BITS = 40  # A position's key is its file's number, then its row within the file.
HASH_ROWS = 2048  # Few enough that their Python objects stay in the CPU's cache.
_KINDS = {
    "integer": [pa.types.is_integer],
    "string": [pa.types.is_string, pa.types.is_large_string, pa.types.is_string_view],
    "binary": [pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary],
}


def _id_column(rows: pa.Table, name: str, where: str) -> tuple[str, pa.ChunkedArray]:
    if name not in rows.column_names:
        raise IdError(
            f"{where} has no column {name!r}, only {rows.column_names}. "
            "Set id_column to a column that identifies each row."
        )
    column = rows[name]
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.null_count:
        raise IdError(f"{where} has a null in ID column {name!r}. Give every row an ID.")
    for kind, tests in _KINDS.items():
        if any(test(column.type) for test in tests):
            return kind, column
    raise IdError(
        f"{where} has {column.type} values in ID column {name!r}. Use an integer, string or "
        "binary column. In pandas, a null ID turns an integer column into floats."
    )


def id_keys(rows: pa.Table, names: Sequence[str], where: str = "The source") -> tuple[str, Keys]:
    """Return the kind of the IDs, such as ``integer+string``, and each row's key."""
    kinds, columns = zip(*(_id_column(rows, name, where) for name in names), strict=True)
    if kinds == ("integer",):
        values = columns[0].to_numpy()
        return "integer", values.view("u8") if values.itemsize == 8 else values.astype("u8")

    def text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        number = pa.types.is_integer(column.type)
        return (column.cast(pa.string()) if number else column).cast(pa.large_binary())

    joined, *others = fields = [text(column) for column in columns]
    if others:  # Lengths keep ("a:b", "c") apart from ("a", "b:c").
        sized = [piece for value in fields for piece in (text(pc.binary_length(value)), value)]
        joined = pc.binary_join_element_wise(*sized, pa.scalar(b":", pa.large_binary()))
    digests = b"".join(
        b"".join(map(xxhash.xxh3_128_digest, joined.slice(start, HASH_ROWS).to_numpy()))
        for start in range(0, len(joined), HASH_ROWS)
    )
    return "+".join(kinds), np.frombuffer(digests, DIGEST)


@dataclass(frozen=True)
class Block:
    """Input rows, their keys, and what it takes to name them."""

    rows: pa.Table
    keys: Keys
    id_columns: Sequence[str] = ()
    files: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.keys)

    def slice(self, start: int, size: int) -> "Block":
        keys = self.keys[start : start + size]
        return Block(self.rows.slice(start, size), keys, self.id_columns, self.files)

    def where(self, mask: Mask) -> "Block":
        if mask.all():
            return self
        return replace(self, rows=self.rows.filter(mask), keys=self.keys[mask])

    def without(self, rows: RowSet) -> "Block":
        return self.where(~rows.contains(self.keys)) if rows else self

    def __add__(self, other: "Block") -> "Block":
        rows = pa.concat_tables([self.rows, other.rows])
        return replace(self, rows=rows, keys=np.concatenate([self.keys, other.keys]))

    def locate(self, index: int) -> dict[str, Any]:
        if self.id_columns:
            return {"id": [self.rows[name][index].as_py() for name in self.id_columns]}
        number, position = divmod(int(self.keys[index]), 1 << POSITION_BITS)
        return {"file": self.files[number], "position": position}

    def name(self, index: int) -> str:
        place = self.locate(index)
        if ids := place.get("id"):
            return f"ID {ids[0] if len(ids) == 1 else tuple(ids)!r:.200}"
        return f"position {place['position']} of {place['file']!r}"

    def names(self) -> str:
        if len(self) <= 3:
            return ", ".join(self.name(index) for index in range(len(self)))
        return f"{len(self)} rows, from {self.name(0)} to {self.name(len(self) - 1)}"


def first_repeat(keys: Keys, known: RowSet) -> int:
    """Return the index of the first key that repeats an earlier one or one in ``known``."""
    repeats = np.ones(len(keys), bool)
    repeats[np.unique(keys, return_index=True)[1]] = False
    return int(np.argmax(repeats | known.contains(keys)))


def refuse_duplicates(blocks: Iterable[Block]) -> None:
    seen = GrowingSet()
    for block in blocks:
        rows = row_set(block.keys)
        if (known := seen.overlap(rows)) or len(rows) < len(block):
            raise IdError(
                f"{block.name(first_repeat(block.keys, known))} occurs more than once in the "
                "source. Give each row its own ID, or list more columns in id_column."
            )
        seen.add(rows)
