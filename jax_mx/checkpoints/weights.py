"""The weights that a command takes from a dense checkpoint, and the axes of their inputs."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint
from jax_mx.roles import is_expert_stack, roles
from jax_mx.selection import Leaf, Rule, match

_FUSED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
_INPUT_MAJOR_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


def _input_axis(checkpoint: Checkpoint, leaf: Leaf) -> int:
    name, tensor, parameter = leaf.path, leaf.leaf, leaf.path.removesuffix(".value")
    if parameter.endswith(_FUSED_EXPERTS):
        if "model_type" not in checkpoint.config:
            cause = "has no config.json to tell which axis is its input. Pass --input-axis."
            raise problem(tensor.file, name, cause)
        return -2 if checkpoint.config["model_type"] in _INPUT_MAJOR_EXPERTS else -1
    if leaf.role.axis:
        return leaf.role.axis
    if parameter.endswith("kernel") and len(tensor.shape) == 3:
        raise problem(
            tensor.file,
            name,
            f"has the shape {list(tensor.shape)}, which does not tell which axis is its input. "
            "Pass --input-axis: -3 for [inputs, heads, size], -2 for [heads or experts, inputs, "
            "outputs].",
        )
    return -2 if parameter.endswith("kernel") else -1


def _any_of(patterns: Sequence[str]) -> Callable[[str, Any], bool]:
    return lambda name, _: any(name == p or fnmatch.fnmatchcase(name, p) for p in patterns)


def select_weights(
    checkpoint: Checkpoint,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    input_axis: int | None = None,
    any_shape: bool = True,
) -> dict[str, int]:
    """The input axis of each chosen weight. `include` replaces the usual choice.

    Without `any_shape`, that is only of matrices and stacks of experts, as other programs expect.
    """
    where, dense = checkpoint.files[0], checkpoint.dense
    conv1d = checkpoint.config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt")
    known = roles({name: tuple(x.shape) for name, x in checkpoint.tensors.items()}, conv1d=conv1d)

    def taken(patterns: Sequence[str] | None) -> list[Leaf]:
        rules = None if patterns is None else [Rule(_any_of(patterns))]
        leaves = match(str(where), list(dense.items()), rules, known)
        return [x for x in leaves if not x.reason and x.leaf.nbytes]

    unused = [p for p in include if not taken([p])]
    unused += [p for p in exclude if not any(_any_of([p])(n, None) for n in checkpoint.tensors)]
    if unused:
        raise problem(where, None, f"has no dense weight that matches {unused[0]!r}.")
    chosen = [x for x in taken(include or None) if not _any_of(exclude)(x.path, None)]
    if not (include or any_shape):
        chosen = [x for x in chosen if len(x.leaf.shape) == 2 or is_expert_stack(x.path)]
    if not chosen:
        raise problem(where, None, "has no dense weight to quantize.")
    for name, tensor, *_ in chosen:
        if input_axis and len(tensor.shape) < -input_axis:
            cause = f"is {tensor}, which has no axis {input_axis}. Exclude it."
            raise problem(tensor.file, name, cause)
    return {x.path: input_axis or _input_axis(checkpoint, x) for x in chosen}
