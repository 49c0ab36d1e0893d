"""One side of a matrix product in global memory, and reading pieces of it into registers."""

from __future__ import annotations

import dataclasses
import math

from jax_mx.formats import E4M3, Element, Format
from jax_mx.lowering_rules.rocm import codes, convert, copies
from jax_mx.lowering_rules.rocm.builder import Builder
from jax_mx.lowering_rules.rocm.codes import Exponent
from jax_mx.lowering_rules.rocm.memory import Run, Tail, ceil_div
from jax_mx.lowering_rules.rocm.values import (
    BF16,
    F32,
    I8,
    I32,
    Value,
    integer,
    select,
    stack,
)

BF16_BITS = 8  # Significant ones.
_TOP_BITS = 0x80808080


@dataclasses.dataclass(frozen=True)
class Side:
    """`[*batch, rows, depth]`, or if `across`, `[*batch, depth, rows]`.

    A *line* is a run along the last axis. If there is a `format`, its blocks lie along the lines.
    """

    element: Element
    format: Format | None
    batch: tuple[int, ...]
    rows: int
    depth: int
    across: bool

    @property
    def name(self) -> str:
        short = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
        return short.get(self.element.name, self.element.name) + "t" * self.across

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    def lines(self) -> int:
        return self.depth if self.across else self.rows

    @property
    def length(self) -> int:
        return self.rows if self.across else self.depth

    @property
    def blocks(self) -> int:
        return self.format.blocks(self.length) if self.format else 0

    @property
    def pitch(self) -> int:
        """The bytes of a line's elements."""
        return (
            self.blocks * self.format.block_bytes if self.format else self.length * self.bits // 8
        )

    @property
    def has_row_scales(self) -> bool:
        """Whether it has a tensor scale that is constant along K, and so can wait for the sum."""
        return bool(self.format and self.format.has_tensor_scale and not self.across)

    @property
    def significant_bits(self) -> int:
        """Those of a value, without a scale that `has_row_scales` leaves out."""
        scale = self.format.scale if self.format else "e8m0"
        if scale == "f32" or (scale == "e4m3" and self.across):
            return 24
        return self.element.mantissa_bits + 1 + (E4M3.mantissa_bits + 1) * (scale == "e4m3")


def has_nans(flags: Value) -> Value:
    return (flags & _TOP_BITS) > 0


def split(values: Value, parts: int, is_exact: bool) -> list[Value]:
    """The words of bf16 vectors whose sum is the f32 `values`, or else is nearest to it."""
    result = []
    for i in range(parts - 1):
        result.append(convert.upper_halves(values).view(I32))
        upper = (values.view(I32) & 0xFFFF0000).view(F32)
        rest = values - upper
        values = rest if i else select(values.equals(upper), 0, rest)  # Infinity leaves nothing.
    return [*result, (convert.upper_halves(values) if is_exact else values.to(BF16)).view(I32)]


