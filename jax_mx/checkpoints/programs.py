"""Which programs run a checkpoint, and the model folders that transformers would load wrongly.

transformers fills a weight that it cannot match with random values, and only logs that. These
rules are those of its release 5.27.
"""

from __future__ import annotations

import re

from jax_mx import roles
from jax_mx.checkpoints import configs, transformers_models
from jax_mx.checkpoints.containers import gguf
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import Layout, fp8_scales, gpt_oss, linear
from jax_mx.checkpoints.layouts.compressed_tensors import EXPERT
from jax_mx.checkpoints.model import Checkpoint, Stored
from jax_mx.formats import mxfp4, mxfp6_e2m3
from jax_mx.fusion import fused_groups

_OURS = "The jax-mx layout holds it, for jax_mx alone."
# Those of llama.cpp, of Meta's and Mistral's own files, and of an adapter.
_OTHER_NAMES = re.compile(r"blk\.\d+\.(attn|ffn)_|layers\.\d+\.attention\.wq\.|base_model\.model\.")
_SERVERS = {
    "compressed-tensors": "vLLM and SGLang",
    "modelopt": "TensorRT-LLM, vLLM and SGLang",
    "quark": "vLLM",
    "gpt-oss": "vLLM",
    "fp8": "vLLM and SGLang",
}


def _check_gpt_oss(checkpoint: Checkpoint, out: Stored) -> None:
    for name, x in checkpoint.tensors.items():
        is_expert = (
            name.endswith(gpt_oss.FUSED) and configs.model_type(checkpoint.config) == "gpt_oss"
        )
        if is_expert != (name in checkpoint.packed):
            cause = "is dense" if is_expert else "is packed"
            cause += ", but the readers of this layout unpack all experts of gpt-oss, and no more."
            raise problem(out.where, name, f"{cause} {_OURS}")
        width = checkpoint.config.get("hidden_size")
        if is_expert and width not in (None, x.shape[-1 if "gate_up" in name else -2]):
            raise problem(out.where, name, "is not [experts, outputs, inputs], as the config says.")


def _check_layers(checkpoint: Checkpoint, layout: Layout, out: Stored) -> None:
    """Readers replace Linear layers, and no other kind."""
    known = configs.roles_in(checkpoint.config, checkpoint.tensors)
    for name in checkpoint.packed:
        kind = known[name].kind
        if configs.has_conv1d(checkpoint.config) and roles.CONV1D.search(name):
            cause = f"belongs to a Conv1D layer, which no reader of {layout.name} unpacks."
            raise problem(out.where, name, f"{cause} {_OURS}")
        is_tied = kind == roles.HEAD and checkpoint.config.get("tie_word_embeddings")
        if kind in (roles.TABLE, roles.ROUTER) or is_tied:
            cause = f"is {'tied to a table' if is_tied else kind}, which transformers needs dense."
            raise problem(out.where, name, f"{cause} Leave it out. {_OURS}")


def _check_experts(checkpoint: Checkpoint, out: Stored) -> None:
    """transformers stacks the experts as it loads them, by code that decodes few schemes."""
    formats = {
        name: getattr(x, "format", "dense")
        for name, x in checkpoint.tensors.items()
        if EXPERT.search(name) and linear.is_weight(name) and len(x.shape) == 2
    }
    first = out.quantization["config_groups"]["group_0"]["weights"]
    decoded = [
        mxfp4,
        mxfp6_e2m3,
        *[fp8_scales.FORMAT] * (first["strategy"] in ("tensor", "channel")),
    ]
    for name, format in formats.items():
        if format not in decoded or format != next(iter(formats.values())):
            raise problem(
                out.where,
                name,
                f"is {format}, which transformers does not decode rightly for these experts. Pass "
                "--rule '*.experts.*=mxfp4', or for a server --layout modelopt.",
            )


