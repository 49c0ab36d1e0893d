"""Plain safetensors: every tensor as it is stored."""

from __future__ import annotations

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base
from jax_mx.checkpoints.model import Checkpoint, Stored

_NAME = "dense"


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    for name in checkpoint.packed:
        raise problem(out.where, name, "is packed. Choose another layout, or dequantize it.")
    for name, tensor in checkpoint.dense.items():
        out.add(name, tensor)


def _read(stored: Stored) -> Checkpoint:
    return Checkpoint(dict(stored.tensors))


LAYOUT = base.Layout(_NAME, lambda stored: False, _read, _write, (_NAME,))
