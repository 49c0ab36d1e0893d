"""The products of `quantized`: each reads packed operands as they are, and follows its recipe."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jax_mx import compat, ops
from jax_mx.array import MXArray, is_packed
from jax_mx.backend import current_backend, restore_backend
from jax_mx.models import activations, equations
from jax_mx.models.interpreter import Key
from jax_mx.models.values import Probe, Value, block_axis, dense
from jax_mx.primitives import base
from jax_mx.products import dot_general, grouped_matmul
from jax_mx.products.operands import matched
from jax_mx.products.precision import precision_keeping
from jax_mx.recipe import Recipe, leaving_as_is


def multiply(
    eqn: JaxprEqn, operands: list[Value], side: int, recipe: Recipe | None, key: Key
) -> jax.Array:
    """The product of `eqn`, whose operand at `side` is the recipe's `rhs`."""
    result: Any = eqn.outvars[0].aval
    lhs, rhs = (_factor(x, result.dtype) for x in operands[:2])
    others = [x.array for x in operands[2:]]
    if recipe is None and not eqn.params.get("recipe"):
        lhs, rhs = activations.as_loaded(eqn, [lhs, rhs], side, operands[side])
    for x, array, name in zip(operands, (lhs, rhs), ("lhs", "rhs")[:: 2 * side - 1], strict=False):
        if recipe and x.origin.is_rounded and not is_packed(array):
            recipe = leaving_as_is(recipe, name)
    name, backend = eqn.primitive.name, eqn.params.get("backend") or current_backend()
    if recipe and key is not None:  # Each shard of a `shard_map` draws its own noise.
        varying = set().union(*map(compat.varying_axes, jax.tree.leaves((lhs, rhs))))
        for axis in sorted(varying, key=str):
            key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    with compat.equation_context(eqn), restore_backend(backend):
        if recipe is None and equations.is_ours(eqn):
            return _rebound(eqn, lhs, rhs, others)
        if name in equations.DOTS and (recipe or is_packed(lhs) or is_packed(rhs)):
            return _dot(eqn, lhs, rhs, side, recipe, key)
        if name in equations.GROUPED and (recipe or is_packed(rhs)):
            if equations.is_plain_grouped(eqn) and (side or not recipe):
                sizes = others[0] if others[0].ndim == 1 else others[0][:, 1] - others[0][:, 0]
                rhs = dense(rhs) if is_packed(rhs) and block_axis(rhs) == 0 else rhs
                options = _options(eqn, recipe, key, eqn.params.get("out_sharding"))
                return grouped_matmul(lhs, rhs, sizes, **options)
        elif name == equations.CONVOLUTION and recipe and side:
            return _convolution(eqn, lhs, rhs, recipe, key)
    if recipe:
        raise ValueError(
            f"quantized: this {name} cannot follow a recipe, which needs the weight as the kernel "
            "of a convolution, or as the [G, K, N] experts of lax.ragged_dot. Write it that way, "
            "or give the weight no recipe: select=mx.Rule(path, recipe=None)."
        )
    return compat.bind_equation(eqn, [dense(lhs), dense(rhs), *others])[0]


def _factor(x: Value, dtype: Any) -> Any:
    """Like XLA, a product may keep the precision that a cast to its own dtype would take."""
    stays = x.is_packed and not isinstance(x.array, Probe) and x.rounded_to() <= {dtype}
    return x.array if stays else x.dense()


def _options(eqn: JaxprEqn, recipe: Recipe | None, key: Key, sharding: Any) -> dict[str, Any]:
    result: Any = eqn.outvars[0].aval
    precision = eqn.params["precision"]
    return {
        "precision": precision_keeping(precision) if equations.is_ours(eqn) else precision,
        "recipe": recipe,
        "key": key,
        "preferred_element_type": result.dtype,
        "out_sharding": sharding,
    }


def _rebound(eqn: JaxprEqn, lhs: Any, rhs: Any, others: list[Any]) -> jax.Array:
    """One of our products that the function called itself, with any recipe that it gave."""
    params = {name: value for name, value in eqn.params.items() if name != "tree"}
    if is_packed(rhs) and "recipe" not in params and block_axis(rhs) == 0:
        rhs = dense(rhs)
    lhs, rhs, recipe = matched(
        "quantized", lhs, rhs, equations.numbers(eqn)[0], params.get("recipe")
    )
    if "recipe" in params:
        params["recipe"] = recipe
    elif isinstance(lhs, MXArray) and lhs.axis != -1:
        lhs = dense(lhs)
    return base.bind(eqn.primitive, lhs, rhs, *others, **params)


def _dot(
    eqn: JaxprEqn, lhs: Any, rhs: Any, side: int, recipe: Recipe | None, key: Key
) -> jax.Array:
    (summed, batch), sharding = eqn.params["dimension_numbers"], eqn.params["out_sharding"]
    if side or recipe is None:
        return dot_general(lhs, rhs, (summed, batch), **_options(eqn, recipe, key, sharding))
    # A recipe's weight is on the right, so `w @ x` is computed as its transpose.
    result: Any = eqn.outvars[0].aval
    start, split = len(batch[0]), len(lhs.shape) - len(summed[0])
    order = [*range(start), *range(split, result.ndim), *range(start, split)]
    if sharding is not None:
        spec = result.sharding.spec
        sharding = sharding.update(spec=spec.update(partitions=[spec.partitions[i] for i in order]))
    product = dot_general(
        rhs, lhs, (summed[::-1], batch[::-1]), **_options(eqn, recipe, key, sharding)
    )
    return jnp.transpose(product, [order.index(i) for i in range(result.ndim)])


def _convolution(eqn: JaxprEqn, lhs: Any, rhs: Any, recipe: Recipe, key: Key) -> jax.Array:
    channels = [spec[1:2] for spec in eqn.params["dimension_numbers"][:2]]
    if eqn.params["feature_group_count"] > 1 and not isinstance(rhs, MXArray) and is_packed(rhs):
        rhs, recipe = dense(rhs), leaving_as_is(recipe, "rhs")  # No run may span two groups.
    lhs, rhs, own = matched("quantized", lhs, rhs, channels, recipe)
    options = eqn.params | _options(eqn, own, key, eqn.params["out_sharding"])
    return ops.conv_general_dilated(lhs, rhs, **options)
