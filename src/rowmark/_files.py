"""Input files: find them, and read them a segment at a time."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from rowmark import _jsonl
from rowmark._errors import InputError, JobChangedError
from rowmark._storage import FileInfo, Location, Options, Store, open_store, to_url

_SUFFIX = re.compile(r"\.(?:(parquet|pq)|(?:jsonl|ndjson|json)(?:\.(gz|bz2|zst|lz4))?)$", re.I)
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_READ_BYTES = 32 << 20


class Segment(NamedTuple):
    """A stretch of a file that a worker can jump to."""

    rows: int
    size: int
    offset: int  # A Parquet row group's index, or a byte offset in JSON Lines.
    line: int = 0


@dataclass(frozen=True)
class InputFile:
    store: Store
    info: FileInfo

    @property
    def url(self) -> str:
        return f"{self.store.url.rstrip('/')}/{self.info.name}"

    @property
    def is_parquet(self) -> bool:
        return self.info.name.lower().endswith((".parquet", ".pq"))

    @property
    def codec(self) -> str | None:
        return _CODECS.get(self.info.name.rpartition(".")[2].lower())

    @property
    def partitions(self) -> dict[str, str | None]:
        """Return the columns that Hive-style folders, such as ``lang=en``, give to every row."""
        pairs = (folder.partition("=") for folder in self.url.split("/")[:-1])
        return {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, equals, value in pairs
            if key and equals
        }

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        stream = self.store.open(self.info)
        if stream is None:
            raise JobChangedError(
                f"{self.url!r} changed during the run, or this node can't see it. Keep input "
                "files still, on storage that every node reaches, and run again."
            )
        try:
            with stream:
                yield pa.CompressedInputStream(stream, self.codec) if self.codec else stream
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"Can't read {self.url!r}: {error}. Replace the file, or take it out of the source."
            ) from None

    def read(self, segment: Segment, schema: pa.Schema, wanted: range) -> Iterator[pa.Table]:
        """Yield the ``wanted`` rows of a segment, in tables of a size that fits in memory."""
        stored = pa.schema([field for field in schema if field.name not in self.partitions])
        with self.open() as stream:
            start = 0
            for piece in self._pieces(stream, segment):
                cut = piece[max(0, wanted.start - start) : wanted.stop - start]
                if isinstance(cut, list):
                    cut = _jsonl.parse(cut, self.url, stored)
                if len(cut):
                    yield self.complete(cut, schema)
                start += len(piece)
                if start >= wanted.stop:
                    return

    def _pieces(self, stream: pa.NativeFile, segment: Segment) -> Iterator[Any]:
        """Yield Arrow batches, or lines as yet unparsed, from the start of a segment."""
        if self.is_parquet:
            size = max(1, min(1 << 20, segment.rows * _READ_BYTES // max(1, segment.size)))
            yield from open_parquet(stream).iter_batches(size, [segment.offset], use_threads=False)
            return
        if segment.offset:
            stream.seek(segment.offset)
        for chunk in _jsonl.chunks(stream, self.url, segment.offset, segment.line):
            yield chunk.lines

    def complete(self, rows: pa.Table | pa.RecordBatch, schema: pa.Schema) -> pa.Table:
        """Add the partition columns, and null columns for those that only other files have."""
        partitions, columns = self.partitions, []
        for field in schema:
            if field.name in rows.column_names:
                columns.append(rows[field.name].cast(field.type))
            elif partitions.get(field.name) is None:
                columns.append(pa.nulls(len(rows), field.type))
            else:
                columns.append(pa.repeat(partitions[field.name], len(rows)).cast(field.type))
        return pa.Table.from_arrays(columns, schema=schema)


def open_parquet(stream: pa.NativeFile) -> pq.ParquetFile:
    return pq.ParquetFile(stream, buffer_size=4 << 20, pre_buffer=False)


def find_files(
    sources: Sequence[Location], options: Options, own: list[Location]
) -> list[InputFile]:
    """List the files of each source in a fixed order, without the job's own."""
    found: dict[str, InputFile] = {}
    for source in sources:
        url = to_url(source)
        # An output or checkpoint that covers the whole source gets a refusal of its own later.
        skip = tuple(f"{f}/" for f in map(to_url, own) if not f"{url}/".startswith(f"{f}/"))
        files = [file for file in _expand(url, options) if not file.url.startswith(skip)]
        if not files:
            raise InputError(
                f"Found no input files at {os.fspath(source)!r}. Pass a file, a folder or a glob "
                "of Parquet or JSON Lines files, outside the output."
            )
        parquet = any(file.is_parquet for file in files)
        for file in files:
            if file.info.name.lower().endswith(".json") and parquet:
                raise InputError(
                    f"{file.url!r} sits among Parquet files, so it may be metadata. Use a glob "
                    "such as folder/*.parquet, and list any file of rows separately."
                )
            if not _SUFFIX.search(file.info.name):
                raise InputError(
                    f"{file.url!r} doesn't end in .parquet or .jsonl. Leave it out with a glob "
                    "such as folder/*.parquet, or read it with Ray Data and pass the Dataset."
                )
            found.setdefault(file.url, file)
    return sorted(found.values(), key=lambda file: file.url)


def _expand(url: str, options: Options) -> list[InputFile]:
    parent, _, name = url.rpartition("/")
    if name and parent != "s3:/":
        store = open_store(parent or "/", options)
        if info := store.info(name):
            return [InputFile(store, info)]
    store, pattern = open_store(url, options), ["**"]
    files = store.files(hidden=False)
    if files and store.files("_delta_log"):
        raise InputError(
            f"{url!r} is a Delta table, whose files hold old rows. Use ray.data.read_delta."
        )
    if not files and (wildcard := re.search(r"/[^/]*[*?[]", url)):
        store = open_store(url[: wildcard.start()] or "/", options)
        files, pattern = store.files(hidden=False), url[wildcard.start() + 1 :].split("/")
    folders = {name.rpartition("/")[0] for name in files}  # S3 consoles store these as objects.
    return [
        InputFile(store, info)
        for name, info in files.items()
        if _matches(name.split("/"), pattern)
        and name not in folders
        and not re.search(r"(^|/)(readme|license)(\.md|\.txt)?$", name, re.I)
    ]


def _matches(path: list[str], pattern: list[str]) -> bool:
    """Match a glob against a file or against any folder above it."""
    if not pattern or not path:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(path[skip:], pattern[1:]) for skip in range(len(path)))
    return fnmatchcase(path[0], pattern[0]) and _matches(path[1:], pattern[1:])
