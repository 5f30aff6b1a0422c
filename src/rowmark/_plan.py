"""Cut the unfinished rows into enough blocks to keep every worker busy.

Ray Data sizes its tasks in bytes, so a small file for a slow model would become a single task.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
import pyarrow as pa

from rowmark._files import InputFile, Segment
from rowmark._keys import POSITION_BITS, Block, id_keys
from rowmark._rowsets import Ranges, row_set

BLOCKS_PER_WORKER = 8
BLOCK_BYTES = 128 << 20


def rows_per_block(rows: int, workers: int, batch_size: int) -> int:
    """Aim at a few blocks for each worker, in whole batches unless that leaves a worker idle."""
    if rows < workers * batch_size:
        return max(1, ceil(rows / workers))
    return ceil(rows / (workers * BLOCKS_PER_WORKER * batch_size)) * batch_size


@dataclass(frozen=True)
class Piece:
    """The unfinished positions in one segment, whose first row has the position ``first``."""

    file: InputFile
    segment: Segment
    first: int
    todo: Ranges


@dataclass(frozen=True)
class Split:
    """A worker's share of the input files. The worker reads it, so no rows cross the cluster."""

    pieces: list[Piece]
    schema: pa.Schema
    id_columns: Sequence[str]

    def __iter__(self) -> Iterator[Block]:
        files = {piece.first >> POSITION_BITS: piece.file.url for piece in self.pieces}
        for piece in self.pieces:
            start, last = int(piece.todo.first[0]), int(piece.todo.last[-1])
            wanted = range(start - piece.first, last + 1 - piece.first)
            for rows in piece.file.read(piece.segment, self.schema, wanted):
                keys = np.arange(start, start + len(rows), dtype=np.uint64)
                block, start = Block(rows, keys, self.id_columns, files), start + len(rows)
                if len(piece.todo) < len(wanted):
                    block = block.where(piece.todo.contains(keys))
                if block and self.id_columns:
                    block = replace(block, keys=id_keys(block.rows, self.id_columns)[1])
                if block:
                    yield block


def cut(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """Divide large pieces and gather small ones, into groups of up to ``size`` rows."""
    group: list[Piece] = []
    rows = weight = 0
    for piece in (part for whole in pieces for part in _divide(whole, size)):
        if group and (rows + len(piece.todo) > size or weight + piece.segment.size > BLOCK_BYTES):
            yield group
            group, rows, weight = [], 0, 0
        group.append(piece)
        rows, weight = rows + len(piece.todo), weight + piece.segment.size
    if group:
        yield group


def _divide(piece: Piece, size: int) -> Iterator[Piece]:
    if len(piece.todo) <= size:
        yield piece
        return
    positions = piece.todo.keys()
    for start in range(0, len(positions), size):
        todo = row_set(positions[start : start + size])
        assert isinstance(todo, Ranges)
        yield replace(piece, todo=todo)
