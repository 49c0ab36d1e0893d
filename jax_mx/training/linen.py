"""Adapters for Flax Linen that draw a fresh key on every call. This module needs Flax."""

from __future__ import annotations

from typing import Any

import jax

from jax_mx.products import dot_general, einsum
from jax_mx.recipe import Recipe, check_recipe

try:
    from flax import linen
except ModuleNotFoundError as error:
    error.add_note("The Flax adapters need an extra: pip install 'jax-mx[flax]'")
    raise

__all__ = ["DotGeneral", "Einsum"]


class _Adapter(linen.Module):
    recipe: Recipe | None

    def _key(self) -> jax.Array | None:
        check_recipe(type(self).__name__, self.recipe)
        if self.scope is None:
            raise ValueError(
                f"{type(self).__name__}: this is the Linen adapter, but no Linen module holds it. "
                "Call it through `init` or `apply`, or for an NNX layer import it from "
                "jax_mx.training.nnx."
            )
        random = self.recipe is not None and self.recipe.needs_key
        # During `init`, Flax falls back on the "params" key.
        available = self.has_rng("rounding") or self.is_initializing()
        return self.make_rng("rounding") if random and available else None


class DotGeneral(_Adapter):
    """`mx.dot_general` for the `dot_general` argument of `nn.Dense` and `nn.DenseGeneral`.

    As with dropout, pass `apply` a fresh key on every training step: `rngs={"rounding": key}`.
    Each layer and each call derives its own from it.

    >>> layer = linen.Dense(4, dot_general=DotGeneral(mx.recipes.nvfp4))
    >>> x, key = jnp.ones((2, 8)), jax.random.key(0)
    >>> layer.apply(layer.init(key, x), x, rngs={"rounding": key}).shape
    (2, 4)
    """

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return dot_general(*args, **kwargs, recipe=self.recipe, key=self._key())


class Einsum(_Adapter):
    """`mx.einsum`, to call inside a module of your own. Keys are as in `DotGeneral`.

    >>> Einsum(mx.recipes.mxfp8).apply({}, "k,kn", jnp.ones(8), jnp.ones((8, 1))).tolist()
    [8.0]
    """

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return einsum(*args, **kwargs, recipe=self.recipe, key=self._key())
