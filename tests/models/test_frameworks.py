"""Unedited Flax and Equinox models run on packed weights, and LoRA trains on top of them."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from model_helpers import assert_close, dequantized, normal, run_packed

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
