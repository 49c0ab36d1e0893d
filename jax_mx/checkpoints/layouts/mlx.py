"""MLX: our bytes, four to a uint32, in `weight`, beside `scales`. It is only read."""

from __future__ import annotations

import numpy as np

from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import base, linear
from jax_mx.checkpoints.model import Checkpoint, Stored
from jax_mx.formats import mxfp4, mxfp8, nvfp4

_FORMATS = {format.block_bytes: format for format in (mxfp4, mxfp8, nvfp4)}


def _weights(stored: Stored) -> list[str]:
    return [x for x in linear.with_part(stored, "") if stored.tensors[x].dtype == np.uint32]


def _read(stored: Stored) -> Checkpoint:
    tensors, packed = dict(stored.tensors), {}
    for name in _weights(stored):
        words = tensors.pop(name)
        scales = base.take(tensors, stored.where, name, name.removesuffix("weight") + "scales")
        if scales.dtype != base.UINT8:
            raise unsupported(words.file, name, "MLX's affine integers")
        format = _FORMATS.get(words.nbytes // max(scales.nbytes, 1))
        if format is None or not words.shape:
            cause = f"has mismatched shapes: elements {words} and scales {scales}."
            raise problem(words.file, name, cause)
        shape = (*words.shape[:-1], 4 * words.shape[-1])
        data, unit = words.map(lambda x: x.view(np.uint8), shape, np.uint8), None
        data = data.view(format.element.dtype) if format is mxfp8 else data
        if format.has_tensor_scale:
            unit = base.spread(name, base.unit_scale(words.file), shape[:-1])
        packed[name] = base.assemble(name, format, data, scales, unit)
    return Checkpoint({**tensors, **packed})


def _claims(stored: Stored) -> bool:
    return any(x.removesuffix("weight") + "scales" in stored.tensors for x in _weights(stored))


LAYOUT = base.Layout("mlx", _claims, _read, methods=("mlx",))
