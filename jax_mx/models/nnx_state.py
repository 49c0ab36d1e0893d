"""What a call changes in NNX modules reaches the caller's, as under `nnx.jit`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax


def with_updates(run: Callable[[Callable[[Any], Any]], Any], tree: Any, body: Any) -> Any:
    """`run(body)`, where `run` calls its argument on a copy of `tree`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not (originals := _nodes(nnx, tree)):
        return run(body)

    def is_variable(x: Any) -> bool:
        return isinstance(x, nnx.Variable)

    def tracked(copy: Any) -> Any:
        # A pytree repeats what its modules share, such as a tied weight or a stream of keys.
        shared: dict[int, Any] = {}
        leaves, structure = jax.tree.flatten(copy, is_variable)
        pairs = zip(jax.tree.leaves(tree, is_variable), leaves, strict=True)
        leaves = [shared.setdefault(id(a), b) if is_variable(b) else b for a, b in pairs]
        copy = jax.tree.unflatten(structure, leaves)
        nodes = _nodes(nnx, copy)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(nodes))}
        result = body(copy)
        after = nnx.to_flat_state(nnx.state(nodes))
        return result, nnx.from_flat_state([(p, x) for p, x in after if _differs(x, before.get(p))])

    result, changes = run(tracked)
    if changes:
        nnx.update(originals, changes)
    return result


def _nodes(nnx: Any, tree: Any) -> list[Any]:
    def is_node(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    return list(filter(is_node, jax.tree.leaves(tree, is_node)))


def _differs(x: Any, before: list[Any] | None) -> bool:
    return before is None or [*map(id, jax.tree.leaves(x))] != [*map(id, before)]
