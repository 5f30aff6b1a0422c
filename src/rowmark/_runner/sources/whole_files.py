"""A source with one row for each file."""

import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from rowmark._core.checkpoint.checkpoint import Checkpoint
from rowmark._core.checkpoint.entries import Plan
from rowmark._core.rows.keys import Ids
from rowmark._core.rows.sets import Ranges, span
from rowmark._runner.sources.base import Admit, Chunk, Piece, Source, Unreadable
from rowmark._runner.sources.finished_files import (
    MAX_FILE_BYTES,
    FinishedFiles,
    pack_listing,
    path_ids,
    read_whole,
    stale_files,
    unpack_listings,
)
from rowmark._runner.sources.input_file import READ_BYTES, InputFile, listing_digest
from rowmark._runner.sources.keyed import KeyedRows, with_ids

CHUNK_FILES = 64


@dataclass(frozen=True)
class Files:
    """What :func:`files` returns."""

    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def files(paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Files:
    """Make a source with one row for each file, in the columns ``path`` and ``bytes``.

    ``path`` is the path below the source, and the row's ID. A resume opens a finished file only
    if it has moved or has a new time, and refuses to go on if its content changed.

    Args:
        paths: A file, folder or glob, or a list of those. Each file may have up to 1 GiB.
    """
    return Files(paths)


@dataclass(frozen=True)
class FilesChunk(Chunk):
    files: list[InputFile]
    first: int
    with_bytes: bool

    def read(self, todo: Ranges) -> Iterator[KeyedRows | Unreadable]:
        positions = todo.keys()
        files = [self.files[position - self.first] for position in positions.tolist()]
        ids = path_ids([file.info.name for file in files])
        rows = with_ids(ids.table, ids, positions)
        if not self.with_bytes:
            yield rows
            return
        contents = list(files[0].store.each(read_whole, files))
        for index in (index for index, content in enumerate(contents) if content is None):
            is_large = files[index].info.size > MAX_FILE_BYTES
            cause = "is over 1 GiB" if is_large else "has gone, or changed during the run"
            failure = rows.slice(index, index + 1).failure(f"InputError: The file {cause}.")
            yield Unreadable(int(positions[index]), failure)
        data = ids.table.append_column("bytes", pa.array(contents, pa.binary()))
        hashes = np.array([xxh3_64_intdigest(content or b"") for content in contents], np.uint64)
        found = np.array([content is not None for content in contents])
        yield replace(rows, data=data, hashes=hashes).where(found)


class WholeFiles(Source):
    def __init__(self, files: list[InputFile], columns: Sequence[str] | None) -> None:
        self._files, self._with_bytes = files, columns is None or "bytes" in columns
        self._ids = path_ids([file.info.name for file in files])
        self.stamp = listing_digest(files)
        self.samples = [(files[0].store, files[0].info.name)]

    def changes(self, checkpoint: Checkpoint) -> list[str]:
        self._rows, state = self._ids.distinct(), checkpoint.state
        # With no finished row, the start of this run voids the listings.
        logged = unpack_listings(state.listings if state.rows_finished else [])
        self._stale = stale_files(logged, self._files)
        if not state.parts or not self._stale:
            return []
        return FinishedFiles(checkpoint, logged, self._files).changes()

    def is_as_logged(self, checkpoint: Checkpoint) -> bool:
        return not self._stale

    def plan(self, checkpoint: Checkpoint, admit: Admit) -> tuple[Plan, list[Piece]]:
        entry = Plan(None, listing=pack_listing(self._stale) if self._stale else None)
        unfinished = admit(self._ids.kind, self._rows).contains(self._ids.keys)
        return entry, list(self._pieces(list(compress(self._files, unfinished))))

    def ids(self) -> Generator[Ids, None, None]:
        yield self._ids

    def head(self, rows: int) -> list[Piece]:
        return list(self._pieces(self._files[:rows]))

    def _pieces(self, files: list[InputFile]) -> Iterator[Piece]:
        first = size = 0
        for end, file in enumerate(files, 1):
            size += file.info.size
            if end == len(files) or end - first == CHUNK_FILES or size >= 2 * READ_BYTES:
                chunk = FilesChunk(files[first:end], first, self._with_bytes)
                yield Piece(chunk, span(first, end - first))
                first, size = end, 0
