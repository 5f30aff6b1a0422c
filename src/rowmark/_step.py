"""The worker's step: call ``fn`` on each batch, stage the output and send the receipt.

One step does both jobs, so it knows which input rows a part covers, however many rows ``fn`` drops
or adds.
"""

import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, Protocol

import pyarrow as pa

from rowmark._batches import to_batch, to_table
from rowmark._checkpoint import STAGED
from rowmark._config import CheckpointConfig
from rowmark._coordinator import HOPELESS, Orders
from rowmark._errors import ModelError, SchemaError
from rowmark._keys import Block
from rowmark._rowsets import EMPTY, RowSet, row_set
from rowmark._stage import Held, check_shared, stage
from rowmark._storage import Store

PART_BYTES = 128 << 20


class Stopped(Exception):
    """The run is winding down."""


class Link(Protocol):
    """A worker's line to the coordinator."""

    def ask(self, verb: str, *args: Any) -> Any:
        """Wait for the answer. Raise ``Stopped`` if the run can't give one."""

    def tell(self, verb: str, *args: Any) -> bool:
        """Leave a message, and learn whether the run is winding down."""


@dataclass(frozen=True)
class Work:
    """Everything that a worker needs to know about the run."""

    fn: Callable[..., Any] | None
    output: Store
    config: CheckpointConfig
    marker: str = ""  # A file that the driver staged, named for this run's epoch.
    schema: pa.Schema | None = None
    batch_size: int = 256
    batch_format: str = "numpy"
    fn_kwargs: Mapping[str, Any] = field(default_factory=dict)
    fn_constructor_kwargs: Mapping[str, Any] = field(default_factory=dict)


class Model:
    """Builds ``fn`` on first use, so that bad input shows up before a long load."""

    def __init__(self, work: Work) -> None:
        self._work, self._fn, self.ready = work, work.fn, False

    def load(self) -> None:
        check_shared(self._work.output, STAGED.format(self._work.marker))
        if isinstance(self._fn, type):
            try:
                self._fn = self._fn(**self._work.fn_constructor_kwargs)
            except Exception as error:
                raise ModelError(
                    f"The model failed to load. Fix it, then run again.\n\n{_traceback(error)}"
                ) from None
        self.ready = True

    def __call__(self, rows: pa.Table) -> list[pa.Table] | Exception:
        """Return the results, or the exception that ``fn`` raised."""
        if self._fn is None:
            return [to_table(rows, rows)]
        batch, tables = to_batch(rows, self._work.batch_format), []
        try:
            result = self._fn(batch, **self._work.fn_kwargs)
            for item in result if isinstance(result, GeneratorType) else [result]:
                tables.append(to_table(item, rows))
        except SchemaError:
            raise
        except Exception as error:
            return error
        return tables


def _traceback(error: Exception) -> str:
    """Format the user's frames, without ours."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text if len(text) < 8000 else f"{text[:4000]}\n...\n{text[-4000:]}"


class Step:
    """One attempt at one block of work. Another thread calls ``pulse`` while ``run`` works."""

    def __init__(self, work: Work, model: Model, link: Link, ticket: str) -> None:
        self._work, self._model, self._link, self.ticket = work, model, link, ticket
        self._orders = Orders(replay=False, suspects=EMPTY, schema=None)
        self._held, self._redo = Held(), list[Block]()
        self._holding, self._flushing = threading.Lock(), threading.Lock()
        self._doing: Block | str = "the start of a block"
        self._batches = 0
        self.stopping = False

    def run(self, blocks: Iterable[Block], delivery: tuple[str, RowSet, str] | None = None) -> None:
        self._orders = self._link.ask("begin", self.ticket, delivery)
        try:
            for batch in self._cut(blocks):
                self._process(batch)
            self.flush()
            while self._redo:
                self._process(self._redo.pop())
                if not self._redo:
                    self.flush()
        except Stopped:
            self.flush()
            raise

    def pulse(self, stack: str = "") -> None:
        """Report to the coordinator, and commit rows that have waited long enough."""
        self._report(EMPTY, stack)
        if self.stopping or self._is_due():
            self.flush()

    def flush(self) -> None:
        with self._flushing:
            with self._holding:
                held, self._held = self._held, Held()
            if not held:
                return
            receipt = stage(
                held, self._work.output, self._work.marker, self._pin, self._work.schema
            )
            if overlap := self._link.ask("commit", receipt, self.ticket):
                # Another attempt got to some of these rows first. The output can't tell which of
                # its rows came from them, so drop all of it and compute the others again.
                self._redo += filter(None, (batch.without(overlap) for batch in held.inputs()))

    def _pin(self, propose: Callable[[], pa.Schema]) -> pa.Schema:
        if self._orders.schema is None:
            # Ask first: these rows may be all null in a column that another worker has typed.
            schema = self._link.ask("pin", None) or self._link.ask("pin", propose())
            self._orders = self._orders._replace(schema=schema)
        return self._orders.schema

    def _cut(self, blocks: Iterable[Block]) -> Iterator[Block]:
        size, rest = self._work.batch_size, None
        for block in blocks:
            if self._orders.replay:
                block = block.without(self._link.ask("finished", row_set(block.keys)))
            block = rest + block if rest else block
            whole = len(block) - len(block) % size
            yield from (block.slice(start, size) for start in range(0, whole, size))
            rest, self._doing = block.slice(whole, size), "the input files"
        if rest:
            yield rest

    def _process(self, batch: Block) -> None:
        if not self._model.ready:
            self._announce("the model's constructor")
            self._model.load()
        if self._orders.suspects and self._orders.suspects.contains(batch.keys).any():
            # These rows were in flight when a worker died. Go singly, to learn which one did it.
            self.flush()
            for index in range(len(batch)):
                self._call(batch.slice(index, 1))
            self.flush()
        else:
            self._call(batch)

    def _call(self, batch: Block) -> None:
        if self.stopping:
            raise Stopped
        self._announce(batch)
        result = self._model(batch.rows)
        if isinstance(result, Exception) and len(batch) > 1:
            del result  # Its frames may hold the memory whose lack caused it.
            half = len(batch) // 2
            self._call(batch.slice(0, half))
            self._call(batch.slice(half, len(batch)))
            return
        with self._holding:
            if isinstance(result, Exception):
                self._held.fail(batch, f"{type(result).__name__}: {result}", _traceback(result))
            else:
                self._held.add(batch, result)
        self._batches += 1
        too_many = len(self._held.failures) > min(self._work.config.max_failed_rows, HOPELESS - 1)
        if too_many or self._held.size >= PART_BYTES or self._is_due():
            self.flush()
            if too_many:
                self._report(EMPTY)

    def _is_due(self) -> bool:
        since = self._held.since
        return since is not None and time.monotonic() - since >= self._work.config.commit_interval_s

    def _announce(self, doing: Block | str) -> None:
        self._doing = doing
        if self._orders.replay:  # Say it first, in case this is what kills the worker.
            self._report(row_set(doing.keys) if isinstance(doing, Block) else EMPTY)

    def _report(self, rows: RowSet, stack: str = "") -> None:
        doing = self._doing
        text = (doing.names() if isinstance(doing, Block) else doing) + stack
        if self._link.tell("pulse", self.ticket, self._batches, self._held.rows, text, rows):
            self.stopping = True
