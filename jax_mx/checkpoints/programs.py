"""Which programs run a checkpoint, and the model folders that transformers would load wrongly.

transformers fills a weight that it cannot match with random values, and only logs that. These
rules are those of its release 5.27.
"""

from __future__ import annotations

from jax_mx import roles
from jax_mx.checkpoints import configs
from jax_mx.checkpoints.containers import gguf
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import Layout, gpt_oss, linear
from jax_mx.checkpoints.layouts.compressed_tensors import EXPERT
from jax_mx.checkpoints.model import Checkpoint, Stored
from jax_mx.formats import mxfp4

_OURS = "The jax-mx layout holds it, for jax_mx alone."
# Those that transformers reads, and the servers for which each layout is made.
_TRANSFORMERS = ("compressed-tensors", "gpt-oss", "quark", "fp8")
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


def _check_experts(checkpoint: Checkpoint, layout: Layout, out: Stored) -> None:
    """transformers stacks the experts as it loads them, by code that decodes few formats."""
    experts = [x for x in checkpoint.tensors if EXPERT.search(x) and linear.is_weight(x)]
    formats = {getattr(checkpoint.tensors[name], "format", None) for name in experts}
    if layout.name == "compressed-tensors" and formats - {mxfp4}:
        name = next(x for x in experts if getattr(checkpoint.tensors[x], "format", None) != mxfp4)
        kind = getattr(checkpoint.tensors[name], "format", "dense")
        raise problem(
            out.where,
            name,
            f"is {kind}, but from {layout.name} transformers decodes experts rightly only if all "
            "are mxfp4. Pass --rule '*.experts.*=mxfp4', or for a server --layout modelopt.",
        )


def check_folder(checkpoint: Checkpoint, layout: Layout, out: Stored) -> None:
    """For a folder with the config of a transformers model."""
    if layout.name == "gpt-oss" and checkpoint.packed:
        _check_gpt_oss(checkpoint, out)
    elif layout.name in _SERVERS and checkpoint.packed:
        _check_layers(checkpoint, layout, out)
        if configs.has_experts(checkpoint.config):
            _check_experts(checkpoint, layout, out)
    if layout.name == "jax-mx" and checkpoint.packed:
        return
    for name in checkpoint.transposed:
        if not (layout.name == "gpt-oss" and name in checkpoint.packed):
            cause = "is transposed against its model, which no reader would know."
            raise problem(out.where, name, f"{cause} Transpose it back. {_OURS}")


def that_run(checkpoint: Checkpoint, layout: Layout, is_model: bool) -> dict[str, list[str]]:
    """The programs that have been tested on such output, and those that it is only made for."""
    tested, untested = ["jax_mx"], []
    if layout.container is gguf:
        tested += ["llama.cpp"] * (gguf.architecture(checkpoint.gguf) != gguf.UNKNOWN)
    elif is_model and checkpoint.undecoded is None:
        tested += ["transformers"] * (layout.name in _TRANSFORMERS or not checkpoint.packed)
        untested = [_SERVERS[layout.name]] if layout.name in _SERVERS and checkpoint.packed else []
    return {"runs_in": tested, "made_for": untested}