class Reader:
    """Declares the buffers of one side, and reads the rows from `first` to `end` of one matrix.

    Rows count from `first`. Those past the end repeat others, and their results are never stored.
    `span` narrows K, from a start to an end, for a side that lies across.
    """

    def __init__(
        self,
        kernel: Builder,
        side: Side,
        matrix: Value,
        first: Value,
        end: Value | int,
        span: tuple[Value, Value] | None = None,
    ) -> None:
        self.kernel, self.side, self.first, self.end, self._span = kernel, side, first, end, span
        self.depth: Value | int = side.depth if span is None else span[1] - span[0]
        self._first_line, lines = matrix * side.lines, math.prod(side.batch) * side.lines
        self._data = kernel.buffer(lines * side.pitch)
        if format := side.format:
            self._scales = kernel.buffer(lines * side.blocks * format.scale_dtype.itemsize)
            if format.has_tensor_scale:
                self._tensor_scales = kernel.buffer(4 * lines)

    def _inside(self, row: Value) -> Value:
        return row.at_most(self.end - self.first - 1)

    def _line(self, row: Value) -> Value:
        return self._first_line + self.first + self._inside(row)

    def source(self) -> copies.Source:
        return copies.Source(self._data, (self._first_line + self.first) * self.side.pitch)

    def offset(self, row: Value) -> Value:
        """The bytes from the start of `source` to a row."""
        return self._inside(row) * self.side.pitch

    def _run(self, line: Value, start: Value, count: int) -> Run:
        """`start` is a multiple of `count`."""
        steady, moving = line * self.side.pitch, start // count * (count * self.side.bits // 8)
        if self.side.across:
            steady, moving = moving, steady
        return Run(self._data.at(steady).held(), self.side.bits, moving, count)

    def elements(self, row: Value, k: Value, count: int, at_edge: bool) -> Value:
        """With `at_edge`, whatever lies past the end of K reads as zero, padding included."""
        run, depth = self._run(self._line(row), k, count), self.side.depth
        if not at_edge:
            return run.load()
        zeros = self.kernel.constant(0, I32[ceil_div(count * run.bits, 32)])
        run = dataclasses.replace(run, tail=Tail(k + count > depth, depth % count))
        return self.kernel.choose(k < depth, run.load, lambda: zeros)

    def _codes(self, line: Value, start: Value, count: int, every: int, at_edge: bool) -> Value:
        side, format = self.side, self.side.format
        assert format is not None
        size, first = format.scale_dtype.itemsize, line * side.blocks
        if (every == format.block_size or count == 1) and not at_edge:
            offset = (first + start // format.block_size) * size
            return Run(self._scales, 8 * size, offset, count).load()
        places = ((start + i * every) // format.block_size for i in range(count))
        offsets = ((first + place.at_most(side.blocks - 1)) * size for place in places)
        found = stack([self._scales.load(offset, integer(8 * size)) for offset in offsets])
        return found.padded(ceil_div(count * size, 4) * 4 // size).view(I32)

    def scales(self, row: Value, k: Value, count: int, every: int, at_edge: bool) -> Value:
        """The words of the scales of elements `k`, `k + every` and so on. The last one repeats."""
        return self._codes(self._line(row), k, count, every, at_edge)

    def _scale_runs(self, count: int) -> tuple[int, int]:
        """How many runs with one scale there are in a piece of `count` elements, and how long."""
        assert self.side.format is not None
        every = math.gcd(count, self.side.format.block_size)
        return count // every, every

    def piece(self, row: Value, k: Value, count: int, at_edge: bool, scaled: bool) -> list[Value]:
        """`count` elements along a line, and if `scaled`, the scales that `values` needs."""
        side, format = self.side, self.side.format if scaled else None
        if not side.across:
            scales = [self.scales(row, k, *self._scale_runs(count), at_edge)] if format else []
            return [self.elements(row, k, count, at_edge), *scales]
        line = k if self._span is None else self._span[0] + k
        if at_edge or self._span is not None:
            line = line.at_most(side.depth - 1)
        line, last = self._first_line + line, (side.rows - 1) // count * count
        start = (self.first + row).at_most(last)
        run, runs = self._run(line, start, count), self._scale_runs(count) if format else None
        # Padding lies in rows past the end, so a piece that stays within it needs no care.
        if (last + count) * side.bits > 8 * side.pitch:
            run = dataclasses.replace(run, tail=Tail(start.equals(last), side.rows % count))
        result = [select(k < self.depth, run.load(), 0) if at_edge else run.load()]
        if format and runs:
            result.append(self._codes(line, start, *runs, runs[0] > 1))
            if format.has_tensor_scale:
                result.append(self._tensor_scales.load(line * 4, F32))
        return result

    def factors(self, words: Value, count: int, hasty: bool = False) -> Value:
        """The values of the first `count` scales. If `hasty`, a NaN may become an infinity."""
        format = self.side.format
        assert format is not None
        if format.scale == "f32":
            return words[:count].view(F32)
        found = codes.unpack(words, 8, count)
        if format.scale == "e8m0":
            exponent = Exponent.from_e8m0(found)
            return (found << 23).at_least(1 << 22).view(F32) if hasty else exponent.value()
        return codes.decode(found, E4M3)

    def as_bf16(self, piece: list[Value], count: int, part: range, parts: int) -> list[Value]:
        """Some of a piece's `count` values, from the start of a word, as `parts` bf16 vectors."""
        side, target, (words, *scales) = self.side, self.kernel.target, piece
        words = words[part.start * side.bits // 32 : ceil_div(part.stop * side.bits, 32)]
        if side.name.startswith("bf16"):
            return [words]
        if not side.format:
            values = codes.decode(codes.unpack(words, side.bits, len(part)), side.element)
            return split(values, parts, parts * BF16_BITS >= side.significant_bits)
        if not scales:
            return [convert.widen(target, words, side.element, len(part), None, BF16).view(I32)]
        runs, every = self._scale_runs(count)
        if side.format.scale == "e8m0" and every >= len(part):
            scale = Exponent.from_e8m0(codes.unpack(scales[0], 8, runs)[part.start // every])
            return [convert.widen(target, words, side.element, len(part), scale, BF16).view(I32)]
        values = convert.widen(target, words, side.element, len(part))
        values *= self.factors(scales[0], runs).take(i // every for i in part)
        return split(values * scales[1] if scales[1:] else values, parts, is_exact=True)

    def _code(self, line: Value, index: Value) -> Value:
        bits, start = self.side.bits, line * self.side.pitch
        if bits >= 8:
            return self._data.load(start + index * (bits // 8), integer(bits)).to(I32)
        ends = (index * bits, index * bits + (bits - 1))
        low, high = (self._data.load(start + bit // 8, I8).to(I32) for bit in ends)
        return (low | high << 8) >> (ends[0] % 8).to(I32) & (1 << bits) - 1

    def values(self, row: Value, places: list[Value]) -> Value:
        """A row's dequantized values at these places along K, each loaded by itself."""
        side, format = self.side, self.side.format
        first = self._first_line if self._span is None else self._first_line + self._span[0]
        at = [
            (first + k, self.first + row) if side.across else (self._line(row), k) for k in places
        ]
        values = codes.decode(stack([self._code(*x) for x in at]), side.element)
        if format:
            values *= stack([self.factors(self._codes(*x, 1, 1, False), 1)[0] for x in at])
            if format.has_tensor_scale:
                values *= stack([self._tensor_scales.load(line * 4, F32) for line, _ in at])
        return values

    def note_nans(self, flags: Value, words: Value) -> Value:
        """Add words of scales to `flags`, which `has_nans` reads.

        Subtracted from 0xFE, only the byte 0xFF, or one that such a byte borrows from, shares its
        top bit with the difference.
        """
        assert self.side.format is not None
        for i in range(len(words)):
            word = words[i] if self.side.format.scale == "e8m0" else words[i] | _TOP_BITS
            flags |= (0xFEFEFEFE - word) & word
        return flags

    def row_scales(self, row: Value, count: int) -> Value | None:
        if not self.side.has_row_scales:
            return None
        return stack([self._tensor_scales.load(self._line(row + i) * 4, F32) for i in range(count)])
