"""Compare the files of ``files()`` with those that earlier runs finished.

The log has each file's stamp, and the file's part has a hash of its content. So only a file with a
new stamp or URL needs opening. A job that reads no bytes, or has a pipeline, has only the stamps.
"""

import base64
import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from rowmark._core.checkpoint.checkpoint import Checkpoint
from rowmark._core.checkpoint.log import digest
from rowmark._core.rows.keys import Ids, identify
from rowmark._core.rows.sets import Digests
from rowmark._core.storage import FileInfo
from rowmark._errors import InputError
from rowmark._runner.sources.content import file_numbers
from rowmark._runner.sources.input_file import InputFile
from rowmark._text import logger, say

Listing = dict[str, tuple[str, FileInfo]]  # The folder and the file that the log has for a path.
MAX_FILE_BYTES = 1 << 30
_REMEDY = (
    "finished files changed or moved, so check that the source is the right folder. To compute "
    "them as they are now, pass these paths to `rowmark forget` (the log level DEBUG lists all):"
)


def path_ids(paths: Sequence[str]) -> Ids:
    try:
        return identify(pa.table({"path": pa.array(paths, pa.string())}), ["path"])
    except UnicodeError as error:
        raise InputError(f"A file's name isn't UTF-8: {error.args[1]!r}. Rename it.") from None


def read_whole(file: InputFile) -> bytes | None:
    """Return the content, unless the file is too large, or no longer as the listing saw it."""
    name, size, etag, *_ = file.info
    content = file.store.read(name, etag) if size <= MAX_FILE_BYTES else None
    return content if len(content or b"") == size else None


def pack_listing(files: list[InputFile]) -> str:
    text = json.dumps([(file.store.url, file.info) for file in files])
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack_listings(listings: list[str]) -> Listing:
    parsed = (json.loads(zlib.decompress(base64.b64decode(text))) for text in listings)
    return {info[0]: (folder, FileInfo(*info)) for files in parsed for folder, info in files}


def stale_files(logged: Listing, files: list[InputFile]) -> list[InputFile]:
    return [file for file in files if logged.get(file.info.name) != (file.store.url, file.info)]


class FinishedFiles:
    """What the checkpoint has on the stale files, and on those that have left the source."""

    def __init__(self, checkpoint: Checkpoint, logged: Listing, files: list[InputFile]) -> None:
        self._stale = stale_files(logged, files)
        self._last_commit = checkpoint.state.last_commit or 0
        self._logged = {path: info for path, (_, info) in logged.items()}
        paths = [file.info.name for file in self._stale]
        left = set(self._logged).union(*map(_endings, paths)) - {file.info.name for file in files}
        self._hashes = _finished(checkpoint, [*left, *paths])
        # By what a file keeps when it gets another path, and then by hash.
        self._left = defaultdict[object, dict[int | None, str]](dict)
        for path in sorted(left & self._hashes.keys()):
            old = self._logged.get(path)
            for trace in [old and (old.size, old.modified), path, *_endings(path, "/")]:
                self._left[trace][self._hashes[path]] = path

    def changes(self) -> list[str]:
        """Name each file that replaces a finished one, or is a finished one under a new path."""
        changes = list(filter(None, self._stale[0].store.each(self._change, self._stale)))
        for text in changes:
            logger.debug("changed: %s", text)
        if not changes and (unknown := self._hashes.keys() - self._logged.keys()):
            say(
                f"the checkpoint has no stamps for {len(unknown):,} finished files, such as "
                f"{min(unknown)!r}. Each keeps its old result. If these are other files under "
                "the same paths, choose a new output, or pass the paths to `rowmark forget`.",
                logging.WARNING,
            )
        return [f"{_REMEDY} {text}" for text in changes[:1]] + changes[1:]

    def _change(self, file: InputFile) -> str | None:
        path, size, etag, modified, _ = file.info
        if path in self._hashes:
            same = self._holds(path, file)
            return None if same else f"{path!r} (now version {digest([size, etag])[:8]})"
        for alike in map(self._left.get, [(size, modified), f"/{path}", *_endings(path)]):
            old = alike and (alike.get(_hash(file)) if len(alike) > 1 else min(alike.values()))
            if old and self._holds(old, file):
                return f"{old!r} (now {path!r}, which would run it twice)"
        return None

    def _holds(self, path: str, file: InputFile) -> bool:
        """Say whether a file has a finished path's content, by the best evidence that there is."""
        old, logged_hash = self._logged.get(path), self._hashes[path]
        if old is None:  # Format 2 logged nothing about a file.
            return file.info.modified <= self._last_commit
        if old.size != file.info.size:
            return False
        has_etag = old.etag == file.info.etag
        if logged_hash is None or (has_etag and not file.store.is_local):
            return has_etag
        return _hash(file) == logged_hash


def _hash(file: InputFile) -> int:
    return xxh3_64_intdigest(read_whole(file) or b"")


def _finished(checkpoint: Checkpoint, paths: list[str]) -> dict[str, int | None]:
    """Return those of the paths that have finished, each with its content's hash if it has one."""
    keys = path_ids(paths).keys
    wanted = dict(zip(file_numbers(keys).tolist(), paths, strict=True))
    found: dict[str, int | None] = {}
    for part, rows in checkpoint.load_rows():
        content = dict(part.content)  # It may still have files that the part has forgotten.
        numbers = file_numbers(rows.keys()).tolist() if isinstance(rows, Digests) else []
        found |= {wanted[number]: content.get(number) for number in numbers if number in wanted}
    return found


def _endings(path: str, prefix: str = "") -> list[str]:
    """Return the paths that a file has below each of its folders."""
    return [prefix + path.split("/", depth + 1)[-1] for depth in range(path.count("/"))]
