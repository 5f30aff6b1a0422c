"""Where things live, and which output a checkpoint belongs to."""

import base64
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rowmark._errors import DamageError, PathConflictError
from rowmark._ledger import Ledger, Part
from rowmark._log import Entry, Log, checksum
from rowmark._rowsets import RowSet, decode
from rowmark._storage import Location, Options, Store, is_hidden, open_store, to_url

HOME = "_rowmark"
POINTER = f"{HOME}/checkpoint"
STAGING = f"{HOME}/staged"
_UNIQUE = re.compile(r"(?:part|rows|run)-(\d{6,})-[0-9a-f]{16}")
_OURS = re.compile(r"checkpoint|log/\d+\.entry|(rows|staged|quarantine)/(part|rows|run)-.*")


def unique_name(prefix: str, epoch: int) -> str:
    return f"{prefix}-{epoch:06d}-{uuid.uuid4().hex[:16]}"


def parse_name(path: str, template: str) -> str | None:
    """Return the unique name in a path of ours, or ``None`` for anybody else's file."""
    match = _UNIQUE.search(path)
    return match[0] if match and path == template.format(match[0]) else None


def epoch_of(name: str) -> int:
    return int(name.split("-")[1])


VISIBLE = "{}.parquet"
STAGED = STAGING + "/{}.staged"  # Not .parquet, so that even a recursive glob misses it.
QUARANTINED = HOME + "/quarantine/{}.damaged"
ROWS = "rows/{}"


class Checkpoint:
    """An output, its log and the ledger that follows the log."""

    def __init__(self, output: Store, store: Store) -> None:
        self.output, self.store = output, store
        self.log, self.ledger = Log(store), Ledger()
        # An empty pointer means the default place, so such an output can move.
        self._pointer = "" if store.url == f"{output.url}/{HOME}" else store.url
        self.refresh()

    @classmethod
    def of(cls, output: Location, options: Options) -> "Checkpoint":
        """Open the checkpoint of an output that has one. This writes nothing."""
        store = open_store(output, options)
        url = (store.read(POINTER) or b"").decode() or f"{store.url}/{HOME}"
        return cls(store, open_store(url, options))

    @classmethod
    def claim(cls, output: Location, path: Location | None, options: Options) -> "Checkpoint":
        """Pair an output with a checkpoint, unless either belongs to something else."""
        store = open_store(output, options)
        url = f"{store.url}/{HOME}" if path is None else to_url(path)
        inside = url.startswith(f"{store.url}/") and not is_hidden(url[len(store.url) + 1 :])
        if inside or f"{store.url}/".startswith(f"{url}/"):
            raise PathConflictError(
                f"checkpoint_path {url!r} overlaps the output, where readers would trip on it. "
                "Choose a separate folder, or leave checkpoint_path out."
            )
        self = cls(store, open_store(url, options))
        self._check_pairing()
        if self.ledger.parts:
            self.bind()  # Lets repair find the checkpoint of an output that someone deleted.
        if not self.log.length:
            for name in self.store.files():
                if not _OURS.fullmatch(name) and not name.rpartition("/")[2].startswith("."):
                    raise PathConflictError(
                        f"checkpoint_path {url!r} holds other files, such as {name!r}. "
                        "Give the checkpoint an empty folder of its own."
                    )
        return self

    def bind(self) -> None:
        """Point the output at this checkpoint. Of two rivals, one wins and the other raises."""
        for _ in range(3):  # S3 also answers "exists" while a rival's write is under way.
            if self.output.info(POINTER) or self.output.create(POINTER, self._pointer.encode()):
                break
        self._check_pairing()

    def _check_pairing(self) -> None:
        pointer = self.output.read(POINTER)
        if pointer is not None and pointer.decode() != self._pointer:
            theirs = pointer.decode() or None
            raise PathConflictError(
                f"The output {self.output.url!r} belongs to another checkpoint. "
                f"Pass checkpoint_path={theirs!r} to resume it, or choose another output."
            )
        self.check_owner()

    def check_owner(self) -> None:
        if self._pointer and self.ledger.output not in (None, self.output.url):
            raise PathConflictError(
                f"The checkpoint {self.store.url!r} belongs to the output {self.ledger.output!r}. "
                "Give each job a checkpoint_path of its own."
            )

    def refresh(self) -> None:
        for number, entry in self.log.read():
            self.ledger.apply(number, entry)

    def append(self, kind: str, **fields: Any) -> Entry:
        entry = self.log.append(kind, **fields)
        self.ledger.apply(entry["number"], entry)
        return entry

    def save_rows(self, sets: list[RowSet]) -> list[Any]:
        """Store row sets for an entry. Large ones go beside the log, where success frees them."""
        name, blob, references = (
            ROWS.format(unique_name("rows", self.ledger.epoch)),
            bytearray(),
            [],
        )
        for data in (rows.encode() for rows in sets):
            reference: Any = [name, len(blob), len(data), checksum(data)]
            if len(data) <= 128:
                reference = base64.b64encode(data).decode()
            else:
                blob += data
            references.append(reference)
        if blob:
            self.store.write(name, memoryview(blob))
        return references

    def load_rows(self) -> Iterator[tuple[Part, RowSet | None]]:
        """Yield each part with its input rows, or with ``None`` if their file has damage."""
        by_file = defaultdict(list)
        for part in self.ledger.parts.values():
            if isinstance(part.rows, str):
                yield part, decode(base64.b64decode(part.rows))
            else:
                by_file[part.rows[0]].append(part)
        blobs = self.store.each(self.store.read, by_file)
        for parts, blob in zip(by_file.values(), blobs, strict=True):
            for part in parts:
                _, offset, length, expected = part.rows
                data = (blob or b"")[offset : offset + length]
                yield part, decode(data) if checksum(data) == expected else None

    def refuse(self, problems: list[str]) -> None:
        if problems:
            more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
            raise DamageError(
                f"{problems[0]}{more}. Restore it, or run `rowmark repair` on {self.output.url!r} "
                "so that the next run recomputes just the rows concerned."
            )
