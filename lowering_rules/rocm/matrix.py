"""The matrix instructions: which one suits two operands, and how each is emitted."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from typing import NamedTuple

from jax_mx.formats import E4M3, E8M0_BIAS
from jax_mx.lowering_rules.rocm.builder import Builder, intrinsic
from jax_mx.lowering_rules.rocm.codes import E8M0, mlir_type
from jax_mx.lowering_rules.rocm.memory import ceil_div
from jax_mx.lowering_rules.rocm.operands import BF16_BITS, Side
from jax_mx.lowering_rules.rocm.problem import Problem
from jax_mx.lowering_rules.rocm.targets import EDGE, Instruction, Target
from jax_mx.lowering_rules.rocm.values import BF16, F32, F64, I32, Value

# Blocks of f32 scales that are a multiple of this hold whole bf16 instructions in every kernel.
_LONG_BLOCK = 128


class Scaling(enum.Enum):
    """When an operand's block scales are applied, seen from the matrix instruction."""

    BEFORE = enum.auto()
    WITHIN = enum.auto()
    AFTER = enum.auto()


class Feed(NamedTuple):
    """An operand as an instruction takes it: still packed, or as a sum of `parts` bf16 values."""

    side: Side
    scaling: Scaling
    parts: int | None = None

    @property
    def bits(self) -> int:
        return BF16.bits if self.parts else self.side.bits

    @property
    def scale(self) -> str:
        """The kind of scale that a scaled instruction is given."""
        format = self.side.format
        return format.scale if format and self.scaling is Scaling.WITHIN else "e8m0"


class Fragment(NamedTuple):
    """A lane's share of one operand, for one instruction or for several along K."""

    parts: list[Value]
    scales: Value | None = None
    """The words of the scales for the instruction, or else the f32 factors of its result."""
    byte: int = 0
    """Which of those a scaled MFMA takes."""


@dataclasses.dataclass(frozen=True)
class Plan:
    instruction: Instruction
    a: Feed
    b: Feed
    block_size: int = 32

    @property
    def is_packed(self) -> bool:
        return self.a.parts is None

    @property
    def scaled_after(self) -> int:
        """How many of the operands are."""
        return [self.a.scaling, self.b.scaling].count(Scaling.AFTER)

    @property
    def passes(self) -> int:
        return (self.a.parts or 1) * (self.b.parts or 1)

    @property
    def name(self) -> str:
        op, shape = self.instruction.op, self.instruction.shape
        if op.startswith("scaled"):
            return f"{op}_{shape}_block{self.block_size}"
        passes = f"x{self.passes}" if self.passes > 1 else ""
        return f"{op}_{shape}_{'fp8' if self.is_packed else 'bf16'}{passes}"


def _packed_plan(target: Target, instruction: Instruction, a: Side, b: Side) -> Plan | None:
    feeds, sizes = [], list(instruction.block_sizes)
    for side in (a, b):
        format = side.format
        if not format or side.across or not target.is_native(side.element):
            return None
        if side.bits not in instruction.runs:
            return None
        if format.scale in instruction.scales:
            feeds.append(Feed(side, Scaling.WITHIN))
            sizes = [size for size in sizes if format.block_size % size == 0]
        elif format.block_size % instruction.depth == 0:
            feeds.append(Feed(side, Scaling.AFTER))
        else:
            return None
    # Only fp4 may have E4M3 scales, and two fp4 operands must have scales of one kind.
    if any(x.scale == "e4m3" and x.bits != 4 for x in feeds):
        return None
    if (a.bits == b.bits == 4 and feeds[0].scale != feeds[1].scale) or (
        instruction.block_sizes and not sizes
    ):
        return None
    return Plan(instruction, feeds[0], feeds[1], *sizes[:1])


