"""Quark's OCP formats: `weight` and `weight_scale`, with the element named only in the config."""

from __future__ import annotations

import fnmatch
import functools
from typing import Any

from jax_mx.array import MXArray
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, linear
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


def _weight_spec(config: dict[str, Any], name: str) -> Any:
    """Quark looks for a layer by name pattern, then by type, and then takes the global scheme."""
    patterns = config.get("layer_quant_config")
    for pattern, layer in patterns.items() if isinstance(patterns, dict) else ():
        if fnmatch.fnmatchcase(linear.module(name), pattern):
            return lookup(layer, "weight")
    by_type = lookup(config, "layer_type_quant_config", "Linear", "weight")
    return by_type or lookup(config, "global_quant_config", "weight")


def _declared_format(stored: Stored, name: str) -> Format | None:
    if (spec := _weight_spec(stored.quantization, name)) is None:
        return None
    given = [lookup(spec, key) for key in ("dtype", "group_size", "scale_format")]
    for format, dtype in _DTYPES.items():
        if given == [dtype, format.block_size, "e8m0"] and spec.get("ch_axis", -1) in (-1, 1):
            return format
    raise problem(
        stored.where,
        name,
        f"has a Quark scheme that is not supported: {spec!r}. The dtypes "
        f"{', '.join(_DTYPES.values())} are, in groups of 32 along a row with e8m0 scales.",
    )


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
            cause = "has an algo_config that rotates activations, which is not supported."
            raise problem(stored.where, None, cause)

    def one(name: str, tensors: dict[str, Lazy]) -> MXArray:
        take = functools.partial(base.take, tensors, stored.where, name)
        declared = _declared_format(stored, name)
        data, scales = take(name), take(name + "_scale")
        return base.assemble(name, declared or _inferred_format(name, data, scales), data, scales)

    return linear.read(stored, _NAME, one)


def _layer(format: Format) -> dict[str, Any]:
    weight = {
        "dtype": _DTYPES[format],
        "is_dynamic": False,
        "qscheme": "per_group",
        "ch_axis": -1,
        "group_size": format.block_size,
        "symmetric": None,
        "round_method": "half_even",
        "scale_type": "float",
        "scale_format": "e8m0",
        "scale_calculation_mode": "even",  # Required, but unused once the scales are stored.
        "observer_cls": "PerBlockMXObserver",
    }
    return {"weight": weight, "bias": None, "input_tensors": None, "output_tensors": None}


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    for name, tensor in checkpoint.dense.items():
        out.add(name, tensor)
    formats = {}
    for name, q in checkpoint.packed.items():
        data, scales = linear.disassemble(out, _NAME, name, q, _WRITTEN)
        out.add(name, data)
        out.add(name + "_scale", scales)
        formats[linear.module(name)] = q.format
    usual = max(_WRITTEN, key=list(formats.values()).count)
    out.quantization.update(
        global_quant_config=_layer(usual),
        layer_quant_config={name: _layer(f) for name, f in formats.items() if f != usual},
        layer_type_quant_config={},
        exclude=linear.unquantized_modules(checkpoint),
        quant_mode="eager_mode",
        export={
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    )


def _dropped_settings(checkpoint: Checkpoint) -> list[str]:
    config = checkpoint.quantization
    layers = [config.get("global_quant_config")]
    for section in ("layer_quant_config", "layer_type_quant_config"):
        layers += entries(config.get(section))
    found = {
        "activation": any(
            lookup(x, key) for x in layers for key in ("input_tensors", "output_tensors")
        ),
        "KV-cache": config.get("kv_cache_quant_config")
        or lookup(config, "export", "kv_cache_group"),
    }
    return [kind for kind, present in found.items() if present]


LAYOUT = base.Layout(
    _NAME, _claims, _read, _write, quant_method=_NAME, dropped_settings=_dropped_settings
)
