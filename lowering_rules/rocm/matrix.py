"""The matrix instructions: which one suits two formats, and how each is emitted."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from jax_mx.formats import E4M3, E8M0_BIAS
from jax_mx.lowering_rules.rocm.builder import intrinsic
from jax_mx.lowering_rules.rocm.codes import E8M0, mlir_type
from jax_mx.lowering_rules.rocm.operands import UNIT, Side
from jax_mx.lowering_rules.rocm.targets import EDGE, Instruction, Target
from jax_mx.lowering_rules.rocm.values import BF16, F32, Type, Value, constant


class Fragment(NamedTuple):
    """A lane's part of one operand of an instruction."""

    words: Value
    scales: Value | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """An instruction, with its block size if it takes the elements still packed."""

    instruction: Instruction
    block_size: int | None = None

    @property
    def is_packed(self) -> bool:
        return self.block_size is not None

    @property
    def name(self) -> str:
        op, shape = self.instruction.op, self.instruction.shape
        if op.startswith("scaled"):
            return f"{op}_{shape}_block{self.block_size}"
        return f"{op}_{shape}_{'fp8' if self.is_packed else 'bf16'}"

    def bits(self, side: Side) -> int:
        """The width of an element as the instruction takes it."""
        return side.bits if self.is_packed else BF16.bits

    def scalar(self, side: Side) -> Type:
        return mlir_type(side.element) if self.is_packed else BF16


def choose_plan(target: Target, a: Side, b: Side) -> Plan:
    """The first packed instruction that is legal for both sides, or else the bf16 one."""
    formats = [side.format for side in (a, b) if side.format]
    if len(formats) < 2 or not all(target.is_native(format.element) for format in formats):
        return Plan(target.bf16)
    # Only fp4 may have E4M3 scales, and two fp4 operands must have scales of one kind.
    if any(format.scale == "e4m3" and format.element.bits != 4 for format in formats) or (
        a.bits == b.bits == 4 and formats[0].scale != formats[1].scale
    ):
        return Plan(target.bf16)
    # The scale of a longer block is repeated.
    block_size = min(UNIT, *(format.block_size for format in formats))
    for instruction in target.packed:
        if (
            block_size in instruction.block_sizes
            and all(format.scale in instruction.scales for format in formats)
            and all(format.element.bits in instruction.runs for format in formats)
        ):
            return Plan(instruction, block_size)
    return Plan(target.bf16)


def zero_accumulator(like: Value, target: Target, instruction: Instruction) -> Value:
    return constant(like.kernel, 0, F32[instruction.rows * EDGE // target.wave])


def multiply(plan: Plan, sides: tuple[Side, Side], x: Fragment, y: Fragment, total: Value) -> Value:
    """`total + x @ y.T`. A lane's results are consecutive rows of `x` against one row of `y`."""
    op, shape = plan.instruction.op, plan.instruction.shape
    p, q = x.words.view(plan.scalar(sides[0])), y.words.view(plan.scalar(sides[1]))

    def unscaled(start: Value) -> Value:
        operands = f"{p} * {q} + {start}" + (" blgp = none" if op == "mfma" else "")
        types = f"{p.type}, {q.type}, {start.type}"
        return p.kernel.emit(f"amdgpu.{op} {shape} {operands} : {types}", start.type)

    if x.scales is None or y.scales is None:
        return unscaled(total)
    if op == "mfma":
        # The instruction spans one block and takes no scales, so its result is scaled instead.
        # The exponents are added as integers, since the product of two scales can overflow.
        product = unscaled(constant(p.kernel, 0, total.type))
        return total + intrinsic("ldexp", total.type, product, x.scales + y.scales - 2 * E8M0_BIAS)
    s, t = (
        scales.view(mlir_type(E4M3) if side.format and side.format.scale == "e4m3" else E8M0)
        for scales, side in zip((x.scales, y.scales), sides, strict=True)
    )
    if op == "scaled_mfma":
        operands = f"({s}[0] * {p}) * ({t}[0] * {q}) + {total}"
    else:
        lanes = "{a_first_scale_lane = 0 : i32, b_first_scale_lane = 0 : i32}"
        operands = f"({s} * {p}) * ({t} * {q}) + {total} {lanes}"
    types = f"{s.type}, {p.type}, {t.type}, {q.type}, {total.type}"
    return p.kernel.emit(f"amdgpu.{op} {shape} {operands} : {types}", total.type)
