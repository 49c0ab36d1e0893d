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


def _dropped_settings(checkpoint: Checkpoint) -> list[str]:
    """Any file can be read as dense, and then nothing says how to decode its copy."""
    return [] if checkpoint.quantization.get("quant_method", _NAME) == _NAME else ["weight"]


LAYOUT = base.Layout(
    _NAME,
    lambda stored: False,
    _read,
    _write,
    quant_method=_NAME,
    dropped_settings=_dropped_settings,
)
