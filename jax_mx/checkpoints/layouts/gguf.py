"""GGUF: records that hold a few block scales and then their elements, in split nibble order."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from jax_mx.array import MXArray
from jax_mx.checkpoints.containers import gguf as container
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.layouts import base
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored, Tensor
from jax_mx.formats import E4M3, E8M0_NAN, Format, mxfp4, nvfp4
from jax_mx.roles import is_expert_stack

_NAME = "gguf"
_FLOATS = re.compile(r"conv1d|shortconv\.conv|time_mix_(first|[wavg]\d|decay_w|lerp)|altup|laurel")
_CHUNK = 1 << 14  # Records reordered at once, which bounds the temporaries.


class _Record(NamedTuple):
    format: Format
    blocks: int

    @property
    def nbytes(self) -> int:
        return self.blocks * (1 + self.format.block_bytes)


_RECORDS = {"MXFP4": _Record(mxfp4, 1), "NVFP4": _Record(nvfp4, 4)}
_TYPES = {record.format: kind for kind, record in _RECORDS.items()}


def _scale_name(name: str) -> str:
    return name.removesuffix(".weight") + ".scale"


def applies_scale(architecture: str, name: str) -> bool:
    """Whether a tensor scale has an effect. llama.cpp silently skips it in most of its graphs."""
    is_layer = re.fullmatch(r"blk\.\d+\.(attn_([qkv]|output)|ffn_(gate|up|down))\.weight", name)
    return architecture == container.UNKNOWN or bool(
        is_layer and architecture in ("llama", "qwen3")
    )


def _elements(records: np.ndarray, record: _Record) -> np.ndarray:
    """In a block of n bytes, ggml's byte j holds elements j and j + n. Ours holds 2j and 2j + 1."""
    records = records.reshape(-1, record.nbytes)
    data = np.empty((len(records), record.blocks, record.format.block_bytes), np.uint8)
    for start in range(0, len(records), _CHUNK):
        part = slice(start, start + _CHUNK)
        split = records[part, record.blocks :].reshape(data[part].shape)
        codes = np.concatenate([split & 15, split >> 4], axis=-1)
        data[part] = codes[..., 0::2] | codes[..., 1::2] << 4
    return data


def _records(data: np.ndarray, scales: np.ndarray, record: _Record) -> np.ndarray:
    """Undo `_elements`, and put the scales in front."""
    size = record.format.block_bytes
    data = data.reshape(-1, record.blocks, size)
    records = np.empty((len(data), record.nbytes), np.uint8)
    records[:, : record.blocks] = scales.reshape(-1, record.blocks)
    for start in range(0, len(data), _CHUNK):
        part = slice(start, start + _CHUNK)
        codes = np.stack([data[part] & 15, data[part] >> 4], axis=-1).reshape(-1, 2 * size)
        split = codes[:, :size] | codes[:, size:] << 4
        records[part, record.blocks :] = split.reshape(-1, record.blocks * size)
    return records


def _read_packed(name: str, raw: Lazy, record: _Record, tensor_scale: Lazy | None) -> MXArray:
    format, rows = record.format, raw.shape[:-1]
    blocks = raw.shape[-1] // record.nbytes * record.blocks

    def block_scales(records: np.ndarray) -> np.ndarray:
        scales = records.reshape(-1, record.nbytes)[:, : record.blocks].copy()
        if format.scale == "e4m3":
            scales[scales == E4M3.nan_code] = 0  # ggml decodes it as zero.
        if scales.max() >= (E8M0_NAN if format.scale == "e8m0" else E4M3.sign_bit):
            cause = f"has the scale byte {scales.max()}, which ggml and {format} read differently."
            raise problem(raw.file, name, cause)
        return scales.reshape(*rows, blocks)

    shape = (*rows, blocks * format.block_bytes)
    data = raw.map(lambda x: _elements(x, record).reshape(shape), shape)
    if format.has_tensor_scale:
        tensor_scale = base.spread(name, tensor_scale or base.unit_scale(raw.file), rows)
    return base.assemble(name, format, data, raw.map(block_scales, (*rows, blocks)), tensor_scale)


