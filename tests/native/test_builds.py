"""The kernels in builds that JAX cannot load: for Arm, with modelled AVX-512, and sanitized."""

import itertools

import cases
import native_driver
import numpy as np
import oracle
import pytest
from harness import assert_is_product, assert_same_bits, assert_same_leaves

import jax_mx as mx
from jax_mx.lowering_rules.cpu import available_isas

pytestmark = pytest.mark.builds


def target(build, isa, *marks):
    """Tests that share a build go to one process."""
    return pytest.param((build, isa), marks=[pytest.mark.xdist_group(f"{build}-{isa}"), *marks])


TARGETS = [
    target("arm", "baseline"),
    *(target("address", isa) for isa in available_isas()),
    *(target("thread", isa, pytest.mark.slow) for isa in available_isas()[-1:]),
]
if available_isas()[-1:] == ("avx2",):  # The model of AVX-512 needs AVX2.
    TARGETS += [
        target("plain", "avx512_model"),
        target("address", "avx512_model", pytest.mark.slow),
    ]


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def driver(request):
    with native_driver.running(*request.param) as driver:
        yield driver


@pytest.mark.parametrize("element", cases.FLOAT_ELEMENTS)
def test_casts_round_every_16_bit_value_and_every_boundary(driver, element):
    dtype = oracle.DTYPES[element]
    for x in (*map(cases.every_value, (cases.BF16, cases.F16)), cases.boundaries(element)):
        for key, store_as in ((None, None), (cases.KEY, np.float16)):
            expected = oracle.saturating_cast(x, element, key=key, store_as=store_as)
            assert_same_bits(driver.cast(x, store_as or dtype, element=element, key=key), expected)


@pytest.mark.parametrize("run", [1, 7, 32])
def test_scaling_is_ieee_arithmetic(driver, run):
    x, scale = cases.random_floats(run * 1001), cases.random_floats(1001, seed=1)
    for element, saturate in (("e4m3", False), ("e5m2fnuz", True)):
        options = {"scale": scale, "divide": True, "saturate": saturate}
        narrow = driver.cast(x, oracle.DTYPES[element], element=element, **options)
        assert_same_bits(narrow, oracle.scaling_truncf(x, scale, element, saturate=saturate))
        for dtype in cases.WIDE:
            expected = oracle.scaling_extf(narrow, scale, dtype)
            assert_same_bits(driver.cast(narrow, dtype, scale=scale), expected)


@pytest.mark.parametrize("format", cases.FORMATS, ids=str)
def test_block_conversions_match_the_oracle(driver, format):
    rules = {"e8m0": cases.E8M0_RULES[:-1], "e4m3": (None,), "f32": (None,)}[format.scale]
    runs = [(cases.hard_blocks(format), {"axis": -1, "scale_rule": rule}) for rule in rules]
    runs += [
        (cases.hard_blocks(format, cases.BF16).T, {"axis": 0}),
        (cases.hard_blocks(format).T, {"axis": 0}),
        (cases.hard_blocks(format).T, {"axis": 0, "key": cases.KEY}),
        (cases.normal((3, 4500), cases.F16), {"axis": -1, "key": cases.KEY}),
        (cases.normal((2, 301, 277)), {"axis": 1, "key": cases.KEY}),
        (cases.normal((2, 301, 1043)), {"axis": 1}),
        (cases.normal((2, 37, 75)), {"axis": -1, "block_rows": 16}),
        (cases.normal((1, 1)), {"axis": -1}),
    ]
    if format in (mx.mxfp4, mx.nvfp4):
        runs.append((cases.normal((9, 70)), {"axis": 0, "scale_rule": "mse", "block_rows": 3}))
    for x, options in runs:
        expected = oracle.quantize(x, format, **options)
        values = oracle.fake_quantize(x, format, **options)
        fake, leaves = driver.quantize(x, format, expected, **options)
        assert_same_leaves(leaves, expected, str(options))
        assert_same_bits(fake, values, str(options))
        decoded = driver.dequantize(expected, format, x.shape, options["axis"], x.dtype)
        assert_same_bits(decoded, values, str(options))


@pytest.mark.parametrize("size", [1, 33, 300_001])
def test_the_largest_magnitude_ignores_what_is_not_finite(driver, size):
    x = cases.random_floats(size)
    assert_same_bits(driver.largest(x), np.abs(x[np.isfinite(x)]).max())


@pytest.mark.parametrize("format", [*cases.FORMATS, mx.Format("e2m3", 16)], ids=str)
def test_every_matmul_kernel_matches_float64(driver, format):
    shapes = [
        (1, 67, 1100),
        (2, 5, 8),
        (3, 50, 129),
        (5, 9, 96),
        (6, 9, 70),
        (7, 49, 257),
        (9, 201, 31),
        (37, 53, 1061),
    ]
    # Long enough for several slabs, tasks and threads on either side.
    shapes += (
        [(530, 50, 40), (3, 900, 1024), (700, 7, 1056), (70, 811, 300), (408, 80, 832)]
        if format in (mx.mxfp4, mx.mxfp8)
        else []
    )
    sides = [
        (None, False, False),
        (None, False, True),
        (format, False, False),
        (format, True, True),
    ]
    for (m, n, k), (x_format, x_across, w_across) in itertools.product(shapes, sides):
        x = cases.normal((m, k))
        w = cases.normal((n, k), seed=1) * np.exp2(np.arange(k) // 16 % 5, dtype=np.float32)
        a, b = (x, x_format, x_across), (w, format, w_across)
        for first, second in ((a, b), (b, a)):
            product, left, right = driver.matmul(first, second)
            assert_is_product(product, left, right.T, f"{m, n, k, x_format, x_across, w_across}")


@pytest.mark.parametrize("format", [mx.mxfp4, mx.nvfp4, mx.mxfp6_e3m2], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 19])
def test_batches_with_nan_blocks_and_narrow_activations(driver, format, rows):
    x, w = cases.normal((7, rows, 203), cases.BF16), cases.normal((7, 101, 203), seed=1).copy()
    w[2, 0, 0] = w[6, 100, 202] = np.inf
    for x_format, across in ((None, False), (None, True), (format, False)):
        product, left, right = driver.matmul((x, x_format, False), (w, format, across))
        spoiled = np.isnan(right).any(-1)[:, None]
        assert spoiled.any() and (np.isnan(product) == spoiled).all()
        assert_is_product(np.where(spoiled, 0, product), left, np.where(spoiled, 0, right.mT))
