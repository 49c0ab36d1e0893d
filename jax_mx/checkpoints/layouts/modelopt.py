"""ModelOpt: `weight`, `weight_scale`, and for NVFP4 a `weight_scale_2` that multiplies."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jax_mx.array import Activations, MXArray
from jax_mx.checkpoints import configs
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales, linear, scaled
from jax_mx.checkpoints.model import Checkpoint, Stored
from jax_mx.formats import E4M3, mxfp8, nvfp4

_NAME = "modelopt"
_FP8 = {"tensor": "FP8", "channel": "FP8_PER_CHANNEL_PER_TOKEN", "block": "FP8_PB_WO"}


def _claims(stored: Stored) -> bool:
    scales = scaled.narrow(stored)
    return (
        bool(linear.with_part(stored, "_scale_2"))
        or any(stored.tensors[scale].dtype == E4M3.dtype for scale in scales.values())
        or any(scale == name + "_weight_scale" for name, scale in scales.items())
    )


def _add_weight(out: Stored, name: str, q: MXArray, how: Activations | None) -> str:
    """Store a weight, and return the name of its algorithm."""
    is_stack = linear.is_stack(name, q.shape)
    turned = linear.has_inputs_first(name, q)
    q = dataclasses.replace(q, axis=-1) if turned else q
    if fp8_scales.is_writable(q):
        first = "block" if how is None or how.per == "block" else how.per.replace("row", "channel")
        strategy, data, scales = fp8_scales.encode(out.where, name, q, [first, *_FP8])
        algorithm = _FP8[strategy]
    else:
        data, scales = linear.disassemble(out, _NAME, name, q, [nvfp4, mxfp8])
        is_w4a4 = how == calibration.STATIC_NVFP4
        algorithm = "MXFP8" if q.format == mxfp8 else "NVFP4" if is_w4a4 else "W4A16_NVFP4"
    if algorithm == "FP8" and how != calibration.STATIC_FP8:
        cause = "has no calibrated input scale, which ModelOpt's FP8 needs. Use compressed-tensors."
        raise problem(out.where, name, cause)
    if not is_stack:
        linear.require_matrix(out, _NAME, name, q)
    stem = name if linear.is_weight(name) else name + "_weight"
    if algorithm == "FP8_PB_WO" and not is_stack:
        scales = scales.reshape(scales.shape[0], 1, scales.shape[1], 1)
    out.add(name, data.mT if turned else data)
    out.add(stem + "_scale", scales.mT if turned and len(scales.shape) == 3 else scales)
    if q.format.has_tensor_scale:
        scale = base.gather(out, name, q)
        if is_stack and np.ptp(scale.read()) == 0:
            scale = scale.map(lambda x: x[0], ())
        out.add(stem + "_scale_2", scale)
    return algorithm


def _group(algorithm: str, targets: list[str]) -> dict[str, Any]:
    format = nvfp4 if "NVFP4" in algorithm else mxfp8
    arguments = {"dynamic": False, **linear.float_scheme(format)}
    if algorithm.startswith("FP8"):
        del arguments["group_size"]
    group = {"weights": arguments, "targets": targets}
    if how := scaled.ALGORITHMS[algorithm]:
        group["input_activations"] = arguments | {"dynamic": not how.calibrated}
    return group


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibration.add_dense(checkpoint, out, "{0}_proj.{0}_scale")
    layers: dict[str, str] = {}
    for name, q in checkpoint.packed.items():
        algorithm = _add_weight(out, name, q, checkpoint.activations.get(name))
        if layers.setdefault(linear.module(name), algorithm) != algorithm:
            raise problem(out.where, name, "has another scheme than the rest of its module.")
    linear.check_fused(checkpoint, out)
    algorithms, config = list(dict.fromkeys(layers.values())), out.quantization
    sizes = {x: {"group_size": nvfp4.block_size} if "NVFP4" in x else {} for x in algorithms}
    if len(algorithms) == 1:
        config.update(quant_algo=algorithms[0], **sizes[algorithms[0]])
        groups = [_group(algorithms[0], ["Linear"])]
    else:
        described = {module: {"quant_algo": x, **sizes[x]} for module, x in layers.items()}
        config.update(quant_algo=scaled.MIXED, quantized_layers=described)
        groups = [
            _group(x, [module for module in layers if layers[module] == x]) for x in algorithms
        ]
    config["config_groups"] = {f"group_{i}": group for i, group in enumerate(groups)}
    config["ignore"] = linear.unquantized_modules(checkpoint)
    if cache := linear.kv_name(checkpoint.kv_cache):
        is_fp8 = cache == "FP8"
        config["kv_cache_scheme"] = (
            {"dynamic": False, "num_bits": 8, "type": "float"} if is_fp8 else cache
        )


def _side_files(stored: Stored) -> dict[str, Any]:
    config = stored.quantization
    side: dict[str, Any] = {
        key: config[key]
        for key in ("quant_algo", "group_size", "quantized_layers")
        if key in config
    }
    side["kv_cache_quant_algo"] = linear.kv_name(linear.kv_scheme(config.get("kv_cache_scheme")))
    return {configs.MODELOPT: {"quantization": side | {"exclude_modules": config["ignore"]}}}


LAYOUT = base.Layout(
    _NAME,
    _claims,
    lambda stored: scaled.read(stored, _NAME),
    _write,
    (_NAME, "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
    takes=linear.takes,
    side_files=_side_files,
)
