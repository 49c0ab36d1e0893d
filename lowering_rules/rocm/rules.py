"""The selector of each primitive: pick a target, build and compile a kernel, and call it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jax_mx.array import MXArray, extents, to_stored
from jax_mx.backend import Backend
from jax_mx.lowering_rules.dispatch import Declined, Kernel, Selector
from jax_mx.lowering_rules.matrices import Matrices, buffers
from jax_mx.lowering_rules.portable import packing as bit_strings
from jax_mx.lowering_rules.portable import softfloat
from jax_mx.lowering_rules.rocm import blocks, compiler, elementwise, launch, matmul, resources
from jax_mx.lowering_rules.rocm.builder import Program, Unsupported
from jax_mx.lowering_rules.rocm.compiler import Binary, CompilerError
from jax_mx.lowering_rules.rocm.targets import TARGETS, Target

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
    def select(*operands: Any, **params: Any) -> Kernel | Declined:
        avals = jax.tree.leaves(operands)
        try:
            target = choose_target(params["backend"])
            if "float64" in map(str, [params.get("dtype"), *(x.dtype for x in avals)]):
                raise Unsupported("the ROCm kernels do not compute in float64")
            if not all(isinstance(size, int) for x in avals for size in x.shape):
                raise Unsupported("a shape is symbolic")
            program, run = prepare(target, *operands, **params)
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
            present = jax.tree.leaves(others)
            operands = [x, *(softfloat.codes_of(y) if y.dtype == _FP4 else y for y in present)]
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


@_selector
def quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    format, (*rows, length) = params["format"], to_stored(x.shape, params["axis"])
    sizes = extents(format, length)
    results = [
        *_single((*rows, sizes["data"]), jnp.uint8),
        *_single((*rows, sizes["scales"]), format.scale_dtype),
    ]
    program = blocks.quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, results)


@_selector
def fake_quantize(target: Target, x: ShapedArray, *others: ShapedArray, **params: Any) -> Prepared:
    program = blocks.fake_quantize(target, x, *others, **params)
    return program, lambda call, *operands: call(operands, _single(x.shape, x.dtype))[0]


@_selector
def dequantize(target: Target, q: MXArray, *, dtype: np.dtype, **_: Any) -> Prepared:
    result = _single(q.shape, dtype)
    return blocks.dequantize(target, q, dtype), lambda call, q: call(buffers(q), result)[0]


@_selector
def product(target: Target, a: Matrices, b: Matrices, *, backend: Backend, **_: Any) -> Prepared:
    program, swapped = matmul.plan_product(target, a, b, allow_unsure=backend.name == "kernel")

    def run(call: Any, *sides: Matrices) -> jax.Array:
        first, second = sides[::-1] if swapped else sides
        # A kernel reads K last, and only a dense operand can have come the other way.
        arrays = [buffers(x.array.mT if x.across else x.array) for x in (first, second)]
        result = _single((*a.batch, first.rows, second.rows), jnp.float32)
        (product,) = call(arrays[0] + arrays[1], result)
        return product.mT if swapped else product

    return program, run
