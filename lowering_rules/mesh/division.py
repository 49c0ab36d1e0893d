"""Which mesh axes divide which of a primitive's labels, and what each device then does."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_mx.array import MXArray, length_of, to_stored
from jax_mx.primitives import base
from jax_mx.primitives.sharding import axis_names, whole

# For each label, the mesh axes that divide it, the major one first.
Axes = Mapping[Hashable, tuple[Any, ...]]


class Division:
    """A primitive's `Split`, spelled out for each leaf of its operands and for each result."""

    def __init__(
        self,
        primitive: Primitive,
        operands: Sequence[Any],
        results: Sequence[Any],
        params: dict[str, Any],
    ) -> None:
        self._primitive, self._params = primitive, params
        self._split = split = base.SPLITS[primitive](*operands, **params)
        self.types = [*operands, *results]
        self.count = len(operands)
        """How many of `types` and `labels` are those of operands."""
        self.labels: list[tuple[Hashable, ...]] = []
        limits = list(split.pieces.items())
        for x, labels in zip(params["tree"].unflatten(operands), split.operands, strict=False):
            if isinstance(x, MXArray):
                labels = to_stored(labels, x.axis)
                limits.append((labels[-1], whole(length_of(x), x.format.block_size)))
            self.labels += [tuple(labels[: leaf.ndim]) for leaf in jax.tree.leaves(x)]
        self.labels += map(tuple, split.results)
        for x, labels in zip(self.types, self.labels, strict=True):
            limits += zip(labels, x.shape, strict=True)
        self.pieces: dict[Hashable, int] = collections.defaultdict(int)
        """For each label, the number of shards must divide this."""
        for label, limit in [*limits, (None, 1)]:
            self.pieces[label] = math.gcd(self.pieces[label], limit if type(limit) is int else 0)
        kept = {label for labels in split.results for label in labels}
        self.summed = [
            i for i in dict.fromkeys(itertools.chain(*self.labels)) if i not in (*kept, None)
        ]

    def axes(
        self, specs: Sequence[Any], sizes: Mapping[Any, int], unreduced: Collection[Any] = ()
    ) -> Axes:
        """Divide the work, given how the operands are split and how the results should be.

        A mesh axis can divide one label. It goes first to one that stays divided in a result, then
        to a contraction that all operands divide, and then to any other. An operand that uses it
        elsewhere is gathered, still packed, so packed operands have the first say.
        """

        def claims(arrays: Sequence[int]) -> list[tuple[Hashable, tuple[Any, ...]]]:
            pairs = (pair for i in arrays for pair in zip(self.labels[i], specs[i], strict=True))
            return [(label, axis_names(entry)) for label, entry in pairs]

        held = claims(sorted(range(self.count), key=lambda i: self.types[i].dtype != np.uint8))
        wanted = claims(range(self.count, len(self.types)))
        order = [
            *(claim for claim in held + wanted if claim[0] == self._split.anchor),
            *(claim for claim in held if claim in wanted),
            *(claim for claim in held if claim[0] in self.summed and (claim[0], ()) not in held),
            *sorted(held, key=lambda claim: claim[0] in self.summed),
            *wanted,
        ]
        chosen: dict[Hashable, tuple[Any, ...]] = dict.fromkeys(self.pieces, ())
        for label, names in order:
            taken = {*axis_names(*chosen.values()), *(() if label in self.summed else unreduced)}
            for end in range(1, len(names) + 1) if not chosen[label] else ():
                shards = math.prod(sizes[name] for name in names[:end])
                if names[end - 1] in taken or self.pieces[label] % shards:
                    break
                chosen[label] = names[:end]
        return chosen

    def specs(self, axes: Axes) -> list[jax.P]:
        """How the leaves of the operands, and then the results, are split while the work runs."""
        return [jax.P(*(axes[label] or None for label in labels)) for labels in self.labels]

    def run(self, axes: Axes, leaves: Sequence[Any], unreduced: Collection[Any] = ()) -> list[Any]:
        """One device's results. Over the `unreduced` mesh axes, they are left to be summed."""
        params = dict(self._params)
        operands = params.pop("tree").unflatten(leaves)
        if self._split.localize:
            operands, params = self._split.localize(axes, *operands, **params)
        results = jax.tree.leaves(base.bind(self._primitive, *operands, **params))
        partial = axis_names(*(axes[label] for label in self.summed))
        if names := tuple(name for name in partial if name not in unreduced):
            results = self._split.combine(results, names)
        if names := tuple(name for name in unreduced if name not in partial):
            results = [jnp.where(lax.axis_index(names) == 0, x, 0) for x in results]
        return [x.astype(t.dtype) for x, t in zip(results, self.types[self.count :], strict=True)]
