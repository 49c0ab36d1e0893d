"""The order of one step along K: its operations, and the slot of everything else between them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_mx.lowering_rules.rocm.matrix import Feed, Fragment, Scaling
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.operands import Reader
from jax_mx.lowering_rules.rocm.panel import Panel
from jax_mx.lowering_rules.rocm.scale_panel import ScalePanel
from jax_mx.lowering_rules.rocm.targets import EDGE
from jax_mx.lowering_rules.rocm.tiles import WAVES_PER_EDGE, Tile
from jax_mx.lowering_rules.rocm.values import Value

# The time that a read of LDS is given, in the shortest matrix instructions.
_READ_TIME = 8

Chore = Callable[[], object]


class Read(NamedTuple):
    """A load from LDS. It is of scales if it has no `part`."""

    operand: Operand
    row: int
    part: int | None
    place: int


class Operand:
    """One side of a tile in LDS, and a wave's rows of it."""

    def __init__(self, tile: Tile, feed: Feed, reader: Reader, is_columns: bool) -> None:
        size, wave = (
            tile.columns if is_columns else tile.rows,
            reader.kernel.thread // tile.target.wave,
        )
        self.reader, self._parts = reader, feed.parts or 1
        self.panel, self.scales = Panel(tile, feed, reader, size), None
        if feed.scaling is not Scaling.BEFORE:
            self.scales = ScalePanel(tile, feed, reader, size, is_columns)
        self._height = tile.plan.instruction.rows if is_columns else EDGE
        place = wave % WAVES_PER_EDGE if is_columns else wave // WAVES_PER_EDGE
        self.first = place * (size // WAVES_PER_EDGE)
        self.rows = range(0, size // WAVES_PER_EDGE, self._height)

    def reads(self, row: int, span: int) -> list[Read]:
        stacked, chunks = range(row, row + self._height, EDGE), self.panel.chunks(span)
        data = [
            Read(self, i, part, j) for part in range(self._parts) for i in stacked for j in chunks
        ]
        return data + ([Read(self, row, None, self.scales.index(span)[0])] if self.scales else [])

    def load(self, read: Read, stage: Value) -> Value:
        if read.part is not None:
            return self.panel.read(stage, self.first, read.row, read.part, read.place)
        assert self.scales is not None
        return self.scales.read(stage, self.first, read.row, read.place)

    def fragment(self, row: int, span: int, loaded: dict[Read, Value]) -> Fragment:
        values = [loaded[read] for read in self.reads(row, span)]
        scales, byte = (values.pop(), self.scales.index(span)[1]) if self.scales else (None, 0)
        size = len(values) // self._parts
        parts = [self.panel.words(span, values[i : i + size]) for i in range(0, len(values), size)]
        return Fragment(parts, scales, byte)


class Operation(NamedTuple):
    span: int
    row: int
    column: int


class Schedule:
    """Slot `i` holds operation `i - lag`, which for a negative number is one of the step before."""

    def __init__(self, tile: Tile, a: Operand, b: Operand) -> None:
        self._sides, spans = (a, b), range(tile.depth // tile.span)
        places = list(itertools.product(a.rows, b.rows))
        if len(spans) <= 2:
            # In quadrants no value is needed throughout a step, so the next can take its register.
            places.sort(key=lambda x: (2 * x[0] >= a.rows.stop, 2 * x[1] >= b.rows.stop))
        self.operations = [Operation(span, *place) for span in spans for place in places]
        uses = collections.defaultdict(list)
        for i, operation in enumerate(self.operations):
            for read in self.reads(operation):
                uses[read].append(i)
        reads, count = sorted(uses, key=lambda x: uses[x][0] + uses[x][-1]), len(self.operations)
        length = tile.plan.passes * (2 if tile.span * tile.plan.a.bits > 512 else 1)
        time = ceil_div(_READ_TIME, length)
        even = {x: i * max(count - time // 2, 1) // len(reads) for i, x in enumerate(reads)}
        self.lag = lag = min(max(even[x] + time - uses[x][0] for x in reads), count)
        self._load: collections.Counter[int] = collections.Counter()
        self.slots = {}
        for read in reads:
            latest = min(uses[read][0] + lag, count) - 1
            free = min(max(even[read], uses[read][-1] + lag - count), latest)
            self.slots[read] = self._quietest(
                range(free, min(free + time // 2, latest) + 1), self._load
            )
        late = self.operations[count - lag :]
        self.carried = list(dict.fromkeys(x for each in late for x in self.reads(each)))

    def reads(self, operation: Operation) -> list[Read]:
        (a, b), span = self._sides, operation.span
        return a.reads(operation.row, span) + b.reads(operation.column, span)

    @staticmethod
    def _quietest(slots: range, load: collections.Counter[int]) -> int:
        slot = min(slots, key=load.__getitem__)
        load[slot] += 1
        return slot

    def dealt(self, chores: Sequence[Chore], slots: range) -> list[tuple[int, Chore]]:
        """Spread chores over `slots` in their order, each where there is least to do."""
        load, count = self._load.copy(), len(chores)
        starts = [slots.start + i * len(slots) // max(count, 1) for i in range(count + 1)]
        choices = (range(start, max(end, start + 1)) for start, end in itertools.pairwise(starts))
        return [(self._quietest(x, load), chore) for x, chore in zip(choices, chores, strict=True)]