def _read_other(name: str, raw: Lazy, kind: str) -> Lazy:
    """Decode one of ggml's other block types, such as Q8_0, to f32."""
    gguf = require("gguf")
    ggml_type = gguf.GGMLQuantizationType[kind]

    def decode(records: np.ndarray) -> np.ndarray:
        try:
            return gguf.dequantize(records, ggml_type)
        except (NotImplementedError, ValueError) as error:
            cause = f"has the type {kind}, which the gguf package cannot decode: {error}."
            raise problem(raw.file, name, cause) from error

    return raw.map(decode, gguf.quant_shape_from_byte_shape(raw.shape, ggml_type), np.float32)


def _read(stored: Stored) -> Checkpoint:
    tensors: dict[str, Tensor] = dict(stored.tensors)
    for name, kind in stored.types.items():
        raw, tensor_scale = stored.tensors[name], None
        if kind not in _RECORDS:
            tensors[name] = _read_other(name, raw, kind)
            continue
        if _RECORDS[kind].format.has_tensor_scale:
            tensor_scale = stored.tensors.get(_scale_name(name))
            tensors.pop(_scale_name(name), None)
        tensors[name] = _read_packed(name, raw, _RECORDS[kind], tensor_scale)
    others = {name: kind for name, kind in stored.types.items() if kind not in _RECORDS}
    used = stored.tensors.keys() - tensors
    scaled = frozenset(name for name in stored.types if _scale_name(name) in used)
    return Checkpoint(
        tensors,
        scaled_in_gguf=scaled,
        records={x: (kind, stored.tensors[x]) for x, kind in others.items()},
    )


def _write_packed(out: Stored, name: str, q: MXArray, was_scaled: bool) -> None:
    data, scales = base.disassemble(out, _NAME, name, q, _TYPES)
    out.types[name] = _TYPES[q.format]
    record = _RECORDS[out.types[name]]
    if scales.shape[-1] % record.blocks:
        multiple = record.blocks * q.format.block_size
        cause = f"has the shape {q.shape}, but a GGUF row of {q.format} is a multiple of {multiple}"
        raise problem(out.where, name, cause + " long.")
    shape = (*scales.shape[:-1], scales.shape[-1] // record.blocks * record.nbytes)
    out.add(name, data.map(lambda x: _records(x, scales.read(), record).reshape(shape), shape))
    if not q.format.has_tensor_scale:
        return
    scale, architecture = base.gather(out, name, q), container.architecture(out.gguf)
    if was_scaled or applies_scale(architecture, name):
        out.add(_scale_name(name), scale if math.prod(scale.shape) > 1 else scale.reshape(1))
    elif np.any(scale.read() != 1):
        raise problem(
            out.where,
            name,
            f"has a tensor scale, which llama.cpp may skip in a {architecture!r} model. Quantize "
            "straight to the GGUF file with `jax-mx quantize`, or with tensor_scale=1.",
        )


def _write(checkpoint: Checkpoint, out: Stored) -> None:
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, MXArray):
            _write_packed(out, name, tensor, name in checkpoint.scaled_in_gguf)
        elif name in checkpoint.records:
            out.types[name], raw = checkpoint.records[name]
            out.add(name, raw)
        else:
            out.add(name, tensor)


def _takes(name: str, shape: tuple[int, ...], format: Format) -> bool:
    """llama.cpp reads some tensors of state-space and recurrent layers only as floats."""
    is_product = not name.startswith("blk.") or (
        name.endswith(".weight") and not _FLOATS.search(name)
    )
    multiple = format.block_size * (_RECORDS[_TYPES[format]].blocks if format in _TYPES else 1)
    is_layer = len(shape) == 2 or is_expert_stack(name)
    return is_product and is_layer and shape[-1] % multiple == 0


LAYOUT = base.Layout(_NAME, lambda stored: True, _read, _write, container=container, takes=_takes)
