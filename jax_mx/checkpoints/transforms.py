"""Changes to a checkpoint that take effect one tensor at a time, as it is written."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint, Lazy
from jax_mx.formats import Format
from jax_mx.primitives.quantize import quantize

_quantize = jax.jit(quantize, static_argnames=("format", "axis", "scale_rule"))


def _deferred(name: str, x: Lazy, **options: Any) -> MXArray:
    """Quantize `x` when the first leaf is read. Each leaf is let go as it is handed over."""
    if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        raise problem(x.file, name, f"is {x.dtype}. Set JAX_ENABLE_X64=1, or exclude it.")
    like = jax.eval_shape(
        functools.partial(_quantize, **options), jax.ShapeDtypeStruct(x.shape, x.dtype)
    )
    leaves, structure = jax.tree.flatten(like)
    unread: dict[int, jax.Array] = {}

    def read(index: int) -> np.ndarray:
        if index not in unread:
            unread.update(enumerate(jax.tree.leaves(_quantize(x.read(), **options))))
        return np.asarray(unread.pop(index))

    lazy = [
        Lazy(leaf.shape, leaf.dtype, functools.partial(read, index), x.file)
        for index, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, lazy)


def quantize_weights(
    checkpoint: Checkpoint, axes: Mapping[str, int], format: Format, scale_rule: str | None
) -> Checkpoint:
    """Quantize each named tensor along its axis."""
    dense = checkpoint.dense
    packed = {
        name: _deferred(name, dense[name], format=format, axis=axis, scale_rule=scale_rule)
        for name, axis in axes.items()
    }
    return dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, **packed})


def block_axis_last(checkpoint: Checkpoint) -> Checkpoint:
    """Move each block axis to the end, where it is stored anyway. Record what moved."""
    packed = checkpoint.packed.items()
    moved = {name: dataclasses.replace(q, axis=-1) for name, q in packed if q.axis != -1}
    return dataclasses.replace(
        checkpoint,
        tensors={**checkpoint.tensors, **moved},
        transposed=sorted({*checkpoint.transposed, *moved}),
    )
