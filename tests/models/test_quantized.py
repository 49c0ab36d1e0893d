"""`quantized` gives what the unedited function gives on dequantized weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from model_helpers import assert_close, dequantized, normal, primitives, run_packed

import jax_mx as mx
from jax_mx import Hadamard, Product, Quantizer, Recipe, quantize_tree, quantized, recipes

K = 64
X = normal(0, 3, K)
W = normal(1, K, K, scale=0.2)
STACK = normal(2, 4, K, K, scale=0.2)
NOISY = Recipe(Product(Quantizer("mxfp4", stochastic=True)))


def layer(x, w):
    return jnp.tanh(x @ w)


@jax.custom_jvp
def doubled_jvp(x, w):
    return layer(x, w)


@doubled_jvp.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return doubled_jvp(x, w), 2 * jnp.cos(x @ w) * (dx @ w + x @ dw)


@jax.custom_vjp
def tripled_vjp(x, w):
    return layer(x, w)


tripled_vjp.defvjp(
    lambda x, w: (tripled_vjp(x, w), (x, w)), lambda r, g: (3 * g @ r[1].T, 3 * r[0].T @ g)
)


def carried(w, x):
    return lax.fori_loop(0, 2, lambda _, c: (c[0], layer(c[1], c[0])), (w, x))[1]


def looped(w, x):
    def body(state):
        i, w, x = state
        return i + 1, w, layer(x, w)

    return lax.while_loop(lambda state: state[0] < 2, body, (0, w, x))[2]


def which(x):
    return (x[0, 0] > 0).astype(jnp.int32) + 1


ON_MATRIX = {
    "matmul": lambda w, x: x @ w,
    "vector": lambda w, x: x[0] @ w,
    "on the left": lambda w, x: w.T @ x.T,
    "einsum": lambda w, x: jnp.einsum("kn,abk->nba", w, jnp.stack([x, -x])),
    "split outputs": lambda w, x: jnp.einsum("mk,khd->hmd", x, w.reshape(K, 4, 16)),
    "some columns": lambda w, x: x @ w[:, 3:60:2],
    "split": lambda w, x: x @ jnp.split(w, [24], axis=1)[1],
    "whole blocks": lambda w, x: x[:, 16:48] @ w[16:48],
    "reversed": lambda w, x: x @ w[::-1, ::-1],
    "joined": lambda w, x: x @ jnp.concatenate([w[:, :3], w[:, 5:]], axis=1),
    "stacked": lambda w, x: x @ jnp.stack([w[:, :3], w[:, 5:8]]),
    "tiled": lambda w, x: x @ jnp.tile(w[:, :3], (1, 2)),
    "split inputs": lambda w, x: jnp.einsum("mk,hkn->hmn", x[:, :32], w.reshape(2, 32, K)),
    "vmap": lambda w, x: jax.vmap(layer, (0, None))(x, w),
    "jit": lambda w, x: jax.jit(layer)(x, jax.jit(lambda w: w.T.T)(w)),
    "remat": lambda w, x: jax.checkpoint(layer)(x, w),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: layer(x, w), lambda: 2 * x @ w),
    "platform": lambda w, x: lax.platform_dependent(tpu=lambda: x, default=lambda: x @ w),
    "scan constant": lambda w, x: lax.scan(lambda c, _: (layer(c, w), None), x, length=2)[0],
    "scan carry": carried,
    "custom_jvp": lambda w, x: doubled_jvp(x, lax.stop_gradient(w)),
    "custom_vjp": lambda w, x: tripled_vjp(x, w),
    "embedding": lambda w, x: w.T[jnp.array([5, 0, -1])] * x,
}
ON_STACK = {
    "scan": lambda w, x: lax.scan(lambda c, w: (layer(c, w), c), x, w, reverse=True)[1],
    "scan of remat": lambda w, x: lax.scan(jax.checkpoint(lambda c, w: (layer(c, w), 0)), x, w)[0],
    "static index": lambda w, x: x @ w[2],
    "unstacked": lambda w, x: sum(i * x @ layer for i, layer in enumerate(w)),
    "dynamic index": lambda w, x: x @ w[which(x)],
    "experts": lambda w, x: jnp.einsum("mk,mkn->mn", x, w[jnp.array([3, 0, 3])]),
    "batched": lambda w, x: w.mT @ x.T,
}
CASES = [pytest.param(W, f, id=name) for name, f in ON_MATRIX.items()]
CASES += [pytest.param(STACK, f, id=name) for name, f in ON_STACK.items()]


def with_gradient(fn):
    def both(w, x):
        y, pullback = jax.vjp(lambda x: fn(w, x), x)
        return y, pullback(jnp.cos(y))

    return both


@pytest.mark.parametrize(("w", "fn"), CASES)
def test_values_and_gradients_need_no_dense_weight(w, fn):
    q = mx.quantize(w, "nvfp4", axis=-2)
    actual = run_packed(with_gradient(quantized(fn)), (q, X), K * K // 3)
    assert_close(actual, jax.jit(with_gradient(fn))(mx.dequantize(q), X))


def test_a_while_loop_keeps_a_carried_weight_packed():
    q = mx.quantize(W, "mxfp4", axis=0)
    assert_close(run_packed(quantized(looped), (q, X), K * K), looped(mx.dequantize(q), X))


def test_the_check_for_dense_weights_can_fail():
    q = mx.quantize(W, "mxfp4", axis=0)
    assert "mx_dequantize" in primitives(quantized(lambda w: w + 1), q)
    if jax.default_backend() == "cpu":
        with pytest.raises(AssertionError):
            run_packed(quantized(lambda w, x: x @ (w + 1)), (q, X), K * K)


def other_uses(w, x):
    return (
        w * 2,
        x[:, :40] @ w[:, :40].T,
        x[:, :20] @ w[10:30],
        x[:, :32] @ w.reshape(32, -1),
        lax.scan(lambda c, row: (c + row, None), x[0], w)[0],
        jnp.take(w, jnp.array([1, 99]), axis=1, fill_value=7.0),
        jnp.take(w, jnp.array([1, 9]), axis=0),
        jnp.einsum("a,kn->akn", x[0, :2], w),
        x @ w.T,
        w.T @ w,
        w.T,
    )


@pytest.mark.parametrize("hadamard", [None, Hadamard(32, seed=3)], ids=["plain", "rotated"])
def test_any_other_use_dequantizes(hadamard):
    q = quantize_tree(W, "mxfp8", hadamard=hadamard)
    assert_close(jax.jit(quantized(other_uses))(q, X), jax.jit(other_uses)(dequantized(q), X))


def test_rows_with_their_own_tensor_scales_are_decoded_to_be_joined():
    q = jax.vmap(lambda w: mx.quantize(w, "nvfp4"))(STACK[:, 0])

    def fn(w):
        return w.ravel(), jnp.concatenate([w[0], w[1]]), mx.quantize(w, "mxfp4")

    actual, expected = jax.jit(quantized(fn))(q), fn(mx.dequantize(q))
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_it_runs_eagerly_with_keywords_and_static_values():
    def fn(x, *, params, negate, name):
        return {"y": -(x @ params[name]) if negate else x, "params": params, "name": name}

    params = {"w": mx.quantize(W[:40], "mxfp4", axis=0)}
    result = quantized(fn)(np.asarray(X[:, :40]), params=params, negate=True, name="w")
    assert_close(result["y"], -(X[:, :40] @ mx.dequantize(params["w"])))
    assert result["params"]["w"] is params["w"]
    assert result["name"] == "w"


def test_a_cast_to_bfloat16_stays_packed():
    def fn(w, x):
        return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)

    q = mx.quantize(W, "mxfp4", axis=0)
    assert_close(run_packed(quantized(fn), (q, X), K * K), fn(mx.dequantize(q), X), 2**-7)


@pytest.mark.parametrize("hadamard", [None, Hadamard(32)], ids=["plain", "rotated"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: w.astype(jnp.bfloat16).astype(jnp.float32) + 0,
        lambda w, x: x @ w.astype(jnp.float16).astype(jnp.float32),
        lambda w, x: x @ w.T.astype(jnp.bfloat16).T,
        lambda w, x: w.astype(jnp.bfloat16)[:, jnp.array([1, 5])].astype(jnp.float32),
    ],
)
def test_a_cast_rounds_a_packed_weight_as_it_does_a_dense_one(fn, hadamard):
    q = quantize_tree(W, "nvfp4", hadamard=hadamard)
    assert_close(quantized(fn)(q, X), fn(mx.dequantize(q), X), 1e-6)


def test_widening_keeps_the_rounding_of_a_narrow_weight_and_leaves_it_packed():
    q = mx.quantize(W.astype(jnp.bfloat16), "nvfp4", axis=0)
    assert_close(quantized(lambda w: w.astype(float) + 0)(q), mx.dequantize(q).astype(float), 0)
    assert "mx_dequantize" not in primitives(quantized(lambda w: X @ w.astype(float)), q)


@pytest.mark.parametrize("format", ["nvfp4", mx.Format("int8", 32, "f32")], ids=str)
@pytest.mark.parametrize("fn", [layer, doubled_jvp, tripled_vjp, lambda x, w: x @ (w * w)])
def test_the_scales_of_a_packed_weight_are_frozen(fn, format):
    q = mx.quantize(W, format, axis=0)
    gradient = jax.grad(lambda q: quantized(fn)(X, q).sum(), allow_int=True)(q)
    scale = gradient.scales if gradient.tensor_scale is None else gradient.tensor_scale
    assert scale.dtype == np.float32 and not scale.any()


def test_vmap_over_packed_weights():
    q = mx.quantize(STACK, "mxfp4", axis=-2)
    actual = jax.jit(jax.vmap(quantized(layer), (None, 0)))(X, q)
    assert_close(actual, jnp.tanh(X @ mx.dequantize(q)))


@pytest.mark.parametrize("fn", [layer, doubled_jvp, tripled_vjp])
def test_a_straight_through_weight_gets_its_gradient(fn):
    def loss(w):
        return quantized(fn)(X, mx.quantize(w, "mxfp4", axis=0, straight_through=True)).sum()

    expected = jax.grad(lambda w: fn(X, mx.fake_quantize(w, "mxfp4", axis=0)).sum())
    assert_close(jax.jit(jax.grad(loss))(W), jax.jit(expected)(W))


def test_a_custom_jvp_has_mixed_second_derivatives():
    def second(fn, quantize):
        inner = jax.grad(
            lambda x, w: fn(x, quantize(w, "mxfp4", axis=0, straight_through=True)).sum()
        )
        return jax.jit(jax.grad(lambda w: jnp.square(inner(X, w)).sum()))(W)

    assert_close(second(quantized(doubled_jvp), mx.quantize), second(doubled_jvp, mx.fake_quantize))


@pytest.mark.parametrize(
    "fn", [layer, lambda x, w: jnp.tanh(w.T @ x.T).T, doubled_jvp, tripled_vjp], ids=range(4)
)
def test_the_recipe_quantizes_the_activation_on_either_side(fn):
    q = mx.quantize(W, "mxfp8", axis=0)
    recipe = Recipe(Product(Quantizer("mxfp4"), Quantizer("mxint2")))
    value, pullback = jax.vjp(jax.jit(lambda x: quantized(fn, recipe)(x, q)), X)
    assert_close(value, layer(mx.fake_quantize(X, "mxfp4"), mx.dequantize(q)))
    assert np.all(np.asarray(pullback(jnp.ones_like(value))[0]) != 0)


def test_a_training_recipe_reaches_the_gradients():
    def by_hand(x, w):
        return jnp.tanh(mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=recipes.mxfp8))

    def gradients(fn):
        return jax.jit(jax.grad(lambda *args: fn(*args).sum(), (0, 1)))(X, W)

    assert_close(
        gradients(quantized(jax.checkpoint(layer), recipes.mxfp8, weights=1)), gradients(by_hand)
    )


def test_each_product_and_iteration_has_a_key_of_its_own():
    def fn(w, x):
        def body(state):
            i, out = state
            return i + 1, out.at[i].set(x @ w)

        product = jax.jit(jnp.matmul)
        scanned = lax.scan(lambda c, _: (c, x @ w), 0, length=2)[1]
        repeated = lax.while_loop(lambda s: s[0] < 2, body, (0, jnp.zeros((2, *x.shape))))[1]
        return jnp.stack([x @ w, x @ w, product(x, w), product(x, w), *scanned, *repeated])

    q = mx.quantize(W, "mxfp8", axis=0)
    run = jax.jit(lambda key: quantized(fn, NOISY, key=key)(q, X))
    first, again, other = (np.asarray(run(jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len({y.tobytes() for y in (*first, *other)}) == 16


def test_the_noise_of_a_product_does_not_depend_on_other_equations():
    def plain(p, x):
        return x @ p["w"] + jnp.sin(x) @ p["w"]

    def busy(p, x):
        x = jax.jit(jnp.copy)(x) + 0 * (x @ x.T @ x + x @ p["v"])
        return jax.checkpoint(jnp.matmul)(x, p["w"]) + jax.jit(lambda: jnp.sin(x) @ p["w"])()

    params, key = {"v": STACK[0], "w": W}, jax.random.key(0)
    assert_close(*(quantized(fn, NOISY, key=key)(params, X) for fn in (plain, busy)))


def test_activations_follow_a_rotated_weight():
    w, x, key = W[:40], X[:, :40], jax.random.key(5)
    q = quantize_tree(w, "mxfp4", hadamard=Hadamard(32, seed=5))
    x4 = mx.fake_quantize(mx.hadamard(x, key=key), "mxfp4")
    w4 = mx.fake_quantize(mx.hadamard(w, axis=0, key=key), "mxfp4", axis=0)
    for hadamard in (None, q.hadamard):
        recipe = Recipe(Product(Quantizer("mxfp4"), hadamard=hadamard))
        assert_close(run_packed(quantized(layer, recipe), (x, q), w.size), jnp.tanh(x4 @ w4))


def test_it_runs_inside_shard_map_and_on_an_explicit_mesh():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))
    q, spec = mx.quantize(W, "mxfp4", axis=0), jax.P(None, "model")
    expected = layer(X, mx.dequantize(q))
    specs = mx.partition_specs(q, spec)
    with jax.set_mesh(mesh):
        q, x = jax.device_put((q, X), (specs, jax.P()))
        inside = jax.shard_map(quantized(layer), in_specs=(jax.P(), specs), out_specs=spec)
        for fn in (inside, quantized(layer), quantized(lambda x, w: jnp.tanh(w.T @ x.T).T)):
            y = jax.jit(fn)(x, q)
            assert y.sharding.spec == spec
            assert_close(y, expected)
        gathered = quantized(lambda x, w: layer(x, jax.sharding.reshard(w, jax.P())))
        assert "mx_dequantize" not in primitives(gathered, x, q)
        assert_close(jax.jit(gathered)(x, q), expected)
        outside = jax.shard_map(layer, in_specs=(jax.P(), spec), out_specs=spec)
        assert "mx_dequantize" not in primitives(quantized(outside), x, q)
        assert_close(jax.jit(quantized(outside))(x, q), expected)


def test_a_sharding_constraint_leaves_a_weight_packed():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("model",))

    def fn(w, x):
        return x @ lax.with_sharding_constraint(w, jax.NamedSharding(mesh, jax.P(None, "model")))

    q = mx.quantize(W, "nvfp4", axis=0)
    assert "mx_dequantize" not in primitives(quantized(fn), q, X)
    assert_close(jax.jit(quantized(fn))(q, X), X @ mx.dequantize(q))


def test_bad_arguments_name_the_fix():
    q = mx.quantize(W, "mxfp4", axis=0)
    with pytest.raises(TypeError, match=r"quantized: fn must be callable.*quantize_tree"):
        quantized({"w": W})
    with pytest.raises(TypeError, match=r"quantized: recipe must be.*forward_only"):
        quantized(layer, mx.mxfp4)
    with pytest.raises(TypeError, match="quantized: key"):
        quantized(layer, NOISY, key=0)
    with pytest.raises(ValueError, match=r"quantized: .* random, but key is None"):
        quantized(layer, NOISY)
    with pytest.raises(ValueError, match=r"Give the rotation to mx\.quantize_tree"):
        quantized(layer, Recipe(Product(hadamard=Hadamard(32))))(X, q)
