"""The headline cases, each against every peer that can do the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_mx as mx
from benchmarks.speed import ggml, jnp_peers
from benchmarks.speed.timing import OURS, Contestant, jitted, rotation

# The name of the work, a function that makes its contestants, and its size in bytes or flops.
Case = tuple[str, Callable[[], list[Contestant]], dict[str, int]]

# Peers that could not run, with the reason.
skipped: dict[str, str] = {}

# A product summed in f32, and one whose operands were rounded to bf16 or TF32.
F32_ERROR, ROUNDED_ERROR = 1e-5, 1e-2
_JNP_FORMATS = (mx.mxfp4, mx.mxfp8)


def normal(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32), dtype)


def _optional(name: str, make: Callable[[], Contestant]) -> list[Contestant]:
    try:
        return [make()]
    except ImportError as error:
        skipped[name] = str(error)
        return []


def portable_values(x: jax.Array, format: mx.Format, **options: Any) -> np.ndarray:
    with mx.use_backend("portable"):
        return np.asarray(mx.dequantize(mx.quantize(x, format, **options), jnp.float32))


def _decoded(q: mx.MXArray) -> jax.Array:
    return mx.dequantize(q, jnp.float32)


def _sum(size: int) -> Contestant:
    """One pass over an f32 input: about the least that any conversion can cost."""
    x = normal(size, size)
    expected = np.asarray(x).sum(dtype=np.float64)
    return jitted("x.sum()", jnp.sum, rotation(x), expected, limit=1e-2)


def _qwix(inputs: list[jax.Array], format: mx.Format) -> Contestant:
    import qwix

    name = {mx.mxfp4: "mxfp4", mx.mxfp8: "mxfp8"}[format]
    # Qwix has a scale rule of its own, so it is checked against the unquantized input.
    return jitted(
        "Qwix",
        lambda x: qwix.quantize(x, name, channelwise_axes=[0], tiled_axes={1: 32}),
        inputs,
        np.asarray(inputs[0], np.float32),
        values=qwix.dequantize,
        limit=0.15,
    )


def _quantize(size: int, format: mx.Format, dtype: Any, axis: int) -> list[Contestant]:
    x = normal(size, size, dtype=dtype)
    inputs = rotation(x)

    def ours(name: str, axis: int) -> Contestant:
        quantize = functools.partial(mx.quantize, format=format, axis=axis)
        return jitted(
            name, quantize, inputs, portable_values(x, format, axis=axis), values=_decoded
        )

    if axis == 0:
        return [ours(OURS, 0), ours("last axis", -1)]
    contestants = [ours(OURS, -1), _sum(size)]
    if format in _JNP_FORMATS:
        expected = portable_values(x, format)
        tuned_values = functools.partial(jnp_peers.tuned_dequantize, format=format)
        peers: list[tuple[str, Any, Any]] = [
            ("tuned jnp", jnp_peers.tuned_quantize, tuned_values),
            ("plain jnp", jnp_peers.plain_quantize, jnp_peers.plain_dequantize),
        ]
        for name, quantize, values in peers:
            function = functools.partial(quantize, format=format)
            contestants.append(jitted(name, function, inputs, expected, values=values, limit=1e-3))
        contestants += _optional("Qwix", lambda: _qwix(inputs, format))
    return contestants


def _cast(size: int) -> list[Contestant]:
    inputs, dtype = rotation(normal(size, size) * 200), jnp.float8_e4m3fn
    expected = np.clip(np.asarray(inputs[0]), -448, 448).astype(dtype).astype(np.float32)
    return [
        jitted(OURS, lambda x: mx.saturating_cast(x, dtype), inputs, expected),
        _sum(size),
        jitted("plain jnp", lambda x: jnp.clip(x, -448, 448).astype(dtype), inputs, expected),
    ]


def _dequantize(size: int, format: mx.Format) -> list[Contestant]:
    x = normal(size, size)
    packed, expected = rotation(mx.quantize(x, format)), portable_values(x, format)
    narrow = rotation(jnp_peers.plain_quantize(x, format))
    return [
        jitted(OURS, mx.dequantize, packed, expected),
        jitted(
            "tuned jnp",
            lambda q: jnp_peers.tuned_dequantize((q.data, q.scales), format),
            packed,
            expected,
        ),
        jitted("plain jnp", jnp_peers.plain_dequantize, narrow, expected, limit=1e-3),
    ]


def _scaled_dot(x: Any, w: jnp_peers.Pair) -> jax.Array:
    lhs, lhs_scale = x if isinstance(x, tuple) else (x, None)
    return lax.scaled_dot(
        lhs,
        w[0],
        lhs_scale=lhs_scale,
        rhs_scale=w[1],
        dimension_numbers=(((1,), (1,)), ((), ())),
        preferred_element_type=jnp.float32,
    )


def _matmul(size: int, m: int, format: mx.Format, both: bool) -> list[Contestant]:
    w, x = normal(size, size), normal(m, size)
    q, ours = mx.quantize(w, format), mx.quantize(x, format) if both else x
    dense, x = portable_values(w, format), jnp.asarray(portable_values(x, format)) if both else x
    expected = np.asarray(x, np.float64) @ dense.T.astype(np.float64)
    packed = rotation(q)

    def entry(name: str, function: Any, lhs: Any, weights: Any, limit: float) -> Contestant:
        return jitted(name, function, weights, expected, fixed=[lhs], limit=limit)

    # XLA's speed depends on the layout of dense weights, so both are timed and the better kept.
    contestants = [entry(OURS, lambda x, q: x @ q.T, ours, packed, F32_ERROR)]
    for name, dtype in (("dense f32", jnp.float32), ("dense bf16", jnp.bfloat16)):
        lhs, rhs = x.astype(dtype), jnp.asarray(dense, dtype)
        contestants += [
            entry(name, lambda x, w: x @ w.T, lhs, rotation(rhs), ROUNDED_ERROR),
            entry(name, jnp.matmul, lhs, rotation(rhs.T), ROUNDED_ERROR),
        ]
    if format in _JNP_FORMATS:
        narrow = rotation(jnp_peers.plain_quantize(w, format))
        narrow_x = jnp_peers.plain_quantize(x, format) if both else x
        peers: list[tuple[str, Any, Any, Any]] = [
            (
                "tuned jnp",
                lambda x, q: jnp_peers.tuned_matmul(x, (q.data, q.scales), format),
                x,
                packed,
            ),
            ("plain jnp", lambda x, q: x @ jnp_peers.plain_dequantize(q).T, x, narrow),
            ("lax.scaled_dot", _scaled_dot, narrow_x, narrow),
        ]
        contestants += [entry(*peer, ROUNDED_ERROR) for peer in peers]
    if format == mx.mxfp4 and jax.default_backend() == "cpu":
        contestants += _optional("ggml", lambda: ggml.matmul(np.asarray(x), q, expected))
    return contestants


def cases(size: int) -> Iterator[Case]:
    def moved(format: mx.Format, wide_bytes: int = 0) -> dict[str, int]:
        return {"bytes": int(size * size * (format.bits_per_value / 8 + wide_bytes))}

    conversions = [(f, dtype, -1) for f in _JNP_FORMATS for dtype in ("float32", "bfloat16")]
    conversions += [(f, "float32", -1) for f in (mx.mxfp6_e2m3, mx.mxint8, mx.mxint4, mx.nvfp4)]
    conversions += [(f, "float32", 0) for f in _JNP_FORMATS]
    for format, dtype, axis in conversions:
        yield (
            f"quantize {dtype} to {format}" + (", axis 0" if axis == 0 else ""),
            functools.partial(_quantize, size, format, dtype, axis),
            moved(format, jnp.dtype(dtype).itemsize),
        )
    yield "saturating cast to e4m3", functools.partial(_cast, size), {"bytes": 5 * size * size}
    for format in _JNP_FORMATS:
        yield f"dequantize {format}", functools.partial(_dequantize, size, format), moved(format, 4)
    formats = (mx.mxfp4, mx.nvfp4, mx.mxfp6_e2m3, mx.mxfp8)
    products = [*((1, f, False) for f in formats), (16, mx.mxfp4, False)]
    products += [*((512, f, False) for f in (*formats, mx.mxint8)), (512, mx.mxfp4, True)]
    for m, format, both in products:
        yield (
            f"M={m}, {format if both else 'f32'} x {format}",
            functools.partial(_matmul, size, m, format, both),
            moved(format) if m == 1 else {"flops": 2 * m * size * size},
        )
