"""From a list of files to the rows in them that still need work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rowmark._books import Books
from rowmark._checkpoint import Checkpoint
from rowmark._files import InputFile, Segment
from rowmark._job import digest
from rowmark._keys import POSITION_BITS, Block, id_keys, refuse_duplicates
from rowmark._ledger import Ledger, pack_schema
from rowmark._plan import Piece
from rowmark._rowsets import Ranges, row_set
from rowmark._survey import Survey, merge_schemas, scan, survey

Mapper = Callable[[Callable[[InputFile], Survey], list[InputFile]], Iterable[Survey]]


def _stamp(file: InputFile) -> list[Any]:
    return [file.info.size, file.info.etag, file.info.modified]


class Inputs:
    def __init__(self, files: list[InputFile], id_columns: Sequence[str]) -> None:
        self.files, self._id_columns = files, id_columns
        self.fingerprint = digest([[file.url, *_stamp(file)] for file in files])
        self.schema: pa.Schema | None = None
        self._known: dict[str, dict[str, Any]] = {}  # The log's word on each file, by URL.
        self._gone: list[dict[str, Any]] = []
        self._changed = False  # If so, the logged columns may no longer be those of the files.

    def changes(self, ledger: Ledger) -> list[str]:
        """Match files with the log's. Positions mean nothing in a file that has changed."""
        logged = [] if self._id_columns or not ledger.parts else list(ledger.inputs.values())
        present, absent, changes = {file.url for file in self.files}, defaultdict(list), []
        self._known = {known["url"]: known for known in logged if known["url"] in present}
        for known in logged:
            if known["url"] not in present:
                absent[known["name"], known["stamp"][0]].append(known)
        for file in self.files:
            if file.url not in self._known and (twins := absent[file.info.name, file.info.size]):
                known = self._known[file.url] = twins.pop()
                changes.append(
                    f"{known['url']!r} seems to have moved to {file.url!r}, "
                    "where its finished positions would count as finished"
                )
            elif file.url in self._known and self._known[file.url]["stamp"] != _stamp(file):
                changes.append(
                    f"{file.url!r} changed (now {file.info.size} bytes, tag {file.info.etag}), "
                    "so its finished positions may hold other rows"
                )
        self._gone = [known for group in absent.values() for known in group if "gone" not in known]
        changes += [f"{k['url']!r} has left the source, but not the output" for k in self._gone]
        self._changed = bool(changes)
        return changes

    def plan(self, checkpoint: Checkpoint, books: Books, mapper: Mapper) -> list[Piece]:
        """Survey the files that the log doesn't describe, and log what this run has to do."""
        ledger, pieces = checkpoint.ledger, []
        fresh = [file for file in self.files if not self._is_known(file)]
        surveys = iter(mapper(partial(survey, id_columns=self._id_columns), fresh))
        news = [known | {"gone": True} for known in self._gone]
        self.schema = None if self._changed else ledger.input_schema
        next_number = max(ledger.inputs, default=-1) + 1
        for file in self.files:
            known = self._known.get(file.url)
            number = known["number"] if known else next_number
            next_number += known is None
            if known and self._is_known(file):
                found = Survey(segments=[Segment(*segment) for segment in known["segments"]])
            else:
                found = next(surveys)
                self.schema = merge_schemas(self.schema, found.schema, file.url)
                place = {"number": number, "url": file.url, "name": file.info.name}
                news.append(place | {"stamp": _stamp(file), "segments": found.segments})
            pieces += self._unfinished(file, number, found, books)
        described = {}
        if not self._id_columns and news:
            described = {"inputs": news, "input_schema": pack_schema(self.schema)}
        checkpoint.append("plan", total=ledger.rows_finished + books.admitted, **described)
        return pieces

    def blocks(self) -> Iterator[Block]:
        """Read the IDs again, to name one in an error."""
        for file in self.files:
            for rows in scan(file, self._id_columns, Survey()):
                yield Block(rows, id_keys(rows, self._id_columns)[1], self._id_columns)

    def _is_known(self, file: InputFile) -> bool:
        return not self._changed and "gone" not in self._known.get(file.url, {"gone": True})

    def _unfinished(self, file: InputFile, number: int, found: Survey, books: Books) -> list[Piece]:
        first, count = number << POSITION_BITS, sum(segment.rows for segment in found.segments)
        if not count:
            return []
        positions: Any = Ranges([first], [first + count - 1])
        if found.keys is None:
            positions = books.admit("position", positions)
        else:
            rows = row_set(found.keys)
            todo = books.admit(found.id_kind, rows)
            if books.needs_audit or len(rows) < count:
                refuse_duplicates(self.blocks())
            if len(todo) < count:
                indexes = np.flatnonzero(todo.contains(found.keys)) if todo else np.empty(0)
                positions = row_set(indexes.astype(np.uint64) + np.uint64(first))
        pieces = []
        for segment in found.segments if positions else ():
            if segment.rows and (left := Ranges([first], [first + segment.rows - 1]) & positions):
                pieces.append(Piece(file, segment, first, left))
            first += segment.rows
        return pieces
