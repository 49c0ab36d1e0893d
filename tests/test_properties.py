"""Properties that hold for any shape, axis, format and values, searched with Hypothesis.

Hypothesis draws the structure of a case, and NumPy fills its arrays from a drawn seed. Each example
is a new program to compile, so the default run takes few of them and `--slow` takes many more.
"""

import functools

import cases
import hypothesis
import jax
import ml_dtypes
import numpy as np
import oracle
import pytest
from cases import BF16, F16, F32, F64, WIDE
from harness import assert_is_product, assert_same_bits, assert_same_leaves, packed, values_of
from hypothesis import strategies as st

import jax_mx as mx
from jax_mx.backend import CPU_ISAS

NARROW = tuple(oracle.DTYPES[name] for name in cases.STORABLE_ELEMENTS)
RULES = {"e8m0": ("floor", "ceil", "rceil", "even"), "e4m3": ("nearest",), "f32": ("nearest",)}
# Around the widths of vectors, blocks and tiles.
SIZES = (33, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 48, 64, 65, 96, 129, 256, 300, 1024, 1057)

one_of = st.sampled_from
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
keys = generators.map(lambda rng: rng.integers(0, 2**32, 2, np.uint32))


@pytest.fixture
def for_all(request, tmp_path):
    """A decorator that runs a function of `draw` at once, on a fixed sequence of examples."""
    backend = request.node.callspec.params["backend"] if "backend" in request.fixturenames else None
    times = 30 if request.config.getoption("slow") else 1

    def run(check, *, portable=2, kernels=6):
        @hypothesis.seed(request.node.name)
        @hypothesis.settings(
            max_examples=times * (kernels if backend in (None, *CPU_ISAS) else portable),
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],  # Shrinking would compile for minutes.
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
        )
        @hypothesis.given(st.data())
        def examples(data):
            with np.errstate(all="ignore"):
                check(data.draw)

        hypothesis.configuration.set_hypothesis_home_dir(tmp_path)  # For its caches.
        examples()

    return run


def formats(scales=tuple(RULES)):
    named = [format for format in cases.NAMED_FORMATS if format.scale in scales]
    sizes = one_of((32, 16, 8, 24, 40, 64, 128, 136, 512))
    return st.builds(mx.Format, one_of(cases.ELEMENTS), sizes, one_of(scales)) | one_of(named)


@st.composite
def shapes(draw, min_rank=1, limit=40_000):
    shape = []
    for _ in range(draw(one_of([rank for rank in (2, 3, 1, 4, 0) if rank >= min_rank]))):
        shape.append(draw(one_of([size for size in SIZES if size <= limit])))
        limit //= shape[-1]
    return tuple(draw(st.permutations(shape)))


def floats(draw, shape, dtype, element="e2m1"):
    """Bit patterns, or a bell curve or the ties of `element` at some magnitudes, with specials."""
    rng, info = draw(generators), ml_dtypes.finfo(dtype)
    if dtype not in (*WIDE, F64):
        return np.asarray(rng.choice(cases.every_value(dtype), shape))
    kind = draw(one_of(("ties", "normal", "bits")))
    if kind == "bits":
        x = cases.random_floats(shape, dtype, rng)
    else:
        edges = oracle.widen(cases.boundaries(element, dtype))
        edges = edges[np.abs(edges) <= 2 * oracle.magnitudes(element)[-1]]
        x = rng.choice(edges, shape) if kind == "ties" else rng.standard_normal(shape)
        lowest, highest = info.minexp - info.nmant, info.maxexp
        spans = ((0, 1), (-8, 8), (lowest, info.minexp + 8), (highest - 8, highest))
        varying = [size if rng.random() < 0.5 else 1 for size in shape]
        exponents = rng.integers(*draw(one_of((*spans, (lowest, highest)))), varying)
        x = np.ldexp(x, exponents).astype(dtype)
    special = rng.random(shape) < draw(one_of((0.005, 0, 0.2)))
    return np.where(special, rng.choice(cases.specials(dtype), shape), x)


