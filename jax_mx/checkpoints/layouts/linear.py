"""What compressed-tensors, ModelOpt and Quark share: the parameters of PyTorch linear layers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import E4M3, Format, nvfp4

# Suffixes of `<module>.weight`. A layout that leaves one of them unread would decode wrongly.
_PARTS = ("_packed", "_scale", "_scale_2", "_global_scale", "_zero_point", "_g_idx")


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def module(name: str) -> str:
    return name.rpartition(".")[0]


def with_part(stored: Stored, suffix: str) -> list[str]:
    """The weights for which `<weight><suffix>` is stored."""
    names = (name.removesuffix(suffix) for name in stored.tensors if name.endswith(suffix))
    return [name for name in names if _is_weight(name)]


def read(stored: Stored, layout: str, one: Callable[[str, dict[str, Lazy]], MXArray]) -> Checkpoint:
    """Join each quantized weight by `one(name, tensors)`, which removes the parts that it uses."""
    tensors = dict(stored.tensors)
    names = [name for part in _PARTS for name in with_part(stored, part)]
    names += [name for name in with_part(stored, "") if tensors[name].dtype.itemsize == 1]
    packed = {}
    for name in dict.fromkeys(names):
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


def disassemble(
    out: Stored, layout: str, name: str, q: MXArray, formats: Collection[Format]
) -> tuple[Lazy, Lazy]:
    """The elements and block scales of a layer's weight, in the dtypes that PyTorch expects."""
    data, scales = base.disassemble(out, layout, name, q, formats)
    if not _is_weight(name) or q.ndim != 2:
        cause = f"has the shape {q.shape}" if _is_weight(name) else "has another name"
        held = f"{layout} holds matrices named '<module>.weight'"
        raise problem(out.where, name, f"{cause}, but {held}. The jax-mx layout holds any MXArray.")
    return (
        data.view(q.format.element.dtype) if q.format.element.bits == 8 else data,
        scales.view(E4M3.dtype) if q.format.has_tensor_scale else scales,
    )


def unquantized_modules(checkpoint: Checkpoint) -> list[str]:
    """The layers that a loader must leave dense. A tied `lm_head` has no tensor of its own."""
    names = [name for name, x in checkpoint.dense.items() if _is_weight(name) and len(x.shape) == 2]
    if "lm_head.weight" not in checkpoint.tensors:
        names.append("lm_head.weight")
    return sorted(map(module, names))


def float_scheme(format: Format) -> dict[str, Any]:
    """How the `config_groups` of compressed-tensors and ModelOpt name a format."""
    return {"num_bits": format.element.bits, "type": "float", "group_size": format.block_size}


def is_scheme_of(format: Format, scheme: Any) -> bool:
    return all(lookup(scheme, key) == value for key, value in float_scheme(format).items())


def dropped_group_settings(checkpoint: Checkpoint) -> set[str]:
    """`Layout.dropped_settings` for a config with `config_groups`."""
    config = checkpoint.quantization
    dropped = {"KV-cache"} if config.get("kv_cache_scheme") else set()
    for group in entries(config.get("config_groups")):
        inputs = lookup(group, "input_activations")
        # Calibrated NVFP4 inputs have their scale in a tensor, which is kept and declared again.
        kept = is_scheme_of(nvfp4, inputs) and lookup(inputs, "dynamic") is not True
        if (inputs and not kept) or lookup(group, "output_activations"):
            dropped.add("activation")
    return dropped


def reciprocal(where: object, name: str, scale: Lazy) -> Lazy:
    """Turn a scale that divides into one that multiplies, or back, rounding once."""

    def invert(x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return base.positive(where, name, np.reciprocal(base.positive(where, name, x)))

    return scale.map(invert)


def add_dense(checkpoint: Checkpoint, out: Stored, ours: str, theirs: str) -> set[str]:
    """Add the dense tensors. NVFP4 activation scales named `theirs` are inverted to `ours`.

    Returns the weights whose layers have an activation scale.
    """
    dense, calibrated = checkpoint.dense, set()
    for name, q in checkpoint.packed.items():
        prefix = name.removesuffix("weight")
        if q.format != nvfp4:
            continue
        if prefix + theirs in dense and prefix + ours not in dense:
            scale = dense.pop(prefix + theirs)
            if scale.dtype != base.FLOAT32 or scale.nbytes != base.FLOAT32.itemsize:
                raise problem(out.where, prefix + theirs, f"is {scale}, not one float32.")
            shape = () if scale.shape else (1,)
            dense[prefix + ours] = reciprocal(out.where, prefix + theirs, scale).reshape(*shape)
        if prefix + ours in dense:
            calibrated.add(name)
    for name, tensor in dense.items():
        out.add(name, tensor)
    return calibrated
