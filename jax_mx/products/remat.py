"""Policies for `jax.checkpoint` that know this library's products as well as JAX's."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Primitive

from jax_mx.products.grouped import grouped_p
from jax_mx.products.primitive import product_p


def dots_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy: JAX's `dots_saveable`, and every product of this library.

    >>> q = mx.quantize(jnp.ones((32, 2)), mx.mxfp4, axis=0)
    >>> layer = jax.checkpoint(lambda x: jnp.tanh(x @ q).sum(), policy=mx.dots_saveable)
    >>> float(jax.grad(layer)(jnp.zeros(32))[0])
    2.0
    """
    if primitive in (product_p, grouped_p):
        return True
    return jax.checkpoint_policies.dots_saveable(primitive, *avals, **params)


def dots_with_no_batch_dims_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """Like `dots_saveable`, but a product with batch axes, such as attention's, is recomputed."""
    if primitive in (product_p, grouped_p):
        return primitive is grouped_p or not params["dimension_numbers"][1][0]
    return jax.checkpoint_policies.dots_with_no_batch_dims_saveable(primitive, *avals, **params)
