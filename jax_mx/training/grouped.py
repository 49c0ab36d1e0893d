"""The matrix product of a mixture of experts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_mx.array import MXArray, partition_specs
from jax_mx.backend import current_backend
from jax_mx.primitives import checks
from jax_mx.primitives.sharding import axis_names, resharded
from jax_mx.primitives.tangents import tangent_dtype
from jax_mx.training import grouped_primitives, layout
from jax_mx.training.layout import Operand


def grouped_matmul(
    lhs: MXArray | ArrayLike,
    rhs: MXArray | ArrayLike,
    group_sizes: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Multiply each group of consecutive rows by its own expert, like `lax.ragged_dot`.

    `lhs` is `[M, K]`, `rhs` is `[G, K, N]`, and either may be an `MXArray`. The `G` group sizes
    may be traced, and may be zero. Rows after the last group give zeros. Only the experts that
    have rows are read, one at a time and still packed. Precision and derivatives are those of
    `scaled_matmul`, and it too is fastest with blocks along K.

    Sizes that are negative or overrun `M` are an error if known, and are cut to fit if traced.

    >>> experts = mx.quantize(jnp.arange(3.0).reshape(3, 1, 1), mx.mxfp4, axis=1)
    >>> mx.grouped_matmul(jnp.ones((4, 1)), experts, jnp.array([0, 2, 1])).tolist()
    [[1.0], [1.0], [2.0], [0.0]]
    """
    lhs = layout.as_operand("grouped_matmul", "lhs", lhs)
    rhs = layout.as_operand("grouped_matmul", "rhs", rhs)
    _check_operands(lhs, rhs)
    bounds = _bounds(group_sizes, rows=lhs.shape[0], groups=rhs.shape[0])
    dtype = jnp.promote_types(lhs.dtype, rhs.dtype)
    if preferred_element_type is not None:
        dtype = checks.wide_dtype(
            "grouped_matmul", "preferred_element_type", preferred_element_type
        )
    work = tangent_dtype(lhs.dtype, rhs.dtype, dtype)
    multiply = functools.partial(grouped_primitives.product, dtype=work, backend=current_backend())
    if isinstance(lhs, MXArray) and lhs.axis != -1:  # Tiles of rows would cut its blocks.
        lhs = layout.widened(lhs)
    if layout.mesh_of(lhs, rhs).explicit_axes:
        product = _on_each_shard(multiply, lhs, rhs, bounds).astype(dtype)
    else:
        product = multiply(lhs, rhs, bounds).astype(dtype)
    return product if out_sharding is None else jax.sharding.reshard(product, out_sharding)


def _check_operands(lhs: Operand, rhs: Operand) -> None:
    if lhs.ndim != 2 or rhs.ndim != 3 or lhs.shape[1] != rhs.shape[1]:
        raise ValueError(
            f"grouped_matmul: expected lhs [M, K] and rhs [G, K, N], got {lhs.shape} and "
            f"{rhs.shape}. For experts stored as [G, outputs, inputs], pass `rhs.mT`."
        )
    if isinstance(rhs, MXArray) and rhs.axis == -3:
        raise ValueError(
            f"grouped_matmul: the blocks of {rhs!r} run across its experts, so one expert cannot "
            "be read alone. Quantize it with axis=1, the contracted axis."
        )


def _bounds(group_sizes: Any, rows: int, groups: int) -> jax.Array:
    """The row at which each group starts, and the one at which the last ends."""
    sizes = jnp.asarray(group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(
            f"grouped_matmul: group_sizes must be integers, got {sizes.dtype}. "
            "Count each expert's rows with jnp.bincount."
        )
    if sizes.shape != (groups,):
        raise ValueError(
            f"grouped_matmul: rhs has {groups} experts, but group_sizes has shape {sizes.shape}. "
            "Give one size per expert, with zero for an expert without rows."
        )
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(group_sizes)):
        known = np.asarray(group_sizes)
        if (known < 0).any() or known.sum() > rows:
            raise ValueError(
                f"grouped_matmul: group_sizes {known.tolist()} do not fit the {rows} rows of lhs. "
                f"None may be negative, and their sum must be at most {rows}."
            )
    sizes = jnp.clip(resharded(sizes, layout.mesh_of(sizes), [None]).astype(jnp.int32), 0, rows)
    return jnp.minimum(jnp.cumulative_sum(sizes, include_initial=True), rows)


def _on_each_shard(
    multiply: Callable[..., jax.Array], lhs: Operand, rhs: Operand, bounds: jax.Array
) -> jax.Array:
    """On Explicit axes the experts stay where they are, and rows move to meet them."""
    mesh = layout.mesh_of(lhs, rhs)
    experts, summed, columns = map(axis_names, layout.spec_of(rhs))
    rows = axis_names(layout.spec_of(lhs)[0])
    local_rows = tuple(name for name in rows if name not in (*experts, *summed, *columns))

    def spec(*entries: tuple[Any, ...]) -> PartitionSpec:
        return PartitionSpec(*(entry or None for entry in entries))

    def leaf_specs(x: Operand, *entries: tuple[Any, ...]) -> Any:
        return partition_specs(x, spec(*entries)) if isinstance(x, MXArray) else spec(*entries)

    def local(x: Operand, w: Operand, bounds: jax.Array) -> jax.Array:
        if experts:
            first = lax.axis_index(experts) * w.shape[0]
            bounds = lax.dynamic_slice_in_dim(bounds, first, w.shape[0] + 1)
        if local_rows:
            bounds = jnp.clip(bounds - lax.axis_index(local_rows) * x.shape[0], 0, x.shape[0])
        return lax.psum(multiply(x, w, bounds), (*experts, *summed))

    in_specs = (
        leaf_specs(lhs, local_rows, summed),
        leaf_specs(rhs, experts, summed, columns),
        spec(),
    )
    operands = jax.sharding.reshard(
        (lhs, rhs, bounds), jax.tree.map(lambda s: NamedSharding(mesh, s), in_specs)
    )
    product = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=spec(local_rows, columns),
        axis_names=set(mesh.explicit_axes),
    )(*operands)
    rows = tuple(name for name in rows if name not in columns)
    return jax.sharding.reshard(product, NamedSharding(mesh, spec(rows, columns)))
