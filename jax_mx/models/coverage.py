"""The errors of a call whose weights are packed along the wrong axis, or miss their recipe."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_mx.models import equations
from jax_mx.models.values import Value
from jax_mx.recipe import Recipe


class Coverage:
    """What one call of a wrapped function did with its weights."""

    def __init__(self) -> None:
        self.recipes: list[Recipe | None] = []
        """That of each product so far that has a weight, or that follows a recipe without one."""
        self._suited: set[Any] = set()
        self._misused: dict[Any, str] = {}

    def multiplied(self, eqn: JaxprEqn, factors: Sequence[Value]) -> None:
        summed, batch = equations.numbers(eqn)
        for w, axes in zip(factors, summed, strict=True):
            if (source := w.origin.source) is None or not w.origin.is_rounded:
                continue
            # Attention contracts a cache of values along time, and its blocks along the head.
            is_cache = batch[0] and not source.is_parameter
            if w.axis is None or w.axis % w.array.ndim in axes or is_cache:
                self._suited.add(source.place)
            else:
                self._misuse(w, f"contracts it along axis {axes[0] - w.array.ndim}")

    def excuse(self, x: Value) -> None:
        """Accept any axis for `x`, which is state, or which `fn` itself dequantizes."""
        self._suited.add(x.origin.source and x.origin.source.place)

    def taken_apart(self, w: Value) -> Value:
        """Note that `fn` takes single entries along the block axis, and dequantize `w` for that."""
        if w.array.shape[w.axis] != 1:
            self._misuse(w, "looks up or scans its entries along that axis")
        return dataclasses.replace(w, origin=w.origin.unchecked()).unpacked()

    def _misuse(self, w: Value, use: str) -> None:
        if (source := w.origin.source) is not None and source.place:
            self._misused.setdefault(
                source.place,
                f"quantized: {source.path or 'a packed argument'}, where it has the shape "
                f"{w.array.shape}, has its blocks along axis {w.axis}, but fn {use}. Values that "
                "have nothing in common then share a scale, which costs accuracy. Pack it along "
                "the axis that fn contracts, or a table along its rows, as with "
                "select=mx.Rule(path, axis=-1); leave it dense; or to use it as it is, call "
                "mx.dequantize on it inside fn.",
            )

    def finish(self, has_recipe: bool) -> None:
        for place, message in self._misused.items():
            if place not in self._suited:
                raise ValueError(message)
        if has_recipe and not self.recipes:
            raise ValueError(
                "quantized: the recipe governs no product, since none multiplies activations by a "
                "weight. The weights are the leaves of fn if it is a module, or else of its first "
                "argument (unless that is named `x` or the like), and all packed leaves. Pass "
                "weights that fn closes over as an argument, and give their numbers as in "
                "`weights=(1,)`. Or pass dense_products=True to govern every product."
            )
