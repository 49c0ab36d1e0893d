"""compressed-tensors: `weight_packed`, `weight_scale`, and a global scale that divides."""

from __future__ import annotations

import functools
from typing import Any

from jax_mx.array import MXArray
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, linear
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, Format, mxfp4, mxfp6_e2m3, mxfp8, nvfp4

_NAME = "compressed-tensors"
_FORMATS = {
    mxfp4: "mxfp4-pack-quantized",
    mxfp6_e2m3: "mxfp6-pack-quantized",
    mxfp8: "mxfp8-quantized",
    nvfp4: "nvfp4-pack-quantized",
}


def _claims(stored: Stored) -> bool:
    if linear.with_part(stored, "_packed") or linear.with_part(stored, "_global_scale"):
        return True
    weights = (stored.tensors.get(name) for name in linear.with_part(stored, "_scale"))
    return any(x is not None and x.dtype == E4M3.dtype for x in weights)


def _check_declared(stored: Stored, name: str, format: Format) -> None:
    """Shapes alone cannot tell floats from integers, so the config has to agree."""
    groups = entries(stored.quantization.get("config_groups"))
    declared = [group["weights"] for group in groups if lookup(group, "weights")]
    if declared and not any(linear.is_scheme_of(format, scheme) for scheme in declared):
        expected = linear.float_scheme(format)
        cause = f"is stored like {format}, but no group of the quantization_config says {expected}."
        raise problem(stored.where, name, cause)


def _read_one(stored: Stored, name: str, tensors: dict[str, Lazy]) -> MXArray:
    take = functools.partial(base.take, tensors, stored.where, name)
    unpacked = name in tensors and tensors[name].dtype != base.UINT8
    data, scales = take(name if unpacked else name + "_packed"), take(name + "_scale")
    tensor_scale = None
    if unpacked:
        format = mxfp8
    elif scales.dtype == E4M3.dtype:
        format, divisor = nvfp4, take(name + "_global_scale")
        per_row = base.spread(name, divisor, data.shape[:-1])
        tensor_scale = linear.reciprocal(divisor.file, name, per_row)
    else:
        format = mxfp6_e2m3 if data.nbytes == scales.nbytes * mxfp6_e2m3.block_bytes else mxfp4
    q = base.assemble(name, format, data, scales, tensor_scale)
    _check_declared(stored, name, format)
    return q


def _read(stored: Stored) -> Checkpoint:
    transforms = lookup(stored.quantization, "transform_config", "config_groups")
    for group in entries(transforms):
        for step in entries(lookup(group, "apply")):
            if lookup(step, "location") not in ("weight_input", "weight_output"):
                cause = "has a transform_config that rotates activations, which is not supported."
                raise problem(stored.where, None, cause)
    return linear.read(stored, _NAME, functools.partial(_read_one, stored))


def _group(format: Format, calibrated: bool, targets: list[str]) -> dict[str, Any]:
    weights = {
        **linear.float_scheme(format),
        "strategy": "tensor_group" if format.has_tensor_scale else "group",
        "symmetric": True,
        "dynamic": False,
        "scale_dtype": "torch.float8_e4m3fn" if format.has_tensor_scale else "torch.uint8",
    }
    return {
        "format": _FORMATS[format],
        "targets": targets,
        "weights": weights,
        "input_activations": {**weights, "dynamic": "local"} if calibrated else None,
    }


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibrated = linear.add_dense(checkpoint, out, "input_global_scale", "input_scale")
    targets: dict[tuple[Format, bool], list[str]] = {}
    for name, q in checkpoint.packed.items():
        data, scales = linear.disassemble(out, _NAME, name, q, _FORMATS)
        out.add(name if q.format == mxfp8 else name + "_packed", data)
        out.add(name + "_scale", scales)
        if q.format.has_tensor_scale:
            divisor = linear.reciprocal(out.where, name, base.gather(out, name, q))
            out.add(name + "_global_scale", divisor.reshape(1))
        targets.setdefault((q.format, name in calibrated), []).append(linear.module(name))
    groups = [_group(*key, modules) for key, modules in targets.items()]
    formats = {group["format"] for group in groups}
    out.quantization.update(
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        config_groups={f"group_{i}": group for i, group in enumerate(groups)},
        ignore=linear.unquantized_modules(checkpoint),
    )


LAYOUT = base.Layout(
    _NAME,
    _claims,
    _read,
    _write,
    quant_method=_NAME,
    dropped_settings=linear.dropped_group_settings,
)
