"""What `save(..., like=source)` takes over from the source, for the tensors that it still fits."""

from __future__ import annotations

import dataclasses

import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.model import Checkpoint, Lazy


def _is_unchanged(new: object, old: object) -> bool:
    if not (isinstance(new, Lazy) and isinstance(old, Lazy)):
        return False
    return (new.shape, new.dtype) == (old.shape, old.dtype) and np.array_equal(
        new.read(), old.read()
    )


def _still_transposed(new: Checkpoint, source: Checkpoint) -> list[str]:
    """A square, dense weight shows nothing of its orientation, and so follows the others."""
    kept = {name: new.tensors[name] for name in source.transposed if name in new.tensors}
    same = {name: x for name, x in kept.items() if x.shape == source.tensors[name].shape}
    return [
        name
        for name, x in same.items()
        if (x.axis == -1 if isinstance(x, MXArray) else len(same) == len(kept))
    ]


def like(new: Checkpoint, source: Checkpoint) -> Checkpoint:
    packed = source.packed
    inherited = {
        name: source.activations[name]
        for name, q in new.packed.items()
        if name in source.activations and name in packed and packed[name].format == q.format
    }
    return dataclasses.replace(
        source,
        tensors=new.tensors,
        rotation=new.rotation,
        rotated_arrays=new.rotated_arrays,
        activations=inherited | new.activations,
        transposed=_still_transposed(new, source),
        records={
            name: record
            for name, record in source.records.items()
            if _is_unchanged(new.tensors.get(name), source.tensors[name])
        },
        undecoded=None,
        files=(),  # The tensors are in memory, so the source may be replaced.
    )
