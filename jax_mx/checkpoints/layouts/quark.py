"""Quark's OCP formats: `weight` and `weight_scale`, with the element named only in the config."""

from __future__ import annotations

import collections
import fnmatch
import functools
from typing import Any

from jax_mx.array import Activations, MXArray
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales, linear, module_patterns
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import (
    E4M3,
    E8M0_DTYPE,
    Format,
    mxfp4,
    mxfp6_e2m3,
    mxfp6_e3m2,
    mxfp8_e4m3,
    mxfp8_e5m2,
)

_NAME = "quark"
_DTYPES = {
    mxfp4: "fp4",
    mxfp6_e2m3: "fp6_e2m3",
    mxfp6_e3m2: "fp6_e3m2",
    mxfp8_e4m3: "fp8_e4m3",
    mxfp8_e5m2: "fp8_e5m2",
}
# Quark 0.13 defines MXFP8 but cannot decode a file of it, so that is only read.
_WRITTEN = [format for format in _DTYPES if format.element.bits < 8]
_SCALE_DTYPES = (base.UINT8, E8M0_DTYPE)
_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4", "online_had")
_KV_SCALE = "{}_proj.output_scale"
_STATIC_FP8 = {
    "dtype": "fp8_e4m3",
    "is_dynamic": False,
    "qscheme": "per_tensor",
    "ch_axis": None,
    "group_size": None,
    "symmetric": True,
    "round_method": "half_even",
    "scale_type": "float",
    "observer_cls": "PerTensorMinMaxObserver",
}


def _claims(stored: Stored) -> bool:
    """E8M0 scales without `weight_packed`, or bytes for a weight that lacks ModelOpt's scales."""
    dtypes = {name: tensor.dtype for name, tensor in stored.tensors.items()}
    return any(
        name + "_packed" not in dtypes and dtypes[name + "_scale"] in _SCALE_DTYPES
        for name in linear.with_part(stored, "_scale")
    ) or any(
        dtypes[name] == base.UINT8 and dtypes.get(name + "_scale", base.UINT8) != E4M3.dtype
        for name in linear.with_part(stored, "")
    )


def _layer_config(config: dict[str, Any], name: str) -> Any:
    """Quark looks for a layer by name pattern, then by type, and then takes the global scheme."""
    patterns = config.get("layer_quant_config")
    for pattern, layer in patterns.items() if isinstance(patterns, dict) else ():
        if fnmatch.fnmatchcase(linear.module(name), pattern):
            return layer
    return lookup(config, "layer_type_quant_config", "Linear") or config.get("global_quant_config")


def _format(stored: Stored, name: str, spec: Any) -> Format:
    given = [lookup(spec, key) for key in ("dtype", "group_size", "scale_format")]
    if given[0] == "fp8_e4m3" and lookup(spec, "qscheme") in ("per_tensor", "per_channel"):
        return fp8_scales.FORMAT
    for format, dtype in _DTYPES.items():
        if given == [dtype, format.block_size, "e8m0"] and spec.get("ch_axis", -1) in (-1, 1):
            return format
    raise unsupported(stored.where, name, f"the Quark scheme {spec!r}")


def _activations(stored: Stored, name: str, spec: Any) -> Activations:
    if (format := _format(stored, name, spec)) != fp8_scales.FORMAT:
        rule = spec.get("scale_calculation_mode")
        return Activations(format, scale_rule=rule if rule in ("floor", "ceil") else "even")
    if spec["qscheme"] == "per_channel":
        return Activations(format, "row")
    return Activations(format, "tensor", calibrated=not spec.get("is_dynamic"))


def _inferred_format(name: str, data: Lazy, scales: Lazy) -> Format:
    candidates = [
        format
        for format in _DTYPES
        if data.nbytes == scales.nbytes * format.block_bytes
        and data.dtype == (format.element.dtype if format.element.bits == 8 else base.UINT8)
    ]
    if len(candidates) > 1:
        raise problem(
            data.file,
            name,
            f"is ambiguous: it could be {' or '.join(map(str, candidates))}, which decode "
            "differently. Put the model's config.json beside the file.",
        )
    return candidates[0] if candidates else mxfp4  # `assemble` then reports the mismatch.


