"""Placing arrays on a mesh, and reading what a compiled program does there."""

import re

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mx as mx


def make_mesh(*types, shape=(2, 2)):
    return jax.make_mesh(shape, ("a", "b"), types, devices=jax.devices("cpu"))


def shardings(mesh, x, *spec, **marks):
    spec = P(*spec, **marks)
    specs = mx.partition_specs(x, spec) if isinstance(x, mx.MXArray) else spec
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def place(mesh, x, *spec, **marks):
    return jax.device_put(x, shardings(mesh, x, *spec, **marks))


def run(function, *args, **options):
    """The result, the collectives as (operation, dtype) pairs, and whether a kernel ran."""
    compiled = jax.jit(function, **options).lower(*args).compile()
    text = compiled.as_text()
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= \(?(\w+)\[.* ({names})(?:-start)?\(", text)
    return compiled(*args), {(name, dtype) for dtype, name in found}, 'target="jax_mx_' in text
