"""What a layout is, and the checks that other programs' layouts share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import numpy as np

from jax_mx.array import MXArray, leaves_of
from jax_mx.checkpoints.containers import safetensors
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint, Lazy, Stored, constant
from jax_mx.formats import E4M3, E8M0_DTYPE, E8M0_NAN, Format

UINT8 = np.dtype(np.uint8)
FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Layout:
    """One way of storing block-scaled tensors in a container."""

    name: str
    claims: Callable[[Stored], bool]
    """Whether a file without a `quantization_config` looks like this layout."""
    read: Callable[[Stored], Checkpoint]
    write: Callable[[Checkpoint, Stored], None] | None = None
    """Fill an empty `Stored`, or refuse a tensor that would not survive exactly."""
    methods: tuple[str, ...] = ()
    """The layout's `quant_method` in a config, and then others that mean the same."""
    container: ModuleType = safetensors
    takes: Callable[[str, tuple[int, ...], Format], bool] = lambda name, shape, format: True
    """Whether a weight of this name and shape, with its inputs last, is packed unless asked for."""
    any_axis: bool = False
    """Whether blocks may run along another axis than the last."""
    records_rotation: bool = False
    side_files: Callable[[Stored], dict[str, Any]] = lambda stored: {}
    """The JSON files, other than config.json, that belong in a model folder."""


def assemble(
    name: str, format: Format, data: Lazy, scales: Lazy, tensor_scale: Lazy | None = None
) -> MXArray:
    """Join the elements, block scales and per-row tensor scale of a file, blocked along axis -1."""
    narrow_scale = E8M0_DTYPE if format.scale == "e8m0" else E4M3.dtype
    narrow_data = format.element.dtype if format.element.bits == 8 else UINT8
    if scales.dtype not in (UINT8, narrow_scale) or data.dtype != narrow_data:
        cause = f"has {data} elements and {scales} scales, which are not the dtypes of {format}."
        raise problem(data.file, name, cause)
    *rows, blocks = scales.shape or (0,)
    if data.shape != (*rows, blocks * format.block_bytes) or not data.nbytes:
        raise problem(
            data.file,
            name,
            f"has mismatched shapes: elements {data} and scales {scales}, where {format} has one "
            f"scale for every {format.block_bytes} bytes of a row.",
        )
    leaves: Any = (data.view(UINT8), scales.view(UINT8), tensor_scale)
    return MXArray(leaves[0], leaves[1], leaves[2], None, format, FLOAT32, -1, None)


def disassemble(
    out: Stored, layout: str, name: str, q: MXArray, formats: Collection[Format]
) -> tuple[Lazy, Lazy]:
    """The elements and block scales of `q`, if whole blocks along the last axis can hold it."""
    advice = "The jax-mx layout holds any MXArray."
    if q.format not in formats:
        held = ", ".join(map(str, formats)) or "no packed tensors"
        raise problem(out.where, name, f"is {q.format}, but {layout} holds {held}. {advice}")
    if q.axis != -1:
        raise problem(
            out.where,
            name,
            f"is blocked along axis {q.axis}, but {layout} blocks along the last. Save the "
            f"transpose of an [inputs, outputs] weight (`jax-mx convert --transpose`). {advice}",
        )
    if q.length is not None or not q.size:
        cause = f"has the shape {q.shape}, but {layout} needs whole blocks of {q.format.block_size}"
        raise problem(out.where, name, f"{cause}. {advice}")

    def finite(scales: np.ndarray) -> np.ndarray:
        if scales.max() >= (E8M0_NAN if q.format.scale == "e8m0" else E4M3.nan_code):
            cause = f"has a NaN or negative block scale, which {layout} does not define. {advice}"
            raise problem(out.where, name, cause)
        return scales

    return leaves_of(q)["data"], leaves_of(q)["scales"].map(finite)


def positive(where: object, name: str, scale: np.ndarray) -> np.ndarray:
    if not np.all(np.isfinite(scale) & (scale > 0)):
        raise problem(where, name, "has a tensor scale that is not positive and finite.")
    return scale


def reciprocal(where: object, name: str, scale: Lazy) -> Lazy:
    """Turn a scale that divides into one that multiplies, or back, rounding once."""

    def invert(x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return positive(where, name, np.reciprocal(positive(where, name, x)))

    return scale.map(invert)


def unit_scale(file: object) -> Lazy:
    return constant(np.ones((), np.float32), file)


def spread(name: str, scale: Lazy, rows: tuple[int, ...]) -> Lazy:
    """Repeat a file's tensor scale, one in all or one per matrix, for each row."""
    single = scale.nbytes == FLOAT32.itemsize
    per_matrix = scale.shape in (rows[:-1], (*rows[:-1], 1), (*rows[:-1], 1, 1))
    if scale.dtype != FLOAT32 or not (single or per_matrix):
        cause = f"has the tensor scale {scale}, which is not one float32 per matrix."
        raise problem(scale.file, name, cause)
    shape = () if single else (*rows[:-1], 1)
    return scale.map(
        lambda x: np.broadcast_to(positive(scale.file, name, x).reshape(shape), rows), rows
    )


def gather(out: Stored, name: str, q: MXArray) -> Lazy:
    """Undo `spread`: the tensor scale of each matrix, of shape `q.shape[:-2]`."""

    def per_matrix(scale: np.ndarray) -> np.ndarray:
        scale = np.atleast_1d(positive(out.where, name, scale))
        if np.any(scale != scale[..., :1]):
            cause = "has rows with different tensor scales. Only the jax-mx layout holds those."
            raise problem(out.where, name, cause)
        return scale[..., 0]

    return leaves_of(q)["tensor_scale"].map(per_matrix, q.shape[:-2])


def take(tensors: dict[str, Lazy], where: object, name: str, part: str) -> Lazy:
    """Remove and return one of the stored tensors that make up `name`."""
    if part not in tensors:
        raise problem(where, name, f"is incomplete: the tensor {part!r} is missing.")
    return tensors.pop(part)
