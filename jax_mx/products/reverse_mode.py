"""Clear errors for the derivatives that a quantized backward pass does not have."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_ADVICE = (
    "Use jax.grad or jax.vjp once, or a recipe whose input_grad and weight_grad are None, such as "
    "mx.recipes.forward_only(format), which has derivatives of every order in both modes."
)


def _refuse_forward_mode(*args: Any, **kwargs: Any) -> Any:
    raise TypeError(
        "dot_general: a recipe with a quantized backward pass is reverse-mode only, so forward "
        f"mode (jax.jvp, jax.jacfwd) cannot be applied to it. {_ADVICE}"
    )


# The identity on tangents. Reverse mode transposes it away; only forward mode runs or batches it.
_tangent_p = Primitive("mx_reverse_only_tangent")
_tangent_p.def_abstract_eval(lambda tangent: tangent)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])

# The identity on values. Unlike a custom_jvp, it is batched before its derivative is taken.
_value_p = Primitive("mx_reverse_only")
_value_p.def_abstract_eval(lambda x: x)
_value_p.def_impl(jnp.asarray)
mlir.register_lowering(_value_p, lambda _, x: [x])
batching.defvectorized(_value_p)
ad.defjvp(_value_p, lambda tangent, _: _tangent_p.bind(tangent))


def reverse_only(x: jax.Array) -> jax.Array:
    """The identity, which refuses forward mode."""
    return _value_p.bind(x)


@jax.custom_jvp
def last_derivative(x: jax.Array) -> jax.Array:
    """The identity, for the inputs of a derivative rule that cannot itself be differentiated."""
    return x


@last_derivative.defjvp
def _refuse_second_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "dot_general: a recipe with a quantized backward pass is reverse-mode only and has no "
        f"second derivative. {_ADVICE}"
    )
