"""The storage calls on S3, through obstore."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

import botocore.exceptions
import botocore.session
import obstore.exceptions
import obstore.store
import pyarrow as pa

from rowmark._errors import StorageError
from rowmark._storage import A, B, FileInfo, Options, Store, in_threads, is_hidden

RETRY: Any = {
    "max_retries": 100,
    "retry_timeout": timedelta(minutes=2),
    "backoff": {"max_backoff": timedelta(seconds=3)},
}
_secrets: set[str] = set()  # Servers echo keys in their errors, so messages omit these.


@lru_cache(maxsize=16)
def _client(
    bucket: str, options: tuple[tuple[str, Any], ...], environment: str
) -> obstore.store.S3Store:
    """Connect once for each environment. botocore finds credentials as the AWS tools do."""
    settings = {key.lower().removeprefix("aws_"): value for key, value in options}
    _secrets.update(str(v) for k, v in settings.items() if k.endswith(("key", "key_id", "token")))
    session = botocore.session.Session()
    endpoint = (
        settings.pop("endpoint", None)
        or settings.pop("endpoint_url", None)
        or os.environ.get("AWS_ENDPOINT_URL_S3")
        or os.environ.get("AWS_ENDPOINT_URL")
        or session.get_scoped_config().get("endpoint_url")
    )
    if endpoint:
        settings["endpoint"] = endpoint
    if region := os.environ.get("AWS_REGION") or session.get_config_variable("region"):
        settings.setdefault("region", region)
    if not settings.keys() & {"access_key_id", "skip_signature"}:
        credentials = session.get_credentials()
        if credentials is None:
            raise botocore.exceptions.NoCredentialsError

        def provide() -> dict[str, Any]:
            key, secret, token = credentials.get_frozen_credentials()[:3]
            _secrets.update(filter(None, (key, secret, token)))
            expires = datetime.now(UTC) + timedelta(minutes=10)
            return dict(
                access_key_id=key, secret_access_key=secret, token=token, expires_at=expires
            )

        settings["credential_provider"] = provide
    client: Any = {"allow_http": str(endpoint).startswith("http://"), "timeout": "5m"}
    return obstore.store.S3Store(bucket, client_options=client, retry_config=RETRY, **settings)


class S3Store(Store):
    def __init__(self, url: str, options: Options) -> None:
        self.url = url
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        self._options = tuple(sorted((options or {}).items()))

    @contextmanager
    def _at(self, name: str) -> Iterator[tuple[obstore.store.S3Store, str]]:
        environment = repr([os.environ[key] for key in os.environ if key.startswith("AWS_")])
        try:
            yield _client(self._bucket, self._options, environment), self._prefix + name
        except (obstore.exceptions.BaseError, botocore.exceptions.BotoCoreError, OSError) as error:
            cause = str(error).split("\n\nDebug source")[0]
            for secret in sorted(filter(None, _secrets), key=len, reverse=True):
                cause = cause.replace(secret, "***")
            raise StorageError(
                f"Can't use {f'{self.url}/{name}'!r}: {cause}. Check the bucket, region, endpoint "
                "and credentials (environment, profile, instance role or storage_options), then "
                "run again. Committed rows stay."
            ) from None

    def read(self, name: str) -> bytes | None:
        with self._at(name) as (client, key), suppress(FileNotFoundError):
            return client.get(key).bytes().to_bytes()
        return None

    def open(self, file: FileInfo) -> pa.NativeFile | None:
        def fetch(start: int, end: int) -> bytes:
            with self._at(file.name) as (client, key):
                options: Any = {"range": (start, end), "if_match": file.etag}
                return client.get(key, options=options).bytes().to_bytes()

        now = self.info(file.name)
        if now is None or (now.size, now.etag) != (file.size, file.etag):
            return None
        return pa.PythonFile(_RangeReader(fetch, file.size), mode="r")

    def write(self, name: str, data: bytes | memoryview) -> str:
        with self._at(name) as (client, key):
            # A single request leaves no half-finished upload behind, and its ETag survives a copy.
            return str(client.put(key, data, use_multipart=False)["e_tag"]).strip('"')

    def create(self, name: str, data: bytes) -> bool:
        with self._at(name) as (client, key), suppress(obstore.exceptions.AlreadyExistsError):
            client.put(key, data, mode="create")
            return True
        return False

    def move(self, source: str, target: str) -> bool:
        with self._at(source) as (client, key), suppress(FileNotFoundError):
            client.rename(key, self._prefix + target)  # A copy, then a delete.
            return True
        return False

    def delete(self, name: str) -> None:
        with self._at(name) as (client, key), suppress(FileNotFoundError):
            client.delete(key)

    def info(self, name: str) -> FileInfo | None:
        with self._at(name) as (client, key), suppress(FileNotFoundError):
            return self._describe(client.head(key))
        return None

    def files(self, folder: str = "", *, hidden: bool = True) -> dict[str, FileInfo]:
        with self._at(folder) as (client, key):
            found = map(self._describe, client.list(key or None, chunk_size=1000).collect())
            return {f.name: f for f in found if f.name and (hidden or not is_hidden(f.name))}

    def each(self, call: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
        return in_threads(call, items, 64)

    def _describe(self, meta: Any) -> FileInfo:
        # Listings give milliseconds and headers don't, so keep whole seconds.
        modified = int(meta["last_modified"].timestamp())
        etag = str(meta["e_tag"]).strip('"')
        return FileInfo(meta["path"][len(self._prefix) :], meta["size"], etag, modified)


class _RangeReader(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._size if size < 0 else min(self._size, start + size)
        return self._fetch(start, self._position) if start < self._position else b""
