"""The XLA FFI call that launches a compiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jax_mx.lowering_rules import native
from jax_mx.lowering_rules.rocm.compiler import Binary

FFI_TARGET = "jax_mx_rocm_launch"
LIBRARY = "jax_mx_rocm"


@functools.cache
def register_handler() -> None:
    """Load the launcher, or raise OSError. It looks for HIP only when a kernel first runs."""
    handler = jax.ffi.pycapsule(native.load_library(LIBRARY).JaxMxRocmLaunch)
    stages = {"initialize": handler, "execute": handler}
    jax.ffi.register_ffi_target(FFI_TARGET, stages, platform="ROCM")


def launch(
    binary: Binary, operands: Sequence[jax.Array | None], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[jax.Array]:
    """The code object travels in the call, so JAX's compilation cache covers it."""
    program = binary.program
    return jax.ffi.ffi_call(FFI_TARGET, list(results))(
        *jax.tree.leaves(operands),
        image=binary.image,
        digest=binary.digest,
        kernel=program.name,
        workgroups=np.uint32(program.workgroups),
        threads=np.uint32(program.threads),
        sizes=np.array(program.sizes, np.int64),
    )
