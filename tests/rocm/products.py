"""Operands for the modelled products, with a different scale in every block, and their check."""

import dataclasses

import cases
import jax.numpy as jnp
import numpy as np
import oracle
from cases import BF16
from harness import assert_is_product

import jax_mx as mx
from jax_mx.lowering_rules.rocm import targets

FLOATS = cases.MX_FORMATS[:5]
E4M3, E5M2, E2M3, E3M2, FP4 = FLOATS
FNUZ, BNUZ = mx.Format("e4m3fnuz"), mx.Format("e5m2fnuz")
FP8_128 = mx.Format("e4m3", 128, "f32")


def operand(format, shape, seed):
    """Random finite codes, in the padding too; or for a dtype or None (bf16), a dense array."""
    if not isinstance(format, mx.Format):
        return cases.normal(shape, np.dtype(format or BF16), seed)
    rng, (*rows, length), name = np.random.default_rng(seed), shape, format.element.name
    blocks = format.blocks(length)
    codes = rng.choice(
        np.flatnonzero(np.abs(oracle.values(name)) <= 16), (*rows, blocks * format.block_size)
    )
    if format.scale == "f32":
        scales = rng.uniform(0.1, 9, (*rows, blocks)).astype("f4")
    else:
        low, high = (124, 131) if format.scale == "e8m0" else (0x28, 0x48)
        scales = rng.integers(low, high, (*rows, blocks), np.uint8)
    return mx.MXArray.from_packed(
        oracle.pack(codes, format.element.bits),
        scales,
        format,
        length=length,
        tensor_scale=rng.uniform(0.5, 2, rows).astype("f4") if format.has_tensor_scale else None,
    )


def product(a, b):
    return mx.scaled_matmul(a, b, preferred_element_type=jnp.float32)


def check(gpu, arch, left, right, kernel, *, m=(40,), n=(36,), k=300, across=""):
    """`across` names the sides, "a" or "b", that are stored with K first."""
    shapes = [
        (*rows[:-1], k, rows[-1]) if side in across else (*rows, k)
        for side, rows in (("a", m), ("b", n))
    ]
    a, b = operand(left, shapes[0], 1), operand(right, shapes[1], 2)

    def turned(a, b):
        return a.mT if "a" in across else a, b if "b" in across else b.mT

    def function(a, b):
        if len(m) > 1 or len(n) > 1:
            return product(*turned(a, b))
        numbers = (([0 if "a" in across else 1], [0 if "b" in across else 1]), ([], []))
        return mx.dot_general(a, b, numbers, None, jnp.float32, recipe=mx.Recipe())

    assert_is_product(gpu.run(arch, function, a, b), *turned(a, b))
    assert len(gpu.kernels) == 1 and kernel in gpu.kernels[0], gpu.kernels


def change_target(monkeypatch, arch, **fields):
    monkeypatch.setitem(targets.TARGETS, arch, dataclasses.replace(targets.TARGETS[arch], **fields))
