"""The `config_groups` of compressed-tensors: how they name formats, and which takes a layer."""

from __future__ import annotations

import re
from typing import Any

from jax_mx.array import Activations
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import fp8_scales, linear
from jax_mx.checkpoints.model import Stored
from jax_mx.formats import Format, mxfp4, mxfp6_e2m3, mxfp8, nvfp4

FORMATS = {
    mxfp4: "mxfp4-pack-quantized",
    mxfp6_e2m3: "mxfp6-pack-quantized",
    mxfp8: "mxfp8-quantized",
    nvfp4: "nvfp4-pack-quantized",
}


def groups(stored: Stored) -> list[dict[str, Any]]:
    """Those that quantize weights."""
    return [x for x in entries(stored.quantization.get("config_groups")) if lookup(x, "weights")]


def _words(scheme: Any) -> str:
    size = lookup(scheme, "group_size")
    kind = f"{lookup(scheme, 'num_bits')!r}-bit {lookup(scheme, 'type')!r}"
    return kind + (f" in groups of {size!r}" if size else "")


def _is_fp8(scheme: Any) -> bool:
    return (lookup(scheme, "num_bits"), lookup(scheme, "type")) == (8, "float")


def check_supported(stored: Stored) -> None:
    for group in groups(stored):
        weights = group["weights"]
        if not _is_fp8(weights) and not any(linear.is_scheme_of(x, weights) for x in FORMATS):
            raise unsupported(stored.where, None, f"weights of {_words(weights)}")
        if outputs := group.get("output_activations"):
            raise unsupported(stored.where, None, f"layer outputs of {_words(outputs)}")


def _targeted(stored: Stored, name: str, candidates: list[Any]) -> list[Any]:
    """The groups that name the layer, or else match it, or else take its class."""
    module = linear.module(name)

    def rank(target: Any) -> int:
        try:
            is_match = str(target).startswith("re:") and re.match(target[3:], module)
        except (re.error, OverflowError, RecursionError) as error:
            raise problem(stored.where, None, f"has the damaged target {target!r}.") from error
        return 3 if target == module else 2 if is_match else int(target in ("Linear", "Embedding"))

    ranks = [max(map(rank, entries(x.get("targets"))), default=0) for x in candidates]
    return [x for x, r in zip(candidates, ranks, strict=True) if r == max(ranks)]


def _agreed(stored: Stored, name: str, candidates: list[Any], fact: Any) -> Any:
    """What the groups that might hold a weight say of it. Targets count only if they differ."""
    if len(set(map(repr, map(fact, candidates)))) > 1:
        candidates = _targeted(stored, name, candidates)
    if len(set(map(repr, map(fact, candidates)))) > 1:
        raise problem(stored.where, name, "is ambiguous: several config_groups may be meant.")
    return fact(candidates[0]) if candidates else None


def tile(stored: Stored, name: str) -> Any:
    """The rows and columns that share a scale of an FP8 weight, if the config gives them."""

    def declared(group: Any) -> Any:
        size = group["weights"].get("group_size")
        return group["weights"].get("block_structure") or (size and [1, size])

    tiled = [x for x in groups(stored) if _is_fp8(x["weights"]) and declared(x)]
    return _agreed(stored, name, tiled, declared)


def activations(stored: Stored, name: str, format: Format) -> Activations | None:
    def holds(weights: Any) -> bool:
        """Shapes alone cannot tell floats from integers, so the config has to agree."""
        return _is_fp8(weights) if format.scale == "f32" else linear.is_scheme_of(format, weights)

    if not (candidates := [x for x in groups(stored) if holds(x["weights"])]):
        expected = linear.float_scheme(format)
        cause = f"is stored like {format}, but no group of the quantization_config says {expected}."
        raise problem(stored.where, name, cause)
    if not (inputs := _agreed(stored, name, candidates, lambda x: x.get("input_activations"))):
        return None
    is_static, size = lookup(inputs, "dynamic") is not True, lookup(inputs, "group_size")
    if linear.is_scheme_of(nvfp4, inputs):
        return Activations(nvfp4, calibrated=is_static)
    is_mx = format.scale == "e8m0" or "uint8" in str(lookup(inputs, "scale_dtype"))
    for known in (mxfp4, mxfp6_e2m3, *[mxfp8] * is_mx):
        if linear.is_scheme_of(known, inputs):
            return Activations(known, scale_rule="even")
    strategy = lookup(inputs, "strategy") or ("group" if size else "tensor")
    if _is_fp8(inputs) and strategy == "group" and size in (8, 16, 32, 64, 128):
        return Activations(Format("e4m3", int(size), "f32"))
    if _is_fp8(inputs) and strategy in ("token", "tensor"):
        per: Any = "row" if strategy == "token" else "tensor"
        return Activations(fp8_scales.FORMAT, per, calibrated=is_static and per == "tensor")
    raise unsupported(stored.where, name, f"activations of {_words(inputs)}")


def _arguments(format: Format, strategy: str | None, dynamic: Any) -> dict[str, Any]:
    if strategy is None:
        fields = linear.float_scheme(format) | {
            "strategy": "tensor_group" if format.has_tensor_scale else "group",
            "scale_dtype": "torch.float8_e4m3fn" if format.has_tensor_scale else "torch.uint8",
        }
    else:
        fields = {"num_bits": 8, "type": "float", "strategy": strategy}
        fields |= {"group_size": format.block_size} if strategy == "group" else {}
        fields |= {"block_structure": [fp8_scales.TILE] * 2} if strategy == "block" else {}
    return fields | {"symmetric": True, "dynamic": dynamic}


def group(format: Format, strategy: str | None, how: Activations | None) -> dict[str, Any]:
    """`strategy` is that of FP8 with float scales. Servers run inputs only of the weight's kind."""
    inputs = None
    if how and strategy and how.format.element == format.element and how.format.scale != "e4m3":
        scope = {"block": "group", "row": "token", "tensor": "tensor"}[how.per]
        inputs = _arguments(how.format, scope, not how.calibrated)
    elif how and how.format == format and (how.calibrated or format != nvfp4):
        inputs = _arguments(format, None, "local" if how.calibrated else True)
    return {
        "format": "float-quantized" if strategy else FORMATS[format],
        "weights": _arguments(format, strategy, False),
        "input_activations": inputs,
    }
