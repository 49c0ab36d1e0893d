"""The selector of each primitive: pick a target, build and compile a kernel, and call it."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_mx.backend import Backend
from jax_mx.lowering_rules.dispatch import Declined, Kernel, Selector
from jax_mx.lowering_rules.portable import packing as bit_strings
from jax_mx.lowering_rules.portable import scales, softfloat
from jax_mx.lowering_rules.rocm import blocks, compiler, elementwise, launch, matmul, resources
from jax_mx.lowering_rules.rocm.builder import Program, Unsupported
from jax_mx.lowering_rules.rocm.compiler import Binary, CompilerError
from jax_mx.lowering_rules.rocm.targets import TARGETS, Target
from jax_mx.primitives.packing import from_stored, to_stored
from jax_mx.primitives.scaled_matmul import split

_FP4 = jnp.float4_e2m1fn

# A program, and a function of the call that launches it and of the primitive's operands.
Prepared = tuple[Program, Callable[..., Any]]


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
    if backend.rocm_arch:
        return TARGETS[backend.rocm_arch]
    names = sorted(device_architectures())
    if len(names) != 1:
        problem = f"the GPUs differ ({', '.join(names)})" if names else "there is no AMD GPU here"
        raise Unsupported(f"{problem} and JAX_MX_ROCM_ARCH names no target")
    if (target := TARGETS.get(names[0])) is None:
        raise Unsupported(f"{names[0]} has no kernels; {', '.join(TARGETS)} do")
    if target.unsure and backend.name != "kernel":
        raise Unsupported(
            f"the {target.name} kernels rest on unconfirmed lane layouts (opt in with "
            f"JAX_MX_ROCM_ARCH={target.name}, and run `jax-mx check`)"
        )
    return target


def _selector(prepare: Callable[..., Prepared]) -> Selector:
    @functools.wraps(prepare)
    def select(*avals: ShapedArray, **params: Any) -> Kernel | Declined:
        try:
            target = choose_target(params["backend"])
            if "float64" in map(str, [params.get("dtype"), *(x.dtype for x in avals)]):
                raise Unsupported("the ROCm kernels do not compute in float64")
            if not all(isinstance(size, int) for x in avals for size in x.shape):
                raise Unsupported("a shape is symbolic")
            program, run = prepare(target, *avals, **params)
        except Unsupported as reason:
            return Declined(str(reason))
        try:
            launch.register_handler()
        except OSError as error:
            return Declined(f"the ROCm launcher did not load ({error})", warn=True)
        try:
            binary = compiler.compile_program(program)
        except CompilerError as error:
            return Declined(str(error), warn=True)
        if resources.resources(binary).scratch_bytes:
            return Declined(f"{program.name} would spill registers to scratch memory")
        call = functools.partial(launch.launch, binary)
        name = f"{target.name} {program.name}"
        return RocmKernel(name, lambda *operands, **_: run(call, *operands), binary)

    return select


def _single(shape: tuple[int, ...], dtype: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype)]


def _elementwise(build: Callable[..., Program]) -> Selector:
    """XLA does not say how it lays out fp4 for a custom call, so fp4 crosses it in bytes."""

    def prepare(target: Target, *avals: ShapedArray, dtype: np.dtype, **params: Any) -> Prepared:
        def run(call: Any, x: jax.Array, *others: jax.Array) -> jax.Array:
            shape, size = x.shape, x.size
            if x.dtype == _FP4:
                codes = jnp.pad(softfloat.codes_of(x).ravel(), (0, size % 2))
                x = bit_strings.pack(codes, bits=4)
            operands = [x, *(softfloat.codes_of(y) if y.dtype == _FP4 else y for y in others)]
            if dtype != _FP4:
                return call(operands, _single(shape, dtype))[0]
            (packed,) = call(operands, _single(((size + 1) // 2,), jnp.uint8))
            codes = bit_strings.unpack(packed, bits=4)[:size]
            return softfloat.from_codes(codes.reshape(shape), dtype)

        return build(target, *avals, dtype=dtype, **params), run

    return _selector(prepare)


saturating_cast = _elementwise(elementwise.saturating_cast)
scaling_truncf = _elementwise(elementwise.scaling_truncf)
scaling_extf = _elementwise(elementwise.scaling_extf)


def tensor_scale(*avals: ShapedArray, **params: Any) -> Kernel:
    """XLA's own reduction is one pass over the input, so NVFP4 needs no kernel for this step."""
    return Kernel("XLA reduction", scales.tensor_scale)


@_selector
def quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    format, (*rows, length) = params["format"], to_stored(x.shape, params["axis"])
    results = [
        *_single((*rows, format.blocks(length) * format.block_bytes), jnp.uint8),
        *_single((*rows, format.blocks(length)), format.scale_dtype),
    ]
    program = blocks.quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, results)


@_selector
def fake_quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    program = blocks.fake_quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, _single(x.shape, x.dtype))[0]


@_selector
def dequantize(target: Target, *avals: ShapedArray, **params: Any) -> Prepared:
    packing = params["packing"]
    shape = from_stored((*avals[0].shape[:-1], packing.length), params["axis"])

    def run(call: Any, *flat: jax.Array) -> jax.Array:
        return call(packing.without_carrier(flat), _single(shape, params["dtype"]))[0]

    return blocks.dequantize(target, *avals, **params), run


@_selector
def scaled_matmul(target: Target, *avals: ShapedArray, **params: Any) -> Prepared:
    a, b = params["a"], params["b"]
    lhs, rhs = (leaves[0] for leaves in split(avals, a))
    allow_unsure = params["backend"].name == "kernel"
    program, swapped = matmul.plan_product(target, a, lhs, b, rhs, allow_unsure=allow_unsure)
    batch = np.broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    rows, columns = a.rows_and_depth(lhs)[0], b.rows_and_depth(rhs)[0]

    def run(call: Any, *flat: jax.Array) -> jax.Array:
        left, right = map(matmul.buffers, (a, b), split(flat, a))
        if not swapped:
            return call(left + right, _single((*batch, rows, columns), jnp.float32))[0]
        # Against a shared `b`, the batch of `a` has been folded into its rows.
        matrices = math.prod(batch) if math.prod(rhs.shape[:-2]) > 1 else 1
        shape = (matrices, columns, math.prod(batch) * rows // matrices)
        return call(right + left, _single(shape, jnp.float32))[0].mT.reshape(*batch, rows, columns)

    return program, run
