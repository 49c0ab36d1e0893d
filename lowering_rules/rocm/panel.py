"""One operand's elements in LDS: how a workgroup fills a stage, and how a lane reads it.

A row is a string of 16-byte chunks, in the order in which instructions take them: a lane of group
`g` reads chunks `g`, `g + groups` and so on. Where a chunk lies in its row also depends on the row,
so that the lanes that LDS serves together are in different banks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_mx.lowering_rules.rocm.builder import Buffer
from jax_mx.lowering_rules.rocm.copies import CHUNK
from jax_mx.lowering_rules.rocm.matrix import Feed, Scaling
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.operands import Reader
from jax_mx.lowering_rules.rocm.targets import EDGE
from jax_mx.lowering_rules.rocm.tiles import STAGES, Tile
from jax_mx.lowering_rules.rocm.values import I16, I32, Value, concatenate, stack


class Move(NamedTuple):
    """Part of a step's way to LDS through registers."""

    fetch: Callable[[Value, bool], list[Value]]
    """Start the loads of a step, which may be the ragged one."""
    stores: list[Callable[[Value, list[Value]], None]]
    """Each puts some of what was fetched into a stage."""


def _transposed(offset: Value, unit: int, rows: int, columns: int) -> Value:
    """Where a byte goes if each `rows` x `columns` array of `unit` bytes is transposed."""
    whole, index = unit * rows * columns, offset // unit
    moved = (index % columns * rows + index // columns % rows) * unit
    return offset // whole * whole + moved + offset % unit


class Panel:
    def __init__(self, tile: Tile, feed: Feed, reader: Reader, rows: int) -> None:
        self._tile, self._feed, self._reader, self._rows = tile, feed, reader, rows
        self._kernel, self._pitch = reader.kernel, tile.row_bytes(feed)
        self._part_bytes = rows * self._pitch
        self._stage_bytes = self._part_bytes * (feed.parts or 1)
        self._lds = self._kernel.lds(STAGES * self._stage_bytes)
        self.is_copied = tile.is_copied(feed)
        # K may be taken in any order, if both operands agree. With this one, the scales that a
        # lane gives to a step's scaled MFMAs are neighbours in memory.
        is_mfma = tile.plan.instruction.op == "scaled_mfma" and not tile.plan.scaled_after
        self._regrouped = tile.depth // tile.span if is_mfma else 1

    def _twist(self, row: Value) -> Value:
        """What a row's byte offsets are XORed with."""
        target, chunks = self._kernel.target, self._pitch // CHUNK
        turn = row // max(target.bank_bytes // self._pitch, 1)
        # gfx950 serves loads from rows 0 to 3 and 12 to 15 with the next chunk of rows 4 to 11, and
        # stores with half its banks.
        if (target.wave, target.bank_bytes) == (64, 256):
            turn = turn * 3 if chunks == 4 else row
        if self._feed.side.across:  # Neighbouring lanes store rows that are 8 apart.
            turn ^= row // 8 % 4 * 2 + row // 32 % 2
        return turn % chunks * CHUNK

    def _staggered(self, offset: Value) -> Value:
        """The second half of a long bf16 row has its chunks reversed in fours, which is its own
        inverse. So the threads that widen one row store to different banks."""
        return offset ^ offset // 128 % 2 * (3 * CHUNK) if self._feed.parts else offset

    def _at(
        self, stage: Value, row: Value, more: int, offset: Value, part: int
    ) -> tuple[Buffer, Value]:
        """Byte `offset` of row `row + more`. Rows with one twist share an address register."""
        period = 64 if self._feed.side.across else EDGE
        row += more % period
        address = row * self._pitch + (offset ^ self._twist(row))
        base = self._lds.at(dataclasses.replace(address, multiple=math.gcd(offset.multiple, CHUNK)))
        rest = more // period * period * self._pitch + part * self._part_bytes
        return base.held().at(stage * self._stage_bytes), self._kernel.constant(rest)

    def _position(self, offset: Value) -> Value:
        """Where the byte at `offset` of a row's step goes, before the twist."""
        groups, block = self._kernel.target.groups, 32 * self._pitch // self._tile.depth
        offset = self._staggered(_transposed(offset, block, groups, self._regrouped))
        if self._feed.bits == 6:  # A lane takes both chunks of a block.
            return _transposed(offset, CHUNK, groups, 2)
        if self._unit < CHUNK:  # A chunk has a lane's share of two instructions.
            return _transposed(offset, self._unit, 2, groups)
        return offset

    @property
    def _unit(self) -> int:
        """The bytes that stay together in a row, which are at most a lane's for one operation."""
        return min(self._lane_bytes, CHUNK)

    @property
    def _lane_bytes(self) -> int:
        return self._pitch * self._tile.span // self._tile.depth // self._kernel.target.groups

    def copies(self) -> Iterator[Callable[[Value, Value], None]]:
        """Each starts to copy part of a step to a stage. The twist picks what a lane fetches."""
        kernel, source, wave = self._kernel, self._reader.source(), self._kernel.target.wave
        first, block = kernel.uniform(kernel.thread // wave * wave * CHUNK), 4 * self._feed.bits

        def copy(own: Value, start: int, step: Value, stage: Value) -> None:
            target = first + stage * self._stage_bytes + start
            source.copy(step * self._pitch, own, self._lds, target)

        for start in range(0, self._stage_bytes, kernel.threads * CHUNK):
            row = kernel.thread * CHUNK // self._pitch + start // self._pitch
            position = kernel.thread * CHUNK % self._pitch ^ self._twist(row)
            offset = _transposed(position, block, self._regrouped, kernel.target.groups)
            yield functools.partial(copy, self._reader.offset(row) + self._staggered(offset), start)

    def moves(self) -> list[Move]:
        """This thread's pieces of a step. Neighbouring threads take neighbours in memory."""
        tile, is_across = self._tile, self._feed.side.across
        lines, count = tile.piece(self._feed, self._rows)
        per_line = (self._rows if is_across else tile.depth) // count
        # Those that fill one chunk of LDS together are neighbours too.
        thread, together = self._kernel.thread, 8 // lines if is_across else 1
        line = (thread // (per_line * together) * together + thread % together) * lines
        start = thread // together % per_line * count
        if self._feed.bits == 6:  # Two rows that are stored together need twists 4 chunks apart.
            line = line // 8 * 8 + line % 2 * 4 + line // 2 % 4
        others = range(0, tile.depth if is_across else self._rows, tile.threads // per_line * lines)
        if is_across:
            return [self._across(line + more, start, lines, count) for more in others]
        return [self._along(line, more, start, count) for more in others]

    def _hold_back(self, _: Value, piece: list[Value]) -> None:
        """Keep the work on a piece's scales from moving up to their load, and waiting there."""
        piece[1:] = map(self._kernel.pinned, piece[1:])

    def _along(self, row: Value, more: int, k: Value, count: int) -> Move:
        feed, reader, depth = self._feed, self._reader, self._tile.depth
        is_scaled, bits = feed.scaling is Scaling.BEFORE, 8 * self._pitch // depth

        def fetch(step: Value, at_edge: bool) -> list[Value]:
            return reader.piece(row + more, step * depth + k, count, at_edge, is_scaled)

        def store(some: range, part: int, unit: int, stage: Value, piece: list[Value]) -> None:
            if feed.parts:
                words = reader.as_bf16(piece, count, some, feed.parts)[part]
            else:
                words = piece[0].padded(8) if feed.bits == 6 else piece[0]
            offset = self._position((k + some.start) // 8 * bits + unit * self._unit)
            offset = dataclasses.replace(offset, multiple=self._unit)
            base, rest = self._at(stage, row, more, offset, part)
            base.store(rest, words.chunks(self._unit // 4)[unit])

        size = 8 if feed.parts and feed.side.bits % 4 == 0 else count
        ranges = [range(i, i + size) for i in range(0, count, size)]
        units = range(size * bits // 8 // self._unit)
        places = itertools.product(ranges, range(feed.parts or 1), units)
        return Move(fetch, [self._hold_back, *(functools.partial(store, *x) for x in places)])

    def _across(self, k: Value, row: Value, lines: int, count: int) -> Move:
        reader, depth, parts = self._reader, self._tile.depth, self._feed.parts or 1

        def fetch(step: Value, at_edge: bool) -> list[Value]:
            starts = (step * depth + k + i for i in range(lines))
            return [x for start in starts for x in reader.piece(row, start, count, at_edge, True)]

        def store(stage: Value, fetched: list[Value]) -> None:
            size, offset = len(fetched) // lines, self._staggered(k * 2)
            offset = dataclasses.replace(offset, multiple=2 * lines)
            pieces = (fetched[i : i + size] for i in range(0, len(fetched), size))
            decoded = [reader.as_bf16(piece, count, range(count), parts) for piece in pieces]
            for part in range(parts):
                halves = [line[part].view(I16) for line in decoded]
                for i in range(count):
                    base, rest = self._at(stage, row, i, offset, part)
                    base.store(rest, stack([line[i] for line in halves]))

        return Move(fetch, [store])

    def chunks(self, span: int) -> range:
        """Which of a lane's chunks in a row an operation reads."""
        start = span * self._lane_bytes
        return range(start // CHUNK, ceil_div(start + self._lane_bytes, CHUNK))

    def read(self, stage: Value, first_row: Value, row: int, part: int, chunk: int) -> Value:
        """One of this lane's chunks, from the 16 rows at `first_row + row`."""
        target = self._kernel.target
        lane = self._kernel.thread % target.wave
        offset = (lane // EDGE + chunk * target.groups) * CHUNK
        base, rest = self._at(stage, first_row + lane % EDGE, row, offset, part)
        return base.load(rest, I32[4])

    def words(self, span: int, chunks: list[Value]) -> Value:
        """An operation's operand, from its chunks."""
        words = concatenate(chunks)
        if self._feed.bits == 6:
            return words.take(i for i in range(len(words)) if i % 8 < 6)
        if self._unit < CHUNK:
            return words.chunks(self._unit // 4)[span % 2]
        return words
