"""The weights that a command takes from a dense checkpoint, and the axes of their inputs."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Sequence
from typing import Any

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint
from jax_mx.selection import Rule, is_layer_weight, match

_CONV1D = re.compile(r"(^|\.)(c_attn|c_fc|c_proj|q_attn)\.weight$")
_FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
_INPUT_MAJOR_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


def _has_conv1d(checkpoint: Checkpoint) -> bool:
    """Whether layers with GPT-2's names are [inputs, outputs]. GPT-Neo's, for one, are not."""
    for name, tensor in checkpoint.dense.items():
        widens = name.endswith(("c_attn.weight", "c_fc.weight"))  # More outputs than inputs.
        if widens and len(tensor.shape) == 2 and tensor.shape[0] != tensor.shape[1]:
            return tensor.shape[0] < tensor.shape[1]
    return checkpoint.config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt")


def _input_axis(checkpoint: Checkpoint, name: str, conv1d: bool) -> int:
    tensor, parameter = checkpoint.dense[name], name.removesuffix(".value")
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


def _any_of(patterns: Sequence[str]) -> Callable[[str, Any], bool]:
    return lambda name, _: any(name == p or fnmatch.fnmatchcase(name, p) for p in patterns)


def select_weights(
    checkpoint: Checkpoint,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    input_axis: int | None = None,
) -> dict[str, int]:
    """The input axis of each chosen weight. `include` replaces the usual choice."""
    where, dense = checkpoint.files[0], checkpoint.dense

    def taken(select: Callable[[str, Any], bool]) -> list[str]:
        leaves = match(str(where), dense.items(), [Rule(select)])
        return [x.path for x in leaves if x.rule and x.leaf.nbytes]

    unused = [p for p in include if not taken(_any_of([p]))]
    unused += [p for p in exclude if not any(_any_of([p])(n, None) for n in checkpoint.tensors)]
    if unused:
        raise problem(where, None, f"has no dense weight that matches {unused[0]!r}.")
    excluded = set(taken(_any_of(exclude)))
    chosen = taken(_any_of(include) if include else is_layer_weight)
    chosen = [name for name in chosen if name not in excluded]
    if not chosen:
        raise problem(where, None, "has no dense weight to quantize.")
    for name in chosen:
        if input_axis and len(dense[name].shape) < -input_axis:
            cause = f"is {dense[name]}, which has no axis {input_axis}. Exclude it."
            raise problem(dense[name].file, name, cause)
    conv1d = _has_conv1d(checkpoint)
    return {name: input_axis or _input_axis(checkpoint, name, conv1d) for name in chosen}
