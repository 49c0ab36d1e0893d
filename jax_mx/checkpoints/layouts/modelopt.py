"""ModelOpt's NVFP4: `weight`, `weight_scale`, and a `weight_scale_2` that multiplies."""

from __future__ import annotations

import functools
from typing import Any

from jax_mx.array import MXArray
from jax_mx.checkpoints import documents
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, linear
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, nvfp4

_NAME = "modelopt"
_SIDE_FILE = "hf_quant_config.json"


def _claims(stored: Stored) -> bool:
    return bool(linear.with_part(stored, "_scale_2")) or any(
        name in stored.tensors and stored.tensors[name + "_scale"].dtype == E4M3.dtype
        for name in linear.with_part(stored, "_scale")
    )


def _read(stored: Stored) -> Checkpoint:
    for name, tensor in stored.tensors.items():
        if name.endswith("pre_quant_scale"):
            cause = "rescales its layer's activations (AWQ), which is not supported."
            raise problem(tensor.file, name, cause)

    def one(name: str, tensors: dict[str, Lazy]) -> MXArray:
        take = functools.partial(base.take, tensors, stored.where, name)
        data, scales = take(name), take(name + "_scale")
        if data.dtype != base.UINT8:
            raise problem(data.file, name, f"is {data}. Of ModelOpt's formats, only NVFP4 is read.")
        tensor_scale = base.spread(name, take(name + "_scale_2"), data.shape[:-1])
        return base.assemble(name, nvfp4, data, scales, tensor_scale)

    return linear.read(stored, _NAME, one)


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    calibrated = linear.add_dense(checkpoint, out, "input_scale", "input_global_scale")
    for name, q in checkpoint.packed.items():
        data, scales = linear.disassemble(out, _NAME, name, q, [nvfp4])
        if calibrated and name not in calibrated:
            cause = "has no activation scale. ModelOpt needs one for every layer or for none."
            raise problem(out.where, name, cause)
        out.add(name, data)
        out.add(name + "_scale", scales)
        out.add(name + "_scale_2", base.gather(out, name, q))
    arguments = {"dynamic": False, **linear.float_scheme(nvfp4)}
    group: dict[str, Any] = {"weights": arguments, "targets": ["Linear"]}
    if calibrated:
        group["input_activations"] = arguments
    out.quantization.update(
        quant_algo="NVFP4" if calibrated else "W4A16_NVFP4",
        group_size=nvfp4.block_size,
        config_groups={"group_0": group},
        ignore=linear.unquantized_modules(checkpoint),
    )


def _side_files(stored: Stored) -> dict[str, Any]:
    quantization = {
        "quant_algo": stored.quantization["quant_algo"],
        "kv_cache_quant_algo": None,
        "group_size": stored.quantization["group_size"],
        "exclude_modules": stored.quantization["ignore"],
    }
    return {_SIDE_FILE: {"quantization": quantization}}


def _dropped_settings(checkpoint: Checkpoint) -> set[str]:
    side = documents.read(checkpoint.files[0].with_name(_SIDE_FILE))
    configs = (checkpoint.quantization, side.get("quantization"))
    cached = any(documents.lookup(config, "kv_cache_quant_algo") for config in configs)
    return linear.dropped_group_settings(checkpoint) | ({"KV-cache"} if cached else set())


LAYOUT = base.Layout(
    _NAME,
    _claims,
    _read,
    _write,
    quant_method=_NAME,
    side_files=_side_files,
    dropped_settings=_dropped_settings,
)
