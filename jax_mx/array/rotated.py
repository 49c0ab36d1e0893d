"""`RotatedArray`: packed weights that remember their block Hadamard rotation."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from jax_mx.array.mxarray import MXArray
from jax_mx.recipe import Hadamard

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RotatedArray:
    """A weight that was rotated along its block axis and then packed, by `quantize_tree`.

    It stands for the weight before rotation: `quantized` rotates whatever it is multiplied with,
    and `dequantize` undoes the rotation. It is a pytree, which `mx.save` stores with its rotation,
    and it has no operators of its own.

    >>> w = mx.quantize_tree(jnp.ones((40, 2)), mx.mxfp8, hadamard=mx.Hadamard(32))
    >>> w.shape, w.packed.shape
    ((40, 2), (64, 2))
    """

    packed: MXArray
    """The rotated values, padded to whole runs of the rotation."""
    hadamard: Hadamard = dataclasses.field(metadata=_STATIC)
    """The rotation."""
    length: int = dataclasses.field(metadata=_STATIC)
    """The size of the block axis before rotation."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape before rotation."""
        shape = list(self.packed.shape)
        shape[self.packed.axis] = self.length
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the source."""
        return self.packed.dtype

    @property
    def nbytes(self) -> int:
        """The size of the packed leaves."""
        return self.packed.nbytes

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A RotatedArray needs its inputs rotated too. Pass it as an argument to "
            "mx.quantized(fn), or call mx.dequantize."
        )

    __rmatmul__ = __matmul__

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError("A RotatedArray holds packed codes. Call mx.dequantize.")


def is_packed(x: Any) -> bool:
    return isinstance(x, MXArray | RotatedArray)
