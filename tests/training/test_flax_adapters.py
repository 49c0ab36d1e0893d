"""Flax's layers, with `mx.dot_general` and with the adapters that supply its key."""

import functools
import runpy
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import training_reference as reference
from flax import linen, nnx
from training_reference import assert_close, normal, slow

import jax_mx as mx
from jax_mx.training import linen as mx_linen
from jax_mx.training import nnx as mx_nnx

X, G = normal((64, 32), (64, 16))


def assert_are_fresh_estimates(first, second):
    """Both are near the weights' exact gradient, with errors that are unrelated."""
    exact = X.T @ G
    errors = [np.ravel(gradient - exact) / np.linalg.norm(exact) for gradient in (first, second)]
    assert all(0.05 < np.linalg.norm(error) < 0.4 for error in errors)
    assert abs(np.corrcoef(*errors)[0, 1]) < 0.25


def test_dot_general_drops_into_both_kinds_of_layer():
    dot_general = functools.partial(mx.dot_general, recipe=mx.recipes.mxfp8)
    layer = nnx.Linear(32, 16, dot_general=dot_general, rngs=nnx.Rngs(0))
    w = np.asarray(layer.kernel[...])
    expected = reference.products(X, w, G, mx.recipes.mxfp8)[0]
    assert_close(layer(X), expected)
    general = linen.DenseGeneral((4, 4), use_bias=False, dot_general=dot_general)
    actual = general.apply({"params": {"kernel": w.reshape(32, 4, 4)}}, X)
    assert_close(actual, expected.reshape(64, 4, 4))


@pytest.mark.parametrize("kind", ["Linear", slow("Einsum")])
def test_two_jitted_nnx_steps_differ(kind):
    rngs = nnx.Rngs(0)
    if kind == "Linear":
        layer = nnx.Linear(
            32, 16, dot_general=mx_nnx.DotGeneral(mx.recipes.mxfp4, rngs=rngs), rngs=rngs
        )
    else:
        einsum = mx_nnx.Einsum(mx.recipes.mxfp4, rngs=rngs)
        layer = nnx.Einsum("mk,kn->mn", (32, 16), einsum_op=einsum, rngs=rngs)
    twin = nnx.clone(layer)
    step = nnx.jit(nnx.grad(lambda layer: jnp.vdot(layer(X), G)))
    first, second, replayed = (step(model)["kernel"][...] for model in (layer, layer, twin))
    assert_are_fresh_estimates(first, second)
    np.testing.assert_array_equal(replayed, first)


def test_nnx_evaluates_without_rngs_and_says_what_training_needs():
    layer = nnx.Linear(32, 16, dot_general=mx_nnx.DotGeneral(mx.recipes.mxfp4), rngs=nnx.Rngs(0))
    assert_close(layer(X), X.astype(float) @ np.asarray(layer.kernel[...]))
    with pytest.raises(ValueError, match=r"rngs=nnx\.Rngs"):
        nnx.grad(lambda layer: layer(X).sum())(layer)
    with pytest.raises(TypeError, match=r"DotGeneral: rngs must be an nnx\.Rngs"):
        mx_nnx.DotGeneral(mx.recipes.mxfp4, rngs=0)


class TwoLayers(linen.Module):
    @linen.compact
    def __call__(self, x):
        dense = linen.Dense(16, dot_general=mx_linen.DotGeneral(mx.recipes.mxfp4), name="dense")
        w = self.param("w", linen.initializers.normal(), (32, 16))
        return dense(x) + mx_linen.Einsum(mx.recipes.mxfp4)("mk,kn->mn", x, w)


def test_two_jitted_linen_steps_differ_and_so_do_two_layers():
    model = TwoLayers()
    params = jax.jit(model.init)(jax.random.key(0), X)
    step = jax.jit(jax.grad(lambda params, rngs: jnp.vdot(model.apply(params, X, rngs=rngs), G)))
    first, second = (step(params, {"rounding": jax.random.key(i)})["params"] for i in range(2))
    assert_are_fresh_estimates(first["dense"]["kernel"], second["dense"]["kernel"])
    assert_are_fresh_estimates(first["w"], second["w"])
    assert_are_fresh_estimates(first["dense"]["kernel"], first["w"])
    assert jax.eval_shape(model.apply, params, X).shape == G.shape
    with pytest.raises(ValueError, match="'rounding': key"):
        step(params, {})


def test_importing_the_library_does_not_import_flax():
    program = "import sys, jax_mx, jax_mx.training; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_an_nnx_model_can_be_closed_over_after_eval():
    rngs = nnx.Rngs(0)
    adapter = mx_nnx.DotGeneral(mx.recipes.nvfp4, rngs=rngs)
    layer = nnx.Linear(32, 16, dot_general=adapter, rngs=rngs)
    layer.eval()
    assert jax.eval_shape(lambda x: layer(x), X).shape == (64, 16)
    assert adapter.rngs.count[...] == 0
    layer.train()
    layer(X)
    assert adapter.rngs.count[...] == 1


def test_a_random_forward_product_still_draws_after_eval():
    recipe = mx.Recipe(mx.Product(mx.Quantizer("mxfp4", stochastic=True)))
    adapter = mx_nnx.Einsum(recipe, rngs=nnx.Rngs(0))
    adapter.eval()
    adapter("mk,mn", X, G)
    assert adapter.rngs.count[...] == 1


def test_a_missing_nnx_stream_is_named():
    with pytest.raises(ValueError, match="rounding="):
        mx_nnx.DotGeneral(mx.recipes.nvfp4, rngs=nnx.Rngs(params=0))


def test_the_linen_adapter_in_an_nnx_layer_names_the_right_one():
    layer = nnx.Linear(8, 4, dot_general=mx_linen.DotGeneral(mx.recipes.mxfp8), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"DotGeneral: .*Linen adapter.*jax_mx\.training\.nnx"):
        layer(jnp.ones((2, 8)))


def test_a_stream_is_not_a_key():
    with pytest.raises(TypeError, match=r"quantize: key must .* got Rngs\. Call it"):
        mx.quantize(jnp.ones(8), mx.mxfp4, key=nnx.Rngs(0))


@pytest.mark.parametrize("module", [mx_linen, mx_nnx])
def test_without_flax_an_adapter_names_the_extra(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "flax", None)
    with pytest.raises(ImportError, match=r"pip install 'jax-mx\[flax\]'"):
        runpy.run_path(module.__file__)
