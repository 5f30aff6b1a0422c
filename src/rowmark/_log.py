"""The log: numbered entries, each written once. Appending is both the commit and the fence."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Any

import xxhash

from rowmark._errors import NewerFormatError, StorageError, SupersededError
from rowmark._storage import Store

FORMAT = 1
Entry = dict[str, Any]
_NAME = re.compile(r"log/(\d{10})\.entry")


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def entry_name(number: int) -> str:
    return f"log/{number:010d}.entry"


class Log:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.length = 0
        self.in_doubt = False  # An append broke off, and may or may not have landed.

    def read(self) -> Iterator[tuple[int, Entry | None]]:
        """Yield each entry that this reader hasn't seen. ``None`` marks a missing or torn one."""
        # A listing can skip an entry that a live run is adding, so fetch each number regardless.
        matches = map(_NAME.fullmatch, self.store.files("log") if not self.length else ())
        end = max((int(match[1]) + 1 for match in matches if match), default=0)
        listed = self.store.each(self.store.read, map(entry_name, range(self.length, end)))
        while True:
            number = self.length
            data = next(listed) if number < end else self.store.read(entry_name(number))
            if data is None and number >= end:
                return
            self.length += 1
            yield number, self._decode(number, data or b"")

    def append(self, kind: str, **fields: Any) -> Entry:
        """Write the next entry, or raise ``SupersededError`` if someone else has its number."""
        nonce = uuid.uuid4().hex[:16]
        entry = {"number": self.length, "kind": kind, "nonce": nonce, "time": time.time(), **fields}
        name, data = entry_name(self.length), _encode(entry)
        failure = StorageError(
            f"The store says that {self.store.url}/{name} exists, but can't return it. "
            "Use a store with read-after-write consistency."
        )
        self.in_doubt = True
        for _ in range(3):
            try:
                created = self.store.create(name, data)
            except StorageError as error:
                created, failure = False, error
            # Neither an error nor "exists" settles it: our own write may have landed, and its
            # reply gone astray. The nonce tells our entry from a rival's.
            stored = data if created else self.store.read(name)
            self.in_doubt = stored is None
            if stored == data:
                self.length += 1
                return entry
            if stored is not None:
                raise SupersededError(
                    f"Another run or a repair took over {self.store.url!r}, so this run stops. "
                    "Its committed rows stay. Let the newer run finish."
                )
        raise failure

    def check_fence(self, entry: Entry) -> None:
        """Prove that the store refuses to create an entry twice."""
        if self.store.create(entry_name(entry["number"]), _encode(entry)):
            raise StorageError(
                f"The store at {self.store.url!r} ignores create-if-absent, so two drivers could "
                "commit the same rows. Put checkpoint_path on a store with conditional writes."
            )

    def _decode(self, number: int, data: bytes) -> Entry | None:
        header, _, body = data.partition(b"\n")
        match = re.match(rb"rowmark (\d+) (\w*)", header)
        if match and int(match[1]) > FORMAT:
            raise NewerFormatError(
                f"The checkpoint at {self.store.url!r} has format {int(match[1])}, and this "
                f"release reads format {FORMAT}. Upgrade rowmark."
            )
        if not match or match[2].decode() != checksum(body):
            return None
        entry: Entry = json.loads(body)
        return entry if entry["number"] == number else None


def _encode(entry: Entry) -> bytes:
    body = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
    return f"rowmark {FORMAT} {checksum(body)}\n".encode() + body
