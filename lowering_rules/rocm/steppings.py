"""Early silicon that runs a target's kernels, but has code objects of its own."""

from __future__ import annotations

import dataclasses

from jax_mx.lowering_rules.rocm.targets import EDGE, TARGETS, Target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stepping(Target):
    """Its `name` is that of the target, and `chip` is what HIP and LLVM call it."""

    chip: str


def _strict(target: Target) -> Stepping:
    """The A0 silicon of gfx1250. HIP loads no plain gfx1250 code on a device with this name.

    It lacks the 32x16 fp4 instruction, which the compiler would emit all the same, and some modes
    of the widening instructions, which the compiler therefore refuses in every mode.
    """
    packed = tuple(instruction for instruction in target.packed if instruction.rows == EDGE)
    fields = {field.name: getattr(target, field.name) for field in dataclasses.fields(target)}
    fields.update(packed=packed, widens=False)
    return Stepping(**fields, chip=f"{target.name}-strict")


def target_named(name: str) -> Target | None:
    """The target or stepping that a device with this name needs, if it has kernels."""
    return _strict(TARGETS["gfx1250"]) if name == "gfx1250-strict" else TARGETS.get(name)


def chip_of(target: Target) -> str:
    return target.chip if isinstance(target, Stepping) else target.name
