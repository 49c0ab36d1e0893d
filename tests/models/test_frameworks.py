"""Unedited Flax and Equinox models run on packed weights, and LoRA trains on top of them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from model_helpers import assert_close, dequantized, normal, run_packed

import jax_mx as mx
from jax_mx import Rule, gather_hessians, quantize_tree, quantized

D = 64
TOKENS = jnp.array([3, 1, 60])
X = normal(0, 3, D)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(x))
        return x + nn.Dense(D)(nn.gelu(nn.Dense(2 * D)(x))), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(100, D)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(nn.remat(LinenBlock), **options)()(embed(tokens), None)
        return embed.attend(x)


def random_like(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([normal(i, *x.shape, scale=0.1) for i, x in enumerate(leaves)])


def test_linen_with_scanned_layers_and_a_tied_head():
    model = LinenModel()
    params = random_like(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    select = [Rule("embedding", axis=-1), Rule("(query|key|value)/kernel", axis=1), "kernel"]
    packed = quantize_tree(params, "mxfp4", select=select)
    actual = run_packed(quantized(model.apply), (packed, TOKENS), D * D)
    assert_close(actual, jax.jit(model.apply)(dequantized(packed), TOKENS))

    hessians = gather_hessians(model.apply, params, [TOKENS], select=select)
    assert {h.shape for h in hessians.values()} == {
        (D, D),
        (2, D, D),
        (2, 2, 32, 32),
        (2, 128, 128),
    }


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(D, 2 * D, rngs=rngs)
        self.norm = nnx.BatchNorm(2 * D, rngs=rngs)
        self.second = nnx.LinearGeneral(2 * D, (2, D), rngs=rngs)

    def __call__(self, x):
        return self.second(nnx.relu(self.norm(self.first(x))))


def test_nnx_with_state_that_the_call_updates():
    model = NNXModel(nnx.Rngs(0))
    packed = quantize_tree(model, "mxfp4", select="kernel", axis=0)
    assert isinstance(packed, NNXModel)

    def step(model, x):
        return model(x), nnx.state(model, nnx.BatchStat)

    expected = jax.jit(step)(dequantized(packed), X)
    assert_close(run_packed(quantized(step), (packed, X), D * D), expected)
    packed.eval()
    assert_close(quantized(packed)(X), dequantized(packed)(X))


def test_equinox_with_functions_among_its_leaves():
    model = eqx.nn.MLP(D, D, 2 * D, depth=2, key=jax.random.key(0))
    packed = quantize_tree(model, "nvfp4", axis=-1)
    arrays, static = eqx.partition(packed, eqx.is_array)

    def forward(arrays, x):
        return jax.vmap(quantized(eqx.combine(arrays, static)))(x)

    expected = jax.vmap(dequantized(packed))(X)
    assert_close(run_packed(forward, (arrays, X), D * D), expected)
    assert_close(eqx.filter_jit(quantized(lambda m, x: jax.vmap(m)(x)))(packed, X), expected)


def packed_axes(tree):
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, mx.MXArray))
    return [x.axis for x in leaves if isinstance(x, mx.MXArray)]


def test_linen_by_default_and_under_a_recipe():
    model = LinenModel()
    params = random_like(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    packed = quantize_tree(params, "mxfp4")
    assert packed_axes(packed) == [-2, -2, -3, -2, -3, -3]  # Two dense, key, out, query, value.
    run = quantized(model.apply, mx.recipes.weight_only("mxfp4"), select="kernel")
    assert_close(jax.jit(run)(params, TOKENS), model.apply(dequantized(packed), TOKENS))


class EquinoxModel(eqx.Module):
    words: eqx.nn.Embedding
    first: eqx.nn.Conv1d
    mix: eqx.nn.MultiheadAttention

    def __call__(self, tokens):
        x = self.first(jax.vmap(self.words)(tokens).T).T
        return self.mix(x, x, x)


def test_equinox_by_default_and_under_a_recipe():
    key = jax.random.key(0)
    layers = eqx.nn.Conv1d(D, D, 2, key=key), eqx.nn.MultiheadAttention(2, D, key=key)
    model = EquinoxModel(eqx.nn.Embedding(100, D, key=key), *layers)
    packed = quantize_tree(model, "mxfp4")
    assert packed_axes(packed) == [-2, -1, -1, -1, -1]
    for run in (quantized(packed), quantized(model, mx.recipes.weight_only("mxfp4"))):
        assert_close(jax.jit(run)(TOKENS), dequantized(packed)(TOKENS))


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(D, D, rngs=rngs)
        self.norm = nnx.BatchNorm(D, rngs=rngs)
        self.drops = nnx.List([nnx.Dropout(0.5, rngs=rngs)] * 2)
        self.cache = nnx.Cache(mx.ops.zeros((4, D), "mxfp8"))

    def __call__(self, x):
        x = self.norm(self.linear(x))
        self.seen = nnx.Intermediate(x)
        return self.drops[0](x), self.drops[1](x)

    def remember(self, x):
        self.cache.set_value(self.cache.get_value().at[1:].set(self.linear(x)))


@pytest.mark.parametrize(
    "call",
    [
        lambda net: quantized(net)(X),
        lambda net: quantized(net.__call__)(X),
        lambda net: quantized(lambda x, net: net(x))(X, net=net),
        lambda net: nnx.jit(quantized(lambda net: net(X)))(net),
    ],
    ids=["module", "method", "argument", "jitted"],
)
def test_nnx_state_is_updated_as_under_nnx_jit(call):
    net, dense = Stateful(nnx.Rngs(0)), Stateful(nnx.Rngs(0))
    net.linear = quantize_tree(net.linear, "mxfp4")
    dense.linear = dequantized(net.linear)
    for _ in range(2):
        assert_close(call(net), nnx.jit(lambda net: net(X))(dense))
    kinds = nnx.Any(nnx.BatchStat, nnx.RngCount, nnx.Intermediate)
    assert_close(nnx.state(net, kinds), nnx.state(dense, kinds))
    assert packed_axes(net) == [-1, -2]


def test_an_nnx_cache_stays_packed():
    net = Stateful(nnx.Rngs(0))
    quantized(net.remember)(X)
    assert_close(mx.dequantize(net.cache.get_value()[1:]), mx.fake_quantize(net.linear(X), "mxfp8"))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("box", [nn.with_partitioning, nn.with_logical_partitioning])
def test_linen_partitioning_follows_the_stored_axes(box, format):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    layer = nn.Dense(6, kernel_init=box(nn.initializers.normal(), ("a", "b")))
    packed = quantize_tree(layer.init(jax.random.key(0), X), format)
    named = nn.logical_to_mesh_sharding(
        nn.get_partition_spec(packed), mesh, [("a", "a"), ("b", "b")]
    )
    for shardings in (named, nn.get_sharding(packed, mesh)):
        placed = jax.device_put(packed, shardings)
        assert placed["params"]["kernel"].value.data.sharding.spec == jax.P("b", "a")
    with jax.set_mesh(mesh):
        actual = jax.jit(quantized(layer.apply))(placed, X)
    assert_close(actual, layer.apply(dequantized(packed), X))


@pytest.mark.parametrize(("format", "spec"), [("mxfp4", ("b", "a")), ("nvfp4", ("b",))])
def test_nnx_partitioning_follows_the_stored_axes(mesh, format, spec):
    layer = nnx.Linear(D, 6, kernel_metadata={"out_sharding": ("a", "b")}, rngs=nnx.Rngs(0))
    state = nnx.state(quantize_tree(layer, format))
    placed = jax.device_put(state, nnx.get_named_sharding(state, mesh))
    assert placed["kernel"].get_value().data.sharding.spec[: len(spec)] == spec
    assert layer.kernel.get_metadata()["out_sharding"] == ("a", "b")


def test_lora_trains_on_frozen_mxfp4_weights():
    def model(frozen, adapters, x):
        for w, (down, up) in zip(frozen, adapters, strict=True):
            x = jnp.tanh(x @ w + x @ down @ up)
        return x

    frozen = quantize_tree([normal(i, D, D, scale=0.1) for i in (1, 2)], "mxfp4")
    teacher = [(normal(i, D, 2, scale=0.1), normal(i + 2, 2, D, scale=0.2)) for i in (3, 4)]
    adapters = [(normal(i, D, 4, scale=0.1), jnp.zeros((4, D))) for i in (7, 8)]
    x, dense = normal(9, 24, D), dequantized(frozen)
    target, optimizer = model(dense, teacher, x), optax.adam(0.01)

    def loss(adapters, frozen):
        return jnp.square(model(frozen, adapters, x) - target).mean()

    gradient = jax.value_and_grad(quantized(loss))
    expected = jax.jit(jax.value_and_grad(loss))(adapters, dense)
    assert_close(run_packed(gradient, (adapters, frozen), D * D), expected)

    def step(state, _):
        adapters, moments = state
        value, grads = gradient(adapters, frozen)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(adapters, updates), moments), value

    losses = np.asarray(jax.lax.scan(step, (adapters, optimizer.init(adapters)), length=150)[1])
    assert losses[-1] < losses[0] / 20
