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
