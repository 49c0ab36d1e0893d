"""Warn where `quantized` misses the recipe or the packed kernels, against its caller's hopes."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jax_mx import compat
from jax_mx.models import equations
from jax_mx.models.origins import Origin, multiplies_weight
from jax_mx.models.weight import block_axis, is_weight, packed_of


class Coverage:
    """What one call of a wrapped function did with its weights and its recipe."""

    def __init__(self, *, has_recipe: bool) -> None:
        self._has_recipe = has_recipe
        self._governed = self._in_backward_pass = False
        self._warned: set[str] = set()

    def check(
        self, eqn: JaxprEqn, operands: Sequence[Any], origins: Sequence[Origin], *, skipped: bool
    ) -> None:
        """`skipped` says that `eqn` runs as it is, on dense values."""
        if self._has_recipe and equations.is_convolution(eqn) and Origin.WEIGHT in origins:
            self._warn(
                "a convolution dequantizes its packed weight, and runs without the recipe. Leave "
                "that weight dense, or use the convolutions of mx.ops."
            )
        if not equations.multiplies(eqn):
            return
        self._in_backward_pass |= compat.is_transposed(eqn)
        if self._has_recipe and self._in_backward_pass:
            self._warn(
                "fn takes a gradient itself, so its backward products do not follow the recipe's "
                "input_grad and weight_grad. Write jax.grad(mx.quantized(loss, recipe))."
            )
        if skipped and multiplies_weight(eqn, origins):
            self._warn(
                "a packed weight was dequantized by arithmetic, or by a reshape, slice or join "
                "across its blocks, so its product runs on dense values"
                + (", without the recipe (see dense_products)" if self._has_recipe else "")
                + ". Pack it as it is multiplied, or scale the product instead: 2 * (x @ w)."
            )
        if not skipped and equations.is_product(eqn):
            self._governed = True
            self._check_axes(eqn, operands)

    def _check_axes(self, eqn: JaxprEqn, operands: Sequence[Any]) -> None:
        for w, summed in zip(operands[:2], equations.summed_axes(eqn), strict=True):
            if is_weight(w) and block_axis(w) not in summed and not self._in_backward_pass:
                self._warn(
                    f"a weight of shape {w.shape} is blocked along axis {packed_of(w).axis} but "
                    f"contracted along {summed[0] - len(w.shape)}, which misses the fastest "
                    "kernels. Give quantize_tree the axis that the model contracts: -2 for x @ w, "
                    "-1 for w @ x."
                )

    def finish(self) -> None:
        if self._has_recipe and not self._governed and not self._warned:
            self._warn(
                "the recipe governed no matrix product. If the weights are dequantized before "
                "they are multiplied, pass dense_products=True."
            )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"quantized: {message}", stacklevel=2)
