"""Copies from global memory to LDS that pass through no register, and the wait for them."""

from __future__ import annotations

from jax_mx.lowering_rules.rocm.builder import Buffer, Builder, intrinsic
from jax_mx.lowering_rules.rocm.targets import Copies
from jax_mx.lowering_rules.rocm.values import I16, I32, I64, Type, Value

CHUNK = 16
# The offsets from a `Source`'s start must stay below this.
REACH = 1 << 31

# The last word of a descriptor for untyped bytes: 32-bit data, and no swizzle.
_RAW_BYTES = 0x27000


class Source:
    """Global memory from byte `start`, which is the same throughout a workgroup."""

    def __init__(self, buffer: Buffer, start: Value) -> None:
        self._buffer, self._start, kernel = buffer, start, buffer.kernel
        self._lane = kernel.thread % kernel.target.wave
        if kernel.target.copies is Copies.BY_WAVE:
            fields = [kernel.constant(*x) for x in ((0, I16), (REACH, I64), (_RAW_BYTES, I32))]
            self._descriptor = intrinsic(
                "amdgcn.make.buffer.rsrc", Type("!llvm.ptr<8>", 128), buffer.address(start), *fields
            )

    def copy(self, shared: Value, own: Value, lds: Buffer, first: Value) -> None:
        """Start to copy each lane's chunk at `shared + own`. They land in order from `first`."""
        kernel = self._buffer.kernel
        zero = kernel.constant(0, I32)
        if kernel.target.copies is Copies.BY_WAVE:
            operands = (
                lds.address(first),
                kernel.constant(CHUNK, I32),
                own.to(I32),
                shared.to(I32),
            )
            name = "amdgcn.raw.ptr.buffer.load.async.lds"
            kernel.effect(name, self._descriptor, *operands, zero, zero)
        else:
            source = self._buffer.address(self._start + shared + own)
            target = lds.address(first + self._lane * CHUNK)
            kernel.effect("amdgcn.global.load.async.to.lds.b128", source, target, zero, zero)


def mark(kernel: Builder) -> None:
    """End a batch of copies."""
    kernel.effect("amdgcn.asyncmark")


def wait(kernel: Builder) -> None:
    """Wait for this wave's batches. Other waves may read the bytes only after a barrier."""
    kernel.effect("amdgcn.wait.asyncmark", kernel.constant(0, I16))
