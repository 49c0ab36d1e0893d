"""Llama, Mistral and Qwen as llama.cpp names and describes them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jax_mx.checkpoints import configs
from jax_mx.checkpoints.containers import gguf as container
from jax_mx.checkpoints.errors import CheckpointError, problem, require
from jax_mx.checkpoints.layouts import calibration
from jax_mx.checkpoints.layouts.gguf import applies_scale
from jax_mx.checkpoints.llama_cpp import vocabulary
from jax_mx.checkpoints.model import Checkpoint, Lazy, Tensor, constant

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
ROUTE = (
    "Make a dense GGUF with llama.cpp's convert_hf_to_gguf.py, and run `jax-mx quantize` on that."
)
_TABLE = "token_embd.weight"
# The gguf package has names for these, but llama.cpp refuses a file that has them.
_UNUSED = {
    "llama": ("output.bias",),
    "qwen2": ("attn_output.bias",),
    "qwen3": ("attn_output.bias", "output.bias"),
}


def _head_size(config: dict[str, Any]) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": config.get("rope_theta") or 10000.0}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    return rope | {"type": rope.get("rope_type") or rope.get("type") or "default"}


def _llama3_divisors(config: dict[str, Any]) -> np.ndarray:
    """Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between."""
    rope, size = _rope(config), _head_size(config)
    frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns > low
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _describe(writer: Any, config: dict[str, Any]) -> None:
    gguf, rope, size = require("gguf"), _rope(config), _head_size(config)
    writer.add_block_count(config["num_hidden_layers"])
    # llama.cpp's models of these kinds have no window, so they are right only within it.
    has_window = config.get("use_sliding_window", config["model_type"] == "mistral")
    window = config.get("sliding_window") if has_window else None
    writer.add_context_length(min(filter(None, (window, config["max_position_embeddings"]))))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps", 1e-6)))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if rope["type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["type"]))
        writer.add_rope_scaling_factor(float(rope["factor"]))
    if rope["type"] == "yarn":
        original = rope.get("original_max_position_embeddings")
        writer.add_rope_scaling_orig_ctx_len(original or config["max_position_embeddings"])


def _check(config: dict[str, Any], where: object) -> str:
    """The name of the architecture in llama.cpp."""
    if (kind := configs.model_type(config)) not in _ARCHITECTURES:
        known = ", ".join(_ARCHITECTURES)
        cause = f"cannot be written from a {kind!r} model, as it can from {known}."
        raise problem(where, None, f"{cause} {ROUTE}")
    rope = _rope(config)
    plain_yarn = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
    odd = [key for key, usual in plain_yarn.items() if rope.get(key, usual) not in (usual, None)]
    odd += [key for key in ("attention_factor", "mscale") if rope.get(key)]
    ropes = ["default", "linear", "yarn", *["llama3"] * (_ARCHITECTURES[str(kind)] == "llama")]
    odd += [rope["type"]] * (rope["type"] not in ropes)
    odd += [config["hidden_act"]] if config.get("hidden_act", "silu") != "silu" else []
    if odd:
        raise problem(where, None, f"cannot describe the model's {odd[0]!r} to llama.cpp. {ROUTE}")
    return _ARCHITECTURES[str(kind)]


def _paired(x: Tensor, head_size: int) -> Tensor:
    """transformers rotates each head's halves against each other, and llama.cpp its neighbours."""

    def rows(leaf: np.ndarray) -> np.ndarray:
        halves = leaf.reshape(-1, 2, head_size // 2, *leaf.shape[1:])
        return halves.swapaxes(1, 2).reshape(leaf.shape)

    return jax.tree.map(lambda leaf: leaf.map(rows), x)


def _name_map(architecture: str, layers: int) -> Any:
    gguf = require("gguf")
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(kind, layers)


def _renamed(checkpoint: Checkpoint, architecture: str, where: object) -> dict[str, str]:
    layers = min(checkpoint.config["num_hidden_layers"], len(checkpoint.tensors))
    known, names = _name_map(architecture, layers), {}
    for name in checkpoint.tensors:
        if not name.endswith(("rotary_emb.inv_freq", "_scale")):
            names[name] = known.get_name(name, (".weight", ".bias"))
            if (
                names[name] is None
                or re.sub(r"blk\.\d+\.", "", names[name]) in _UNUSED[architecture]
            ):
                raise problem(where, name, f"has no place in llama.cpp's {architecture}. {ROUTE}")
    needed = ["attn_norm", *(f"attn_{x}" for x in ("q", "k", "v", "output")), "ffn_norm"]
    needed += ["ffn_gate", "ffn_up", "ffn_down"]
    needed += ["attn_q_norm", "attn_k_norm"] * (architecture == "qwen3")
    wanted = [f"blk.{i}.{part}.weight" for i in range(layers) for part in needed]
    for name in sorted({_TABLE, "output_norm.weight", *wanted} - {*names.values()}):
        raise problem(where, name, "is needed by llama.cpp, but the model has no such tensor.")
    return names


def _check_rotated(name: str, x: Tensor, config: dict[str, Any], where: object) -> None:
    """The order of the rows of a query or a key follows from its name and the config's sizes."""
    if not re.search(r"\.[qk]_proj\.", name):
        cause = "is not named as in transformers, so the order of its rows is not known."
        raise problem(where, name, f"{cause} {ROUTE}")
    keys = config.get("num_key_value_heads") if ".k_proj." in name else None
    if (rows := (keys or config["num_attention_heads"]) * _head_size(config)) != x.shape[0]:
        raise problem(where, name, f"has {x.shape[0]} rows, but the config's heads need {rows}.")


def _translated(checkpoint: Checkpoint, where: object) -> Checkpoint:
    config, architecture = checkpoint.config, _check(checkpoint.config, where)
    names, tensors = _renamed(checkpoint, architecture, where), {}
    for name, new in names.items():
        x = checkpoint.tensors[name]
        if new.split(".")[-2] in ("attn_q", "attn_k"):
            _check_rotated(name, x, config, where)
            x = _paired(x, _head_size(config)) if architecture == "llama" else x
        tensors[new] = x.astype(np.float32) if isinstance(x, Lazy) and len(x.shape) == 1 else x
    spare = {name: x for name, x in checkpoint.dense.items() if name.endswith("_scale")}
    for name in checkpoint.packed:
        if scale := calibration.input_scale(checkpoint, name):
            tensors[calibration.name_of(names[name])] = scale.reshape(1)
            del spare[str(calibration.stored_as(checkpoint.tensors, name))]
    if _rope(config)["type"] == "llama3":
        tensors["rope_freqs.weight"] = constant(_llama3_divisors(config), where)

    def fill(writer: Any) -> None:
        _describe(writer, config)
        vocabulary.add(writer, checkpoint.home, tensors[_TABLE].shape[0], where)
        for name, x in spare.items():  # llama.cpp refuses a tensor that it has no use for.
            writer.add_array(f"jax_mx.{name}", x.read().astype(float).ravel().tolist())

    return dataclasses.replace(
        checkpoint,
        tensors=tensors,
        activations={names[name]: how for name, how in checkpoint.activations.items()},
        gguf=container.entries_of(fill, architecture),
    )


def _to_translate(checkpoint: Checkpoint) -> str | None:
    """The model's type, unless its tensors came from GGUF, whatever config lies beside them."""
    is_new = container.architecture(checkpoint.gguf) == container.UNKNOWN
    return configs.model_type(checkpoint.config) if is_new else None


def without_tensor_scale(checkpoint: Checkpoint, names: Collection[str]) -> set[str]:
    """Those of a source's weights that need a tensor scale of 1 in a GGUF file."""
    kind, renamed = _to_translate(checkpoint), {name: name for name in names}
    architecture = _ARCHITECTURES.get(kind or "") or container.architecture(checkpoint.gguf)
    if kind in _ARCHITECTURES:
        known = _name_map(architecture, len(checkpoint.tensors))
        renamed = {name: known.get_name(name, (".weight",)) or name for name in names}
    return {name for name in names if not applies_scale(architecture, renamed[name])}


def fitted(checkpoint: Checkpoint, where: object) -> Checkpoint:
    """A model as llama.cpp runs it. Tensors that belong to no model stay as they are."""
    try:
        result = _translated(checkpoint, where) if _to_translate(checkpoint) else checkpoint
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        cause = f"the model's config or tokenizer lacks a value, or has a wrong one: {error!r}."
        raise problem(where, None, cause) from error
    if result.transposed and container.architecture(result.gguf) != container.UNKNOWN:
        cause = "would be transposed, but llama.cpp needs it as it is, with its inputs last."
        raise problem(where, result.transposed[0], cause)
    return result
