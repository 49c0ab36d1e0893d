"""A naive NumPy reference for every conversion, sharing no code with the library.

Elements are tables of values from ml_dtypes, and rounding is a search of the table. Arithmetic is
NumPy's IEEE arithmetic, or float64 where that is exact. An `element` is a short name or a dtype;
a `format` is anything with `element.name`, `block_size` and `scale`; a `key` is the key's data.
"""

import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
DTYPES = {
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "e4m3fnuz": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "e5m2fnuz": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "e2m3": np.dtype(ml_dtypes.float6_e2m3fn),
    "e3m2": np.dtype(ml_dtypes.float6_e3m2fn),
    "e2m1": np.dtype(ml_dtypes.float4_e2m1fn),
}
_NAN_CODES = {"e4m3": 0x7F, "e5m2": 0x7E, "e4m3fnuz": 0x80, "e5m2fnuz": 0x80}
_OVERFLOW_CODES = {**_NAN_CODES, "e5m2": 0x7C}

_quiet = np.errstate(all="ignore")


def _name(element):
    if isinstance(element, str) and (element in DTYPES or element.startswith("int")):
        return element
    return next(name for name, dtype in DTYPES.items() if dtype == element)


def bits(element):
    name = _name(element)
    return ml_dtypes.finfo(DTYPES[name]).bits if name in DTYPES else int(name[3:])