def tensor_scales(draw, rows, *, valid=True):
    """One or one per row, of any magnitude. Unless `valid`, also zero, negative or not finite."""
    scale = floats(draw, draw(one_of((rows, ()))), F32)
    if valid:
        return np.where(np.isfinite(scale) & (scale != 0), np.abs(scale), 1)
    return scale


def block_case(draw, format, dtype, *, valid=True):
    """An input of `quantize`, its static options but the rule, and the options that are arrays."""
    shape = draw(shapes())
    axis = draw(one_of(range(len(shape))))
    block_rows = draw(one_of((1, 1, 1, 1, 2, 3, 16))) if len(shape) > 1 else 1
    arrays = {"key": draw(keys) if draw(one_of((False, False, True))) else None}
    if format.has_tensor_scale and draw(one_of((True, True, False))):
        arrays["tensor_scale"] = tensor_scales(draw, shape[:axis] + shape[axis + 1 :], valid=valid)
    x = floats(draw, shape, dtype, format.element.name)
    return x, {"axis": axis, "block_rows": block_rows}, arrays


def wide_types(backend):
    """Only the portable lowering takes f64."""
    return (*WIDE, F64) if backend == "portable" else WIDE


def call(function, *arrays, **named):
    """Call under jit, with 64-bit types if an operand has one."""
    with jax.enable_x64(any(x.dtype == F64 for x in jax.tree.leaves(arrays))):
        return jax.tree.map(np.asarray, jax.jit(function)(*arrays, **named))


def narrow_target(draw):
    """An element and its `store_as`."""
    element = draw(one_of(cases.FLOAT_ELEMENTS))
    return element, draw(one_of((None, None, *WIDE) if oracle.bits(element) != 6 else WIDE))


def scaled_operands(draw, backend, element="e2m1"):
    """`x`, and a scale that broadcasts against it or is given per block."""
    shape, types = draw(shapes(0)), one_of((*wide_types(backend), *WIDE, oracle.E8M0, *NARROW))
    counts = [draw(one_of([n for n in range(1, size + 1) if size % n == 0])) for size in shape]
    scale = floats(draw, draw(one_of((tuple(counts), shape, shape[-1:], ()))), draw(types))
    return floats(draw, shape, draw(types), element), scale


def test_saturating_cast_equals_the_oracle(backend, for_all):
    @for_all
    def _(draw):
        (element, store_as), key = narrow_target(draw), draw(st.none() | keys)
        x = floats(draw, draw(shapes(0)), draw(one_of((*wide_types(backend), *NARROW))), element)
        options = {"keep_inf": draw(st.booleans()), "store_as": store_as}
        cast = functools.partial(mx.saturating_cast, dtype=oracle.DTYPES[element], **options)
        expected = oracle.saturating_cast(x, element, key=key, **options)
        assert_same_bits(call(cast, x, key=key), expected)


def test_scaling_truncf_equals_the_oracle(backend, for_all):
    @for_all
    def _(draw):
        (element, store_as), key = narrow_target(draw), draw(st.none() | keys)
        x, scale = scaled_operands(draw, backend, element)
        options = {name: draw(st.booleans()) for name in ("saturate", "exponent_only")}
        options["store_as"] = store_as
        cast = functools.partial(mx.scaling_truncf, dtype=oracle.DTYPES[element], **options)
        expected = oracle.scaling_truncf(x, scale, element, key=key, **options)
        assert_same_bits(call(cast, x, scale, key=key), expected)


def test_scaling_extf_equals_the_oracle(backend, for_all):
    @for_all
    def _(draw):
        x, scale = scaled_operands(draw, backend)
        options = {"dtype": draw(one_of(WIDE)), "exponent_only": draw(st.booleans())}
        actual = call(functools.partial(mx.scaling_extf, **options), x, scale)
        assert_same_bits(actual, oracle.scaling_extf(x, scale, **options))


