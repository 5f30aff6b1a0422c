"""The functions that Ray Data runs on workers.

Between stages, each row of the Dataset is a *parcel*: one whole block of work, pickled. With
``batch_size=1``, ``map_batches`` then hands over exactly one block for each task, on a GPU too.
"""

import functools
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pyarrow as pa
import ray

from rowmark._books import ONE_FOR_ONE
from rowmark._errors import IdError, PipelineError, RowmarkError
from rowmark._keys import Block, first_repeat, id_keys, refuse_duplicates
from rowmark._rowsets import EMPTY, RowSet, row_set
from rowmark._step import Link, Model, Step, Stopped, Work
from rowmark._watch import PULSE_S

PIPELINE_BATCHES = 8  # A crash loses the pipeline's work on a block, so its blocks stay small.


class Parcel(NamedTuple):
    ticket: str  # Names the block, and stays the same through every attempt at it.
    blocks: Iterable[Block]
    delivery: tuple[str, RowSet, str] | None = None  # For the books, after a pipeline.


@functools.lru_cache(maxsize=1)
def _counter(task: str | None) -> Iterator[int]:
    return itertools.count()


def wrap(block: Block, delivery: tuple[str, RowSet, str] | None = None) -> pa.Table:
    task = ray.get_runtime_context().get_task_id()  # Ray keeps this when it replays a task.
    parcel = Parcel(f"{task}/{next(_counter(task))}", [block], delivery)
    return pa.table({"parcel": pa.array([pickle.dumps(parcel)], pa.large_binary())})


def unwrap(parcels: pa.Table) -> Iterator[Parcel]:
    return (pickle.loads(parcel.as_buffer()) for parcel in parcels["parcel"])


def slices(block: Block, size: int) -> Iterator[Block]:
    for start in range(0, len(block), size):
        piece = block.slice(start, size)
        # Pickle would take along the whole table behind a slice. Arrow's own format doesn't.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, piece.rows.schema) as writer:
            writer.write_table(piece.rows)
        yield Block(pa.ipc.open_stream(sink.getvalue()).read_all(), piece.keys, piece.id_columns)


@contextmanager
def reporting(link: Link, kind: type[Exception] = RowmarkError) -> Iterator[None]:
    """Send our errors to the driver. Raising would make Ray kill workers that still hold rows."""
    with suppress(Stopped):
        try:
            yield
        except Stopped:
            raise
        except kind as error:
            link.tell("fail", error)


def admit(
    rows: pa.Table, link: Link, ids: Sequence[str], workers: int, batch_size: int, piped: bool
) -> Iterator[pa.Table]:
    """Drop the finished rows from a block of the caller's Dataset."""
    with reporting(link):
        kind, keys = id_keys(rows, ids)
        block, found = Block(rows, keys, ids), row_set(keys)
        if len(found) < len(block):
            refuse_duplicates([block])
        todo, size = link.ask("admit", kind, found, workers, batch_size)
        if todo:
            block = block.where(todo.contains(keys)) if len(todo) < len(block) else block
            size = min(size, PIPELINE_BATCHES * batch_size) if piped else size
            yield from map(wrap, slices(block, size))


def read(parcels: pa.Table, link: Link, batch_size: int) -> Iterator[pa.Table]:
    """Read a split for the pipeline."""
    with reporting(link):
        for parcel in unwrap(parcels):
            for block in parcel.blocks:
                yield from map(wrap, slices(block, PIPELINE_BATCHES * batch_size))


def enter_pipeline(parcels: pa.Table) -> Iterator[pa.Table]:
    for parcel in unwrap(parcels):
        yield from (block.rows for block in parcel.blocks)


def leave_pipeline(rows: pa.Table, link: Link, ids: Sequence[str]) -> Iterator[pa.Table]:
    with reporting(link):
        try:
            kind, keys = id_keys(rows, ids, "The pipeline's output")
        except IdError as error:
            cause = str(error).partition(". ")[0]
            raise PipelineError(f"{cause}. A pipeline must keep the IDs as they are.") from None
        block, found = Block(rows, keys, ids), row_set(keys)
        if len(found) < len(block):
            name = block.name(first_repeat(keys, EMPTY))
            raise PipelineError(f"{name} came out of the pipeline twice. {ONE_FOR_ONE}")
        yield wrap(block, (kind, found, block.names()))


class Worker:
    """Runs the step on each parcel, with a thread beside it that keeps time."""

    def __init__(self, work: Work, link: Link) -> None:
        self._work, self._link, self._model = work, link, Model(work)

    def __call__(self, parcels: pa.Table) -> pa.Table:
        with reporting(self._link):
            for ticket, blocks, delivery in unwrap(parcels):
                step = Step(self._work, self._model, self._link, ticket)
                with _pulsing(step, self._link):
                    step.run(blocks, delivery)
        return pa.table({"done": [True]})


def work_on(parcels: pa.Table, work: Work, link: Link) -> pa.Table:
    return Worker(work, link)(parcels)


@contextmanager
def _pulsing(step: Step, link: Link) -> Iterator[None]:
    done, main = threading.Event(), threading.get_ident()

    def keep_time() -> None:
        with reporting(link, Exception):  # Nobody else would see this thread's exception.
            while not step.stopping and not done.wait(PULSE_S):
                step.pulse(_whereabouts(main))
        if not done.is_set():
            step.stopping = True
            with reporting(link):
                step.flush()
                link.tell("end", step.ticket)
            if not done.wait(3):
                os._exit(1)  # fn hangs, and nothing else can free its CPU or GPU.

    thread = threading.Thread(target=keep_time, daemon=True)
    thread.start()
    try:
        with reporting(link):
            yield
    finally:
        done.set()
        thread.join()
    link.tell("end", step.ticket)


def _whereabouts(thread: int) -> str:
    frame = sys._current_frames()[thread]
    return f", in {frame.f_code.co_name} at {frame.f_code.co_filename}:{frame.f_lineno}"
