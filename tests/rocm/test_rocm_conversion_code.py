"""The conversions' code objects: their instructions and the resources that they use."""

import itertools
import re

import code_objects
import jax.numpy as jnp
import modelled
import pytest
from code_objects import FNUZ, array, operand

import jax_mx as mx
from jax_mx.lowering_rules.rocm import resources
from jax_mx.primitives.quantize import quantize_rotated

E4M3, E8M0, FP4 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu, jnp.float4_e2m1fn


def compiled(arch, function, *args):
    binary, text = code_objects.compiled(arch, function, *args)
    # A mixed-precision instruction would merge the rounding to f32 with the one to f16.
    assert "_mix" not in text
    # A thread reads one block, and one of NVFP4 is only 64 bits.
    is_short = binary.program.name == "dequantize_e2m1" and args[0].format == mx.nvfp4
    assert re.search("global_load_" + ("dwordx2" if is_short else "(dwordx4|b128)"), text)
    return binary, text


@pytest.mark.parametrize(
    ("arch", "format", "narrowing", "widening"),
    [
        ("gfx950", mx.mxfp8, "v_cvt_scalef32_pk_fp8_f32", "v_cvt_scalef32_pk_f32_fp8"),
        ("gfx950", mx.mxfp8_e5m2, "v_cvt_scalef32_pk_bf8_f32", "v_cvt_scalef32_pk_f32_bf8"),
        ("gfx950", mx.mxfp6_e2m3, "v_cvt_scalef32_2xpk16_fp6_f32", "v_cvt_scalef32_pk32_f32_fp6"),
        ("gfx950", mx.mxfp6_e3m2, "v_cvt_scalef32_2xpk16_bf6_f32", "v_cvt_scalef32_pk32_f32_bf6"),
        ("gfx950", mx.mxfp4, "v_cvt_scalef32_pk_fp4_f32", "v_cvt_scalef32_pk_f32_fp4"),
        ("gfx1250", mx.mxfp8, "v_cvt_scalef32_pk8_fp8_f32", "v_cvt_scale_pk8_f32_fp8"),
        ("gfx1250", mx.mxfp6_e3m2, "v_cvt_scalef32_pk16_bf6_f32", "v_cvt_scale_pk16_f32_bf6"),
        ("gfx1250", mx.mxfp4, "v_cvt_scalef32_pk8_fp4_f32", "v_cvt_scale_pk8_f32_fp4"),
        ("gfx942", FNUZ, "v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8"),
        ("gfx942", mx.Format("e5m2fnuz"), "v_cvt_pk_bf8_f32", "v_cvt_pk_f32_bf8"),
    ],
    ids=str,
)
def test_blocks_use_the_conversion_instructions(arch, format, narrowing, widening):
    assert narrowing in compiled(arch, lambda x: mx.quantize(x, format), array())[1]
    assert widening in compiled(arch, lambda q: mx.dequantize(q, jnp.float16), operand(format))[1]


@pytest.mark.parametrize(("arch", "dtype"), [("gfx950", E4M3), ("gfx942", jnp.float8_e4m3fnuz)])
def test_a_saturating_cast_clamps_and_then_truncates(arch, dtype):
    binary, text = compiled(arch, lambda x: mx.saturating_cast(x, dtype), array())
    assert "arith.truncf" in binary.program.source
    assert re.search(r"v_(med3|min)_f32", text).start() < text.index("v_cvt_pk_fp8_f32")


@pytest.mark.parametrize(
    ("scale_dtype", "exponent_only", "is_direct"),
    [
        (E8M0, False, True),
        (jnp.float32, True, True),
        (jnp.float32, False, False),
        (E4M3, False, False),
    ],
)
def test_only_exponents_reach_the_scaled_conversions(scale_dtype, exponent_only, is_direct):
    scale, option = array(scale_dtype, (4096, 128)), {"exponent_only": exponent_only}
    _, narrow = compiled(
        "gfx950", lambda x, s: mx.scaling_truncf(x, s, FP4, **option), array(), scale
    )
    _, wide = compiled(
        "gfx950", lambda x, s: mx.scaling_extf(x, s, jnp.float16, **option), array(E4M3), scale
    )
    scales = {
        *re.findall(r"v_cvt_scalef32_pk_fp4_f32 \S+ \S+ \S+ (\S+)", narrow),
        *re.findall(r"v_cvt_scalef32_pk_f32_fp8 \S+ \S+ (\S+)", wide),
    }
    assert scales and all(x.startswith("v") if is_direct else x == "1.0" for x in scales)
    assert ("v_div_fixup_f32" in narrow) != is_direct