def test_block_conversions_equal_the_oracle(backend, for_all):
    @for_all
    def _(draw):
        format, dtype = draw(formats()), draw(one_of(WIDE))
        x, options, arrays = block_case(draw, format, draw(one_of(wide_types(backend))))
        options["scale_rule"] = draw(one_of(RULES[format.scale]))

        def convert(x, **arrays):
            q = mx.quantize(x, format, **options, **arrays)
            return q, mx.dequantize(q, dtype), mx.fake_quantize(x, format, **options, **arrays)

        q, values, fake = call(convert, x, **arrays)
        expected = oracle.quantize(x, format, **options, **arrays)
        assert_same_leaves(q, expected)
        layout = {"axis": options["axis"], "length": x.shape[options["axis"]]}
        assert_same_bits(values, oracle.dequantize(expected, format, dtype=dtype, **layout))
        assert_same_bits(fake, oracle.dequantize(expected, format, dtype=x.dtype, **layout))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["mse", None])
def test_backends_agree_where_the_oracle_is_silent(on_every_backend, for_all, rule):
    """The oracle settles near-ties of "mse" in f64, and takes only valid tensor scales."""

    @functools.partial(for_all, kernels=1)
    def _(draw):
        format = draw(formats(("e8m0", "e4m3") if rule else ("e4m3",)))
        x, options, arrays = block_case(draw, format, draw(one_of(WIDE)), valid=False)

        def convert(x, **arrays):
            q = mx.quantize(x, format, scale_rule=rule, **options, **arrays)
            return q, mx.dequantize(q)

        results = on_every_backend(call, convert, x, **arrays)
        for name, result in results.items():
            compare = functools.partial(assert_same_bits, context=name)
            jax.tree.map(compare, result, results["portable"])


def test_a_traced_nan_tensor_scale_spoils_only_its_own_row(backend):
    x, scale = cases.normal((16, 2)), np.float32([np.nan, 0.01])
    values = values_of(
        call(functools.partial(mx.quantize, format=mx.nvfp4, axis=0), x, tensor_scale=scale)
    )
    assert np.isnan(values[:, 0]).all()
    assert_same_bits(values[:, 1], oracle.fake_quantize(x[:, 1], mx.nvfp4, tensor_scale=0.01))


def test_quantizing_decoded_values_under_the_floor_rule_changes_nothing(backend, for_all):
    @for_all
    def _(draw):
        format = draw(formats(("e8m0",)))
        x, options, arrays = block_case(draw, format, draw(one_of(WIDE)))
        first = packed(x, format, **options, **arrays)
        again = call(
            lambda q, **key: mx.quantize(mx.dequantize(q), format, **options, **key),
            first,
            **arrays,
        )
        assert_same_leaves(again, first)


def factor(draw, shape, format, exponent):
    """An operand of a product, of about `2^exponent`, and its values."""
    rng, dtype = draw(generators), draw(one_of((F32, BF16) if exponent else (F32, BF16, F16)))
    x = np.ldexp(rng.standard_normal(shape), exponent + rng.integers(-3, 3, (*shape[:-1], 1)))
    x = np.where(np.abs(x) < 2.0**-125, 0, x).astype(dtype)  # Subnormals may count as zero.
    if draw(one_of((False, False, True))):
        x.flat[rng.integers(x.size)] = draw(one_of((np.nan, np.inf, -np.inf)))
    if format is None:
        return x, x.astype(F32)
    options = {"axis": draw(one_of((-1, -1, -2, -2, 0)))}
    if format.has_tensor_scale and draw(st.booleans()):
        # Far from the computed one, so that the block scales reach both ends of their range.
        rows = np.delete(shape, options["axis"])
        exponents = np.clip(exponent + rng.integers(-16, 10, rows), -117, 120)
        options["tensor_scale"] = np.ldexp(rng.uniform(1, 2, rows), exponents).astype(F32)
    q = packed(x, format, **options)
    values = values_of(q)
    hypothesis.assume(not np.any((values != 0) & (np.abs(values) < 2.0**-126)))
    return q, values


