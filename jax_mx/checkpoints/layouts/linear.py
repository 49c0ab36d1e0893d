"""What most layouts share: the parameters of PyTorch linear layers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.documents import lookup
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, Format, nvfp4
from jax_mx.fusion import fused_groups
from jax_mx.roles import is_expert_stack

# Suffixes of `<module>.weight`. A layout that leaves one of them unread would decode wrongly.
_PARTS = ("_packed", "_scale", "_scale_2", "_scale_inv", "_global_scale", "_zero_point", "_g_idx")
# Linear layers that a model may have under these names though its file has not: they are tied to
# a table, or renamed by the loader.
_UNSTORED = (
    "lm_head",
    "router",
    "embed_out",
    "output_projection",
    "proj_out",
    "decoder",
    "generator_lm_head",
    "vocab_projector",
)


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def module(name: str) -> str:
    return name.rpartition(".")[0]


def with_part(stored: Stored, suffix: str) -> list[str]:
    """The weights for which `<weight><suffix>` is stored."""
    names = (name.removesuffix(suffix) for name in stored.tensors if name.endswith(suffix))
    return [name for name in names if is_weight(name)]


def read(
    stored: Stored,
    layout: str,
    one: Callable[[str, dict[str, Lazy]], MXArray],
    others: Collection[str] = (),
) -> Checkpoint:
    """Join each quantized weight by `one(name, tensors)`, which removes the parts that it uses."""
    tensors = dict(stored.tensors)
    names = [name for part in _PARTS for name in with_part(stored, part)]
    names += [name for name in with_part(stored, "") if tensors[name].dtype.itemsize == 1]
    packed = {}
    for name in dict.fromkeys([*names, *others]):
        packed[name] = one(name, tensors)
        for part in ("", *_PARTS):
            if name + part in tensors:
                raise problem(
                    tensors[name + part].file,
                    name,
                    f"is ambiguous: {layout} decodes it without {name + part!r}, and another "
                    "layout or scheme would decode it differently.",
                )
    return Checkpoint({**tensors, **packed})


def takes(name: str, shape: tuple[int, ...], format: Format) -> bool:
    """Stacks of experts are most of their model, so they are refused rather than left dense."""
    is_layer = is_weight(name) and len(shape) == 2
    return (is_layer or is_stack(name, shape)) and shape[-1] % format.block_size == 0


def is_stack(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and is_expert_stack(name)


def has_inputs_first(name: str, q: MXArray) -> bool:
    """Whether a stack of experts is [experts, inputs, outputs], under a name that allows it."""
    return is_stack(name, q.shape) and q.axis == -2 and not is_weight(name)


def require_matrix(out: Stored, layout: str, name: str, q: MXArray) -> None:
    if not is_weight(name) or q.ndim != 2:
        cause = f"has the shape {q.shape}" if q.ndim != 2 else "has another name"
        held = f"{layout} holds matrices named '<module>.weight'"
        way_out = "The jax-mx layout holds any MXArray. Or leave it dense, with --exclude."
        raise problem(out.where, name, f"{cause}, but {held}. {way_out}")


def disassemble(
    out: Stored, layout: str, name: str, q: MXArray, formats: Collection[Format]
) -> tuple[Lazy, Lazy]:
    """The elements and block scales of a layer's weight, in the dtypes that PyTorch expects."""
    data, scales = base.disassemble(out, layout, name, q, formats)
    return (
        data.view(q.format.element.dtype) if q.format.element.bits == 8 else data,
        scales.view(E4M3.dtype) if q.format.has_tensor_scale else scales,
    )


def check_fused(checkpoint: Checkpoint, out: Stored) -> None:
    """Servers keep one tensor scale for a fused layer, and only warn if its parts had several."""
    scaled = {name: q for name, q in checkpoint.packed.items() if q.format.has_tensor_scale}
    for group in fused_groups({name: q.shape for name, q in scaled.items()}):
        if checkpoint.fresh.issuperset(group):
            continue
        first, *others = (base.gather(out, name, scaled[name]).read() for name in group)
        for name, scale in zip(group[1:], others, strict=True):
            if not np.array_equal(scale, first):
                raise problem(
                    out.where,
                    name,
                    f"has another tensor scale than {group[0]!r}, but servers fuse the two and "
                    "keep one. Quantize them together, with `jax-mx quantize` or "
                    "mx.quantize_tree, or pass the same tensor_scale= for both.",
                )


def unquantized_modules(checkpoint: Checkpoint) -> list[str]:
    """The layers that a loader must leave dense. A tied `lm_head` has no tensor of its own."""
    names = [name for name, x in checkpoint.dense.items() if is_weight(name) and len(x.shape) == 2]
    if "lm_head.weight" not in checkpoint.tensors:
        names.append("lm_head.weight")
    return sorted(map(module, names))


def dense_modules(checkpoint: Checkpoint) -> set[str]:
    """`unquantized_modules`, and the ends of names that only the loaded model may have."""
    ends = {module(name).rpartition(".")[2] for name in checkpoint.packed}
    return {*unquantized_modules(checkpoint), *(x for x in _UNSTORED if x not in ends)}


def float_scheme(format: Format) -> dict[str, Any]:
    """How the `config_groups` of compressed-tensors and ModelOpt name a format."""
    return {"num_bits": format.element.bits, "type": "float", "group_size": format.block_size}


def is_scheme_of(format: Format, scheme: Any) -> bool:
    return all(lookup(scheme, key) == value for key, value in float_scheme(format).items())


def kv_scheme(value: Any) -> dict[str, Any] | None:
    """A config's word on the KV cache, which ModelOpt may give as a name."""
    static = {"type": "float", "dynamic": False, "symmetric": True}
    if value == "FP8":
        return static | {"num_bits": 8, "strategy": "tensor"}
    if value == "NVFP4":
        return static | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    if isinstance(value, dict) and value:
        named = kv_scheme("NVFP4" if is_scheme_of(nvfp4, value) else "FP8") or {}
        return named | value
    return {"quant_algo": value} if value else None


def kv_name(scheme: dict[str, Any] | None) -> str | None:
    """Undo `kv_scheme`, if there is a name for it."""
    for name in ("FP8", "NVFP4"):
        if all(lookup(scheme, key) == x for key, x in (kv_scheme(name) or {}).items()):
            return name
    return lookup(scheme, "quant_algo")
