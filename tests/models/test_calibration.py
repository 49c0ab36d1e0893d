"""`gather_hessians` against second moments computed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from model_helpers import assert_close, normal

import jax_mx as mx
from jax_mx import Rule, gather_hessians

K = 16
BATCHES = [normal(0, 5, K), normal(1, 5, K)]
X = np.concatenate(BATCHES).astype(np.float64)


def moment(x):
    x = np.asarray(x, np.float64)
    return (x.mT @ x / x.shape[-2]).astype(np.float32)


def test_products_on_either_side_and_inside_transformations():
    params = {name: normal(i, K, K) for i, name in enumerate(("a", "b", "c"))}
    params["packed"], params["gain"] = mx.quantize(normal(4, K, K), "mxfp8", axis=0), 2.0

    def fn(p, x):
        hidden = jax.nn.relu(jax.checkpoint(jnp.matmul)(x, p["a"]) @ p["packed"]) * p["gain"]
        rows = jax.vmap(jax.jit(lambda row: p["b"] @ row))(hidden)
        return lax.cond(x[0, 0] == BATCHES[0][0, 0], lambda: x @ p["c"], lambda: rows)

    hidden = 2 * np.maximum(
        X @ np.asarray(params["a"]) @ np.asarray(mx.dequantize(params["packed"])), 0
    )
    hessians = gather_hessians(fn, params, iter(BATCHES), select=[Rule("b", axis=-1), ""])
    assert_close(hessians, {"a": moment(X), "b": moment(hidden), "c": moment(BATCHES[0])})


@pytest.mark.parametrize("how", ["scanned", "indexed"])
def test_each_layer_of_a_stack_has_its_own(how):
    stack = normal(2, 3, K, 2, K // 2, scale=0.3)

    def layer(x, w):
        return jnp.tanh(jnp.einsum("mk,khd->mhd", x, w)).reshape(x.shape), None

    def fn(p, x):
        if how == "scanned":
            return lax.scan(layer, x, p["w"])[0]
        return lax.fori_loop(0, 3, lambda i, x: layer(x, p["w"][i])[0], x)

    inputs = [X]
    for w in np.asarray(stack[:2]):
        inputs.append(np.tanh(inputs[-1] @ w.reshape(K, K)))
    assert_close(
        gather_hessians(fn, {"w": stack}, BATCHES, axis=1), {"w": moment(np.stack(inputs))}
    )


@pytest.mark.parametrize("subscripts", ["mek,ekn->men", "mek,ekn->mn"], ids=["experts", "heads"])
def test_each_part_of_a_batched_weight_has_its_own(subscripts):
    def fn(p, x):
        return jnp.einsum(subscripts, x.reshape(-1, 2, K // 2), p["w"])

    hessians = gather_hessians(fn, {"w": normal(3, 2, K // 2, 4)}, BATCHES)
    assert_close(hessians, {"w": moment(X.reshape(-1, 2, K // 2).transpose(1, 0, 2))})


def test_each_expert_of_a_ragged_dot_has_its_own():
    def fn(p, x):
        return lax.ragged_dot(x, p["w"], jnp.array([1, 0, 3]))  # The last row goes to none.

    rows = X.reshape(2, 5, K)
    expected = [moment(rows[:, 0]), np.zeros((K, K), "f4"), moment(rows[:, 1:4].reshape(-1, K))]
    assert_close(gather_hessians(fn, {"w": normal(3, 3, K, 4)}, BATCHES), {"w": np.stack(expected)})
    with pytest.raises(ValueError, match="x is in a ragged_dot_general other than"):
        gather_hessians(lambda p, _: fn(p, p["x"]), {"w": normal(3, 3, K, 4), "x": X}, BATCHES)


def test_bad_arguments_name_the_fix():
    params = {"w": normal(0, K, K)}
    with pytest.raises(ValueError, match=r"no matrix product contracted w, .* along axis -1"):
        gather_hessians(lambda p, x: x @ p["w"], params, BATCHES, axis=-1)
    with pytest.raises(ValueError, match="gather_hessians: batches is empty"):
        gather_hessians(lambda p, x: x @ p["w"], params, [])
    with pytest.raises(TypeError, match=r"Pass \[batch\]"):
        gather_hessians(lambda p, x: x @ p["w"], params, BATCHES[0])


def test_a_convolution_has_the_moments_of_its_input_channels():
    def fn(p, x):
        numbers = ("NHC", "HIO", "NHC")
        return lax.conv_general_dilated(x[None], p["w"], (1,), "SAME", dimension_numbers=numbers)

    assert_close(gather_hessians(fn, {"w": normal(3, 3, K, 8)}, BATCHES), {"w": moment(X)})


def test_a_network_that_ends_in_a_mean():
    def fn(p, x):
        x = lax.conv_transpose(x, p["up"], (2, 2), "SAME")
        return lax.conv_transpose(x, p["conv"], (1, 1), "SAME").mean((1, 2)) @ p["last"]

    shapes = {"up": (2, 2, 32, 32), "conv": (3, 3, 32, 32), "last": (32, 10)}
    params, x = {name: normal(0, *shape) for name, shape in shapes.items()}, normal(1, 2, 6, 6, 32)
    assert_close(gather_hessians(fn, params, [x])["up"], moment(x.reshape(-1, 32)))


@pytest.mark.parametrize("inner", ["plain", "shard_map"])
def test_a_sharded_batch_and_sharded_weights(mesh, inner):
    def fn(p, x):
        return lax.scan(lambda _, w: (None, x @ w), None, p["w"])[1]

    specs = jax.P(None, None, "b"), jax.P("a")
    if inner == "shard_map":
        fn = jax.shard_map(fn, in_specs=specs, out_specs=jax.P(None, "a", None, "b"))
    params, batch = jax.device_put(({"w": normal(3, 2, K, 8)}, jnp.stack(BATCHES)), specs)
    assert_close(gather_hessians(fn, params, [batch]), {"w": np.stack([moment(X)] * 2)})
    actual = gather_hessians(fn, params, [batch], mask=[np.arange(5) < np.array([[5], [2]])])
    assert_close(actual, {"w": np.stack([moment(X[:7])] * 2)})


def test_tensor_parallel_weights_in_a_shard_map(mesh):
    specs = {"up": jax.P(None, "b"), "down": jax.P("b")}, jax.P("a")

    @jax.shard_map(in_specs=specs, out_specs=jax.P("a"))
    def fn(p, x):
        return lax.psum(x @ p["up"] @ p["down"], "b")

    params = {"up": normal(3, K, 32), "down": normal(4, 32, K)}
    placed, batch = jax.device_put((params, jnp.concatenate(BATCHES)), specs)
    actual = gather_hessians(fn, placed, [batch], mask=[np.arange(10) < 7])
    assert_close(actual, {"up": moment(X[:7]), "down": moment(X[:7] @ np.asarray(params["up"]))})


def attending(p, x):
    def layer(x, w):
        heads = (x @ w).reshape(*x.shape[:2], 2, K // 2)
        y = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)
        return jax.nn.relu(y.reshape(x.shape)), None

    return lax.scan(layer, x, p["w"])[0]


def time_major(p, x):
    def step(h, x):
        return jnp.tanh(x @ p["w"][0]) @ p["w"][1] + h, None

    return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[0]


def recurrent(p, x):
    def step(h, x):
        gates = h @ jnp.concatenate([p["w"][0], p["u"]], axis=1)
        return jnp.tanh(gates[:, :K] * gates[:, K:] + x @ p["w"][1]), None

    return lax.scan(step, jnp.ones((len(x), K)), x.swapaxes(0, 1))[0]


def causal_convolution(p, x):
    x = jnp.pad(x, [(0, 0), (1, 0), (0, 0)])
    numbers = ("NHC", "HIO", "NHC")
    return lax.conv_general_dilated(x, p["w"], (1,), "VALID", dimension_numbers=numbers) @ p["u"]


def sorted_experts(p, x):
    rows = x.reshape(-1, K)
    chosen = (rows[:, 0] > 0).astype(int)
    return lax.ragged_dot(rows[jnp.argsort(chosen)], p["w"], jnp.bincount(chosen, length=2))


def dispatched_experts(p, x):
    rows = x.reshape(-1, K)
    chosen = jax.nn.one_hot((rows[:, 0] > 0).astype(int), 2)
    slots = jax.nn.one_hot(jnp.cumsum(chosen, 0).astype(int) - 1, 16) * chosen[..., None]
    return jnp.einsum("eck,ekn->ecn", jnp.einsum("tec,tk->eck", slots, rows), p["w"])


@pytest.mark.parametrize(
    "body",
    [attending, time_major, recurrent, causal_convolution, sorted_experts, dispatched_experts],
)
def test_a_padded_batch_gives_the_result_of_the_unpadded_one(body):
    def fn(p, tokens):
        return body(p, p["embed"][tokens])

    params = {"embed": normal(4, 20, K), "w": normal(5, 2, K, K, scale=0.3)}
    params |= {"u": normal(6, K, K)} if body in (recurrent, causal_convolution) else {}
    tokens, lengths = np.arange(1, 17).reshape(4, 4), [4, 2, 4, 2]
    padded = np.where(np.arange(4) < np.array(lengths)[:, None], tokens, 0)
    unpadded = [tokens[::2], tokens[1::2, :2]]
    # Empty slots of experts are padding too, which the reference must also be told of.
    expected = gather_hessians(
        fn, params, unpadded, mask=jnp.ones_like if "slots" in body.__code__.co_varnames else None
    )
    assert_close(gather_hessians(fn, params, [padded], mask=lambda batch: batch != 0), expected)


@pytest.mark.parametrize(
    ("fn", "mask", "error", "message"),
    [
        (jnp.matmul, np.ones(5), TypeError, "one mask for each batch"),
        (jnp.matmul, [np.ones(5)], ValueError, "differ in number"),
        (jnp.matmul, lambda x: x[0], ValueError, r"mask of shape \(16,\)"),
        (lambda x, w: jnp.sort(x, 0) @ w, lambda x: x[:, 0], ValueError, "which inputs of w"),
    ],
)
def test_a_mask_that_cannot_be_used_is_an_error(fn, mask, error, message):
    with pytest.raises(error, match=message):
        gather_hessians(lambda p, x: fn(x, p["w"]), {"w": normal(0, K, K)}, BATCHES, mask=mask)