def _read(stored: Stored) -> Checkpoint:
    algorithms = stored.quantization.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if any(lookup(algorithm, key) for key in _ONLINE_ROTATIONS):
            raise unsupported(stored.where, None, "an algorithm that rotates activations")

    def one(name: str, tensors: dict[str, Lazy]) -> MXArray:
        take = functools.partial(base.take, tensors, stored.where, name)
        spec = lookup(_layer_config(stored.quantization, name), "weight")
        declared = None if spec is None else _format(stored, name, spec)
        data, scales = take(name), take(name + "_scale")
        if declared == fp8_scales.FORMAT:
            return fp8_scales.decode(name, data, scales)
        return base.assemble(name, declared or _inferred_format(name, data, scales), data, scales)

    config, checkpoint = stored.quantization, linear.read(stored, _NAME, one)
    for name in checkpoint.packed:
        if layer := _layer_config(config, name):
            spec = lookup(layer, "input_tensors")
            checkpoint.activations[name] = _activations(stored, name, spec) if spec else None
    cached = [lookup(x, "output_tensors") for x in entries(config.get("kv_cache_quant_config"))]
    if any(cached) or lookup(config, "export", "kv_cache_group"):
        kinds = {f"{lookup(x, 'dtype')} {lookup(x, 'qscheme')}" for x in cached if x}
        is_fp8 = kinds <= {"fp8_e4m3 per_tensor"}
        checkpoint.kv_cache = linear.kv_scheme("FP8" if is_fp8 else min(kinds))
    return checkpoint


def _spec(format: Format, is_dynamic: bool, rule: str | None = None) -> dict[str, Any]:
    return {
        "dtype": _DTYPES[format],
        "is_dynamic": is_dynamic,
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": format.block_size,
        "symmetric": None,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0",
        "scale_calculation_mode": rule if rule in ("floor", "ceil") else "even",
        "observer_cls": "PerBlockMXObserver",
    }


def _layer(format: Format, how: Activations | None, is_cached: bool = False) -> dict[str, Any]:
    inputs = _STATIC_FP8 if how == calibration.STATIC_FP8 else None
    if how and how.format in _DTYPES:
        inputs = _spec(how.format, True, how.scale_rule)
    outputs = _STATIC_FP8 if is_cached else None
    weight = _spec(format, False)
    return {"weight": weight, "bias": None, "input_tensors": inputs, "output_tensors": outputs}


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibration.add_dense(checkpoint, out, _KV_SCALE)
    schemes = {}
    for name, q in checkpoint.packed.items():
        data, scales = linear.disassemble(out, _NAME, name, q, _WRITTEN)
        linear.require_matrix(out, _NAME, name, q)
        out.add(name, data)
        out.add(name + "_scale", scales)
        schemes[linear.module(name)] = q.format, checkpoint.activations.get(name)
    usual = max(
        collections.Counter(schemes.values()).items(),
        key=lambda x: x[1],
        default=((mxfp4, None), 0),
    )[0]
    layers: dict[str, Any] = {}
    for scheme in dict.fromkeys(x for x in schemes.values() if x != usual):
        members = {name for name, x in schemes.items() if x == scheme}
        layers |= dict.fromkeys(
            module_patterns.globs(members, schemes.keys() - members), _layer(*scheme)
        )
    # Quark takes the cache for the outputs of two layers, which must be quantized themselves.
    cached = [name for name in schemes if name.endswith((".k_proj", ".v_proj"))]
    patterns, cache = ["*k_proj", "*v_proj"], {}
    if cached and linear.kv_name(checkpoint.kv_cache) == "FP8":
        calibration.add_unit_kv_scales(checkpoint, out, _KV_SCALE, ())
        cache = dict.fromkeys(patterns, _layer(*usual, is_cached=True))
        own = {name: _layer(*schemes[name], is_cached=True) for name in cached if name in layers}
        layers = own | {name: x for name, x in layers.items() if name not in own}
    out.quantization.update(
        global_quant_config=_layer(*usual),
        layer_quant_config=layers | cache,
        layer_type_quant_config={},
        kv_cache_quant_config=cache,
        exclude=module_patterns.globs(linear.dense_modules(checkpoint), schemes),
        quant_mode="eager_mode",
        export={
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": list(cache),
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    )


LAYOUT = base.Layout(_NAME, _claims, _read, _write, (_NAME,), takes=linear.takes)
