"""`quantized`: run an unedited function on packed weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_mx.array import checked, is_packed
from jax_mx.models import products
from jax_mx.models.control_flow import RULES
from jax_mx.models.coverage import Coverage
from jax_mx.models.interpreter import Interpreter
from jax_mx.models.weight import dense, packed_of
from jax_mx.primitives import noise
from jax_mx.recipe import Recipe


def quantized(
    fn: Callable[..., Any],
    recipe: Recipe | None = None,
    *,
    key: jax.Array | None = None,
    dense_products: bool | None = None,
) -> Callable[..., Any]:
    """Make `fn`, which was written for dense arrays, accept arguments that hold packed ones.

    A matrix product with a packed weight reads it packed. The weight is the recipe's `rhs` on
    whichever side it stands, and the other operand is quantized as `recipe` says. Transposing,
    casting, scanning or indexing leaves a weight packed if its blocks stay whole. Any other use
    dequantizes it. A weight that `fn` returns untouched comes back packed.

    `dense_products` says whether the recipe also governs products of two dense operands. By default
    it does only if no argument is packed. `key` is folded for each product and loop iteration.

    It warns of a product with a weight that was dequantized on the way, as in `x @ (2 * w)`, or
    that is not contracted along its block axis. With a recipe it also warns if that governs no
    product, if a convolution reads a packed weight, or if `fn` takes a gradient itself.
    Differentiate the result instead; packed weights are frozen.

    `fn` is traced on every call, so put `jax.jit` around the result. If `fn` is itself a pytree,
    such as an Equinox or NNX module, it may hold packed weights too.

    >>> params = mx.quantize_tree({"w": jnp.ones((32, 2))}, mx.mxfp4)
    >>> def model(params, x):
    ...     return jnp.einsum("k,kn->n", x, params["w"])
    >>> jax.jit(quantized(model))(params, jnp.ones(32)).tolist()
    [32.0, 32.0]
    """
    if not callable(fn):
        raise TypeError(
            f"quantized: fn must be callable, got {type(fn).__name__}. To pack a tree of weights, "
            "use mx.quantize_tree."
        )
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(
            f"quantized: recipe must be a Recipe or None, got {recipe!r}. "
            "To quantize activations, pass mx.recipes.forward_only(format)."
        )
    noise.check_key("quantized", key)
    if recipe is not None and recipe.forward.needs_key and key is None:
        raise ValueError(
            "quantized: the recipe's forward product is random, but key is None. Pass a fresh key "
            "on every step, as in key=jax.random.fold_in(key, step)."
        )
    used_key = key if recipe is not None and recipe.needs_key else None
    exact = _interpreter(None)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((fn, args, kwargs), is_leaf=is_packed)
        originals = {id(x): checked("quantized", packed_of(x)) for x in leaves if is_packed(x)}
        everywhere = not originals if dense_products is None else dense_products
        coverage = Coverage(has_recipe=recipe is not None)
        run = _interpreter(
            recipe,
            dense_products=everywhere and recipe is not None,
            for_derivatives=exact,
            coverage=coverage,
        )
        result = run.call(
            lambda f, a, k: f(*a, **k),
            (fn, args, kwargs),
            used_key,
            finish=lambda x: x if id(x) in originals else dense(x),
        )
        coverage.finish()
        return result

    return wrapped


def _interpreter(recipe: Recipe | None, **options: Any) -> Interpreter:
    multiply, grouped = (
        functools.partial(f, recipe) for f in (products.multiply, products.grouped)
    )
    return Interpreter(multiply, grouped, RULES, **options)
