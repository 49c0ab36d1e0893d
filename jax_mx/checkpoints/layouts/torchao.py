"""torchao: `_weight_qdata` and `_weight_scale`, described in the metadata. It is only read."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from jax_mx.array import Activations, MXArray
from jax_mx.checkpoints import documents
from jax_mx.checkpoints.documents import lookup
from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import base, calibration, fp8_scales
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored
from jax_mx.formats import Format, nvfp4

_DATA = "_qdata"
_ELEMENTS = {
    "float4_e2m1fn_x2": "e2m1",
    "fp6_e2m3": "e2m3",
    "fp6_e3m2": "e3m2",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


def _stems(stored: Stored) -> dict[str, str]:
    """For `l._weight_qdata`, the name `l.weight` and the stem `l._weight`."""
    stems = (name.removesuffix(_DATA) for name in stored.tensors if name.endswith(_DATA))
    parts = ((stem, *stem.rpartition(".")) for stem in stems)
    return {module + dot + last[1:]: stem for stem, module, dot, last in parts if last[:1] == "_"}


def _word(value: Any) -> str:
    return str(lookup(value, "_data") or value)


def _mx_format(file: object, name: str, fields: Any) -> Format:
    element, size = _word(lookup(fields, "elem_dtype")), lookup(fields, "block_size")
    if element not in _ELEMENTS or type(size) is not int or size not in (16, 32):
        raise unsupported(file, name, f"torchao's {element!r} in blocks of {size!r}")
    return Format(_ELEMENTS[element], size)


def _untiled(name: str, scales: Lazy, rows: tuple[int, ...], blocks: int) -> Lazy:
    """Undo cuBLAS's order: padded tiles of 128 x 4, in which rows 32 apart are neighbours."""
    *stack, n = rows
    down, across = -(-n // 128), -(-blocks // 4)
    if scales.nbytes != np.prod(stack, dtype=int) * down * across * 512 * scales.dtype.itemsize:
        raise problem(scales.file, name, f"has the tiled scales {scales}, not {n} x {blocks}.")

    def plain(x: np.ndarray) -> np.ndarray:
        x = x.reshape(-1, down, across, 32, 4, 4).transpose(0, 1, 4, 3, 2, 5)
        return x.reshape(*stack, down * 128, across * 4)[..., :n, :blocks]

    return scales.map(plain, (*rows, blocks))


def _six_bits(data: Lazy) -> Lazy:
    """From a code in each byte to four in three."""

    def packed(codes: np.ndarray) -> np.ndarray:
        a, b, c, d = (codes[..., i::4] & 63 for i in range(4))
        return np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).reshape(shape)

    shape = (*data.shape[:-1], data.shape[-1] // 4 * 3)
    return data.map(packed, shape)


def _weight(name: str, kind: Any, fields: Any, take: Any, tensor_scale: Lazy | None) -> MXArray:
    data, scales = take(_DATA), take("_scale")
    if kind == "Float8Tensor":
        tile = documents.entries(lookup(fields, "block_size"))[-2:]
        return fp8_scales.decode(name, data, scales, tile)
    format = nvfp4 if kind == "NVFP4Tensor" else _mx_format(data.file, name, fields)
    if len(data.shape) < 2 or data.shape[-1] % 4:
        raise problem(data.file, name, f"has the elements {data}, which fill no block.")
    if format.element.bits == 6 and data.dtype == base.UINT8:
        data = _six_bits(data)
    rows, blocks = data.shape[:-1], data.shape[-1] // format.block_bytes
    if lookup(fields, "is_swizzled_scales"):
        scales = _untiled(name, scales, rows, blocks)
    if format.has_tensor_scale:
        tensor_scale = base.spread(name, tensor_scale or base.unit_scale(data.file), rows)
    return base.assemble(name, format, data, scales, tensor_scale)


def _activations(file: object, name: str, kind: str, fields: Any) -> Activations | None:
    if kind == "NVFP4Tensor":
        return Activations(nvfp4, calibrated=not lookup(fields, "use_dynamic_per_tensor_scale"))
    if kind == "MXTensor":
        rule = _word(lookup(fields, "scaling_mode")).lower()
        rule = rule if rule in ("ceil", "rceil", "even") else "floor"
        return Activations(_mx_format(file, name, fields), scale_rule=rule)
    scopes: Any = {"PerRow": "row", "PerTensor": "tensor", "PerBlock": "block"}
    if (scope := str(lookup(fields, "granularity", "_type"))) not in scopes:
        raise unsupported(file, name, f"torchao's activations {scope!r}")
    return Activations(fp8_scales.FORMAT, scopes[scope])


def _read(stored: Stored) -> Checkpoint:
    tensors, checkpoint = dict(stored.tensors), Checkpoint({})
    for name, stem in _stems(stored).items():
        if name not in stored.metadata or name in tensors:
            cause = "is torchao's, but the metadata that gives its format is missing."
            raise problem(stored.where, stem + _DATA, cause)
        description = documents.parse(stored.where, stored.metadata[name], name)
        kind, fields = description.get("_type"), description.get("_data")
        if kind not in ("MXTensor", "NVFP4Tensor", "Float8Tensor"):
            raise unsupported(stored.where, name, f"torchao's {kind!r}")
        take = functools.partial(_take, tensors, stored.where, name, stem)
        for part in documents.entries(description.get("_tensor_data_names")):
            if (listed := f"{stem}_{part}") not in tensors:  # It may be an optional scale.
                raise problem(stored.where, name, f"is incomplete: {listed!r} is missing.")
        scale = tensors.pop(stem + "_per_tensor_scale", None) if kind == "NVFP4Tensor" else None
        checkpoint.tensors[name] = _weight(name, kind, fields, take, scale)
        inputs = lookup(fields, "act_quant_kwargs", "_data")
        checkpoint.activations[name] = (
            _activations(stored.where, name, kind, inputs) if inputs else None
        )
        if scale := tensors.pop(stem + "_act_per_tensor_scale", None):
            tensors[calibration.name_of(name)] = scale
    checkpoint.tensors.update(tensors)
    return checkpoint


def _take(tensors: dict[str, Lazy], where: object, name: str, stem: str, part: str) -> Lazy:
    return base.take(tensors, where, name, stem + part)


LAYOUT = base.Layout("torchao", lambda x: bool(_stems(x)), _read, methods=("torchao",))
