"""`save`, `load` and `describe`: between files and arrays in memory."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_mx import checks
from jax_mx.array import MXArray, RotatedArray, checked, is_packed
from jax_mx.checkpoints import rotations
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint, Lazy
from jax_mx.checkpoints.reading import open_checkpoint
from jax_mx.checkpoints.writing import choose_layout, write_checkpoint


def _lazy(name: str, leaf: Any) -> Lazy:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"save: {name!r} is being traced. Call mx.save outside jit and vmap.")
    if isinstance(leaf, bool | int | float | np.generic):
        leaf = np.asarray(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray):
        raise TypeError(f"save: {name!r} is a {type(leaf).__name__}. Only arrays can be saved.")
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise TypeError(f"save: {name!r} is a random key. Save its jax.random.key_data.")
    return Lazy(leaf.shape, leaf.dtype, lambda: np.asarray(leaf), "save")


def _flatten(where: object, tree: Any) -> Checkpoint:
    checkpoint = Checkpoint({})
    leaves = jax.tree.leaves_with_path(tree, is_packed)
    for keys, leaf in leaves:
        if not keys:
            raise TypeError("save: tensors need names. Pass a pytree, such as {'weight': w}.")
        name = jax.tree_util.keystr(keys, simple=True, separator=".")
        if name in checkpoint.tensors:
            raise problem(where, name, "is the name of two leaves of the tree.")
        if isinstance(leaf, RotatedArray):
            checkpoint.rotated_arrays[name], leaf = rotations.record(leaf), leaf.packed
        if isinstance(leaf, MXArray):
            checked(f"save: {name!r}", leaf)
        checkpoint.tensors[name] = jax.tree.map(lambda x, name=name: _lazy(name, x), leaf)
    return checkpoint


def save(
    path: str | os.PathLike[str],
    tree: Any,
    *,
    layout: str | None = None,
    rotation: rotations.Rotation = None,
) -> None:
    """Write a pytree of `MXArray`s and ordinary arrays, named by their paths joined with dots.

    `path` ends in ".safetensors" or ".gguf", or is a folder, which gets model.safetensors and
    config.json. `layout` is "jax-mx" (the default, which holds any `MXArray`), "gpt-oss",
    "compressed-tensors", "modelopt", "quark", "gguf" or "dense". A layout that cannot hold a tensor
    exactly raises `CheckpointError`, as does an empty tree. The write is atomic: if it fails, an
    existing file stays whole. Missing folders are made.

    A `RotatedArray` is stored with its rotation. For weights that you rotated yourself, along their
    input axis and without a key, `rotation` records the `size` given to `mx.hadamard`: one for
    every `MXArray`, or a dict of sizes by name. Only the "jax-mx" layout takes either.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"layer": {"weight": mx.quantize(jnp.ones((4, 64)), mx.mxfp4)}})
    ...     load(folder)
    {'layer.weight': MXArray(float32[4,64], mxfp4, axis=-1)}
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, then the tree. Got a {type(path).__name__}.")
    path = os.path.expanduser(path)
    chosen = choose_layout(path, layout)
    checkpoint = _flatten(path, tree)
    if not checkpoint.tensors:
        raise problem(path, None, f"the tree, a {type(tree).__name__}, holds no array to save.")
    checkpoint.rotation = rotations.per_tensor(path, rotation, checkpoint)
    write_checkpoint(path, checkpoint, chosen)


def _array(tensor: Lazy) -> jax.Array | np.ndarray:
    array = tensor.read()
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    return array if narrowed else jax.device_put(array)


def load(
    path: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    rotation: rotations.Rotation = None,
) -> dict[str, Any]:
    """Read a file, a sharded folder or a Hugging Face hub id into a flat dict of arrays.

    The layout is recognised, unless `layout` names it. Packed tensors come back as `MXArray`s under
    the names of their dense tensors, with `dtype`, or else the one that the file records, or else
    f32. Other tensors keep their dtype; those of 64 bits are NumPy arrays unless JAX has x64 on.

    A `RotatedArray` comes back as one. If `save` was given a `rotation`, which `describe` tells,
    the same one must be given here. A damaged or ambiguous checkpoint raises `CheckpointError`, and
    a missing one `FileNotFoundError`.

    To get a nested tree back, look each leaf up by the name that `save` gave it:

    >>> import functools, tempfile
    >>> params = {"layers": [{"kernel": jnp.ones((64, 4))}]}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, mx.quantize_tree(params, mx.mxfp4))
    ...     tensors = load(folder)
    >>> name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    >>> jax.tree.map_with_path(lambda keys, _: tensors[name(keys)], params)
    {'layers': [{'kernel': MXArray(float32[64,4], mxfp4, axis=-2)}]}
    """
    wanted = None if dtype is None else checks.wide_dtype("load", "dtype", dtype)
    checkpoint = open_checkpoint(path, layout)
    rotations.check_expected(os.fspath(path), rotation, checkpoint)
    for name, q in checkpoint.packed.items():
        stored = q.dtype if wanted is None else wanted
        wide = checks.wide_dtype(f"load: {os.fspath(path)}: {name!r}", "dtype", stored)
        checkpoint.tensors[name] = dataclasses.replace(q, dtype=wide)
    tensors = jax.tree.map(_array, checkpoint.tensors)
    for name, entry in checkpoint.rotated_arrays.items():
        tensors[name] = rotations.wrap(tensors[name], entry)
    return tensors


def describe(path: str | os.PathLike[str], *, layout: str | None = None) -> dict[str, Any]:
    """Summarise what `load` would return from the headers alone, as plain JSON values.

    The keys are "layout", "files", "rotation" (the argument that `load` needs), "rotated_arrays"
    (the "size", "seed" and "length" of each `RotatedArray`), "transposed" (the weights whose input
    axis the `jax-mx` command moved to the end) and "tensors", which gives the "shape", "dtype",
    "format", "axis" and "nbytes" of each. A dense tensor has no format or axis.
    `path` and `layout` are those of `load`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"w": mx.quantize(jnp.ones((4, 64)), mx.mxfp4)}, rotation=32)
    ...     describe(folder)["rotation"]
    {'w': 32}
    """
    checkpoint = open_checkpoint(path, layout)
    return {
        "layout": checkpoint.layout,
        "files": [str(file) for file in checkpoint.files],
        "rotation": checkpoint.rotation,
        "rotated_arrays": checkpoint.rotated_arrays,
        "transposed": checkpoint.transposed,
        "tensors": {
            name: {
                "shape": list(x.shape),
                "dtype": x.dtype.name,
                "format": x.format.name if isinstance(x, MXArray) else None,
                "axis": x.axis if isinstance(x, MXArray) else None,
                "nbytes": x.nbytes,
            }
            for name, x in sorted(checkpoint.tensors.items())
        },
    }
