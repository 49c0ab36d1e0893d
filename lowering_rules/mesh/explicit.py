"""On Explicit axes the types say how each array is split, so `jax.shard_map` can run the shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_mx.lowering_rules.mesh.division import Division
from jax_mx.primitives.sharding import mesh_of, resharded, spec_of


def per_shard(
    primitive: Primitive, operands: Sequence[Any], types: Sequence[Any], params: dict[str, Any]
) -> Callable[..., Any]:
    division, mesh = Division(primitive, operands, types, params), mesh_of(types)
    # Only a linear primitive takes an unreduced operand, and its result is then unreduced too.
    given, unreduced = (x[0].sharding.spec.unreduced for x in (operands, types))
    axes = division.axes([spec_of(x) for x in division.types], mesh.shape, unreduced)
    specs = division.specs(axes)
    in_specs = [specs[0].update(unreduced=given), *specs[1 : division.count]]
    out_specs = [spec.update(unreduced=unreduced) for spec in specs[division.count :]]
    made_here = [name for name in mesh.axis_names if name in unreduced - given]

    def run(*leaves: jax.Array, **_: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.shard_map(
                lambda *shards: division.run(axes, shards, made_here),
                mesh=mesh,
                in_specs=tuple(in_specs),
                out_specs=out_specs,
                axis_names=set(mesh.explicit_axes),
                check_vma=False,
            )(*(resharded(x, mesh, spec) for x, spec in zip(leaves, in_specs, strict=True)))
        pairs = zip(results, types, strict=True)
        results = [resharded(x, mesh, like.sharding.spec) for x, like in pairs]
        return results if primitive.multiple_results else results[0]

    return run
