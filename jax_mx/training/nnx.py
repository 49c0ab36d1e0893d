"""Adapters for Flax NNX that draw a fresh key on every call. This module needs Flax."""

from __future__ import annotations

from typing import Any

import jax

from jax_mx.products import dot_general, einsum
from jax_mx.recipe import Recipe, check_recipe

try:
    from flax import nnx
except ModuleNotFoundError as error:
    error.add_note("The Flax adapters need an extra: pip install 'jax-mx[flax]'")
    raise

__all__ = ["DotGeneral", "Einsum"]


class _Adapter(nnx.Module):
    def __init__(self, recipe: Recipe | None, *, rngs: nnx.Rngs | None = None) -> None:
        name = type(self).__name__
        check_recipe(name, recipe)
        if rngs is not None and not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"{name}: rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}.")
        self.recipe = recipe
        random = recipe is not None and recipe.needs_key
        self.rngs = _stream(name, rngs).fork() if random and rngs is not None else nnx.data(None)
        self.deterministic = False  # Set by `eval()`, and cleared by `train()`.

    def _key(self) -> jax.Array | None:
        if self.rngs is None or self.recipe is None:
            return None
        return None if self.deterministic and not self.recipe.forward.needs_key else self.rngs()


def _stream(name: str, rngs: nnx.Rngs) -> nnx.RngStream:
    try:
        return rngs["rounding"]
    except KeyError:
        raise ValueError(
            f"{name}: the recipe is random, but rngs has neither a rounding stream nor a default "
            "one. Add one, as in nnx.Rngs(params=0, rounding=1)."
        ) from None


class DotGeneral(_Adapter):
    """`mx.dot_general` for the `dot_general` argument of `nnx.Linear` and `nnx.LinearGeneral`.

    Build it as `DotGeneral(recipe, rngs=rngs)`. A recipe without randomness needs no `rngs`.

    Like `nnx.Dropout`, it keeps a counter in the model's state. Keys come from the "rounding"
    stream of `rngs`, or else its default one. Give it its own stream to leave initial weights
    the same under every recipe. After `eval()` only a random forward product draws a key.

    >>> rngs = nnx.Rngs(0, rounding=1)
    >>> layer = nnx.Linear(8, 4, dot_general=DotGeneral(mx.recipes.nvfp4, rngs=rngs), rngs=rngs)
    >>> layer(jnp.ones((2, 8))).shape
    (2, 4)
    """

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return dot_general(*args, **kwargs, recipe=self.recipe, key=self._key())


class Einsum(_Adapter):
    """`mx.einsum` for the `einsum_op` argument of `nnx.Einsum`. Keys are as in `DotGeneral`.

    >>> Einsum(mx.recipes.mxfp8)("k,kn", jnp.ones(8), jnp.ones((8, 1))).tolist()
    [8.0]
    """

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return einsum(*args, **kwargs, recipe=self.recipe, key=self._key())
