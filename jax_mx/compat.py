"""The one module that reads attributes outside JAX's documented API."""

from __future__ import annotations

from typing import Any

import jax
from jax.interpreters import batching, mlir


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes over which `x` varies."""
    return jax.typeof(x).manual_axis_type.varying


def batch_mesh_axis(axis_data: Any) -> Any:
    """The Explicit mesh axes over which a `vmap` axis is split."""
    return axis_data.explicit_mesh_axis


def batch_at_front(axis_data: Any, x: jax.Array, dim: int | None) -> jax.Array:
    """Move the `vmap` axis of `x` to the front, or broadcast `x` along a new one."""
    return batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_device_local(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the operands are whole on one device: no mesh, or a fully manual `shard_map`."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) == set(context.mesh.axis_names)
    return context.num_devices == 1


def closed_body(jaxpr: Any) -> tuple[Any, Any]:
    """A jaxpr's variables and equations, and its constants. JAX 0.10.2 has two classes for this."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind_equation(eqn: Any, operands: Any) -> list[Any]:
    """Apply a jaxpr's equation to new operands, as `jax.core.eval_jaxpr` does."""
    with equation_context(eqn):
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def scan_operand_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a `scan` equation are constants, and how many are carried."""
    if "num_consts" in eqn.params:  # JAX 0.10.2
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(constants)), len(list(carried))


def type_like(x: Any, shape: tuple[int, ...], dtype: Any, spec: Any) -> jax.ShapeDtypeStruct:
    """A type on the mesh of `x`, which varies over the same `shard_map` axes."""
    aval = jax.typeof(x)
    if aval.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(shape, dtype)
    sharding = jax.NamedSharding(aval.sharding.mesh, spec)
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=sharding, manual_axis_type=aval.manual_axis_type
    )


def equation_context(eqn: Any) -> Any:
    """The mesh and the other settings under which a jaxpr's equation was traced."""
    return eqn.ctx.manager


def is_transposed(eqn: Any) -> bool:
    """Whether a jaxpr's equation was traced as part of a backward pass."""
    return "transpose(" in str(eqn.source_info.name_stack)