def check_folder(checkpoint: Checkpoint, layout: Layout, out: Stored) -> None:
    """For a folder with the config of a transformers model."""
    if layout.name == "gpt-oss" and checkpoint.packed:
        _check_gpt_oss(checkpoint, out)
    elif layout.name in _SERVERS and checkpoint.packed:
        _check_layers(checkpoint, layout, out)
    misread = configs.model_types(checkpoint.config) & transformers_models.MISREAD_FROM_QUARK
    if layout.name == "quark" and checkpoint.packed and misread:
        cause = f"transformers would misread a {min(misread)!r} model. Use compressed-tensors."
        raise problem(out.where, None, cause)
    if layout.name == "jax-mx" and checkpoint.packed:
        return
    for name in filter(_OTHER_NAMES.match, checkpoint.tensors):
        cause = "has a name that transformers would not find in the model of the config.json."
        raise problem(out.where, name, f"{cause} Write a .safetensors file in place of a folder.")
    for name in checkpoint.transposed:
        if name not in checkpoint.packed:
            raise problem(out.where, name, "is transposed against its model. Transpose it back.")
        if layout.name != "gpt-oss":
            cause = f"has its inputs first in its model, which {layout.name} cannot say."
            raise problem(out.where, name, f"{cause} {_OURS}")


def _needing_decoding(checkpoint: Checkpoint) -> set[str]:
    lists, kind = transformers_models, configs.model_type(checkpoint.config)
    has_tower = kind in lists.TOWERS or any("vis" in name for name in checkpoint.packed)
    known = lists.NEED_DECODING | lists.TOWERS if has_tower else lists.NEED_DECODING
    return configs.model_types(checkpoint.config) & known


def fit_config(checkpoint: Checkpoint, layout: Layout, out: Stored) -> None:
    """Have transformers decode as it loads, where its model needs that and the scheme allows it."""
    if layout.name != "compressed-tensors" or not checkpoint.packed:
        return
    if configs.has_experts(checkpoint.config):
        _check_experts(checkpoint, out)
    kinds, kind = configs.model_types(checkpoint.config), configs.model_type(checkpoint.config)
    needs = _needing_decoding(checkpoint)
    first, *others = out.quantization["config_groups"].values()
    if kinds & transformers_models.UNREADABLE:
        cause = f"transformers cannot load a {kind!r} model from {layout.name}."
    elif needs and (others or first["input_activations"] or checkpoint.kv_cache):
        cause = f"transformers loads a {min(needs)!r} model from {layout.name} only with one "
        cause += "format, and with no activation or KV-cache settings."
    else:
        out.quantization |= {"dequantize": True} if needs else {}
        return
    if checkpoint.layout != layout.name or checkpoint.fresh:  # A copy is no worse than its source.
        raise problem(out.where, None, f"{cause} {_OURS}")


def _transformers_runs(checkpoint: Checkpoint, layout: Layout, out: Stored) -> bool:
    kinds, lists = configs.model_types(checkpoint.config), transformers_models
    if layout.name == "quark":  # It stops with an error for the others.
        is_plain = kinds.isdisjoint(lists.NEED_DECODING | lists.UNREADABLE | lists.TOWERS)
        return is_plain and not configs.has_experts(checkpoint.config)
    if layout.name == "compressed-tensors":
        is_decoded = "dequantize" in out.quantization or not _needing_decoding(checkpoint)
        return is_decoded and kinds.isdisjoint(lists.UNREADABLE)
    return layout.name in ("gpt-oss", "fp8")


def _can_be_fused(checkpoint: Checkpoint) -> bool:
    """A server holds the projections that it joins in one format."""
    tensors = checkpoint.tensors
    groups = fused_groups({name: x.shape for name, x in tensors.items()})
    return all(len({getattr(tensors[x], "format", None) for x in group}) == 1 for group in groups)


def that_run(
    checkpoint: Checkpoint, layout: Layout, out: Stored, is_model: bool
) -> dict[str, list[str]]:
    """The programs that have been tested on such output, and those that it is only made for."""
    tested, untested = ["jax_mx"], []
    if layout.container is gguf:
        tested += ["llama.cpp"] * (gguf.architecture(checkpoint.gguf) != gguf.UNKNOWN)
    elif is_model and checkpoint.undecoded is None:
        tested += ["transformers"] * (
            not checkpoint.packed or _transformers_runs(checkpoint, layout, out)
        )
        if layout.name in _SERVERS and checkpoint.packed and _can_be_fused(checkpoint):
            untested = [_SERVERS[layout.name]]
    return {"runs_in": tested, "made_for": untested}
