"""Reading ModelOpt's and DeepSeek's files, which keep elements under the weight's own name.

One file may mix their formats, and dtypes and shapes tell which each weight has.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from jax_mx.array import Activations, MXArray
from jax_mx.checkpoints import configs
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import unsupported
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales, linear
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, Format, mxfp4, mxfp8, nvfp4

# ModelOpt's names for its schemes, and the activations of each.
ALGORITHMS: dict[str, Activations | None] = {
    "NVFP4": calibration.STATIC_NVFP4,
    "W4A16_NVFP4": None,
    "FP8": calibration.STATIC_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": Activations(fp8_scales.FORMAT, "row"),
    "FP8_PB_WO": None,
    "MXFP8": Activations(mxfp8, scale_rule="rceil"),
    "MXFP4": Activations(mxfp4, scale_rule="rceil"),
    "W4A16_MXFP4": None,
    "W4A8_MXFP4_FP8": calibration.STATIC_FP8,
}
MIXED = "MIXED_PRECISION"
_SUFFIXES = ("_scale", "_scale_inv", "_weight_scale", "_weight_scale_inv")


def scale_of(tensors: dict[str, Lazy], name: str) -> str | None:
    """The tensor that holds the block scales of `name`."""
    names = [name + suffix for suffix in _SUFFIXES]
    names += [name.removesuffix("weight") + "scale"] if linear.is_weight(name) else []
    return next((x for x in names if x in tensors), None)


def narrow(stored: Stored) -> dict[str, str]:
    """Each tensor of bytes that has scales, and their name."""
    tensors = stored.tensors
    names = (name for name, x in tensors.items() if x.dtype.itemsize == 1 and len(x.shape) > 1)
    return {name: scale for name in names if (scale := scale_of(tensors, name))}


def _algorithm(scheme: dict[str, Any], name: str) -> str | None:
    """A layer's own, or that of a module around it, such as `experts`, or the model's."""
    while name := linear.module(name):
        if own := lookup(scheme, "quantized_layers", name, "quant_algo"):
            return str(own).upper()
    shared = str(scheme.get("quant_algo")).upper()
    return shared if shared in ALGORITHMS else None


def _fp8_activations(scheme: dict[str, Any]) -> Activations | None:
    method, kind = scheme.get("quant_method"), scheme.get("activation_scheme")
    if method == "fbgemm_fp8":
        return Activations(fp8_scales.FORMAT, "row")
    if kind != "dynamic":
        return calibration.STATIC_FP8 if kind == "static" else None
    size = [None, *entries(scheme.get("weight_block_size"))][-1]
    if type(size) is not int or size not in (16, 32, 64, 128):
        return Activations(fp8_scales.FORMAT, "tensor")
    if scheme.get("scale_fmt") == "ue8m0" or method == "mxfp8":
        return Activations(Format("e4m3", size), scale_rule="rceil")
    return Activations(Format("e4m3", size, "f32"))


def _is_input_major(stored: Stored, name: str, data: Lazy, scales: Lazy) -> bool:
    """Whether a stack of experts is [experts, inputs, outputs], as its model has it."""
    if len(data.shape) != 3 or linear.is_weight(name):
        return False
    if len(scales.shape) == 3 and (same := np.equal(data.shape, scales.shape))[1] != same[2]:
        return bool(same[2])
    prefix = linear.module(name)
    stacks = {x: t for x, t in stored.tensors.items() if x.startswith(prefix) and "scale" not in x}
    return name in stacks and configs.roles_in(stored.config, stacks)[name].axis == -2


def _one(stored: Stored, name: str, tensors: dict[str, Lazy]) -> MXArray:
    take = functools.partial(base.take, tensors, stored.where, name)
    data, scale_name = take(name), scale_of(tensors, name) or name + "_scale"
    scales = take(scale_name)
    if turned := _is_input_major(stored, name, data, scales):
        data, scales = data.mT, scales.mT if len(scales.shape) == 3 else scales
    if fp8_scales.is_fp8(data) and fp8_scales.is_mx(data, scales):
        q = base.assemble(name, Format(data.dtype), data, scales)
    elif fp8_scales.is_fp8(data):
        q = fp8_scales.decode(name, data, scales, stored.quantization.get("weight_block_size"))
    elif scales.dtype == E4M3.dtype:
        tensor_scale = base.spread(name, take(scale_name + "_2"), data.shape[:-1])
        q = base.assemble(name, nvfp4, data, scales, tensor_scale)
    elif data.dtype == np.int8 and scales.dtype.itemsize > 1:
        raise unsupported(data.file, name, f"integers that {scale_name!r} scales")
    else:
        q = base.assemble(
            name, mxfp4, data.view(base.UINT8) if data.dtype == np.int8 else data, scales
        )
    return dataclasses.replace(q, axis=-2) if turned else q


def read(stored: Stored, layout: str) -> Checkpoint:
    scheme = stored.quantization
    layers = [scheme, *entries(scheme.get("quantized_layers"))]
    for algorithm in filter(None, (lookup(layer, "quant_algo") for layer in layers)):
        if str(algorithm).upper() not in (*ALGORITHMS, MIXED):
            raise unsupported(stored.where, None, f"ModelOpt's {algorithm!r}")
    # Integers with float scales that are no layer's weight may be what a user gave to `save`.
    coded = [
        name
        for name, scale in narrow(stored).items()
        if fp8_scales.is_fp8(stored.tensors[name]) or stored.tensors[scale].dtype.itemsize == 1
    ]
    checkpoint = linear.read(stored, layout, functools.partial(_one, stored), coded)
    is_fp8 = "activation_scheme" in scheme or scheme.get("quant_method") == "fbgemm_fp8"
    for name, q in checkpoint.packed.items():
        if algorithm := _algorithm(scheme, name):
            checkpoint.activations[name] = ALGORITHMS[algorithm]
        elif is_fp8 and q.format != nvfp4:
            checkpoint.activations[name] = _fp8_activations(scheme)
    cache = scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo")
    checkpoint.kv_cache = linear.kv_scheme(cache)
    return checkpoint
