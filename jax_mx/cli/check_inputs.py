"""What a case of `jax-mx check` is, and the packed operands that cases share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jax_mx as mx
from jax_mx.formats import FORMATS, Format

FNUZ = [Format("e4m3fnuz"), Format("e5m2fnuz")]
FP8_128 = Format("e4m3", 128, "f32")
ALL_FORMATS = [*dict.fromkeys(FORMATS.values()), *FNUZ, FP8_128]
KEY = np.array([1, 2], np.uint32)


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    make_arguments: Callable[[], tuple[Any, ...]]
    # A matrix product may sum in any order. Everything else must agree bit for bit.
    exact: bool = True


def packed(format: Format, rows: int, length: int, *, moderate: bool) -> mx.MXArray:
    """Random codes under every scale, or with `moderate` values that a product can sum."""
    rng, element, blocks = np.random.default_rng(rows), format.element, format.blocks(length)
    codes = rng.integers(0, 1 << element.bits, (rows, blocks * format.block_size), np.uint8)
    if moderate and element.dtype is not None:
        codes[~(np.abs(codes.view(element.dtype).astype(np.float32)) <= 32)] = 0
    low, high = (0, 256) if not moderate else (124, 131) if format.scale == "e8m0" else (40, 72)
    scales: np.ndarray = rng.integers(low, high, (rows, blocks), np.uint8)
    bits = np.unpackbits(codes[..., None], axis=-1, count=element.bits, bitorder="little")
    return mx.MXArray.from_packed(
        np.packbits(bits.reshape(rows, -1), axis=-1, bitorder="little"),
        scales / np.float32(7) if format.scale == "f32" else scales,
        format,
        length=length,
        tensor_scale=0.3 if format.has_tensor_scale else None,
    )
