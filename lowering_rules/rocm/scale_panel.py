"""One operand's block scales in LDS, where they are not applied on the way there.

A thread moves all of one row's scales for a step. They lie as `[word, row]`.
"""

from __future__ import annotations

import functools

from jax_mx.lowering_rules.rocm.builder import Buffer
from jax_mx.lowering_rules.rocm.matrix import Feed, Scaling
from jax_mx.lowering_rules.rocm.operands import Reader
from jax_mx.lowering_rules.rocm.panel import Move
from jax_mx.lowering_rules.rocm.targets import EDGE
from jax_mx.lowering_rules.rocm.tiles import STAGES, Tile
from jax_mx.lowering_rules.rocm.values import F32, I8, I32, Type, Value, concatenate, integer


class ScalePanel:
    """`is_columns` tells the side of which a lane's results have several rows."""

    def __init__(self, tile: Tile, feed: Feed, reader: Reader, rows: int, is_columns: bool) -> None:
        self._tile, self._reader, self._rows, self._is_columns = tile, reader, rows, is_columns
        self._kernel = kernel = reader.kernel
        self._words, self._pitch = tile.scale_words(feed), tile.scale_pitch(rows)
        self._lds = kernel.lds(STAGES * self._words * self._pitch)
        self._own = [kernel.thread + i for i in range(0, rows, tile.threads)]
        self.is_within = feed.scaling is Scaling.WITHIN
        # A thread for each row: 1 where the row has met a NaN scale.
        self.marks = kernel.lds(len(self._own) * tile.threads)

    def _at(self, stage: Value, own: Value, word: int, row: int = 0) -> tuple[Buffer, Value]:
        """A word of a row, counted from a lane's `own` offset."""
        base = self._lds.at(own).held().at(stage * (self._words * self._pitch))
        return base, self._kernel.constant(word * self._pitch + 4 * row)

    def moves(self, bias: float) -> list[Move]:
        """Scales that come after the product are stored as f32, times `bias`."""
        tile, reader = self._tile, self._reader
        every = tile.plan.block_size if self.is_within else tile.span

        def fetch(row: Value, step: Value, at_edge: bool) -> list[Value]:
            row, count = row.at_most(self._rows - 1), tile.depth // every
            return [reader.scales(row, step * tile.depth, count, every, at_edge)]

        def store(row: Value, word: int, stage: Value, fetched: list[Value]) -> None:
            words = fetched[0]
            if not self.is_within:
                words = reader.factors(words, self._words, hasty=True) * bias
            base, rest = self._at(stage, row * 4, word)
            base.store(rest, words[word])

        def move(row: Value) -> Move:
            stores = (functools.partial(store, row, word) for word in range(self._words))
            return Move(functools.partial(fetch, row), list(stores))

        return [move(row) for row in self._own]

    def index(self, span: int) -> tuple[int, int]:
        """Which `read` an operation needs, and which byte of that if it is a scaled MFMA."""
        is_shared = self.is_within and self._tile.plan.instruction.op == "scaled_mfma"
        return (0, span) if is_shared and not self._tile.plan.scaled_after else (span, 0)

    def read(self, stage: Value, first_row: Value, row: int, index: int) -> Value:
        """This lane's scales for the instruction whose rows start at `first_row + row`."""
        tile, target, instruction = self._tile, self._kernel.target, self._tile.plan.instruction
        lane, spans = self._kernel.thread % target.wave, tile.depth // tile.span
        rows, group = instruction.rows if self._is_columns else EDGE, lane // EDGE

        def load(own: Value, word: int, type: Type, more: int = 0) -> Value:
            base, rest = self._at(stage, first_row * 4 + own, word, row + more)
            return base.load(rest, type)

        if not self.is_within and self._is_columns:  # Those of the lane's results.
            count = EDGE // target.groups
            own = group * count * 4
            return concatenate([load(own, index, F32[count], i) for i in range(0, rows, EDGE)])
        own = lane % rows * 4
        if not self.is_within:
            return load(own, index, F32)
        if instruction.op == "scaled_wmma":  # Lane m has every scale of row m.
            words = range(index * self._words // spans, (index + 1) * self._words // spans)
            return concatenate([load(own, i, I32[1]) for i in words])
        # Group g has block g's, whatever data it holds.
        size = 1 if tile.plan.scaled_after else spans
        own += group * size // 4 * self._pitch + group * size % 4
        return load(own, index, integer(8 * size)).to(I32)

    def mark(self, flags: list[Value]) -> None:
        for row, flag in zip(self._own, flags, strict=False):
            self.marks.store(row, flag.to(I8))
