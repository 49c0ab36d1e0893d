"""The `MXArray` class, and the checked views of it that the rest of the library reads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_mx.array.refusals import with_refusals
from jax_mx.formats import Format, as_format
from jax_mx.moves import indexing, shaping
from jax_mx.moves.stored import Stored
from jax_mx.primitives import checks
from jax_mx.primitives.matmul_shapes import Factor, matmul
from jax_mx.primitives.packing import Leaves, Packing, check_leaves, from_stored
from jax_mx.primitives.tangents import stored_bits
from jax_mx.primitives.tensor_scale import per_row

_STATIC = {"static": True}


@with_refusals
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MXArray:
    """A block-scaled array: a pytree of plain arrays, made by `quantize` or `from_packed`.

    It can be multiplied with `@`, indexed, reshaped, transposed and given to `mx.ops`. For all
    else, `jax.numpy` included, call `dequantize` first. `==` compares identity, not values.

    Every leaf stores the block axis last and the other axes in order, so `in_axes`, `scan` and a
    PartitionSpec address stored axes. Unflattening checks nothing; each use checks the leaves.
    The constructor is for unflattening only.

    >>> q = mx.quantize(jnp.ones((64, 4)), mx.mxfp4, axis=0)
    >>> q
    MXArray(float32[64,4], mxfp4, axis=-2)
    >>> q.data.shape, q.scales.shape, q.nbytes
    ((4, 32), (4, 2), 136)
    """

    data: jax.Array
    """uint8: the packed codes, padded with zeros to whole blocks."""
    scales: jax.Array
    """One per block: uint8 codes of E8M0 or E4M3 values, or f32."""
    tensor_scale: jax.Array | None
    """For E4M3 scales, the tensor's f32 scale, repeated to the shape `data.shape[:-1]`."""
    carrier: jax.Array | None
    """With `straight_through=True`, the wide leaf whose tangent is that of the values."""
    format: Format = dataclasses.field(metadata=_STATIC)
    """The element, the block size and the kind of scale."""
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    """The dtype of the source, which `dequantize` returns by default."""
    axis: int = dataclasses.field(metadata=_STATIC)
    """The block axis, counted from the end."""
    length: int | None = dataclasses.field(metadata=_STATIC)
    """The size of the block axis if its last block is ragged, else None."""

    @classmethod
    def from_packed(
        cls,
        data: ArrayLike,
        scales: ArrayLike,
        format: Format | str,
        *,
        axis: int = -1,
        length: int | None = None,
        tensor_scale: ArrayLike | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> MXArray:
        """Wrap packed codes and their scales, both with the block axis last.

        - `data`: uint8, laid out as by `pack` and padded to whole blocks. 8-bit elements may have
          their own dtype.
        - `scales`: one per block, as uint8 codes or in their float8 dtype, or f32 for f32 scales.
        - `axis`: where the block axis appears in `shape`.
        - `length`: the size of that axis, if its last block is ragged.
        - `tensor_scale`: for E4M3 scales, a scalar or one value per row. It is 1 if missing.
        - `dtype`: what `dequantize` returns by default.

        The values are differentiable in f32 scales and in the tensor scale.

        >>> data, scales = jnp.full(16, 0x21, jnp.uint8), jnp.array([128], jnp.uint8)
        >>> mx.dequantize(mx.MXArray.from_packed(data, scales, "mxfp4", length=3)).tolist()
        [1.0, 2.0, 1.0]
        """
        operation = "MXArray.from_packed"
        format = as_format(operation, format)
        data = checks.as_array(operation, "data", data)
        scales = checks.as_array(operation, "scales", scales)
        if format.element.bits == 8 and data.dtype == (format.element.dtype or jnp.int8):
            data = stored_bits(data)
        if scales.dtype.name in (f"float8_{format.scale}fn", f"float8_{format.scale}fnu"):
            scales = stored_bits(scales)
        axis = checks.axis_from_end(operation, axis, data.shape)
        if tensor_scale is not None or format.has_tensor_scale:
            given = 1.0 if tensor_scale is None else tensor_scale
            tensor_scale = per_row(operation, given, format, data.shape[:-1])
        leaves = Leaves(data, scales, tensor_scale, None)
        length = check_leaves(operation, leaves, format, axis, length).length
        dtype = checks.wide_dtype(operation, "dtype", dtype)
        return cls(*leaves, format, dtype, axis, length if length % format.block_size else None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, without padding."""
        length = packing_of("MXArray.shape", self).length
        return from_stored((*self.data.shape[:-1], length), self.axis)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.data.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all leaves, in bytes."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @property
    def T(self) -> MXArray:
        """The axes reversed. For a matrix this moves no data."""
        return self.transpose()

    @property
    def mT(self) -> MXArray:
        """The last two axes swapped. If one is the block axis this moves no data."""
        if self.ndim < 2:
            raise ValueError(f"MXArray.mT: needs at least two axes, got shape {self.shape}.")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> MXArray:
        """Permute the axes, or reverse them. If only the block axis changes place, no data moves.

        >>> mx.quantize(jnp.ones((2, 3, 32)), mx.mxfp4).transpose(2, 0, 1)
        MXArray(float32[32,2,3], mxfp4, axis=-3)
        """
        x = as_stored("MXArray.transpose", self)
        order = axes[0] if len(axes) == 1 else axes or None
        order = range(x.ndim)[::-1] if order is None else order
        return from_moved(shaping.transpose("MXArray.transpose", x, order))

    def reshape(self, *shape: Any) -> MXArray:
        """Reshape in row-major order, keeping every block whole.

        The block axis may stay, or be split or merged with the axes before it in whole blocks.

        >>> mx.quantize(jnp.ones((5, 128)), mx.mxfp4).reshape(5, -1, 64)
        MXArray(float32[5,2,64], mxfp4, axis=-1)
        """
        x = as_stored("MXArray.reshape", self)
        sizes = shape[0] if len(shape) == 1 else shape
        return from_moved(shaping.reshape("MXArray.reshape", x, sizes))

    def __getitem__(self, index: Any) -> MXArray:
        """Index as a JAX array does. The block axis takes only slices of whole blocks.

        >>> mx.quantize(jnp.ones((100, 64)), mx.mxfp4)[jnp.array([7, 7, 2]), 32:]
        MXArray(float32[3,32], mxfp4, axis=-1)
        """
        return from_moved(indexing.read("MXArray[...]", as_stored("MXArray[...]", self), index))

    @property
    def at(self) -> _At:
        """`q.at[index].set(values)` is a copy of `q` with another `MXArray` written at `index`.

        `q.at[index].get(out_sharding=...)` is `q[index]` with the given sharding. An index is
        as for a JAX array, but the block axis takes only static slices of whole blocks.

        >>> q = mx.ops.zeros((2, 3), mx.mxfp4).at[1].set(mx.quantize(jnp.ones(3), mx.mxfp4))
        >>> mx.dequantize(q).tolist()
        [[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]]
        """
        return _At(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[MXArray]:
        # Indices are clamped, so Python's fallback on __getitem__ would never stop.
        return (self[i] for i in range(len(self)))

    def __matmul__(self, other: MXArray | ArrayLike) -> jax.Array:
        return matmul(as_factor("a", self), as_factor("b", other), None, None)

    def __rmatmul__(self, other: ArrayLike) -> jax.Array:
        return matmul(as_factor("a", other), as_factor("b", self), None, None)

    def __repr__(self) -> str:
        try:
            shape = ",".join(map(str, self.shape))
        except (TypeError, ValueError):  # JAX also fills the leaves with specs, axes and markers.
            leaves = leaves_of(self)._asdict().items()
            shown = ", ".join(f"{name}={_brief(x)}" for name, x in leaves if x is not None)
            return f"MXArray({shown or 'no leaves'}, {self.format}, axis={self.axis})"
        flag = "" if self.carrier is None else ", straight_through=True"
        return f"MXArray({self.dtype}[{shape}], {self.format}, axis={self.axis}{flag})"


def _brief(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return repr(leaf)
    dtype = "float0" if leaf.dtype == jax.dtypes.float0 else leaf.dtype
    return f"{dtype}[{','.join(map(str, leaf.shape))}]"


@dataclasses.dataclass(frozen=True)
class _At:
    """What `q.at` and `q.at[index]` return."""

    array: MXArray
    index: Any = ...

    def __getitem__(self, index: Any) -> _At:
        return _At(self.array, index)

    def get(self, *, out_sharding: Any = None) -> MXArray:
        """Read `q[index]`. `out_sharding` is a `jax.P` or NamedSharding over the result's shape."""
        operation = "MXArray.at[...].get"
        x = as_stored(operation, self.array)
        return from_moved(indexing.read(operation, x, self.index, out_sharding))

    def set(self, values: MXArray, *, mode: Any = None, unique_indices: bool = False) -> MXArray:
        """Write `values`, of the same format. The options are those of a JAX array's `set`."""
        operation = "MXArray.at[...].set"
        x, update = as_stored(operation, self.array), as_stored(operation, values)
        return from_moved(indexing.write(operation, x, self.index, update, mode, unique_indices))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"MXArray.at[...] has `get` and `set` but no `{name}`. Arithmetic would "
            "round again, so do it on mx.dequantize(q[index]) and quantize the result."
        )


def leaves_of(q: MXArray) -> Leaves:
    return Leaves(q.data, q.scales, q.tensor_scale, q.carrier)


def packing_of(operation: str, q: Any) -> Packing:
    """Check that `q` is an `MXArray` whose leaves fit its static part, and describe them."""
    if isinstance(q, MXArray):
        return check_leaves(operation, leaves_of(q), q.format, q.axis, q.length)
    inside = jax.tree.leaves(q, is_leaf=lambda x: isinstance(x, MXArray))
    fix = "Make one with mx.quantize or mx.MXArray.from_packed."
    if any(isinstance(x, MXArray) for x in inside):
        fix = (
            "Pass the MXArray inside it, or use jax.tree.map with "
            "is_leaf=lambda x: isinstance(x, mx.MXArray)."
        )
    raise TypeError(f"{operation}: expected an MXArray, got {type(q).__name__}. {fix}")


def as_factor(name: str, x: Any) -> Factor:
    """Check an operand of `scaled_matmul`, packed or dense."""
    if isinstance(x, MXArray):
        packing = packing_of("scaled_matmul", x)
        return Factor(tuple(jax.tree.leaves(x)), packing, x.axis, x.shape, x.dtype)
    x = checks.float_array("scaled_matmul", name, x)
    return Factor((x,), None, -1, x.shape, x.dtype)


def as_stored(operation: str, q: Any) -> Stored:
    """Check `q`, and return the view of it that the moves work on."""
    length = packing_of(operation, q).length
    return Stored(leaves_of(q), q.format, q.dtype, q.axis, length)


def from_moved(x: Stored) -> MXArray:
    """Undo `as_stored`."""
    return MXArray(*x.leaves, x.format, x.dtype, x.axis, x.length if x.ragged else None)
