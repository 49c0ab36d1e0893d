"""gpt-oss: MXFP4 as `X_blocks` and `X_scales`, or with dots in OpenAI's own files."""

from __future__ import annotations

import re

from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.layouts import base, linear
from jax_mx.checkpoints.model import Checkpoint, Stored
from jax_mx.formats import Format, mxfp4

_NAME = "gpt-oss"
_PART = re.compile(r"(.+)([._])(?:blocks|scales)", re.DOTALL)
_OPENAI_NAMES = ("mlp1_weight", "mlp2_weight")
# transformers' dense model has these as [experts, inputs, outputs].
FUSED = ("experts.gate_up_proj", "experts.down_proj")


def _stems(stored: Stored) -> list[tuple[str, str]]:
    """The name and separator of each packed tensor of which either half is stored."""
    names = (name for name, x in stored.tensors.items() if x.dtype == base.UINT8)
    matches = filter(None, map(_PART.fullmatch, names))
    return list(dict.fromkeys((match[1], match[2]) for match in matches))


def _read(stored: Stored) -> Checkpoint:
    tensors, packed = dict(stored.tensors), {}
    for name, separator in _stems(stored):
        blocks = base.take(tensors, stored.where, name, f"{name}{separator}blocks")
        scales = base.take(tensors, stored.where, name, f"{name}{separator}scales")
        if name in tensors or name in packed:
            raise problem(blocks.file, name, "is ambiguous: it is stored in two forms.")
        if not scales.shape or blocks.shape != (*scales.shape, mxfp4.block_bytes):
            cause = f"has mismatched shapes: blocks {blocks} and scales {scales}."
            raise problem(blocks.file, name, cause)
        data = blocks.reshape(*scales.shape[:-1], scales.shape[-1] * mxfp4.block_bytes)
        packed[name] = base.assemble(name, mxfp4, data, scales)
    transposed = [name for name, q in packed.items() if name.endswith(FUSED) and q.ndim == 3]
    return Checkpoint({**tensors, **packed}, transposed=sorted(transposed))


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    for name, tensor in checkpoint.dense.items():
        out.add(name, tensor)
    for name, q in checkpoint.packed.items():
        data, scales = base.disassemble(out, _NAME, name, q, [mxfp4])
        stem = name + ("." if name.endswith(_OPENAI_NAMES) else "_")
        out.add(stem + "blocks", data.reshape(*scales.shape, mxfp4.block_bytes))
        out.add(stem + "scales", scales)
    out.quantization["modules_to_not_convert"] = linear.unquantized_modules(checkpoint)


def _takes(name: str, shape: tuple[int, ...], format: Format) -> bool:
    """Its readers unpack the experts alone."""
    return name.endswith((*FUSED, *_OPENAI_NAMES))


LAYOUT = base.Layout(_NAME, lambda x: bool(_stems(x)), _read, _write, ("mxfp4",), takes=_takes)
