"""The size of a workgroup's tile, chosen from the product's shape and the GPU's resources."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator

from jax_mx.lowering_rules.rocm import copies
from jax_mx.lowering_rules.rocm.copies import CHUNK
from jax_mx.lowering_rules.rocm.matrix import Feed, Plan, Scaling, choose_plan
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.problem import Problem
from jax_mx.lowering_rules.rocm.targets import EDGE, Target

# One wave for each SIMD, in a square. Each then has all the registers of its SIMD.
WAVES_PER_EDGE = 2
STAGES = 2
_SIZES = (256, 128, 64, 32)
_DEPTHS = (512, 256, 128, 64, 32)
# Bytes of a row in LDS: at least a chunk for each group of lanes, and at most one for each row.
_LEAST_ROW, _MOST_ROW = 4 * CHUNK, EDGE * CHUNK
# Loading one row of a tile takes about as long as multiplying it by this many.
_LOAD_COST = 64
# And the end of a step as long as this much more of K.
_BARRIER_COST = 8


@dataclasses.dataclass(frozen=True)
class Tile:
    """`rows` x `columns` results, summed in steps of `depth`."""

    target: Target = dataclasses.field(hash=False)
    plan: Plan = dataclasses.field(hash=False)
    rows: int
    columns: int
    depth: int

    @property
    def threads(self) -> int:
        return WAVES_PER_EDGE**2 * self.target.wave

    @property
    def span(self) -> int:
        """The K of one operation: a product that is added to a total as a whole."""
        if self.plan.is_packed:
            return self.plan.instruction.depth
        return min(self.depth, 64) if self.plan.scaled_after else 32

    @property
    def sides(self) -> tuple[tuple[Feed, int], ...]:
        return (self.plan.a, self.rows), (self.plan.b, self.columns)

    def row_bytes(self, feed: Feed) -> int:
        """In LDS, where 32 values of 6 bits are padded to two chunks."""
        return self.depth * (8 if feed.bits == 6 else feed.bits) // 8

    def scale_words(self, feed: Feed) -> int:
        """Those of one row in LDS."""
        if feed.scaling is Scaling.WITHIN:
            return self.depth // self.plan.block_size // 4
        return self.depth // self.span if feed.scaling is Scaling.AFTER else 0

    def scale_pitch(self, rows: int) -> int:
        """From one word of the rows' scales to the next, which starts 16 banks further on."""
        return 4 * (max(rows, self.threads) + EDGE)

    def is_copied(self, feed: Feed) -> bool:
        """Whether its bytes can go to LDS as they are, without passing through registers."""
        side = feed.side
        is_raw = feed.bits == side.bits != 6 and not side.across
        is_raw &= feed.parts is None or side.name == "bf16"
        fits = side.pitch % CHUNK == 0 and max(_SIZES) * side.pitch < copies.REACH
        return bool(self.target.copies) and is_raw and fits

    def piece(self, feed: Feed, rows: int) -> tuple[int, int]:
        """What a thread moves at once: so many lines, and so many elements of each."""
        each, side = rows * self.depth // self.threads, feed.side
        if side.across:
            return min(each // 8, 8), 8
        if not feed.parts:
            return 1, 32 if side.bits == 6 else 8 * CHUNK // side.bits
        return 1, min(each, max(8 * CHUNK // side.bits, 8), 32) if side.bits != 6 else min(each, 32)

    def _fits_lds(self) -> bool:
        size = 0
        for feed, rows in self.sides:
            lines, count = self.piece(feed, rows)
            if not 8 <= lines * count <= rows * self.depth // self.threads:
                return False
            if not _LEAST_ROW <= self.row_bytes(feed) <= _MOST_ROW or self.depth < self.span:
                return False
            size += STAGES * rows * self.row_bytes(feed) * (feed.parts or 1)
            if words := self.scale_words(feed):
                size += STAGES * words * self.scale_pitch(rows) + max(rows, self.threads)
        return size <= self.target.lds_bytes

    def _staged_registers(self, feed: Feed, rows: int) -> float:
        side, count = feed.side, self.piece(feed, rows)[1]
        scales = 0
        if side.format and feed.scaling is Scaling.BEFORE:
            runs = count // math.gcd(count, side.format.block_size)
            scales = ceil_div(runs * side.format.scale_dtype.itemsize, 4)
            scales += side.across and side.format.has_tensor_scale
        words = 0 if self.is_copied(feed) else ceil_div(count * side.bits, 32) + scales
        return rows * self.depth / self.threads / count * words

    def _fits_registers(self) -> bool:
        """Half of a lane's registers can hold sums, unless other instructions must reach those."""
        target, plan = self.target, self.plan
        sums = self.rows * self.columns // self.threads
        operands = sum(
            rows // WAVES_PER_EDGE * self.span * feed.bits * (feed.parts or 1) / 32 / target.wave
            for feed, rows in self.sides
        )
        others = 1.25 * operands + sum(self._staged_registers(*x) for x in self.sides)
        if plan.scaled_after:
            return sums + others <= target.registers * 0.43
        return sums <= target.registers // 2 and others <= target.registers * 0.32

    @property
    def fits(self) -> bool:
        return self._fits_lds() and self._fits_registers()


def best_tiles(target: Target, problem: Problem) -> Iterator[Tile]:
    """The tile that takes the least time, where each compute unit works through its share.

    Whether it spills shows only when it is compiled, so ever smaller ones follow.
    """
    matrices, length = problem.row_counts

    def cost(tile: Tile) -> float:
        count = matrices * ceil_div(length, tile.rows) * ceil_div(problem.b.rows, tile.columns)
        work = tile.rows * tile.columns + _LOAD_COST * (tile.rows + tile.columns)
        # A shallow step has more barriers, and a deep one may mostly multiply padding.
        work *= ceil_div(problem.a.depth, tile.depth) * (tile.depth + _BARRIER_COST)
        scaling = 1 + bool(tile.plan.scaled_after) * 32 / tile.span
        return ceil_div(count, target.compute_units) * work * scaling

    tiles = (
        Tile(target, choose_plan(target, problem, columns // WAVES_PER_EDGE), rows, columns, depth)
        for rows, columns, depth in itertools.product(_SIZES, _SIZES, _DEPTHS)
    )
    limit = math.inf
    for tile in sorted((x for x in tiles if x.fits), key=cost):
        if (size := tile.rows * tile.columns * tile.depth) < limit:
            limit = size
            yield tile