@functools.cache
@_quiet
def values(element):
    """The float64 value of each code."""
    name, codes = _name(element), np.arange(2 ** bits(element))
    if name in DTYPES:
        return codes.astype(np.uint8).view(DTYPES[name]).astype(np.float64)
    return np.where(codes < codes.size // 2, codes, codes - codes.size) * 4 / codes.size


def magnitudes(element):
    """The finite values from zero up. The index of each is its code."""
    positive = values(element)[: 2 ** (bits(element) - 1)]
    return positive[np.isfinite(positive)]


@_quiet
def widen(x):
    return np.asarray(x).astype(np.float64)


@_quiet
def round_wide(x, dtype):
    """Round once to a wide dtype. Every NaN becomes the positive quiet one."""
    x, info = widen(x), ml_dtypes.finfo(dtype)
    step = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    rounded = np.ldexp(np.rint(np.ldexp(x, -step)), step)
    return np.where(np.isnan(x), np.nan, rounded).astype(dtype)


def _mix(x):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * factor % 2**32
    return x ^ (x >> 16)


def seed(key):
    """The offset and the stream that a key's words are digested to."""
    offset = stream = 0x9E3779B9
    for word in np.asarray(key).tolist():
        offset = _mix(offset ^ word)
        stream = _mix((stream + offset) % 2**32)
    return offset, stream


def random_bits(key, shape):
    """The hash of each element's row-major index, or None without a key."""
    if key is None:
        return None
    offset, stream = seed(key)
    counter = (np.arange(math.prod(shape), dtype=np.uint64) + offset) % 2**32
    spread = counter * 0x9E3779B9 % 2**32
    return _mix(((spread ^ (spread >> 15)) + stream) % 2**32).astype(np.uint32).reshape(shape)


@_quiet
def encode(x, element, *, saturate=True, keep_inf=False, random=None):
    """The uint8 code of each value: the nearest, ties to even, or as the `random` bits choose."""
    name, x, grid = _name(element), widen(x), magnitudes(element)
    largest = grid.size - 1
    grid = np.append(grid, 2 * grid[-1] - grid[-2])  # To round to this value is to overflow.
    size = np.minimum(np.abs(np.nan_to_num(x)), grid[-1])
    code = np.minimum(np.searchsorted(grid, size, side="right") - 1, largest)
    fraction = (size - grid[code]) / (grid[code + 1] - grid[code])
    if random is None:
        code = code + ((fraction > 0.5) | ((fraction == 0.5) & (code % 2 == 1)))
    else:
        code = code + (np.floor(fraction * 2**24) + (random >> 8) >= 2**24)
    overflows = (code > largest) & ((not saturate) | (keep_inf & np.isinf(x)))
    code = np.where(overflows, _OVERFLOW_CODES.get(name, largest), np.minimum(code, largest))
    code = np.where(np.isnan(x), _NAN_CODES.get(name, 0), code)
    negative = np.signbit(x) & (~np.isnan(x) | (name in _NAN_CODES))
    if name not in DTYPES:
        return (np.where(negative, -code, code) % 2 ** bits(name)).astype(np.uint8)
    if name.endswith("fnuz"):
        negative = negative & (code != 0)
    return np.where(negative, code | 2 ** (bits(name) - 1), code).astype(np.uint8)


def _stored(codes, element, store_as):
    if store_as is None:
        return codes.view(DTYPES[_name(element)])
    return round_wide(values(element)[codes], store_as)


def saturating_cast(x, element, *, keep_inf=False, key=None, store_as=None):
    codes = encode(x, element, keep_inf=keep_inf, random=random_bits(key, np.shape(x)))
    return _stored(codes, element, store_as)


def to_e8m0(x, *, rounding="toward_zero"):
    size = np.abs(widen(x))
    powers = np.ldexp(1.0, np.arange(-127, 128))
    if rounding == "up":
        byte = np.searchsorted(powers, size, side="left")
    elif rounding == "nearest":
        byte = np.searchsorted(1.5 * powers, size, side="right")
    else:
        byte = np.searchsorted(powers, size, side="right") - 1
    return np.where(np.isfinite(size), np.clip(byte, 0, 254), 255).astype(np.uint8).view(E8M0)


def _work(*dtypes):
    return np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32


def _operands(x, scale, exponent_only):
    """Both operands in the working precision, with a per-block scale repeated."""
    x, scale = np.asarray(x), to_e8m0(scale) if exponent_only else np.asarray(scale)
    if scale.ndim == x.ndim:
        for axis, count in enumerate(scale.shape):
            if 1 < count < x.shape[axis]:
                scale = np.repeat(scale, x.shape[axis] // count, axis)
    work = _work(x.dtype, scale.dtype)
    return x.astype(work), scale.astype(work)


@_quiet
def scaling_truncf(
    x, scale, element, *, saturate=True, exponent_only=False, key=None, store_as=None
):
    x, scale = _operands(x, scale, exponent_only)
    negative = np.signbit(x) ^ np.signbit(scale)  # IEEE leaves the sign of a NaN open.
    quotient = np.copysign(x / scale, np.where(negative, -1.0, 1.0))
    codes = encode(quotient, element, saturate=saturate, random=random_bits(key, quotient.shape))
    return _stored(codes, element, store_as)


@_quiet
def scaling_extf(x, scale, dtype=np.float32, *, exponent_only=False):
    return round_wide(np.multiply(*_operands(x, scale, exponent_only)), dtype)


def pack(codes, width):
    codes = np.asarray(codes).astype(np.uint8)
    string = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little")
    string = string.reshape(*codes.shape[:-1], codes.shape[-1] * width)
    return np.packbits(string, axis=-1, bitorder="little")


def unpack(data, width, *, signed=False):
    string = np.unpackbits(np.asarray(data), axis=-1, bitorder="little")
    fields = string.reshape(*string.shape[:-1], string.shape[-1] // width, width)
    codes = np.packbits(fields, axis=-1, bitorder="little")[..., 0]
    return (codes - 2**width * fields[..., -1].astype(int)).astype(np.int8) if signed else codes


class Quantized(NamedTuple):
    """The leaves of a block-scaled array, with the block axis last."""

    data: np.ndarray
    scales: np.ndarray
    tensor_scale: np.ndarray | None = None


def blocks(x, size, axis=-1):
    """Move `axis` last and split it into zero-padded groups: `[*rows, groups, size]`."""
    x = np.moveaxis(x, axis, -1)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _share(per_block, block_rows, reduce):
    """Give each block the reduction over its group of rows."""
    if block_rows == 1:
        return per_block
    shared = per_block.copy()
    for start in range(0, per_block.shape[-2], block_rows):
        group = np.s_[..., start : start + block_rows, :]
        shared[group] = reduce(per_block[group], axis=-2, keepdims=True)
    return shared


def _f32(size):
    return np.minimum(size, np.finfo(np.float32).max).astype(np.float32)


def _without_overflow(scale, top):
    """An f32 scale, or the one before it if `top` times it is infinite."""
    return np.where(np.isinf(scale * top), np.nextafter(scale, np.float32(0)), scale)


def _e8m0_bytes(largest, name, rule):
    grid = magnitudes(name)
    emax = math.frexp(grid[-1])[1] - 1
    significand, exponent = 2 * np.frexp(largest)[0], np.frexp(largest)[1] - 1
    floor = np.where(largest == 0, -1000, exponent - emax + 127)
    if rule == "mse":
        return [np.clip(np.clip(floor, 0, 254) + step, 0, 254) for step in (0, -1, 1)]
    if rule == "rceil":
        return [np.searchsorted(np.ldexp(grid[-1], np.arange(-127, 127)), largest)]
    half_step = (grid[-1] - grid[-2]) / 2 ** (emax + 1)
    up = {"floor": 0, "ceil": significand > 1, "even": significand >= 2 - half_step}[rule]
    return [np.clip(floor + up, 0, 254)]


def _e4m3_bytes(largest, name, rule, tensor_scale, round_up):
    def code(top):
        ratio = np.clip(_f32(largest) / np.float32(top) / tensor_scale[..., None], 2.0**-9, 448)
        return np.searchsorted(magnitudes("e4m3"), ratio) if round_up else encode(ratio, "e4m3")

    top = magnitudes(name)[-1]
    first = code(top).astype(int)
    if rule != "mse":
        return [first]
    others = (first - 1, first + 1, code(2.0 ** math.floor(math.log2(top))))
    return [first, *(np.clip(other, 1, 0x7E) for other in others)]


@_quiet
def scale_values(scales, format):
    """Stored block scales as f32 numbers."""
    dtype = {"e8m0": E8M0, "e4m3": DTYPES["e4m3"], "f32": np.float32}[format.scale]
    return np.asarray(scales).view(dtype).astype(np.float32)


def _divisors(scales, format, tensor_scale):
    divisor = scale_values(scales, format)
    if format.scale == "e4m3":
        divisor = divisor * np.asarray(tensor_scale)[..., None]
    return divisor[..., None]


def _codes(x, scales, format, tensor_scale, random=None):
    divisor = _divisors(scales, format, tensor_scale)
    work = np.float64 if format.scale == "e8m0" else _work(x.dtype)
    quotient = x.astype(work) / np.where(divisor == 0, 1, divisor).astype(work)
    codes = encode(quotient, format.element.name, random=random)
    return np.where(np.isnan(divisor), 0, codes)


@_quiet
def squared_errors(x, scales, format, *, axis=-1, tensor_scale=None, block_rows=1):
    """The float64 squared error of each block of `x` under `scales`, rounding to nearest."""
    x = blocks(np.asarray(x), format.block_size, axis)
    elements = values(format.element.name)[_codes(x, scales, format, tensor_scale)]
    error = widen(x) - elements * _divisors(scales, format, tensor_scale)
    return _share((error**2).sum(-1), block_rows, np.sum)


@_quiet
def quantize(
    x, format, *, axis=-1, scale_rule=None, key=None, tensor_scale=None, block_rows=1, scales=None
):
    """The leaves of `mx.quantize`. Stored `scales`, if given, replace those of the rule."""
    x, name = np.asarray(x), format.element.name
    top = np.float32(magnitudes(name)[-1])
    size = np.abs(blocks(widen(x), format.block_size, axis))
    largest = _share(size.max(-1), block_rows, np.max)
    finite, largest = np.isfinite(largest), np.nan_to_num(largest)
    if format.scale == "f32":
        candidates = [
            np.where(finite, _without_overflow(_f32(largest) / top, top), np.float32(np.nan))
        ]
    elif format.scale == "e8m0":
        codes = _e8m0_bytes(largest, name, scale_rule or ("floor" if key is None else "rceil"))
        fits = np.ldexp(float(top), np.arange(-127, 128)) <= float(ml_dtypes.finfo(x.dtype).max)
        candidates = [
            np.where(finite, np.minimum(code, fits.sum() - 1), 255).astype(np.uint8)
            for code in codes
        ]
    else:
        if tensor_scale is None:
            overall = _f32(size.max(initial=0, where=np.isfinite(size)))
            tensor_scale = max(_without_overflow(overall / (448 * top), 448 * top), 2.0**-117)
        tensor_scale = np.broadcast_to(np.asarray(tensor_scale, np.float32), largest.shape[:-1])
        codes = _e4m3_bytes(largest, name, scale_rule, tensor_scale, round_up=key is not None)
        candidates = [np.where(finite, code, 0x7F).astype(np.uint8) for code in codes]
    candidates = candidates if scales is None else [np.asarray(scales)]
    scales = candidates[0]
    if len(candidates) > 1:
        options = {"axis": axis, "tensor_scale": tensor_scale, "block_rows": block_rows}
        errors = [squared_errors(x, scales, format, **options) for scales in candidates]
        scales = np.choose(np.argmin(errors, axis=0), candidates)
    random = None if key is None else blocks(random_bits(key, x.shape), format.block_size, axis)
    codes = _codes(blocks(x, format.block_size, axis), scales, format, tensor_scale, random)
    codes = codes.reshape(*codes.shape[:-2], math.prod(codes.shape[-2:]))
    return Quantized(pack(codes, bits(name)), scales, tensor_scale)


@_quiet
def dequantize(q, format, *, axis=-1, length=None, dtype=np.float32):
    """The values of `q`, which has `data`, `scales` and `tensor_scale`."""
    name, work = format.element.name, _work(np.dtype(dtype))
    elements = values(name)[unpack(q.data, bits(name))].astype(work)
    result = elements * np.repeat(scale_values(q.scales, format), format.block_size, -1)
    if q.tensor_scale is not None:
        result = result * np.asarray(q.tensor_scale)[..., None]
    return np.moveaxis(round_wide(result[..., :length], dtype), -1, axis)


def fake_quantize(x, format, *, axis=-1, **options):
    x = np.asarray(x)
    q = quantize(x, format, axis=axis, **options)
    return dequantize(q, format, axis=axis, length=x.shape[axis], dtype=x.dtype)