def bf16_plan(target: Target, problem: Problem) -> Plan:
    def feed(side: Side) -> Feed:
        format, bits = side.format, side.significant_bits
        if format and bits > BF16_BITS and not side.across and format.block_size % _LONG_BLOCK == 0:
            return Feed(side, Scaling.AFTER, 1)
        kept = bits if format else min(bits, problem.precision)
        return Feed(side, Scaling.BEFORE, ceil_div(kept, BF16_BITS))

    return Plan(target.bf16, feed(problem.a), feed(problem.b))


def choose_plan(target: Target, problem: Problem, columns: int) -> Plan:
    """The first packed instruction of at most `columns` that takes both sides, or the bf16 one."""
    fitting = (x for x in target.packed if x.rows <= columns)
    plans = (_packed_plan(target, x, problem.a, problem.b) for x in fitting)
    return next(filter(None, plans), None) or bf16_plan(target, problem)


def zeros(kernel: Builder, plan: Plan) -> Value:
    return kernel.constant(0, F32[plan.instruction.rows * EDGE // kernel.target.wave])


def _instruction(plan: Plan, words: list[Value], pair: list[Fragment], total: Value) -> Value:
    kernel, op, shape = total.kernel, plan.instruction.op, plan.instruction.shape
    assert isinstance(kernel, Builder)
    feeds = (plan.b, plan.a)
    p, q = (
        x.view(BF16 if feed.parts else mlir_type(feed.side.element))
        for x, feed in zip(words, feeds, strict=True)
    )
    if not op.startswith("scaled"):
        operands = f"{p} * {q} + {total}" + (" blgp = none" if op == "mfma" else "")
        types = f"{p.type}, {q.type}, {total.type}"
        return kernel.emit(f"amdgpu.{op} {shape} {operands} : {types}", total.type)

    def scales(feed: Feed, fragment: Fragment) -> Value:
        if feed.scaling is Scaling.WITHIN and fragment.scales is not None:
            return fragment.scales.view(mlir_type(E4M3) if feed.scale == "e4m3" else E8M0)
        count = plan.instruction.depth // plan.block_size // 4
        return kernel.constant(E8M0_BIAS * 0x01010101, I32[count]).view(E8M0)

    s, t = map(scales, feeds, pair)
    if op == "scaled_mfma":
        operands = f"({s}[{pair[0].byte}] * {p}) * ({t}[{pair[1].byte}] * {q}) + {total}"
    else:
        lanes = "{a_first_scale_lane = 0 : i32, b_first_scale_lane = 0 : i32}"
        operands = f"({s} * {p}) * ({t} * {q}) + {total} {lanes}"
    types = f"{s.type}, {p.type}, {t.type}, {q.type}, {total.type}"
    return kernel.emit(f"amdgpu.{op} {shape} {operands} : {types}", total.type)


def multiply(target: Target, plan: Plan, a: Fragment, b: Fragment, total: Value) -> Value:
    """`total + a @ b.T`, without the scales that come after.

    `b` is each instruction's first operand. That transposes the result, so that a lane holds
    consecutive columns of one row and stores them together.
    """
    size = plan.instruction.depth // target.groups // 2
    for x, y in reversed(list(itertools.product(b.parts, a.parts))):  # The small terms go first.
        chain = [(x, y)] if plan.is_packed else zip(x.chunks(size), y.chunks(size), strict=True)
        for words in chain:
            total = _instruction(plan, list(words), [b, a], total)
    return total


def add_scaled(
    plan: Plan, a: Fragment, b: Fragment, product: Value, total: Value, *, carefully: bool = False
) -> Value:
    """Add a product, times the scales that come after. Two of those may leave f32's range."""
    pairs = ((plan.a, a), (plan.b, b))
    factors = [
        x.scales for feed, x in pairs if feed.scaling is Scaling.AFTER and x.scales is not None
    ]
    if len(factors) == 2 and carefully:
        return total + (product.to(F64) * factors[0].to(F64) * factors[1].to(F64)).to(F32)
    factor = factors[0] * factors[1] if len(factors) == 2 else factors[0]
    return intrinsic("fma", total.type, product, factor.splat(len(total)), total)
