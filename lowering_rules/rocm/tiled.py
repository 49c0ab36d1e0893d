"""The general matrix product: a tile of results for each workgroup, staged through LDS."""

from __future__ import annotations

import math

from jax_mx.lowering_rules.rocm.builder import Builder, Program
from jax_mx.lowering_rules.rocm.codes import EXPONENT
from jax_mx.lowering_rules.rocm.pipeline import Sweep
from jax_mx.lowering_rules.rocm.problem import Problem, share
from jax_mx.lowering_rules.rocm.schedule import Operand
from jax_mx.lowering_rules.rocm.targets import EDGE
from jax_mx.lowering_rules.rocm.tiles import Tile
from jax_mx.lowering_rules.rocm.values import I8, I32, Value, concatenate, select

# Under this factor, the product of two scales underflows only where its terms are below 2^-126.
_BIAS = 2.0**32


def _sums(tile: Tile, a: Operand, b: Operand, bias: float = 1) -> list[Value]:
    return [total for _, total in sorted(Sweep(tile, a, b, bias).run().items())]


def _scaled_twice(tile: Tile, a: Operand, b: Operand) -> list[Value]:
    """Multiply both scales in f32. If anything then overflowed, sum the tile again with care."""
    kernel, totals = a.reader.kernel, _sums(tile, a, b, _BIAS)
    assert a.scales is not None
    largest = (concatenate(totals).view(I32) & EXPONENT).largest()
    a.scales.mark([largest.equals(EXPONENT)])
    kernel.barrier()
    marks = a.scales.marks.load(kernel.constant(0), I32[tile.threads // 4])
    again = kernel.uniform(marks.largest()) > 0
    return kernel.branch(
        again, lambda: _sums(tile, a, b), lambda: [x * (1 / _BIAS) for x in totals]
    )


def tiled_matmul(problem: Problem, tile: Tile) -> Program:
    target = tile.target
    name = f"{problem.name}_{tile.plan.name}_tile{tile.rows}x{tile.columns}x{tile.depth}"
    kernel = Builder(name, target, problem.workgroups(tile.rows, tile.columns), tile.threads)
    with share(kernel, problem, tile.rows, tile.columns) as (lhs, rhs, output):
        a, b = Operand(tile, tile.plan.a, lhs, False), Operand(tile, tile.plan.b, rhs, True)
        totals = _scaled_twice(tile, a, b) if tile.plan.scaled_after == 2 else _sums(tile, a, b)
        nans = [x.scales.marks if x.scales and x.scales.is_within else None for x in (a, b)]
        if any(nans):
            kernel.barrier()
        lane, count = kernel.thread % target.wave, EDGE // target.groups
        runs = iter([run for total in totals for run in total.chunks(count)])
        for top in a.rows:
            for left in range(0, b.rows.stop, EDGE):
                row, values = a.first + top + lane % EDGE, next(runs)
                column = b.first + left + lane // EDGE * count
                if nans[0]:
                    values = select(nans[0].load(row, I8) > 0, math.nan, values)
                if nans[1]:
                    values = select(nans[1].load(column, I8[count]) > 0, math.nan, values)
                output.store(row, column, values)
    return kernel.finish()
