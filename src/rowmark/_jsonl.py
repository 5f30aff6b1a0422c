"""Read JSON Lines without retyping a value or dropping a key."""

import io
import json
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from rowmark._errors import InputError
from rowmark._schema import widen

MAX_LINE_BYTES = 64 << 20
CHUNK_BYTES = 8 << 20
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError)


class Chunk(NamedTuple):
    offset: int  # In bytes, after decompression.
    size: int
    lines: list[tuple[int, bytes]]  # Each line that isn't empty, with its number.
    first_line: int


def chunks(stream: pa.NativeFile, url: str, offset: int = 0, line: int = 1) -> Iterator[Chunk]:
    reader = io.BufferedReader(stream, 1 << 20)
    while True:
        lines, size, first_line = [], 0, line
        while size < CHUNK_BYTES and (text := reader.readline(MAX_LINE_BYTES + 1)):
            if len(text) > MAX_LINE_BYTES:
                raise _bad(url, line, f"is longer than {MAX_LINE_BYTES >> 20} MiB", "Use Parquet")
            if text.removeprefix(b"\xef\xbb\xbf").strip():
                lines.append((line, text))
            size, line = size + len(text), line + 1
        if not size:
            return
        yield Chunk(offset, size, lines, first_line)
        offset += size


def parse(lines: list[tuple[int, bytes]], url: str, known: pa.Schema) -> pa.Table:
    """Build a table that has every key of every line, in types that agree with ``known``."""
    rows = [_parse_line(url, number, text) for number, text in lines]

    def misfit(count: int) -> Exception | None:
        try:
            _tabulate(rows[:count], known)
        except _MISFITS as error:
            return error
        return None

    try:
        return _tabulate(rows, known)
    except _MISFITS:
        count = bisect_left(range(len(rows) + 1), True, key=lambda n: misfit(n) is not None)
        raise _bad(
            url,
            lines[count - 1][0],
            f"has a value that doesn't fit its column ({misfit(count)})",
            "Keep each key to one type, and put quotes around integers past 64 bits",
        ) from None


def _parse_line(url: str, number: int, text: bytes) -> dict[str, Any]:
    try:
        row = json.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise _bad(url, number, "isn't UTF-8", "Save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise _bad(url, number, f"isn't valid JSON ({cause})", _ONE_OBJECT) from None
    if not isinstance(row, dict):
        raise _bad(url, number, "isn't a JSON object", _ONE_OBJECT)
    return row


_ONE_OBJECT = "Put one whole JSON object on each line, in UTF-8"


def _bad(url: str, line: int, cause: str, remedy: str) -> InputError:
    return InputError(f"Line {line} of {url!r} {cause}. {remedy}.")


def _tabulate(rows: list[dict[str, Any]], known: pa.Schema) -> pa.Table:
    columns = {}
    for key in dict.fromkeys(chain(known.names, chain.from_iterable(rows))):
        values = [row.get(key) for row in rows]
        try:
            array = pa.array(values)
            if _hides_boolean(values, array.type):
                raise pa.ArrowInvalid("booleans among numbers")
            if key in known.names:
                both = widen(pa.schema([known.field(key)]), pa.schema([(key, array.type)]))
                array = array.cast(both.field(0).type)
        except _MISFITS as error:
            raise pa.ArrowInvalid(f"key {key!r}: {str(error)!r:.200}") from None
        columns[key] = array
    return pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])


def _hides_boolean(values: list[Any], kind: pa.DataType) -> bool:
    """Catch the one mix that Arrow accepts in silence: it reads ``true`` after 0.5 as 1.0."""
    if pa.types.is_list(kind):
        return _hides_boolean(list(chain.from_iterable(filter(None, values))), kind.value_type)
    if pa.types.is_struct(kind):
        return any(_hides_boolean([v.get(f.name) for v in values if v], f.type) for f in kind)
    return pa.types.is_floating(kind) and bool in map(type, values)
