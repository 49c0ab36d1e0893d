"""`RotatedArray`: packed weights that remember their block Hadamard rotation."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_mx.array import HoldsMXArray, MXArray, dequantize
from jax_mx.primitives.checks import wide_dtype
from jax_mx.training import Hadamard, hadamard

_STATIC = {"static": True}


def rotate(x: jax.Array, rotation: Hadamard, axis: int) -> jax.Array:
    """Rotate along `axis`, in f32 or better, so that nothing is rounded before it is quantized."""
    key = None if rotation.seed is None else jax.random.key(rotation.seed)
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return hadamard(wide, axis=axis, size=rotation.size, key=key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RotatedArray(HoldsMXArray):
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

    def _dequantize(self, dtype: DTypeLike | None) -> jax.Array:
        dtype = wide_dtype("dequantize", "dtype", self.dtype if dtype is None else dtype)
        rotated = dequantize(self.packed, jnp.promote_types(self.dtype, jnp.float32))
        # The rotation is orthonormal, so its transpose, which `vjp` gives, undoes it.
        zeros = jnp.zeros_like(rotated, shape=self.shape)
        _, undo = jax.vjp(lambda x: rotate(x, self.hadamard, self.packed.axis), zeros)
        return undo(rotated)[0].astype(dtype)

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
