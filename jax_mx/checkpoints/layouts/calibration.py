"""The calibrated scales of activations and of the KV cache, which each layout names its own way."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from jax_mx.array import Activations, rows_of
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, fp8_scales
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored, Tensor, constant
from jax_mx.formats import nvfp4

MULTIPLIER, DIVISOR = "input_scale", "input_global_scale"
STATIC_FP8 = Activations(fp8_scales.FORMAT, "tensor", calibrated=True)
STATIC_NVFP4 = Activations(nvfp4, calibrated=True)

_KV_SCALE = re.compile(r"(.+?)\.(?:([kv])_scale|([kv])_proj\.(?:\3|output)_scale)", re.DOTALL)
_KEY_LAYERS = (".k_proj.weight", ".qkv_proj.weight", ".kv_a_proj_with_mqa.weight")


def name_of(weight: str, kind: str = MULTIPLIER) -> str:
    is_module = weight.rpartition(".")[2] == "weight"
    return weight.removesuffix("weight") + kind if is_module else f"{weight}_{kind}"


def stored_as(tensors: Mapping[str, Tensor], weight: str) -> str | None:
    """The tensor that holds the input scale of `weight`."""
    names = (name_of(weight, kind) for kind in (MULTIPLIER, DIVISOR, "activation_scale"))
    return next((name for name in names if isinstance(tensors.get(name), Lazy)), None)


def names(checkpoint: Checkpoint) -> set[str | None]:
    """Those of all the calibrated scales."""
    cached = filter(_KV_SCALE.fullmatch, checkpoint.dense if checkpoint.kv_cache else ())
    return {*cached, *(stored_as(checkpoint.tensors, weight) for weight in checkpoint.packed)}


def input_scale(checkpoint: Checkpoint, weight: str) -> Lazy | None:
    """The f32 scale that multiplies, in its stored shape."""
    if (name := stored_as(checkpoint.tensors, weight)) is None:
        return None
    stored = checkpoint.tensors[name]
    assert isinstance(stored, Lazy)
    scale = stored.astype(np.float32)
    return base.reciprocal(scale.file, name, scale) if name.endswith(DIVISOR) else scale


def is_usable(checkpoint: Checkpoint, weight: str) -> bool:
    """A layer that calibration never reached, such as a rare expert, may have a scale of 0."""
    name = str(stored_as(checkpoint.tensors, weight))
    stored = checkpoint.tensors[name]
    assert isinstance(stored, Lazy)
    scale = stored.read().astype(np.float32)
    deciding = scale.min() if name.endswith(DIVISOR) else scale.max()
    return bool(np.isfinite(scale).all() and deciding >= np.finfo(np.float32).tiny)


def per_row(checkpoint: Checkpoint, weight: str, rows: tuple[int, ...]) -> Lazy:
    scale = input_scale(checkpoint, weight)
    assert scale is not None
    if scale.shape == rows:
        return scale
    if math.prod(scale.shape) > 1 and scale.shape not in (rows[:-1], (*rows[:-1], 1)):
        raise problem(scale.file, weight, f"has the input scale {scale}, not one for each matrix.")
    shape = () if math.prod(scale.shape) == 1 else (*rows[:-1], 1)
    return scale.map(lambda x: np.broadcast_to(x.reshape(shape), rows), rows)


def settled(checkpoint: Checkpoint, guess: bool) -> dict[str, Activations | None]:
    """The settings that the tensors allow. With `guess`, a scale speaks where nothing else has."""
    found: dict[str, Activations | None] = {}
    for name, q in checkpoint.packed.items():
        scale, how = input_scale(checkpoint, name), checkpoint.activations.get(name)
        if how and how.calibrated and (scale is None or not scale.nbytes):
            found[name] = Activations(how.format, how.per, how.scale_rule)
        elif name in checkpoint.activations:
            found[name] = how
        elif guess and scale and scale.nbytes and scale.shape in ((), (1,), rows_of(q)[:-1]):
            usual = STATIC_FP8 if fp8_scales.is_scaled(q.format) else None
            found[name] = STATIC_NVFP4 if q.format == nvfp4 else usual
    return found


def add_dense(checkpoint: Checkpoint, out: Stored, kv_scale: str, divides: bool = False) -> None:
    """Add the dense tensors, with the scales among them under the layout's names.

    `kv_scale` is formatted with "k" or "v". `divides` is for compressed-tensors, which inverts
    NVFP4's input scales, and gives a single scale one axis.
    """
    dense, single = checkpoint.dense, (1,) if divides else ()
    for weight, q in checkpoint.packed.items():
        inverted = divides and q.format == nvfp4
        ours = name_of(weight, DIVISOR if inverted else MULTIPLIER)
        if scale := input_scale(checkpoint, weight):
            theirs = str(stored_as(checkpoint.tensors, weight))
            if theirs != ours:
                scale = base.reciprocal(out.where, theirs, scale) if inverted else scale
                dense[ours] = scale
                del dense[theirs]
            dense[ours] = _single(dense[ours], single)
    for name, tensor in dense.items():
        if checkpoint.kv_cache and (match := _KV_SCALE.fullmatch(name)):
            name, tensor = (
                f"{match[1]}.{kv_scale.format(match[2] or match[3])}",
                _single(tensor, single),
            )
        out.add(name, tensor)


def _single(scale: Lazy, shape: tuple[int, ...]) -> Lazy:
    return scale.reshape(*shape) if math.prod(scale.shape) == 1 else scale


def add_unit_kv_scales(
    checkpoint: Checkpoint, out: Stored, kv_scale: str, shape: tuple[int, ...]
) -> None:
    """ModelOpt leaves out scales of 1, for which other readers would use uninitialised memory."""
    for name in checkpoint.tensors:
        for part in "kv" if name.endswith(_KEY_LAYERS) else ():
            scale = f"{name.rsplit('.', 2)[0]}.{kv_scale.format(part)}"
            out.tensors.setdefault(scale, constant(np.ones(shape, np.float32), out.where))