def test_products_are_within_the_error_of_summing_in_f32(backend, for_all):
    @for_all
    def _(draw):
        few, many, depth = draw(st.integers(1, 9) | one_of(SIZES[:18])), *draw(shapes(2))[:2]
        m, n = draw(st.permutations((few, many)))
        batches = draw(one_of((((), ()), ((), ()), ((2,), ()), ((), (3,)), ((2, 1), (1, 3)))))
        sides = draw(st.permutations((draw(formats()), draw(st.none() | formats()))))
        exponent = draw(one_of((0, 0, 40, -40, 100, -100, 116, -116)))
        a, left = factor(draw, (*batches[0], m, depth), sides[0], exponent)
        b, right = factor(draw, (*batches[1], depth, n), sides[1], -exponent)
        actual = call(functools.partial(mx.scaled_matmul, preferred_element_type=F32), a, b)

        good_rows = np.isfinite(left).all(-1, keepdims=True)
        good_columns = np.isfinite(right).all(-2, keepdims=True)
        good = good_rows & good_columns
        np.testing.assert_array_equal(np.isfinite(actual), good)
        left, right = np.where(good_rows, left, 0), np.where(good_columns, right, 0)
        assert_is_product(np.where(good, actual, 0), left, right)


@pytest.mark.parametrize("key_axis", [None, 0], ids=["shared key", "batched keys"])
def test_vmap_equals_a_loop(backend, for_all, key_axis):
    @functools.partial(for_all, portable=1, kernels=3)
    def _(draw):
        format, shape, count = draw(formats()), draw(shapes(limit=4000)), draw(one_of((3, 1, 2, 9)))
        element, store_as = narrow_target(draw)
        options = {"axis": draw(one_of(range(len(shape))))}
        target = {"dtype": oracle.DTYPES[element], "store_as": store_as}
        functions = {
            "quantize": lambda x, key: mx.quantize(x, format, key=key, **options),
            "fake_quantize": lambda x, key: mx.fake_quantize(x, format, key=key, **options),
            "saturating_cast": lambda x, key: mx.saturating_cast(x, key=key, **target),
            "scaling_truncf": lambda x, key: mx.scaling_truncf(x, x[:1], key=key, **target),
        }
        function = functions[draw(one_of(list(functions)))]
        xs, seeds = floats(draw, (count, *shape), F32), [draw(keys) for _ in range(count)]
        x_axis = draw(one_of([*range(len(shape) + 1), *([] if key_axis is None else [None])]))
        x = xs[0] if x_axis is None else np.moveaxis(xs, 0, x_axis)
        key = seeds[0] if key_axis is None else np.stack(seeds)
        mapped = call(jax.vmap(function, (x_axis, key_axis)), x, key)
        for i in range(count):
            one = call(function, x if x_axis is None else xs[i], key if key.ndim == 1 else key[i])
            jax.tree.map(lambda a, b, i=i: assert_same_bits(a[i, ...], b), mapped, one)


def any_leaf(draw):
    """A dense array or an MXArray, of arbitrary bits."""
    shape = tuple(draw(st.lists(one_of((3, 0, 1, 32, 45)), max_size=3)))
    if not shape or draw(one_of((False, False, True))):
        dtype = draw(one_of((*WIDE, *NARROW[:2], np.dtype(np.int32), np.dtype(np.uint8))))
        return cases.random_floats(shape, dtype, draw(generators))
    zeros = np.zeros(shape, draw(one_of(WIDE)))
    q, rng = packed(zeros, draw(formats()), axis=draw(one_of(range(len(shape))))), draw(generators)
    return jax.tree.map(lambda leaf: cases.random_floats(leaf.shape, leaf.dtype, rng), q)


def test_saving_and_loading_loses_nothing(for_all, tmp_path):
    @for_all
    def _(draw):
        # A dot joins the parts of a name, so one inside a part could make two names collide.
        names = st.text(st.characters(codec="utf-8", exclude_characters="."), min_size=1)
        paths = draw(st.lists(st.tuples(names, names), min_size=1, max_size=4, unique=True))
        leaves, tree = {path: any_leaf(draw) for path in paths}, {}
        for (outer, inner), leaf in leaves.items():
            tree.setdefault(outer, {})[inner] = leaf
        mx.save(tmp_path / "model.safetensors", tree)
        expected = {".".join(path): leaf for path, leaf in leaves.items()}
        # Trees match only if each format, dtype, axis and length does.
        jax.tree.map(assert_same_bits, mx.load(tmp_path / "model.safetensors"), expected)
