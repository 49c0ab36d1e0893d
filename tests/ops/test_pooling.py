"""Pooling and argmax at the edges of the narrow formats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operator_reference import decoded, make, normal, pool

import jax_mx as mx
from jax_mx import ops

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def column(values, dtype):
    return np.array(values, dtype)[:, None]


@pytest.mark.parametrize(
    ("dtype", "value"), [(E4M3, 448), (E5M2, 1), (jnp.float4_e2m1fn, -6), (jnp.float32, 1)]
)
def test_a_constant_pools_to_itself_whatever_the_padding(dtype, value):
    x = np.full((45, 1), value, dtype)
    for y in jax.jit(lambda x: [f(x, (41,), None, "SAME") for f in (ops.avg_pool, ops.max_pool)])(
        x
    ):
        assert y.dtype == dtype
        np.testing.assert_array_equal(decoded(y), decoded(x))


def test_infinities_stay_and_padding_never_wins():
    x = column([-np.inf, -np.inf, np.inf, 1], E5M2)
    assert ops.max_pool(x, (2,), (2,), [(1, 1)]).ravel().tolist() == [-np.inf, np.inf, 1]
    assert ops.avg_pool(x, (2,), (2,)).ravel().tolist() == [-np.inf, np.inf]


def test_nan_wins_in_a_large_array():
    x = normal((1, 128, 64, 2)).astype(E4M3)
    x[0, 70, 9, 1] = np.nan
    largest, whole, index = jax.jit(
        lambda x: (ops.max_pool(x, (2, 2), (2, 2)), ops.max_pool(x, (128, 64)), ops.argmax(x))
    )(x)
    assert np.argwhere(np.isnan(decoded(largest))).tolist() == [[0, 35, 4, 1]]
    assert np.isnan(decoded(whole)).ravel().tolist() == [False, True]
    assert index == np.ravel_multi_index((0, 70, 9, 1), x.shape)


def test_batch_axes_are_optional_and_blocks_may_lie_along_space():
    q = make(mx.mxfp4, (2, 35, 3), axis=1)
    expected = pool(np.nanmax, decoded(q), (3,), (1,), [(0, 0)])
    one, mapped = jax.jit(
        lambda q: (ops.max_pool(q[1], (3,)), jax.vmap(lambda q: ops.max_pool(q, (3,)))(q))
    )(q)
    np.testing.assert_array_equal(one, expected[1])
    np.testing.assert_array_equal(mapped, expected)


@pytest.mark.parametrize(
    ("operator", "expected"), [(ops.avg_pool, [1, 0.5, 0.5]), (ops.max_pool, [1, 0, 1])]
)
def test_gradients_pass_straight_through(operator, expected):
    def loss(x):
        q = mx.quantize(x, mx.mxfp8, straight_through=True)
        return operator(q, (2,), (2,), [(1, 0)]).sum()

    assert jax.jit(jax.grad(loss))(column([1, 2, 3], np.float32)).ravel().tolist() == expected


def test_an_average_is_finite_where_its_sum_is_not():
    assert ops.avg_pool(column([1e38, 1e38], np.float32), (2,)).item() == np.float32(1e38)
    averages = ops.avg_pool(column([3e38, 3e38, np.inf, 1e-37, 1e-37], np.float32), (2,))
    assert averages.ravel().tolist() == np.float32([3e38, np.inf, np.inf, 1e-37]).tolist()


def test_a_narrow_gradient_warns_and_reaches_the_largest_value():
    with pytest.warns(mx.GradientWarning):
        gradient = jax.grad(lambda x: ops.max_pool(x, (2,)).astype(jnp.float32).sum())
        assert jax.jit(gradient)(column([1, 448], E4M3)).ravel().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((2, 2, 2),), "too many axes"),
        (((2, 2), (1,)), "one positive size per spatial axis"),
        (((0, 2),), "one positive size per spatial axis"),
        (((2, 2), None, "FULL"), "padding 'FULL'"),
        (((2, 2), None, [(2, 0), (0, 0)]), "padding alone"),
    ],
)
def test_bad_windows_are_refused(arguments, message):
    with pytest.raises(ValueError, match=f"avg_pool: .*{message}"):
        ops.avg_pool(np.ones((4, 4, 1), E4M3), *arguments)
