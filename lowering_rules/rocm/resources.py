"""What a compiled kernel uses, read from its code object and its assembly."""

from __future__ import annotations

import dataclasses
import re

from jax_mx.lowering_rules.rocm import compiler
from jax_mx.lowering_rules.rocm.compiler import Binary
from jax_mx.lowering_rules.rocm.memory import ceil_div

_SIMDS = 4  # In a compute unit, which has one LDS.


@dataclasses.dataclass(frozen=True)
class Resources:
    vector_registers: int
    scalar_registers: int
    lds_bytes: int
    scratch_bytes: int
    waves_per_simd: int


def _metadata(image: bytes, key: str) -> int:
    """A count from the code object's metadata note, which is MessagePack."""
    quoted = bytes([0xA0 + len(key)]) + key.encode()
    start = image.index(quoted) + len(quoted)
    if image[start] < 0x80:
        return image[start]
    return int.from_bytes(image[start + 1 : start + 1 + (1 << (image[start] - 0xCC))], "big")


def resources(binary: Binary) -> Resources:
    target, image = binary.program.target, binary.image
    registers, lds = _metadata(image, ".vgpr_count"), _metadata(image, ".group_segment_fixed_size")
    allocated = ceil_div(registers, target.register_granule) * target.register_granule
    waves = min(target.max_waves, target.registers // allocated)
    per_workgroup = ceil_div(binary.program.threads, target.wave * _SIMDS)
    workgroups = min(waves // per_workgroup, target.lds_bytes // max(lds, 1))
    scratch = _metadata(image, ".private_segment_fixed_size")
    return Resources(
        registers, _metadata(image, ".sgpr_count"), lds, scratch, workgroups * per_workgroup
    )


def assembly(binary: Binary) -> list[str]:
    """The kernel's labels and instructions, from the compiler that made the code object."""
    text = compiler.translate(binary.program, "isa").decode()
    lines = (
        line.partition(";")[0].strip() for line in text.partition(".amdhsa_kernel")[0].split("\n")
    )
    return [line for line in lines if re.match(r"\.LBB\w+:|[a-z]\w+( |$)", line)]


def main_loop(binary: Binary) -> list[str]:
    """The instructions of the shortest loop with the most matrix instructions, if there is one."""
    lines = assembly(binary)
    loops = [
        [x for x in lines[lines.index(label) : i + 1] if not x.endswith(":")]
        for i, line in enumerate(lines)
        if "branch" in line and (label := line.split()[-1] + ":") in lines[:i]
    ]
    return max(loops, key=lambda x: (matrix_instructions(x), -len(x)), default=[])


def matrix_instructions(lines: list[str]) -> int:
    return sum(line.startswith(("v_mfma", "v_wmma")) for line in lines)
