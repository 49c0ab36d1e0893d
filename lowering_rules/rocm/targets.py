"""The AMD GPUs that have kernels, and their instructions, as data."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping

from jax_mx.formats import Element

# Every matrix instruction used here has 16 columns. Lane `l` is in group `l // EDGE`, and it holds
# part of row `l % EDGE` of each operand.
EDGE = 16


class Conversions(enum.Enum):
    """The family of instructions that converts a target's narrow elements."""

    UNSCALED = "v_cvt_pk"
    SCALED_PAIRS = "v_cvt_scalef32"
    SCALED_PACKS = "v_cvt_scale_pk8/pk16"


class Copies(enum.Enum):
    """The instruction that copies 16 bytes a lane from global memory to LDS, without waiting."""

    BY_WAVE = "buffer_load_dwordx4 lds"  # The lanes' bytes land one after another.
    BY_LANE = "global_load_async_to_lds_b128"


@dataclasses.dataclass(frozen=True)
class Instruction:
    """A matrix instruction that adds a `rows` x 16 product over `depth` to f32 accumulators.

    `runs` maps an element width to a run length R. With G lane groups, position `j` of a lane in
    group `g` holds `k = (j // R) * G * R + g * R + j % R`.
    """

    op: str
    depth: int
    runs: Mapping[int, int]
    rows: int = EDGE
    block_sizes: tuple[int, ...] = ()
    scales: tuple[str, ...] = ()

    @property
    def shape(self) -> str:
        return f"{self.rows}x{EDGE}x{self.depth}"


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    wave: int
    compute_units: int
    # The bytes of LDS in a compute unit, and those that its banks serve at once.
    lds_bytes: int
    bank_bytes: int
    # The vector registers of one lane of a SIMD.
    registers: int
    # The only elements whose bits may reach an instruction. `v_cvt_pk_fp8_f32` and the fp8 MFMAs
    # keep their names from one generation to the next, but not their meaning.
    elements: tuple[str, ...]
    conversions: Conversions
    bf16: Instruction
    # Instructions that take packed elements, the preferred one first.
    packed: tuple[Instruction, ...]
    copies: Copies | None = None
    features: str = ""
    # Whether `conversions` includes the instructions that widen.
    widens: bool = True

    @property
    def groups(self) -> int:
        return self.wave // EDGE

    @property
    def takes_assembly(self) -> bool:
        """With more registers, inline assembly reaches only the first 256, and LLVM then spills."""
        return self.registers <= 512

    def is_native(self, element: Element) -> bool:
        return element.name in self.elements


_OCP = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
_SCALED_RUNS = {8: 16, 6: 32, 4: 32}

TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        Target(
            name="gfx950",
            wave=64,
            compute_units=256,
            lds_bytes=160 << 10,
            bank_bytes=256,
            registers=512,
            elements=_OCP,
            conversions=Conversions.SCALED_PAIRS,
            bf16=Instruction("mfma", 32, {16: 8}),
            packed=(Instruction("scaled_mfma", 128, _SCALED_RUNS, EDGE, (32,), ("e8m0",)),),
            copies=Copies.BY_WAVE,
        ),
        Target(
            name="gfx942",
            wave=64,
            compute_units=304,
            lds_bytes=64 << 10,
            bank_bytes=128,
            registers=512,
            elements=("e4m3fnuz", "e5m2fnuz"),
            conversions=Conversions.UNSCALED,
            bf16=Instruction("mfma", 16, {16: 4}),
            packed=(Instruction("mfma", 32, {8: 8}),),
        ),
        Target(
            name="gfx1250",
            wave=32,
            compute_units=256,
            lds_bytes=320 << 10,
            bank_bytes=256,
            registers=1024,
            elements=_OCP,
            conversions=Conversions.SCALED_PACKS,
            bf16=Instruction("wmma", 32, {16: 8}),
            packed=(
                Instruction("scaled_wmma", 128, {4: 32}, 32, (32, 16), ("e8m0", "e4m3")),
                Instruction("scaled_wmma", 128, _SCALED_RUNS, EDGE, (32, 16), ("e8m0", "e4m3")),
            ),
            copies=Copies.BY_LANE,
            # With 16-bit registers, LLVM 24 cannot assemble some of its own fp8 conversions.
            features="-real-true16",
        ),
    )
}
