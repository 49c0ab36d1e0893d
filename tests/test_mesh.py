"""Every primitive on four devices: Auto axes, Explicit axes, and inside `shard_map`."""

import dataclasses
import functools
import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import assert_is_product, assert_same_bits, assert_same_leaves, packed, values_of
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mx as mx
from jax_mx.lowering_rules import dispatch

pytestmark = pytest.mark.filterwarnings("ignore:jax_mx is using its portable lowering")

X = cases.normal((64, 128)) * np.exp2(np.arange(128) // 32, dtype=np.float32)
W = cases.normal((128, 64), seed=1)
E4M3 = jnp.float8_e4m3fn


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu"))


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    mesh = make_mesh(*[AxisType[request.param]] * 2)
    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture
def explicit():
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        yield mesh


def place(mesh, x, *spec):
    specs = mx.partition_specs(x, P(*spec)) if isinstance(x, mx.MXArray) else P(*spec)
    return jax.device_put(x, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))


def run(function, *args):
    """The result, the collectives as (operation, dtype) pairs, and whether a kernel ran."""
    compiled = jax.jit(function).lower(*args).compile()
    text = compiled.as_text()
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= \(?(\w+)\[.* ({names})(?:-start)?\(", text)
    return compiled(*args), {(name, dtype) for dtype, name in found}, 'target="jax_mx_' in text


@pytest.mark.parametrize(
    ("format", "spec", "options"),
    [
        (mx.mxfp4, ("a", "b"), {"key": cases.KEY}),
        (mx.mxfp6_e2m3, (None, ("a", "b")), {}),
        (mx.nvfp4, ("b", "a"), {"axis": 0, "block_rows": 16, "key": cases.KEY}),
    ],
    ids=str,
)
def test_block_conversions_equal_the_unsharded_ones_and_gather_nothing(mesh, format, spec, options):
    def convert(x):
        q = mx.quantize(x, format, **options)
        return q, mx.dequantize(q), mx.fake_quantize(x, format, **options)

    x = place(mesh, X, *spec)
    (q, values, fake), collectives, used_kernel = run(convert, x)
    assert_same_leaves(q, oracle.quantize(X, format, **options))
    for result in (values, fake):
        assert_same_bits(result, oracle.fake_quantize(X, format, **options))
        assert result.sharding.is_equivalent_to(x.sharding, 2)
    stored = NamedSharding(mesh, mx.partition_specs(q, P(*spec)).scales)
    assert q.scales.sharding.is_equivalent_to(stored, 2)
    assert {name for name, _ in collectives} == ({"all-reduce"} if format == mx.nvfp4 else set())
    assert used_kernel == bool(mesh.explicit_axes)


def test_elementwise_primitives_equal_the_unsharded_ones_and_gather_nothing(mesh):
    scale = np.abs(cases.normal((64, 4), seed=2))

    def convert(x, scale):
        narrow = mx.scaling_truncf(x, scale, E4M3, key=cases.KEY)
        codes = narrow.view(jnp.uint8)
        return (
            mx.saturating_cast(x, E4M3, key=cases.KEY),
            mx.scaling_extf(narrow, mx.to_e8m0(scale)),
            mx.unpack(mx.pack(codes, 6), 6),
        )

    results, collectives, _ = run(convert, place(mesh, X, "a", "b"), place(mesh, scale, "a", "b"))
    narrow = oracle.scaling_truncf(X, scale, "e4m3", key=cases.KEY)
    assert_same_bits(results[0], oracle.saturating_cast(X, "e4m3", key=cases.KEY))
    assert_same_bits(results[1], oracle.scaling_extf(narrow, oracle.to_e8m0(scale)))
    assert_same_bits(results[2], narrow.view(np.uint8) & 63)
    assert not collectives


@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out", "expected"),
    [
        (("a", None), (None, "b"), None, set()),
        (("a", "b"), ("b", None), P("a", None), {("all-reduce", "f32")}),
    ],
    ids=["rows and columns", "contraction"],
)
def test_a_product_gathers_no_operand(mesh, x_spec, w_spec, out, expected):
    w = packed(W, mx.nvfp4, axis=0)
    multiply = functools.partial(mx.scaled_matmul, out_sharding=out if mesh.explicit_axes else None)
    product, collectives, _ = run(multiply, place(mesh, X, *x_spec), place(mesh, w, *w_spec))
    assert_is_product(product, X, w)
    assert collectives == expected


@pytest.mark.parametrize(("w_spec", "out"), [(("a", None), None), ((None, "a"), P("a"))])
def test_weights_split_like_the_batch_are_gathered_as_packed_bytes(explicit, w_spec, out):
    w = packed(W, mx.mxfp4, axis=0)
    operands = place(explicit, X, "a"), place(explicit, w, *w_spec)
    product, collectives, _ = run(functools.partial(mx.scaled_matmul, out_sharding=out), *operands)
    assert_is_product(product, X, w)
    assert collectives == {("all-gather", "u8")}


def test_replicating_an_mxarray_moves_packed_bytes(explicit):
    w = packed(W, mx.mxfp4, axis=0)
    gather = lambda q: mx.dequantize(jax.sharding.reshard(q, P()))  # noqa: E731
    values, collectives, _ = run(gather, place(explicit, w, "a", "b"))
    assert_same_bits(values, values_of(w))
    assert {dtype for _, dtype in collectives} == {"u8"}


def test_scales_follow_weights_that_are_split_along_the_contraction(mesh):
    data, scales = np.full((1, 32), 0x22, np.uint8), np.array([[127, 128]], np.uint8)
    w = place(mesh, mx.MXArray.from_packed(data, scales, mx.mxfp4), None, "a")
    out = P() if mesh.explicit_axes else None
    product = mx.scaled_matmul(w, place(mesh, np.ones(64, np.float32), "a"), out_sharding=out)
    assert product.tolist() == [96]


def test_a_shard_that_cuts_a_block_is_right_or_names_the_block_size(mesh):
    x = place(mesh, X[:, :64], None, ("a", "b"))
    if not mesh.explicit_axes:
        assert_same_leaves(mx.quantize(x, mx.mxfp4), oracle.quantize(X[:, :64], mx.mxfp4))
        return
    for convert in (mx.quantize, mx.fake_quantize):
        with pytest.raises(ValueError, match=r"quantize: .* 4 shards .* block of 32"):
            convert(x, mx.mxfp4)
    with pytest.raises(ValueError, match=r"scaling_extf: .* block of 32"):
        mx.scaling_extf(x, jnp.ones((64, 2)))
    with pytest.raises(ValueError, match=r"dequantize: .* block of 32"):
        mx.dequantize(place(mesh, packed(X[:, :50], mx.mxfp4), None, "a"))


def test_an_ambiguous_product_asks_for_out_sharding(explicit):
    w = packed(W, mx.mxfp4, axis=0)
    for x_spec, w_spec in (((None, "a"), ("a", None)), (("a", None), (None, "a"))):
        with pytest.raises(ValueError, match="out_sharding"):
            place(explicit, X, *x_spec) @ place(explicit, w, *w_spec)


@pytest.mark.parametrize("shape", [(64, 128), (4, 16, 128)])
def test_gradients_are_the_unsharded_ones_and_keep_their_sharding(mesh, shape):
    def loss(x, w):
        q = mx.quantize(w, mx.mxfp4, axis=0, straight_through=True)
        return (x @ q).sum()

    x, w = place(mesh, X.reshape(shape), "a"), place(mesh, W, None, "b")
    (x_grad, w_grad), collectives, _ = run(jax.grad(loss, (0, 1)), x, w)
    ones = np.ones((64, 64), np.float32)
    assert_is_product(np.reshape(np.asarray(x_grad), X.shape), ones, packed(W, mx.mxfp4, axis=0).T)
    assert_is_product(w_grad, X.T, ones)
    assert "all-gather" not in {name for name, _ in collectives}
    if mesh.explicit_axes:
        assert (jax.typeof(x_grad), jax.typeof(w_grad)) == (jax.typeof(x), jax.typeof(w))


def test_a_sharded_block_scale_can_be_learned(explicit):
    def loss(scale, x):
        return mx.scaling_extf(x, scale).sum()

    scale = place(explicit, np.ones((64, 4), np.float32), "a", "b")
    gradient = jax.jit(jax.grad(loss))(scale, place(explicit, X, "a", "b"))
    assert_is_product(np.asarray(gradient), X.reshape(64, 4, 32), np.ones(32, np.float32))


@pytest.mark.parametrize("x_spec", [(), ("b",)])
def test_x_and_its_scale_may_be_split_differently(explicit, x_spec):
    def loss(x, scale):
        return mx.scaling_extf(x, scale).sum()

    x, scale = place(explicit, X, *x_spec), place(explicit, np.full((64, 4), 3, np.float32), "a")
    x_grad, scale_grad = jax.jit(jax.grad(loss, (0, 1)))(x, scale)
    assert_same_bits(x_grad, np.full_like(X, 3))
    assert_is_product(np.asarray(scale_grad), X.reshape(64, 4, 32), np.ones(32, np.float32))


def test_activations_move_to_weights_split_over_another_axis(explicit):
    w = packed(W, mx.mxfp4, axis=0)
    multiply = functools.partial(mx.scaled_matmul, out_sharding=P())
    product, collectives, _ = run(multiply, place(explicit, X, None, "a"), place(explicit, w, "b"))
    assert_is_product(product, X, w)
    assert "u8" not in {dtype for _, dtype in collectives}


def test_sharded_keys_split_the_work_on_a_constant(explicit):
    keys = np.arange(8, dtype=np.uint32).reshape(4, 2)
    convert = jax.vmap(lambda key: mx.fake_quantize(X, mx.mxfp4, key=key))
    result, collectives, _ = run(convert, place(explicit, keys, "a"))
    assert_same_bits(result, np.stack([oracle.fake_quantize(X, mx.mxfp4, key=k) for k in keys]))
    assert not collectives


def test_a_reduced_operand_is_refused(explicit):
    x = jax.sharding.reshard(place(explicit, X), P(None, None, reduced={"a"}))
    with pytest.raises(ValueError, match="reduced and unreduced"):
        mx.fake_quantize(x, mx.mxfp4)


def test_export_takes_symbolic_shapes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 128"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: mx.scaling_extf(x, x[:, :2])))(shape)
    assert_same_bits(exported.call(X), oracle.scaling_extf(X, X[:, :2]))


def test_vmap_over_a_sharded_axis_has_a_tensor_scale_and_a_key_per_example(mesh):
    x, keys = X.reshape(4, 16, 128), np.arange(8, dtype=np.uint32).reshape(4, 2)
    convert = jax.vmap(lambda x, key: mx.fake_quantize(x, mx.nvfp4, key=key))
    result = jax.jit(convert)(place(mesh, x, "a", None, "b"), place(mesh, keys, "a"))
    expected = [oracle.fake_quantize(x[i], mx.nvfp4, key=keys[i]) for i in range(4)]
    assert_same_bits(result, np.stack(expected))


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_vmap_over_a_sharded_leaf_splits_the_leaves_that_were_never_placed(transform):
    q, factors = packed(W, mx.nvfp4, axis=0), np.exp2(np.arange(4, dtype=np.float32))
    mesh = make_mesh(AxisType.Explicit, AxisType.Explicit)
    scales = place(mesh, factors[:, None] * np.asarray(q.tensor_scale), "a")

    def use(tensor_scale):
        w = dataclasses.replace(q, tensor_scale=tensor_scale)
        return X @ w, mx.dequantize(w)

    product, values = transform(jax.vmap(use))(scales)
    assert jax.typeof(product).sharding.spec == P("a", None, None)
    assert_same_bits(values, factors[:, None, None] * values_of(q))
    assert_is_product(product, X, np.asarray(values))


def test_shard_map_uses_the_kernels_with_local_indices_and_tensor_scales(mesh):
    w = packed(W, mx.mxfp8, axis=0)

    @jax.shard_map(in_specs=(P("a"), P()), out_specs=P("a"))
    def local(x, w):
        gradient = jax.grad(lambda x: (x @ w).sum())(x)
        return mx.fake_quantize(x, mx.nvfp4, key=cases.KEY), x @ w, gradient

    (fake, product, gradient), _, used_kernel = run(local, place(mesh, X, "a"), place(mesh, w))
    halves = [oracle.fake_quantize(half, mx.nvfp4, key=cases.KEY) for half in np.split(X, 2)]
    assert_same_bits(fake, np.concatenate(halves))
    assert_is_product(product, X, w)
    assert_is_product(gradient, np.ones((64, 64), np.float32), w.T)
    assert used_kernel


@pytest.mark.parametrize("second", ["Auto", "Explicit"])
def test_mixed_axes_and_arrays_placed_without_a_current_mesh(second):
    x = place(make_mesh(AxisType.Explicit, AxisType[second]), X, "a", "b")
    q = mx.quantize(x, mx.nvfp4, key=cases.KEY)
    assert_same_leaves(q, oracle.quantize(X, mx.nvfp4, key=cases.KEY))
    assert_is_product(q @ W, q, W)


def test_an_array_that_was_never_placed_still_gets_the_kernel():
    w, mesh = packed(W, mx.mxfp4, axis=0), make_mesh(AxisType.Explicit, AxisType.Explicit)
    with jax.set_mesh(mesh):
        product, _, used_kernel = run(lambda x, w: x @ mx.dequantize(w), place(mesh, X, "a"), w)
    assert_is_product(product, X, w)
    assert used_kernel


def test_auto_axes_warn_once_and_name_the_ways_out():
    dispatch._warn_once.cache_clear()
    x = place(make_mesh(AxisType.Auto, AxisType.Auto), X[:4, :36], "a")
    with pytest.warns(RuntimeWarning, match="Explicit axes.*shard_map") as caught:
        mx.dequantize(mx.quantize(x, mx.mxint8))
    assert len(caught) == 1


def test_an_exported_program_needs_no_kernel(mesh):
    step = jax.jit(lambda x, w: x @ mx.quantize(w, mx.mxfp4, axis=0))
    x, w = place(mesh, X, "a"), place(mesh, W, None, "b")
    step(x, w)
    exported = jax.export.deserialize(jax.export.export(step)(x, w).serialize())
    assert "jax_mx_" not in exported.mlir_module()
    assert_is_product(exported.call(x, w), X, packed(W, mx.mxfp4, axis=0))
