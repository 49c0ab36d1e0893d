"""Summing a result again, value by value, where a product's shortcuts may have spoiled it.

A sum can overflow before a late scale brings it back into range, and an infinity gives NaN where
it meets a zero part of the other operand. Either leaves a sum that is not finite.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from jax_mx.lowering_rules.rocm.codes import EXPONENT
from jax_mx.lowering_rules.rocm.matrix import Plan
from jax_mx.lowering_rules.rocm.problem import Share
from jax_mx.lowering_rules.rocm.values import F32, F64, I32, Value, select

_AT_ONCE = 4  # Values of each operand, whose loads are in flight together.


def _takes_shortcuts(plan: Plan) -> bool:
    # Two operands with E4M3 scales have a small sum before their tensor scales.
    waiting = [feed.side.has_row_scales for feed in (plan.a, plan.b)]
    are_small = all(x.side.format and x.side.format.scale == "e4m3" for x in (plan.a, plan.b))
    return plan.passes > 1 or plan.scaled_after > 0 or (any(waiting) and not are_small)


def _sum(share: Share, row: Value, column: Value) -> Value:
    kernel, depth = share.a.kernel, share.a.depth
    end = kernel.constant(depth) if isinstance(depth, int) else depth

    def added(step: Value, total: Value) -> Value:
        places = [step * _AT_ONCE + i for i in range(_AT_ONCE)]
        inside = [k.at_most(end - 1) for k in places]
        terms = share.a.values(row, inside).to(F64) * share.b.values(column, inside).to(F64)
        for i, k in enumerate(places):
            total = select(k < end, total + terms[i], total)
        return total

    def advance(step: Value, state: list[Value]) -> list[Value]:
        (total,) = state
        return [kernel.choose(total.is_nan(), lambda: total, lambda: added(step, total))]

    steps, zero = (end + (_AT_ONCE - 1)) // _AT_ONCE, kernel.constant(0, F32).to(F64)
    return kernel.loop(steps, advance, [zero])[0]


@contextlib.contextmanager
def recounting(
    plan: Plan, share: Share, runs: Sequence[Value], place: Callable[[Value], tuple[Value, Value]]
) -> Iterator[None]:
    """After the block has stored a thread's `runs` of sums, replace those that are not finite.

    `place` gives the row and the first column of a run, from its index.
    """
    if not _takes_shortcuts(plan):
        yield
        return
    kernel, count = share.a.kernel, len(runs[0])
    largest = functools.reduce(Value.at_least, (run.view(I32) & EXPONENT for run in runs)).largest()
    yield

    def visit(i: Value, state: list[Value]) -> list[Value]:
        row, first = place(i // count)
        column, output = first + i % count, share.output
        with kernel.when(output.has(row, column)):
            stored = output.load_one(row, column).view(I32)
            with kernel.when((stored & EXPONENT).equals(EXPONENT)):
                output.store_one(row, column, _sum(share, row, column))
        return state

    with kernel.when(largest.equals(EXPONENT)):
        kernel.loop(len(runs) * count, visit, [kernel.constant(0)])
