"""The few storage calls that the protocol needs, and their form on a local disk."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from rowmark._config import require
from rowmark._errors import ConfigError, StorageError

A = TypeVar("A")
B = TypeVar("B")
Location = str | os.PathLike[str]
Options = Mapping[str, Any] | None


class FileInfo(NamedTuple):
    name: str
    size: int
    etag: str  # Changes with the content. A local file uses its modification time.
    modified: float


def is_hidden(name: str) -> bool:
    """Follow the Parquet readers' convention, which spares a Hive folder such as ``_day=1``."""
    return any(part[:1] in "._" and "=" not in part for part in name.split("/"))


def to_url(location: Location) -> str:
    """Give one spelling to a location: an absolute path, or a URL with no final slash."""
    require(isinstance(location, str | os.PathLike) and location != "", "path", location, "a path")
    text = os.fspath(location).removeprefix("file://")
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    scheme, rest = text.split("://", 1)
    if "@" in rest.split("/")[0]:
        raise ConfigError("A URL holds credentials. Move them to storage_options.")
    require(scheme.lower() == "s3", "scheme", scheme, "a local path or an s3:// URL")
    return f"s3://{rest.rstrip('/')}"


def open_store(location: Location, options: Options = None) -> "Store":
    url = to_url(location)
    if "://" not in url:
        return LocalStore(url)
    from rowmark._s3 import S3Store

    return S3Store(url, options)


def in_threads(call: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """Map in order, with a bound on the results that wait in memory."""
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(call, item) for item in items)
        window = list(islice(futures, threads))
        while window:
            yield window.pop(0).result()
            window.extend(islice(futures, 1))


class Store(ABC):
    """A folder of files. A call that fails raises; it never passes for "not there"."""

    url: str

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return the content, or ``None`` if no such file exists."""

    @abstractmethod
    def open(self, file: FileInfo) -> pa.NativeFile | None:
        """Open a file for seeking, or return ``None`` if it changed since the listing."""

    @abstractmethod
    def write(self, name: str, data: bytes | memoryview) -> str:
        """Write durably under a name that nobody else uses, and return the ETag."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> bool:
        """Write durably and atomically, unless the name exists. Say whether it wrote."""

    @abstractmethod
    def move(self, source: str, target: str) -> bool:
        """Rename a file. Return ``False`` if the source doesn't exist."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file if it exists."""

    @abstractmethod
    def info(self, name: str) -> FileInfo | None:
        """Describe a file, or return ``None`` if no such file exists."""

    @abstractmethod
    def files(self, folder: str = "", *, hidden: bool = True) -> dict[str, FileInfo]:
        """List every file below a folder, by its name within the store."""

    def each(self, call: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        """Map storage calls over items, as many at once as suits this store."""
        return map(call, items)


class LocalStore(Store):
    """Uses the operating system directly, because a commit needs fsync at exact points."""

    def __init__(self, url: str) -> None:
        self.url = url

    @contextmanager
    def _at(self, name: str) -> Iterator[Path]:
        path = Path(self.url, name)
        try:
            yield path
        except OSError as error:
            raise StorageError(
                f"Can't use {str(path)!r}: {error.strerror or error}. Check the path, its "
                "permissions and the free space, then run again. Committed rows stay."
            ) from error

    def read(self, name: str) -> bytes | None:
        with self._at(name) as path, suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def open(self, file: FileInfo) -> pa.NativeFile | None:
        with self._at(file.name) as path:
            return pa.OSFile(str(path)) if self.info(file.name) == file else None

    def write(self, name: str, data: bytes | memoryview) -> str:
        with self._at(name) as path:
            _make_folder(path.parent)
            _write_synced(path, data)
            _sync(path.parent)
            return str(path.stat().st_mtime_ns)

    def create(self, name: str, data: bytes) -> bool:
        with self._at(name) as path:
            _make_folder(path.parent)
            draft = path.with_name(f".{uuid.uuid4().hex}.draft")
            _write_synced(draft, data)
            try:
                os.link(draft, path)  # Unlike a rename, a link refuses to overwrite.
            except FileExistsError:
                return False
            finally:
                draft.unlink()
                _sync(path.parent)
            return True

    def move(self, source: str, target: str) -> bool:
        with self._at(target) as path:
            _make_folder(path.parent)
            try:
                os.rename(Path(self.url, source), path)
            except FileNotFoundError:
                return False
            _sync(path.parent)
            return True

    def delete(self, name: str) -> None:
        with self._at(name) as path:
            path.unlink(missing_ok=True)

    def info(self, name: str) -> FileInfo | None:
        with self._at(name) as path, suppress(FileNotFoundError):
            stat = path.stat()
            if not path.is_dir():
                return _describe(name, stat)
        return None

    def files(self, folder: str = "", *, hidden: bool = True) -> dict[str, FileInfo]:
        found: dict[str, FileInfo] = {}
        with self._at(folder) as path, suppress(FileNotFoundError), os.scandir(path) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}" if folder else entry.name
                if not hidden and is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    found |= self.files(name, hidden=hidden)
                    continue
                try:
                    found[name] = _describe(name, entry.stat())
                except FileNotFoundError:  # Unless it is a link, someone has just moved it.
                    if entry.is_symlink():
                        raise OSError(f"the link {entry.name!r} leads nowhere") from None
        return found


def _describe(name: str, stat: os.stat_result) -> FileInfo:
    return FileInfo(name, stat.st_size, str(stat.st_mtime_ns), stat.st_mtime)


def _write_synced(path: Path, data: bytes | memoryview) -> None:
    try:
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)  # A full disk gets its space back.
        raise


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)
