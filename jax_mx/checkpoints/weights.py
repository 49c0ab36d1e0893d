"""Which tensors of a dense checkpoint are layer weights, and which axis their inputs run along."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint
from jax_mx.primitives import checks

# Matrices that are looked up or added rather than multiplied, and the layers that suffer most.
_LEFT_DENSE = re.compile(
    r"embed|embd|(^|\.)(wte|wpe|shared|lm_head|router|gate|ffn_gate_inp)(\.|$)|^output\.weight$"
    r"|bias(\.weight)?$|norm|A_log$"
)
_CONV1D = re.compile(r"(^|\.)(c_attn|c_fc|c_proj|q_attn)\.weight$")
_EXPERTS = re.compile(r"experts|_exps\.|mlp[12]_weight$")
_FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
_INPUT_MAJOR_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


def _parameter(name: str) -> str:
    """The name without the `.value` that ends the path of an NNX variable."""
    return name.removesuffix(".value")


def _has_conv1d(checkpoint: Checkpoint) -> bool:
    """Whether layers with GPT-2's names are [inputs, outputs]. GPT-Neo's, for one, are not."""
    for name, tensor in checkpoint.dense.items():
        widens = name.endswith(("c_attn.weight", "c_fc.weight"))  # More outputs than inputs.
        if widens and len(tensor.shape) == 2 and tensor.shape[0] != tensor.shape[1]:
            return tensor.shape[0] < tensor.shape[1]
    return checkpoint.config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt")


def _input_axis(checkpoint: Checkpoint, name: str, conv1d: bool) -> int:
    tensor, parameter = checkpoint.dense[name], _parameter(name)
    if parameter.endswith(_FUSED_EXPERTS):
        if "model_type" not in checkpoint.config:
            cause = "has no config.json to tell which axis is its input. Pass --input-axis."
            raise problem(tensor.file, name, cause)
        return -2 if checkpoint.config["model_type"] in _INPUT_MAJOR_EXPERTS else -1
    if parameter.endswith("kernel") and len(tensor.shape) == 3:
        raise problem(
            tensor.file,
            name,
            f"has the shape {list(tensor.shape)}, which does not tell which axis is its input. "
            "Pass --input-axis: -3 for [inputs, heads, size], -2 for [heads or experts, inputs, "
            "outputs].",
        )
    return -2 if parameter.endswith("kernel") or (conv1d and _CONV1D.search(parameter)) else -1


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def select_weights(
    checkpoint: Checkpoint,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    input_axis: int | None = None,
) -> dict[str, int]:
    """The input axis of each chosen weight. `include` replaces the usual choice."""
    where, dense = checkpoint.files[0], checkpoint.dense
    matrices = [
        name
        for name, x in dense.items()
        if len(x.shape) >= 2 and x.nbytes and checks.is_wide(x.dtype)
    ]
    for patterns, names in ((include, matrices), (exclude, list(checkpoint.tensors))):
        for pattern in patterns:
            if not any(_matches(name, [pattern]) for name in names):
                raise problem(where, None, f"has no dense weight that matches {pattern!r}.")

    def usual(name: str) -> bool:
        axes = len(dense[name].shape)
        stacked = axes == 3 and _EXPERTS.search(_parameter(name)) is not None
        return (axes == 2 or stacked) and not _LEFT_DENSE.search(_parameter(name))

    chosen = [
        name
        for name in matrices
        if (_matches(name, include) if include else usual(name)) and not _matches(name, exclude)
    ]
    if not chosen:
        raise problem(where, None, "has no dense weight to quantize.")
    for name in chosen:
        if input_axis and len(dense[name].shape) < -input_axis:
            cause = f"is {dense[name]}, which has no axis {input_axis}. Exclude it."
            raise problem(dense[name].file, name, cause)
    conv1d = _has_conv1d(checkpoint)
    return {name: input_axis or _input_axis(checkpoint, name, conv1d) for name in chosen}
