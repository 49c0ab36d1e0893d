"""Random inputs, reference values and program inspection for the model tests."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jax_mx as mx
from jax_mx import RotatedArray


def normal(seed, *shape, scale=1.0):
    return jnp.asarray(np.random.default_rng(seed).normal(0, scale, shape), jnp.float32)


def dequantized(tree):
    """The dense tree on which the unedited function gives the expected result."""

    def is_packed(x):
        return isinstance(x, mx.MXArray | RotatedArray)

    return jax.tree.map(lambda x: mx.dequantize(x) if is_packed(x) else x, tree, is_leaf=is_packed)


def assert_close(actual, expected, tolerance=2e-5):
    """Equal up to the order of f32 sums, relative to each leaf's largest value."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.abs(e).max())


def primitives(fn, *args):
    """The name of every primitive in `fn`, at any depth."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return list(walk(jax.make_jaxpr(fn)(*args).jaxpr))


def float_sizes(compiled):
    """The number of elements of every wide float array in a compiled program."""
    shapes = re.findall(r"\b(?:f32|bf16|f16)\[([\d,]+)\]", compiled.as_text())
    return {int(np.prod([int(size) for size in shape.split(",")])) for shape in shapes}


def run_packed(fn, args, matrix_size):
    """Compile and call `fn`. With the CPU kernels, no float array may be as large as a matrix."""
    compiled = jax.jit(fn).lower(*args).compile()
    if jax.default_backend() == "cpu":
        assert max(float_sizes(compiled)) < matrix_size
    return compiled(*args)