def test_an_exponent_only_scale_goes_from_its_load_into_the_instruction():
    def function(x, scale):
        return mx.scaling_extf(x, scale, exponent_only=True)

    _, text = compiled("gfx950", function, array(E4M3), array(shape=(4096, 128)))
    loaded = re.search(r"global_load_dword (v\d+),", text)
    used = re.search(r"v_cvt_scalef32_pk_f32_fp8 \S+ \S+ (v\d+)", text)
    assert loaded[1] == used[1]
    assert not re.search(rf"v_\w+ {used[1]},", text[loaded.end() : used.start()])


def registers(operand):
    numbers = [int(n) for n in re.findall(r"\d+", operand)] if operand.startswith("v") else [0, -1]
    return set(range(numbers[0], numbers[-1] + 1))


@pytest.mark.parametrize("format", [mx.mxfp6_e2m3, mx.mxfp6_e3m2], ids=str)
def test_fp6_conversions_do_not_overwrite_their_sources(format):
    key = array(jnp.uint32, (2,))
    for function, *args in (
        (lambda x: mx.quantize(x, format), array()),
        (lambda x: mx.fake_quantize(x, format), array(jnp.bfloat16)),
        (lambda x, key: mx.fake_quantize(x, format, key=key), array(), key),
        (lambda x: mx.saturating_cast(x, format.element.dtype, store_as=x.dtype), array()),
        (lambda x: mx.fake_quantize(x, mx.Format(format.element, 128)), array()),
        (mx.dequantize, operand(format)),
        (lambda x, w: x @ w.T, operand(None, 4), operand(format)),
    ):
        text = compiled("gfx950", function, *args)[1]
        found = re.findall(r"v_cvt_scalef32_(?:2xpk16|pk32)\w+ ([^/\n]*)", text)
        assert found
        for operands in found:
            result, *sources = map(registers, operands.strip().split(", "))
            assert not result & set().union(*sources), operands


def test_ocp_fp8_never_reaches_a_fnuz_instruction():
    for function, *args in (
        (lambda x: mx.fake_quantize(x, mx.mxfp8), array()),
        (lambda x: mx.quantize(x, mx.nvfp4), array()),
        (mx.dequantize, operand(mx.mxfp8)),
        (mx.dequantize, operand(mx.nvfp4)),
        (mx.scaling_extf, array(jnp.float8_e5m2), array(E4M3, (4096, 1))),
        (lambda a, b: a @ b.T, operand(mx.mxfp8), operand(mx.mxfp8_e5m2)),
    ):
        assert not re.search(r"\bv_\w*(fp8|bf8)", compiled("gfx942", function, *args)[1])


@pytest.mark.parametrize("arch", modelled.ARCHS)
def test_a_rotation_rounds_its_products_before_it_adds_them(arch):
    def function(x, signs):
        return quantize_rotated(x, mx.mxfp8, axis=-1, size=32, signs=signs)

    text = compiled(arch, function, array(jnp.bfloat16), array(bool, (32,)))[1]
    assert not re.search(r"v_\w*(fma|mad|mac)\w*_f32", text)


QUICK_AWKWARD = {("gfx942", 2)}


@pytest.mark.parametrize(
    ("arch", "index"),
    [
        pytest.param(*case, marks=() if case in QUICK_AWKWARD else pytest.mark.slow)
        for case in itertools.product(modelled.ARCHS, range(3))
    ],
)
def test_awkward_shapes_use_no_scratch(arch, index):
    element = "e4m3fnuz" if arch == "gfx942" else "e3m2"
    long, short = mx.Format(element, 128, "f32"), mx.Format(element, 32, "f32")
    key = array(jnp.uint32, (2,))

    def truncf(x, scale, key):
        return mx.scaling_truncf(x, scale, long.element.dtype, key=key, store_as=jnp.float16)

    calls = (
        (lambda x: mx.fake_quantize(x, long), array(shape=(77, 999))),
        (lambda x, key: mx.fake_quantize(x, short, axis=0, key=key), array(shape=(999, 77)), key),
        (truncf, array(shape=(9, 33, 35)), array(shape=(3, 1, 7)), key),
    )
    (binary,) = modelled.lower(arch, *calls[index])[1]
    assert resources.resources(binary).scratch_bytes == 0, binary.program.name
