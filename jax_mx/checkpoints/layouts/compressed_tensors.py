"""compressed-tensors: `weight_packed`, `weight_scale`, and a global scale that divides."""

from __future__ import annotations

import collections
import functools
import json
import re
from typing import Any

from jax_mx.array import MXArray
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import unsupported
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales, linear, module_patterns
from jax_mx.checkpoints.layouts import compressed_schemes as schemes
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, mxfp4, mxfp6_e2m3, mxfp8, nvfp4

_NAME = "compressed-tensors"
_KV_SCALE = "{}_scale"
EXPERT = re.compile(r"(^|\.)experts\.\d+\.")


def _claims(stored: Stored) -> bool:
    if linear.with_part(stored, "_packed") or linear.with_part(stored, "_global_scale"):
        return True
    weights = (stored.tensors.get(name) for name in linear.with_part(stored, "_scale"))
    return any(x is not None and fp8_scales.is_fp8(x) for x in weights)


def _read_one(stored: Stored, name: str, tensors: dict[str, Lazy]) -> MXArray:
    take = functools.partial(base.take, tensors, stored.where, name)
    unpacked = name in tensors and tensors[name].dtype != base.UINT8
    data, scales = take(name if unpacked else name + "_packed"), take(name + "_scale")
    if unpacked and not fp8_scales.is_mx(data, scales):
        return fp8_scales.decode(name, data, scales, schemes.tile(stored, name))
    if unpacked:
        return base.assemble(name, mxfp8, data, scales)
    if scales.dtype == E4M3.dtype:
        divisor = base.spread(name, take(name + "_global_scale"), data.shape[:-1])
        return base.assemble(
            name, nvfp4, data, scales, base.reciprocal(divisor.file, name, divisor)
        )
    format = mxfp6_e2m3 if data.nbytes == scales.nbytes * mxfp6_e2m3.block_bytes else mxfp4
    return base.assemble(name, format, data, scales)


def _read(stored: Stored) -> Checkpoint:
    for group in entries(lookup(stored.quantization, "transform_config", "config_groups")):
        for step in entries(lookup(group, "apply")):
            if lookup(step, "location") not in ("weight_input", "weight_output"):
                raise unsupported(stored.where, None, "a transform that rotates activations")
    schemes.check_supported(stored)
    checkpoint = linear.read(stored, _NAME, functools.partial(_read_one, stored))
    if schemes.groups(stored):
        for name, q in checkpoint.packed.items():
            checkpoint.activations[name] = schemes.activations(stored, name, q.format)
    checkpoint.kv_cache = linear.kv_scheme(stored.quantization.get("kv_cache_scheme"))
    return checkpoint


def _add_weight(checkpoint: Checkpoint, out: Stored, name: str, q: MXArray) -> dict[str, Any]:
    """Store a weight, and return its group without the targets."""
    how, strategy = checkpoint.activations.get(name), None
    if fp8_scales.is_writable(q):
        order = ["block"] * bool(how and how.per == "block") + [
            "tensor",
            "channel",
            "block",
            "group",
        ]
        strategy, data, scales = fp8_scales.encode(out.where, name, q, order)
        scales = scales if scales.shape else scales.reshape(1)
    else:
        data, scales = linear.disassemble(out, _NAME, name, q, schemes.FORMATS)
    linear.require_matrix(out, _NAME, name, q)
    out.add(name if q.format.element.bits == 8 else name + "_packed", data)
    out.add(name + "_scale", scales)
    if q.format.has_tensor_scale:
        divisor = base.reciprocal(out.where, name, base.gather(out, name, q))
        out.add(name + "_global_scale", divisor.reshape(1))
    return schemes.group(q.format, strategy, how)


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibration.add_dense(checkpoint, out, _KV_SCALE, divides=True)
    members = collections.defaultdict(list)
    for name, q in checkpoint.packed.items():
        members[json.dumps(_add_weight(checkpoint, out, name, q))].append(linear.module(name))
    linear.check_fused(checkpoint, out)
    packed = {module for modules in members.values() for module in modules}
    dense = linear.dense_modules(checkpoint)
    # transformers decodes all experts by the first group that takes every Linear layer.
    order = sorted(
        members, key=lambda x: (not any(map(EXPERT.search, members[x])), -len(members[x]))
    )
    groups: list[dict[str, Any]] = []
    for key in order:
        others = dense | packed - set(members[key])
        targets = module_patterns.matching(members[key], others) if groups else ["Linear"]
        groups.append(json.loads(key) | {"targets": targets})
    if len(groups) > 1 and any(map(EXPERT.search, experts := members[order[0]])):
        experts = list(filter(EXPERT.search, experts))
        if len(experts) == sum(1 for module in packed if EXPERT.search(module)):
            groups[0]["targets"].append(r"re:.*\.experts\.\d+\.")  # A pattern is preferred.
    formats = {group["format"] for group in groups}
    out.quantization.update(
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        config_groups={f"group_{i}": group for i, group in enumerate(groups)},
        ignore=module_patterns.matching(dense, packed),
    )
    if checkpoint.kv_cache and "quant_algo" not in checkpoint.kv_cache:
        if linear.kv_name(checkpoint.kv_cache) == "FP8":
            calibration.add_unit_kv_scales(checkpoint, out, _KV_SCALE, (1,))
        if linear.kv_name(checkpoint.kv_cache) != "NVFP4" or checkpoint.layout == _NAME:
            out.quantization["kv_cache_scheme"] = checkpoint.kv_cache


LAYOUT = base.Layout(_NAME, _claims, _read, _write, (_NAME,), takes=linear.takes)
