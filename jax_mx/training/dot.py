"""`lax.dot_general` under a recipe."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_mx.array import MXArray
from jax_mx.primitives import checks
from jax_mx.primitives.noise import check_key
from jax_mx.training import layout, products
from jax_mx.training.layout import Operand
from jax_mx.training.recipe import Recipe, check_recipe


def dot_general(
    lhs: MXArray | ArrayLike,
    rhs: MXArray | ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    recipe: Recipe | None,
    key: jax.Array | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general`, quantized as `recipe` says. `lhs` is the input and `rhs` the weight.

    The contracted axes are flattened into one, in the order given, and so are each operand's free
    axes. Each product takes its blocks along the axis that it contracts, at any length, and
    accumulates in f32 or better whatever `precision` is. `key` is needed only when a random
    product is traced, and should be fresh on every step. `Recipe` describes the gradients.

    An `MXArray` operand is used as it is. `recipe=None` quantizes nothing, and for two plain
    arrays is `lax.dot_general` itself.

    >>> x, w = jnp.ones((2, 3)), jnp.full((3, 1), 1.3)
    >>> mx.dot_general(x, w, (((1,), (0,)), ((), ())), recipe=mx.recipes.mxfp8).tolist()
    [[3.75], [3.75]]
    """
    check_recipe("dot_general", recipe)
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = _axis_lists(dimension_numbers)
    if recipe is None and not isinstance(lhs, MXArray) and not isinstance(rhs, MXArray):
        options: Any = (dimension_numbers, precision, preferred_element_type)
        return lax.dot_general(lhs, rhs, *options, out_sharding=out_sharding)
    check_key("dot_general", key)
    lhs = layout.as_operand("dot_general", "lhs", lhs)
    rhs = layout.as_operand("dot_general", "rhs", rhs)
    recipe = _for_operands(recipe or Recipe(), lhs=lhs, rhs=rhs)
    if preferred_element_type is not None:
        checks.wide_dtype("dot_general", "preferred_element_type", preferred_element_type)
    result = _result_type(lhs, rhs, dimension_numbers, preferred_element_type, out_sharding)

    rows = [i for i in range(lhs.ndim) if i not in (*lhs_summed, *lhs_batch)]
    columns = [i for i in range(rhs.ndim) if i not in (*rhs_summed, *rhs_batch)]
    x = layout.merge(lhs, [*([i] for i in lhs_batch), rows, lhs_summed])
    w = layout.merge(rhs, [*([i] for i in rhs_batch), rhs_summed, columns])

    batch, spec = len(lhs_batch), tuple(result.sharding.spec)
    split = batch + len(rows)
    groups = [*([i] for i in range(batch)), range(batch, split), range(split, result.ndim)]
    sharding = layout.explicit(result.sharding.mesh, layout.merged_spec(spec, groups))
    product = products.matmul(x, w, key, recipe, result.dtype, sharding)
    return layout.reshape(product, result.shape, spec)


def _axis_lists(dimension_numbers: Any) -> list[list[list[int]]]:
    try:
        (a, b), (c, d) = dimension_numbers
        return [[[int(i) for i in axes] for axes in pair] for pair in ((a, b), (c, d))]
    except (TypeError, ValueError):
        raise TypeError(
            f"dot_general: got dimension_numbers={dimension_numbers!r}. Give the static axes "
            "((lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch)), such as "
            "(((1,), (0,)), ((), ())) for two matrices, or use mx.einsum."
        ) from None


def _for_operands(recipe: Recipe, **operands: Operand) -> Recipe:
    for side, operand in operands.items():
        if isinstance(operand, MXArray):
            if recipe.forward.hadamard:
                raise ValueError(
                    f"dot_general: {side} is already packed, so the forward product cannot rotate "
                    "it. Pass it unpacked, or apply mx.hadamard to both operands yourself, before "
                    "packing, and leave `hadamard` out of the forward product."
                )
            recipe = products.leaving_as_is(recipe, side)
    return recipe


def _result_type(
    lhs: Operand, rhs: Operand, dimension_numbers: Any, dtype: Any, out_sharding: Any
) -> ShapedArray:
    """Let `lax.dot_general` check the arguments and choose the shape, dtype and sharding."""
    mesh = layout.mesh_of(lhs, rhs)
    dtype = jnp.promote_types(lhs.dtype, rhs.dtype) if dtype is None else dtype
    types = [
        jax.ShapeDtypeStruct(x.shape, dtype, sharding=layout.explicit(mesh, layout.spec_of(x)))
        for x in (lhs, rhs)
    ]
    dense = jax.make_jaxpr(
        lambda a, b: lax.dot_general(a, b, dimension_numbers, out_sharding=out_sharding)
    )
    return dense(*types).out_avals[0]
