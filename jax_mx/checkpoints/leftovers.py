"""Traces of quantization that no layout has accounted for, without which weights would be wrong."""

from __future__ import annotations

import re

from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import linear
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored

# Each is matched against the end of a tensor's name.
_SCHEMES = {
    "ComfyUI's layout": r"comfy_quant|scaled_fp8|scale_weight",
    "GPTQ's, AWQ's or Nunchaku's integers": r"qweight|qzeros|g_idx|wscales",
    "bitsandbytes": r"(nested_)?(absmax|quant_map)|quant_state\.\w+|SCB|weight_format",
    "HQQ": r"W_q",
    "ExLlama's integers": r"q_invperm|q_scale_max|trellis",
    "Quanto": r"weight\._(data|scale|shift)(\._data)?",
    "rescaled activations (AWQ)": r"_?pre_quant_scale|_weight_act_pre_scale",
    "a low-rank correction (SVDQuant)": r"svdquant_lora_[ab]",
    "a sparse encoding": r"weight_compressed|bitmask",
}
_MARKERS = {scheme: re.compile(rf"(^|\.)({end})$") for scheme, end in _SCHEMES.items()}
_PART = re.compile(r"weight_(packed|qdata|zero_point|(global_|per_tensor_)?scale(_2|_inv|s)?)$")
_OWNERS = ("weight", "kernel", "qvalue", "data", "codes")
_FACTOR = re.compile(r"scale|zero|absmax|biases")
_OF_ACTIVATIONS = re.compile(r"(input|activation|output|\b[kvq]|kv|prob)_(global_)?(scale|zero)")


def refuse_known(stored: Stored) -> None:
    """Name a scheme that is not read, before a layout mistakes it for its own."""
    if "_quantization_metadata" in stored.metadata:
        raise unsupported(stored.where, None, "ComfyUI's layout ('_quantization_metadata')")
    for name, tensor in stored.tensors.items():
        for scheme, marker in _MARKERS.items():
            if marker.search(name):
                raise unsupported(tensor.file, None, f"{scheme}, as {name!r} shows")


def _holds_codes(name: str, x: object) -> bool:
    if not isinstance(x, Lazy):
        return True
    is_word = x.dtype.kind in "iu" and name.endswith(("weight", "kernel", "codes", "_packed"))
    return len(x.shape) > 1 and (is_word or (x.dtype.itemsize == 1 and x.dtype.kind != "b"))


def has_codes(checkpoint: Checkpoint) -> bool:
    return any(_holds_codes(name, x) for name, x in checkpoint.tensors.items())


def refuse_unread(checkpoint: Checkpoint, layout: str) -> None:
    coded = {name for name, x in checkpoint.tensors.items() if _holds_codes(name, x)}
    coded |= {name.removesuffix("_packed") for name in coded}
    for name, tensor in checkpoint.dense.items():
        module, dot, last = name.rpartition(".")
        owners = [module, *(module + dot + x for x in _OWNERS)]
        owners += [name[: cut.start()] for cut in re.finditer("_", name[:500])]
        is_factor = _FACTOR.search(last) and not _OF_ACTIVATIONS.search(last)
        if _PART.search(name) or (is_factor and not coded.isdisjoint(owners)):
            known = "no known layout" if layout == "dense" else f"nothing in the {layout} layout"
            raise problem(
                tensor.file,
                name,
                f"is named like a part of a quantized weight, but {known} accounts for it, so "
                "that weight would be wrong. layout='dense' reads the tensors as they are stored.",
            )
    for name, x in () if layout == "dense" else checkpoint.dense.items():
        if name in coded and (linear.is_weight(name) or linear.is_stack(name, x.shape)):
            cause = f"holds the codes {x}, but the {layout} layout finds no scales for them. "
            raise problem(x.file, name, cause + "layout='dense' reads them as they are stored.")
