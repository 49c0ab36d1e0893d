"""On Auto axes XLA chooses the shardings while it compiles, and then asks for each shard's program.

That is `custom_partitioning`. The types need not name the mesh, as under `jit(in_shardings=...)`,
so it is recovered from XLA's shardings, with one axis for each prime factor of its size.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, NamedSharding

from jax_mx import compat
from jax_mx.lowering_rules.mesh.division import Division


def per_shard(
    primitive: Primitive, ctx: Any, params: dict[str, Any], kernel: str
) -> Callable[..., Any]:
    division = Division(primitive, ctx.avals_in, ctx.avals_out, params)
    count, shape, manual = compat.mesh_axes(ctx)
    shape = shape or {"devices": count}

    def partition(_: Any, operands: Any, results: Any) -> Any:
        sizes, specs = _recovered(shape, manual, [*operands, *results], division.types)
        axes = division.axes(specs, sizes)
        # Inside a `shard_map`, shardings are over the Auto axes alone, but collectives over all.
        free = _mesh({name: size for name, size in sizes.items() if name not in manual})
        shardings = [NamedSharding(free, spec) for spec in division.specs(axes)]

        def on_one_device(*leaves: jax.Array) -> list[jax.Array]:
            with (
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
                jax.sharding.use_abstract_mesh(_mesh({})),  # JAX 0.12.2 leaves the user's current.
            ):
                return division.run(axes, leaves)

        return (
            _mesh(sizes),
            on_one_device,
            shardings[division.count :],
            tuple(shardings[: division.count]),
        )

    def infer(mesh: Any, operands: Any, results: Any) -> Any:
        """For the GSPMD partitioner, which JAX 0.10.2 still offers."""
        return partition(mesh, operands, [None] * len(results))[2]

    call = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out])
    call.def_partition(partition, infer, decode_shardings=False, sharding_rule=_rule(division))

    def run(*leaves: jax.Array, **_: Any) -> Any:
        # The program shows only shapes and a pointer to `partition`, which the compilation cache
        # can be told to ignore. Without a digest, it would then mistake one kernel for another.
        described = repr((primitive, kernel, params, vars(params["backend"]), _source_digest()))
        with set_xla_metadata(jax_mx=hashlib.sha256(described.encode()).hexdigest()):
            results = call(*leaves)
        return results if primitive.multiple_results else results[0]

    return run


@functools.cache
def _source_digest() -> str:
    package = Path(compat.__file__).parent
    files = sorted({*package.rglob("*.py"), *Path(__file__).parents[1].rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _rule(division: Division) -> SdyShardingRule:
    """The rule by which Shardy propagates. An axis is its label's pieces, times a fixed rest."""
    names = {
        label: f"f{i}" for i, label in enumerate(division.pieces) if division.pieces[label] > 1
    }
    sizes: dict[str, Any] = {name: division.pieces[label] for label, name in names.items()}
    fixed: list[str] = []

    def factors(label: Any, size: int) -> Any:
        if label in names and size == division.pieces[label]:
            sizes.pop(names[label], None)  # Only the size of a part of an axis may be given.
            return names[label]
        fixed.append(rest := f"r{len(fixed)}")
        if label not in names:
            return rest
        sizes[rest] = size // division.pieces[label]
        return CompoundFactor(names[label], rest)

    pairs = zip(division.labels, division.types, strict=True)
    arrays = tuple(ArrayMapping(*map(factors, labels, x.shape)) for labels, x in pairs)
    return SdyShardingRule(
        arrays[: division.count],
        arrays[division.count :],
        reduction_factors=tuple(names[label] for label in division.summed if label in names),
        need_replication_factors=tuple(fixed),
        **sizes,
    )


def _mesh(sizes: dict[Any, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def _factorizations(n: int) -> Iterator[tuple[int, ...]]:
    """The prime factors of `n`, in every order."""
    if n == 1:
        yield ()
    for p in range(2, n + 1):
        if n % p == 0 and all(p % d for d in range(2, p)):
            yield from ((p, *rest) for rest in _factorizations(n // p))


def _recovered(
    shape: dict[Any, int], manual: frozenset[Any], arrays: Sequence[Any], types: Sequence[Any]
) -> tuple[dict[Any, int], list[list[Any]]]:
    """The mesh that explains most of the arrays' shardings, and their specs on it.

    An axis that it does not explain counts as whole, and XLA gathers it.
    """
    tiles = [None if x is None else compat.tile_indices(x) for x in arrays]

    def attempt(splits: Sequence[tuple[int, ...]]) -> tuple[dict[Any, int], list[list[Any]]]:
        sizes: dict[Any, int] = {}
        for name, split in zip(shape, splits, strict=True):
            parts = {f"{name}.{i}": size for i, size in enumerate(split)}
            sizes |= {name: shape[name]} if name in manual else parts
        free = {name: size for name, size in sizes.items() if name not in manual}
        return sizes, [
            [()] * x.ndim if indices is None else [_entry(index, free) for index in indices]
            for x, indices in zip(types, tiles, strict=True)
        ]

    choices = [[()] if name in manual else _factorizations(n) for name, n in shape.items()]
    attempts = map(attempt, itertools.product(*choices))
    return min(attempts, key=lambda found: sum(spec.count(None) for spec in found[1]))


def _entry(index: np.ndarray, sizes: dict[Any, int]) -> tuple[Any, ...] | None:
    """The mesh axes whose coordinates spell each device's `index`, or None if none do."""
    grid = np.indices(tuple(sizes.values())).reshape(len(sizes), -1)
    coordinates = dict(zip(sizes, grid, strict=True))
    # The first device that has moved along a mesh axis has moved along no other.
    steps = {name: index[coordinate.argmax()] for name, coordinate in coordinates.items()}
    names = sorted((name for name in sizes if steps[name]), key=lambda name: -steps[name])
    spelled = np.zeros_like(index)
    for name in names:
        spelled = spelled * sizes[name] + coordinates[name]
    return tuple(names) if np.array_equal(spelled, index) else None
