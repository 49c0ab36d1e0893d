"""What every primitive's selector does: pick a target, build and compile a kernel, and call it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jax_mx.backend import Backend
from jax_mx.lowering_rules.dispatch import Declined, Kernel, Selector
from jax_mx.lowering_rules.rocm import compiler, launch, resources
from jax_mx.lowering_rules.rocm.builder import Program, Unsupported
from jax_mx.lowering_rules.rocm.compiler import Binary, CompilerError
from jax_mx.lowering_rules.rocm.steppings import chip_of, target_named
from jax_mx.lowering_rules.rocm.targets import TARGETS, Target

# A program, or several from the best down, of which the first that does not spill is taken; and a
# function of the call that launches it and of the primitive's operands.
Prepared = tuple[Program | Iterable[Program], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class RocmKernel(Kernel):
    binary: Binary


def device_architectures() -> set[str]:
    """The gfx names of this process's AMD GPUs."""
    try:
        devices = jax.local_devices(backend="rocm")
    except RuntimeError:
        return set()
    return {str(device.compute_capability).partition(":")[0] for device in devices}


def choose_target(backend: Backend) -> Target:
    names = [backend.rocm_arch] if backend.rocm_arch else sorted(device_architectures())
    if len(names) != 1:
        problem = f"the GPUs differ ({', '.join(names)})" if names else "there is no AMD GPU here"
        raise Unsupported(f"{problem} and JAX_MX_ROCM_ARCH names no target")
    if (target := target_named(names[0])) is None:
        raise Unsupported(f"{names[0]} has no kernels; {', '.join(TARGETS)} do")
    return target


def _without_scratch(programs: Iterable[Program]) -> Binary:
    for binary in map(compiler.compile_program, programs):
        if not resources.resources(binary).scratch_bytes:
            return binary
    raise Unsupported("its kernel would spill registers to scratch memory")


def selector(prepare: Callable[..., Prepared]) -> Selector:
    @functools.wraps(prepare)
    def select(*operands: Any, **params: Any) -> Kernel | Declined:
        avals = jax.tree.leaves(operands)
        try:
            target = choose_target(params["backend"])
            if "float64" in map(str, [params.get("dtype"), *(x.dtype for x in avals)]):
                raise Unsupported("the ROCm kernels do not compute in float64")
            if not all(isinstance(size, int) for x in avals for size in x.shape):
                raise Unsupported("a shape is symbolic")
            programs, run = prepare(target, *operands, **params)
        except Unsupported as reason:
            return Declined(str(reason))
        try:
            launch.register_handler()
        except OSError as error:
            return Declined(f"the ROCm launcher did not load ({error})", warn=True)
        try:
            binary = _without_scratch([programs] if isinstance(programs, Program) else programs)
        except (CompilerError, Unsupported) as error:
            return Declined(str(error), warn=isinstance(error, CompilerError))
        call = functools.partial(launch.launch, binary)
        name = f"{chip_of(target)} {binary.program.name}"
        return RocmKernel(name, lambda *operands, **_: run(call, *operands), binary)

    return select
