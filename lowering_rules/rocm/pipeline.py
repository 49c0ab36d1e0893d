"""The loop over K of the tiled product.

An iteration reads one stage of LDS while it fills the other, and ends in the only barrier. The
matrix instructions lag behind the reads, so that those of one step keep the matrix unit busy while
the first reads of the next are under way. The compiler is told to keep that order.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jax_mx.lowering_rules.rocm import copies, matrix
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.operands import has_nans
from jax_mx.lowering_rules.rocm.panel import Move
from jax_mx.lowering_rules.rocm.schedule import Chore, Operand, Operation, Read, Schedule
from jax_mx.lowering_rules.rocm.tiles import STAGES, Tile
from jax_mx.lowering_rules.rocm.values import I32, I64, Value

# The operations that start between a product and its scaling, which has to wait for it.
_PRODUCT_TIME = 2
# Under this factor, the product of two scales underflows only where its terms are below 2^-126.
_BIAS = 2.0**32

Totals = dict[tuple[int, int], Value]


class Sweep:
    """A wave's sums over all of K, by their first row and column."""

    def __init__(self, tile: Tile, a: Operand, b: Operand) -> None:
        self._tile, self._kernel, self._sides = tile, a.reader.kernel, (a, b)
        self._bias = _BIAS if tile.plan.scaled_after == 2 else 1
        self._schedule = Schedule(tile, a, b)
        copied = [side.panel for side in self._sides if side.panel.is_copied]
        self._copies = [copy for panel in copied for copy in panel.copies()]
        self._moves: list[Move] = []
        # What a matrix instruction does with a NaN scale is not documented. So each thread notes
        # the ones that pass through it, and the rows that had any are set to NaN at the end.
        self._watched: dict[int, Operand] = {}
        for side in self._sides:
            for move in side.scales.moves(self._bias if side is a else 1) if side.scales else ():
                if side.scales and side.scales.is_within:
                    self._watched[len(self._moves)] = side
                self._moves.append(move)
            self._moves += [] if side.panel.is_copied else side.panel.moves()

    def _multiply(self, operation: Operation, loaded: dict[Read, Value], totals: Totals) -> Chore:
        """Emit the matrix instructions, and return what is then left to do."""
        (span, row, column), tile, plan = operation, self._tile, self._tile.plan
        a = self._sides[0].fragment(row, span, loaded)
        b = self._sides[1].fragment(column, span, loaded)
        if not plan.scaled_after:
            totals[row, column] = matrix.multiply(tile.target, plan, a, b, totals[row, column])
            return lambda: None
        product = matrix.multiply(tile.target, plan, a, b, matrix.zeros(self._kernel, plan))

        def finish() -> None:
            totals[row, column] = matrix.add_scaled(plan, a, b, product, totals[row, column])

        return finish

    def _emit(
        self,
        operations: Sequence[tuple[Operation, dict[Read, Value]]],
        totals: Totals,
        chores: Sequence[tuple[int, Chore]] = (),
    ) -> None:
        unfinished: collections.deque[Chore] = collections.deque()
        is_scaled = self._tile.plan.scaled_after
        for slot, (operation, loaded) in enumerate(operations):
            unfinished.append(self._multiply(operation, loaded, totals))
            if is_scaled:  # Right after a matrix instruction, LLVM would halve packed arithmetic.
                self._kernel.keep_order()
            for chore in (chore for own, chore in chores if own == slot):
                chore()
            self._kernel.keep_order()
            if is_scaled and len(unfinished) > _PRODUCT_TIME:
                unfinished.popleft()()
                self._kernel.keep_order()
        for finish in unfinished:
            finish()

    def _start(self, last: Value, is_ragged: bool) -> dict[int, Value]:
        """Fill the first stage with the last step, and return the flags of its NaN scales."""
        kernel, stage, moves = self._kernel, self._kernel.constant(0), list(self._moves)
        if is_ragged:
            moves += [x for side in self._sides if side.panel.is_copied for x in side.panel.moves()]
        elif self._copies:
            for copy in self._copies:
                copy(last, stage)
            copies.mark(kernel)
        fetched = [move.fetch(last, is_ragged) for move in moves]
        for move, values in zip(moves, fetched, strict=True):
            for store in move.stores:
                store(stage, values)
        none = kernel.constant(0, I32)
        return {i: side.reader.note_nans(none, fetched[i][0]) for i, side in self._watched.items()}

    def _end_stage(self) -> None:
        if self._copies:
            copies.wait(self._kernel)
        self._kernel.barrier()

    def _fills(
        self, step: Value, final: Value, staged: list[list[Value]], flags: dict[int, Value]
    ) -> list[tuple[int, Chore]]:
        """The chores that fill the other stage. Steps past the `final` one repeat it.

        What is `staged` is loaded again as soon as it is stored, a whole step ahead. Where there
        are copies, the barrier waits for this step's loads anyway, so nothing is carried.
        """
        kernel, count, lead = self._kernel, len(self._schedule.operations), int(bool(staged))
        staged = staged or [[] for _ in self._moves]

        def ahead(steps: int) -> Value:
            return (step.to(I32) + steps).at_most(final.to(I32)).to(I64)

        def stage() -> Value:
            return (step + 1) % STAGES

        def copy(each: Callable[[Value, Value], None]) -> None:
            each(ahead(0), stage())
            if each is self._copies[-1]:
                copies.mark(kernel)

        def note(i: int) -> None:
            flags[i] = self._watched[i].reader.note_nans(flags[i], staged[i][0])

        def store(i: int, each: Callable[[Value, list[Value]], None]) -> None:
            each(stage(), staged[i])

        def fetch(i: int) -> None:
            staged[i] = self._moves[i].fetch(ahead(lead), False)

        fetches: list[Chore] = [partial(fetch, i) for i in range(len(self._moves))]
        stores: list[list[Chore]] = [
            [*(partial(store, i, x) for x in move.stores), *[partial(note, i)] * (i in flags)]
            for i, move in enumerate(self._moves)
        ]
        early: list[Chore] = [lambda: ahead(lead), stage]
        if lead:
            early += [x for each, last in zip(stores, fetches, strict=True) for x in (*each, last)]
            return self._schedule.dealt(early, range(count - min(count // 5, 20)))
        early += [*fetches, *(partial(copy, x) for x in self._copies)]
        late, middle = [*itertools.chain(*stores)], min(count * 11 // 16, 3 * len(early))
        end = range(max(middle, count - 5 * len(late)), count - count // 16)
        return self._schedule.dealt(early, range(middle)) + self._schedule.dealt(late, end)

    def run(self) -> Totals:
        """The last step along K may be ragged. It goes first, so that the loop needs no guards."""
        kernel, tile, schedule = self._kernel, self._tile, self._schedule
        depth, zero = self._sides[0].reader.depth, kernel.constant(0)
        if isinstance(depth, int):
            steps = kernel.constant(ceil_div(depth, tile.depth))
            is_ragged, is_single = depth % tile.depth != 0, depth <= tile.depth
        else:
            steps = ((depth + (tile.depth - 1)) // tile.depth).at_least(1)
            is_ragged, is_single = True, False
        # With copies these loads are dropped, but leave their addresses computed outside the loop.
        staged = [] if is_single else [move.fetch(zero, False) for move in self._moves]
        flags = self._start(steps - 1, is_ragged)
        self._end_stage()
        # Or LLVM would carry short values in short registers, and wait for each as it is loaded.
        staged = [[kernel.pinned(x) for x in each] for each in staged if not self._copies]
        places = itertools.product(*(side.rows for side in self._sides))
        totals = dict.fromkeys(places, matrix.zeros(kernel, tile.plan))
        # These loads are dropped too.
        types = {x: x.operand.load(x, zero).type for x in schedule.slots}
        # The first iteration finishes a step of zeros.
        blank = {x: kernel.constant(0, types[x]) for x in schedule.carried}
        # Constant scales would select another instruction.
        blank |= {x: kernel.pinned(value) for x, value in blank.items() if x.part is None}
        initial, structure = jax.tree.flatten((totals, list(blank.values()), staged, flags))
        early, late = schedule.operations[: -schedule.lag], schedule.operations[-schedule.lag :]

        def parted(state: list[Value]) -> Any:
            totals, carried, staged, flags = jax.tree.unflatten(structure, state)
            return totals, dict(zip(blank, carried, strict=True)), staged, flags

        def iterate(step: Value, state: list[Value]) -> list[Value]:
            totals, carried, staged, flags = parted(state)
            loaded: dict[Read, Value] = {}

            def load(read: Read) -> None:
                loaded[read] = read.operand.load(read, step % STAGES)

            chores: list[tuple[int, Chore]] = [
                (slot, partial(load, read)) for read, slot in schedule.slots.items()
            ]
            chores += [] if is_single else self._fills(step, steps.at_least(2) - 2, staged, flags)
            self._emit([(x, carried) for x in late] + [(x, loaded) for x in early], totals, chores)
            self._end_stage()
            return jax.tree.leaves((totals, [loaded[x] for x in blank], staged, flags))

        totals, carried, _, flags = parted(kernel.loop(steps, iterate, initial))
        self._emit([(x, carried) for x in late], totals)
        for side in self._sides:
            if side.scales and side.scales.is_within:
                side.scales.mark(
                    [has_nans(x) for i, x in flags.items() if self._watched[i] is side]
                )
        return totals if self._bias == 1 else {i: x * (1 / _BIAS) for i, x in totals.items()}
