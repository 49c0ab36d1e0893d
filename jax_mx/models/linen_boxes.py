"""Linen's partitioning boxes, which give each leaf of a packed value its own spec. Needs Flax."""

from __future__ import annotations

from typing import Any

import jax
from flax import linen

from jax_mx.array import is_packed, partition_specs


class _PerLeaf:
    def get_partition_spec(self: Any) -> Any:
        spec = jax.P(*self.names)
        if not is_packed(self.value):  # As under `quantized`, which passes a dense stand-in.
            return spec
        return self.replace_boxed(partition_specs(self.value, spec))

    def get_sharding(self, mesh: jax.sharding.Mesh) -> Any:
        return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), self.get_partition_spec())


class Partitioned(_PerLeaf, linen.Partitioned):
    pass


class LogicallyPartitioned(_PerLeaf, linen.LogicallyPartitioned):
    pass


def packed_box(box: Any) -> Any:
    ours = {linen.Partitioned: Partitioned, linen.LogicallyPartitioned: LogicallyPartitioned}
    return ours[type(box)](**vars(box)) if type(box) in ours else box
