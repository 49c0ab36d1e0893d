"""FP8 weights with a float scale for each tensor, row or tile, as `MXArray`s with f32 scales.

A scale is repeated for each row and each block of 128 that it covers, which adds 3% to a weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jax_mx.array import MXArray, leaves_of
from jax_mx.checkpoints.errors import problem, unsupported
from jax_mx.checkpoints.layouts import base
from jax_mx.checkpoints.model import Lazy
from jax_mx.formats import E8M0_DTYPE, ELEMENTS, Format

TILE = 128
FORMAT = Format("e4m3", TILE, "f32")
_ELEMENTS = {x.dtype: x for x in ELEMENTS.values() if x.dtype is not None and x.bits == 8}
_SCALES = (E8M0_DTYPE, *map(np.dtype, (np.float16, np.float32, ml_dtypes.bfloat16)))


def is_fp8(x: Lazy) -> bool:
    return x.dtype in _ELEMENTS


def is_scaled(format: Format) -> bool:
    return (format.element.bits, format.scale) == (8, "f32")


def is_mx(data: Lazy, scales: Lazy) -> bool:
    """Whether FP8 `data` is meant as MXFP8. Bytes are never taken for float scales."""
    is_fine = scales.shape[:-1] == data.shape[:-1] and scales.nbytes * 32 == data.nbytes
    return scales.dtype == base.UINT8 or (scales.dtype == E8M0_DTYPE and is_fine)


def _tile(data: Lazy, scales: Lazy, declared: Any) -> tuple[int, int] | None:
    """How many rows and columns share a scale."""
    (*stack, n, k), shape = data.shape, list(scales.shape)
    if math.prod(shape) == 1 or shape in (stack, [*stack, 1, 1]):
        return n, k
    if shape in ([*stack, n], [*stack, n, 1]):
        return 1, k
    if len(shape) == 4 == len(stack) + 4 and shape[1::2] == [1, 1]:  # As ModelOpt leaves them.
        shape = shape[::2]
    is_given = isinstance(declared, Sequence) and [type(x) for x in declared] == [int, int]
    if is_given and min(declared) > 0:
        tiles = [tuple(declared)]
    else:
        tiles = [(TILE, TILE), (1, TILE), *([(1, k // shape[-1])] if k % shape[-1] == 0 else [])]
    return next((x for x in tiles if shape == [*stack, -(-n // x[0]), -(-k // x[1])]), None)


def decode(name: str, data: Lazy, scales: Lazy, declared: Any = None) -> MXArray:
    """`declared` is the config's rows and columns of a tile, if it has any."""
    if scales.dtype not in _SCALES or not is_fp8(data):
        cause = f"has {data} elements and {scales} scales, which are not the dtypes of FP8."
        raise problem(data.file, name, cause)
    is_matrix = len(data.shape) > 1 and data.nbytes and scales.nbytes
    if not is_matrix or (tile := _tile(data, scales, declared)) is None:
        raise problem(
            data.file, name, f"has mismatched shapes: elements {data} and scales {scales}."
        )
    *stack, n, k = data.shape
    size = TILE if tile[1] >= k else math.gcd(tile[1], TILE)
    if size % 8:
        raise unsupported(data.file, name, f"FP8 in tiles of {tile[0]} x {tile[1]}")
    format = Format(_ELEMENTS[data.dtype], size, "f32")
    blocks, (rows, columns) = format.blocks(k), (min(tile[0], n), min(tile[1], k))

    def expanded(grid: np.ndarray) -> np.ndarray:
        grid = grid.astype(np.float32)
        if not np.all(np.isfinite(grid) & ~np.signbit(grid)):
            raise problem(scales.file, name, "has a scale that is negative or not finite.")
        shape = (*stack, -(-n // rows), -(-k // columns))
        grid = np.broadcast_to(grid.ravel()[0], shape) if grid.size == 1 else grid.reshape(shape)
        return grid.take(np.arange(n) // rows, -2).take(np.arange(blocks) * size // columns, -1)

    codes: Any = data.view(base.UINT8)
    if k % size:
        widths = [(0, 0)] * (len(stack) + 1) + [(0, -k % size)]
        codes = codes.map(lambda x: np.pad(x, widths), (*stack, n, blocks * size))
    factors: Any = scales.map(expanded, (*stack, n, blocks), np.float32)
    return MXArray(codes, factors, None, None, format, base.FLOAT32, -1, k if k % size else None)


def is_writable(q: MXArray) -> bool:
    kind = (q.format.element, q.format.scale, q.axis)
    return kind == (FORMAT.element, "f32", -1) and q.ndim > 1 and q.size > 0


class Encoded(NamedTuple):
    strategy: str
    """As compressed-tensors says it: "tensor", "channel", "block" or "group"."""
    data: Lazy
    scales: Lazy


def encode(where: object, name: str, q: MXArray, strategies: Sequence[str]) -> Encoded:
    """Undo `decode`, by the first of `strategies` that holds every scale."""
    leaves, (*stack, n, k) = leaves_of(q), q.shape
    scales = leaves["scales"].read()
    if not np.all(np.isfinite(scales)):
        raise problem(where, name, "has a NaN block scale. The jax-mx layout holds any MXArray.")
    data = leaves["data"].map(lambda x: x[..., :k], q.shape).view(FORMAT.element.dtype)
    tiles = {"tensor": (n, k), "channel": (1, k), "block": (TILE, TILE), "group": (1, 1)}
    for strategy in strategies:
        rows, step = tiles[strategy][0], -(-tiles[strategy][1] // q.format.block_size)
        if (strategy == "block" and TILE % q.format.block_size) or (
            strategy == "group" and q.length
        ):
            continue
        index = (..., slice(None, None, rows), slice(None, None, step))
        spread = scales[index].repeat(rows, -2).repeat(step, -1)[..., :n, : scales.shape[-1]]
        if np.array_equal(spread, scales):
            shape = tuple(stack) if strategy == "tensor" else scales[index].shape
            kept = leaves["scales"].map(lambda x, i=index, s=shape: x[i].reshape(s), shape)
            return Encoded(strategy, data, kept)
    cause = f"has FP8 scales that are not one for each {' or '.join(strategies)}."
    raise problem(where, name, cause + " The jax-mx layout holds any MXArray.")
