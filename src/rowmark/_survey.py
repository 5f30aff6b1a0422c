"""Look a file over before the model loads: its rows, its columns and its IDs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rowmark import _jsonl
from rowmark._errors import IdError, InputError
from rowmark._files import InputFile, Segment, open_parquet
from rowmark._keys import id_keys
from rowmark._rowsets import Keys
from rowmark._schema import fits, widen


@dataclass
class Survey:
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    segments: list[Segment] = field(default_factory=list)
    id_kind: str = "position"
    keys: Keys | None = None  # In the file's order, for a job with IDs.


def survey(file: InputFile, id_columns: Sequence[str]) -> Survey:
    result, keys = Survey(), []
    for rows in scan(file, id_columns, result):
        result.id_kind, found = id_keys(rows, id_columns, repr(file.url))
        keys.append(found)
    if keys:
        result.keys = keys[0] if len(keys) == 1 else np.concatenate(keys)
    return result


def scan(file: InputFile, id_columns: Sequence[str], result: Survey) -> Iterator[pa.Table]:
    """Fill ``result`` with the file's layout and, on the way, yield the ID columns if any."""
    partitions = pa.schema([(name, pa.string()) for name in file.partitions])

    def with_partitions(schema: pa.Schema) -> pa.Schema:
        # Only names and plain types, as files differ in nullability, encoding and metadata.
        fields = [*schema, *(f for f in partitions if f.name not in schema.names)]
        kinds = (f.type.value_type if pa.types.is_dictionary(f.type) else f.type for f in fields)
        if len({f.name for f in fields}) < len(fields):
            raise InputError(f"{file.url!r} has two columns of one name. Rename one.")
        return pa.schema(zip((f.name for f in fields), kinds, strict=True))

    with file.open() as stream:
        read = _scan_parquet if file.is_parquet else _scan_lines
        for rows in read(file, stream, id_columns, result):
            yield file.complete(rows, with_partitions(rows.schema))
    result.schema = with_partitions(result.schema)


def _scan_parquet(
    file: InputFile, stream: pa.NativeFile, id_columns: Sequence[str], result: Survey
) -> Iterator[pa.RecordBatch]:
    parquet = open_parquet(stream)
    result.schema = parquet.schema_arrow
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        result.segments.append(Segment(group.num_rows, group.total_byte_size, index))
    if id_columns and parquet.metadata.num_rows:
        if not set(id_columns) <= {*result.schema.names, *file.partitions}:
            id_keys(result.schema.empty_table(), id_columns, repr(file.url))  # Raises.
        stored = [name for name in id_columns if name in result.schema.names]
        yield from parquet.iter_batches(1 << 20, columns=stored, use_threads=False)


def _scan_lines(
    file: InputFile, stream: pa.NativeFile, id_columns: Sequence[str], result: Survey
) -> Iterator[pa.Table]:
    for chunk in _jsonl.chunks(stream, file.url):
        if not chunk.lines:
            continue
        rows = _jsonl.parse(chunk.lines, file.url, result.schema)
        result.schema = rows.schema
        result.segments.append(Segment(len(rows), chunk.size, chunk.offset, chunk.first_line))
        for name in set(id_columns) & set(rows.column_names):
            if rows[name].null_count:
                line = chunk.lines[rows[name].to_pylist().index(None)][0]
                raise IdError(
                    f"Line {line} of {file.url!r} has a null or no {name!r}. Give every row an ID."
                )
        if id_columns:
            yield rows
    if file.codec and result.segments:  # Nobody can jump into a compressed file.
        count, size = (sum(segment[index] for segment in result.segments) for index in (0, 1))
        result.segments = [Segment(count, size, 0, 1)]


def merge_schemas(known: pa.Schema | None, schema: pa.Schema, url: str) -> pa.Schema:
    try:
        if known is None or known == schema:
            return schema
        merged = widen(known, schema)
        for column in [*known, *schema]:
            if not fits(column.type, wanted := merged.field(column.name).type):
                raise pa.ArrowInvalid(f"{column.name!r} holds both {column.type} and {wanted}")
        return merged
    except pa.ArrowException as error:
        raise InputError(
            f"{url!r} disagrees with the other input files ({error}). "
            "Give each column one type in every file."
        ) from None
