"""Under `quantized`, a recipe applies once to each product, or there is a warning."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from model_helpers import assert_close, dequantized, normal, primitives

import jax_mx as mx

pytestmark = pytest.mark.filterwarnings("error:quantized")

X, W, EXPERTS = normal(0, 6, 64), normal(1, 64, 64), normal(2, 3, 64, 8)
SIZES = jnp.array([2, 0, 4])
FP4 = mx.recipes.forward_only("mxfp4")


def ragged(w, x):
    return lax.ragged_dot(x, w, SIZES)


@pytest.mark.parametrize(
    ("fn", "recipe"),
    [(lambda w, x: x @ w.T, mx.recipes.weight_only("mxfp4")), (lambda w, x: w @ w, FP4)],
)
def test_a_rotated_weight_is_not_rounded_again(fn, recipe):
    w = mx.quantize_tree(W, "mxfp4", hadamard=mx.Hadamard(32))
    with pytest.warns(UserWarning, match="misses the fastest kernels"):
        assert_close(jax.jit(mx.quantized(fn, recipe))(w, X), fn(dequantized(w), X))


def test_ragged_dot_reads_packed_experts_and_follows_the_recipe():
    w, run = mx.quantize_tree(EXPERTS, "mxfp4"), mx.quantized(ragged, FP4)
    expected = ragged(dequantized(w), mx.dequantize(mx.quantize(X, "mxfp4")))
    assert_close(jax.jit(run)(w, X), expected)
    assert_close(jax.jit(run)(EXPERTS, X), expected)
    assert "ragged_dot_general" not in primitives(run, w, X)
    gradient = jax.jit(jax.grad(lambda x: run(w, x).sum()))(X)
    assert_close(gradient, jax.grad(lambda x: ragged(dequantized(w), x).sum())(X))


def test_ragged_dot_rotates_its_rows():
    w = mx.quantize_tree(EXPERTS, "mxfp4", hadamard=mx.Hadamard(32))
    assert_close(jax.jit(mx.quantized(ragged))(w, X), ragged(dequantized(w), X))


def test_ragged_dot_warns_of_what_it_cannot_do():
    with (
        pytest.warns(UserWarning, match="runs on dense values"),
        pytest.warns(match="along axis -3"),
    ):
        jax.eval_shape(mx.quantized(ragged), mx.quantize(EXPERTS, "mxfp4", axis=0), X)
    with pytest.warns(UserWarning, match="only the recipe's forward product"):
        jax.eval_shape(mx.quantized(ragged, mx.recipes.mxfp8), EXPERTS, X)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, x: (x @ w)[:, :40] @ w[:40], "without the recipe"),
        (lambda w, x: (x @ w)[:, :16] @ w.reshape(16, 256), "without the recipe"),
        (lambda w, x: w.sum(), "governed no matrix product"),
        (lambda w, x: lax.conv(x[None], w[..., None][:, :6], [1], "SAME"), "a convolution"),
        (jax.grad(lambda w, x: (x @ w).sum(), 1), "takes a gradient itself"),
        (jax.grad(jax.jit(lambda w, x: (x @ w).sum()), 1), "takes a gradient itself"),
    ],
)
def test_a_skipped_recipe_warns(fn, message):
    with pytest.warns(UserWarning, match=message):
        jax.eval_shape(mx.quantized(fn, FP4), mx.quantize_tree(W, "mxfp4"), X)


def scanned(w, v, x):
    return lax.scan(lambda x, v: (x @ w @ v, None), x, jnp.stack([v, v]))[0]


@pytest.mark.parametrize("recipe", [None, FP4], ids=["plain", "recipe"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x @ w @ (2 * w),
        lambda w, x: x @ w @ (w + W[:, :2] @ W[:2]),
        lambda w, x: x @ w @ (w / jnp.linalg.norm(w, axis=0)),
        lambda w, x: x @ w @ jnp.where(W > 0, w, 0),
        lambda w, x: x @ w @ w.at[0].add(1),
        lambda w, x: x @ w @ (w.ravel() * 2).reshape(64, 64),
        lambda w, x: x @ w @ jnp.take(w[None], jnp.array(0), axis=0),
        lambda w, x: x @ w @ lax.cond(x[0, 0] > 0, lambda: w, lambda: -w),
        lambda w, x: jax.jit(lambda v, x: x @ v)(2 * w, x @ w),
        lambda w, x: jax.checkpoint(lambda w, v: x @ w @ v)(w, 2 * w),
        lambda w, x: lax.cond(x[0, 0] > 0, lambda v: x @ w @ v, lambda v: x, 2 * w),
        lambda w, x: scanned(w, 2 * w, x),
    ],
)
def test_a_weight_that_is_dequantized_on_its_way_to_a_product_warns(fn, recipe):
    w = mx.quantize_tree(W, "mxfp4")
    with pytest.warns(UserWarning, match="its product runs on dense values"):
        jax.eval_shape(mx.quantized(fn, recipe), w, X)


def test_dense_products_bring_the_recipe_back():
    w = mx.quantize_tree(W, "mxfp4")
    run = mx.quantized(lambda w, x: x @ (2 * w), FP4, dense_products=True)
    assert_close(jax.jit(run)(w, X), mx.dequantize(mx.quantize(X, "mxfp4")) @ (2 * dequantized(w)))


def test_blocks_along_the_wrong_axis_warn():
    with pytest.warns(UserWarning, match="blocked along axis -2 but contracted along -1"):
        jax.eval_shape(mx.quantized(lambda w, x: w @ x.T), mx.quantize_tree(W, "mxfp4"), X)


def test_packed_positions_and_gains_do_not_turn_activations_into_weights():
    def model(w, x):
        h = w[jnp.arange(6)] + w.T[:6]
        return (h @ W) + (x * w.T[0]) @ W + scanned(w, W, x)

    assert (
        jax.eval_shape(mx.quantized(model, FP4), mx.quantize_tree(W, "mxfp4"), X).shape == X.shape
    )


def test_embeddings_attention_and_an_outer_gradient_do_not_warn():
    def loss(w, x):
        h = w[jnp.arange(6)]
        return ((h @ h.T) @ (x @ w)).sum()

    w = mx.quantize_tree(W, "mxfp4")
    jax.eval_shape(jax.grad(mx.quantized(loss, mx.recipes.mxfp8), 1), w, X)
