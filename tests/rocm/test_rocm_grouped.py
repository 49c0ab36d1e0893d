"""The modelled grouped products, each one launch, against float64 group by group."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_is_product
from modelled import ARCHS, lower
from products import E4M3, FNUZ, FP4, FP8_128, operand

import jax_mx as mx


def grouped(x, w, sizes):
    return mx.grouped_matmul(x, w, sizes, preferred_element_type=jnp.float32)


def assert_by_group(y, x, w, sizes):
    edges = np.cumsum([0, *sizes])
    for group, rows in enumerate(map(slice, edges[:-1], edges[1:])):
        if sizes[group]:
            assert_is_product(y[rows], x[rows], w[group], f"group {group}")
    np.testing.assert_array_equal(y[edges[-1] :], 0)


@pytest.mark.parametrize(
    ("arch", "left", "right", "rows", "sizes", "kernel"),
    [
        *((arch, None, FP4, 20, (7, 0, 11), "_small_") for arch in ARCHS),
        *((arch, "float32", mx.nvfp4, 150, (1, 70, 0, 33), "tile") for arch in ARCHS),
        ("gfx950", None, FP4, 40, (0, 35, 5), "_small_"),
        ("gfx950", None, FP4, 5, (1, 0, 1, 1, 0, 0, 1, 1), "_small_"),
        ("gfx950", E4M3, FP4, 100, (33, 2, 65), "scaled_mfma"),
        ("gfx950", None, FP8_128, 70, (0, 0), "tile"),
        ("gfx950", None, None, 20, (7, 9, 4), "bf16t"),
        ("gfx942", FNUZ, FNUZ, 100, (40, 50), "_fp8_"),
    ],
    ids=str,
)
def test_each_group_meets_its_own_expert(gpu, arch, left, right, rows, sizes, kernel):
    x, w = operand(left, (rows, 288), 1), operand(right, (len(sizes), 24, 288), 2).mT
    before = gpu.count("hipModuleLaunchKernel")
    assert_by_group(gpu.run(arch, grouped, x, w, np.int32(sizes)), x, w, sizes)
    assert gpu.count("hipModuleLaunchKernel") == before + 1
    assert kernel in gpu.kernels[0], gpu.kernels


@pytest.mark.parametrize("arch", ARCHS)
def test_both_gradients(gpu, arch):
    sizes = (3, 0, 290, 40)
    x, g = operand("f4", (340, 40), 1), operand("f4", (340, 27), 3)
    w = operand(FP4, (4, 27, 40), 2).mT
    x = np.concatenate([x[:333], np.full((7, 40), np.nan, "f4")])  # These are in no group.

    def gradients(x, w, g):
        _, to_x = jax.vjp(lambda x: grouped(x, w, jnp.array(sizes)), x)
        _, to_w = jax.vjp(lambda w: grouped(x, w, jnp.array(sizes)), jnp.zeros(w.shape))
        return *to_x(g), *to_w(g)

    dx, dw = gpu.run(arch, gradients, x, w, g)
    assert_by_group(dx, g, w.mT, sizes)
    edges = np.cumsum([0, *sizes])
    for group, rows in enumerate(map(slice, edges[:-1], edges[1:])):
        assert_is_product(dw[group], x[rows].T, g[rows], f"group {group}")


def test_the_gradient_in_x_reads_dense_experts_in_place(gpu):
    w, g, sizes = operand(None, (3, 40, 27), 2), operand(None, (50, 27), 3), np.int32([20, 0, 25])

    def gradient(w, g):
        return jax.vjp(lambda x: grouped(x, w, sizes), jnp.zeros((50, 40)))[1](g.astype("f4"))[0]

    assert_by_group(gpu.run("gfx950", gradient, w, g), g, w.mT, sizes)
    assert "transpose" not in lower("gfx950", gradient, w, g)[0].as_text()


def test_precision_allows_one_pass(gpu):
    x, w, sizes = operand("f4", (70, 96), 1), operand(FP4, (2, 24, 96), 2).mT, np.int32([30, 35])
    y = gpu.run("gfx950", lambda x, w: mx.grouped_matmul(x, w, sizes, precision="bfloat16"), x, w)
    assert_by_group(y, x.astype(jnp.bfloat16), w, sizes)


@pytest.mark.parametrize(
    "recipe", [mx.recipes.mxfp8, mx.recipes.weight_only(FP4)], ids=["mxfp8", "weights"]
)
def test_training_in_bf16_takes_one_pass_for_each_product(recipe):
    def loss(x, w):
        return mx.grouped_matmul(x, w, jnp.array([30, 34]), recipe=recipe).sum()

    x, w = operand(None, (64, 96), 1), operand(None, (2, 96, 32), 2)
    names = [b.program.name for b in lower("gfx950", jax.value_and_grad(loss, (0, 1)), x, w)[1]]
    products = [name for name in names if name.startswith("grouped")]
    assert len(products) == 3 and not any("bf16x" in name for name in products), names


def test_an_infinity_stays_one_against_f32_experts(gpu):
    x, w, sizes = np.ones((60, 40), "f4"), np.ones((2, 40, 24), "f4"), np.int32([25, 30])
    x[27, 3] = np.inf

    def function(x, w):
        y, pull_back = jax.vjp(lambda w: grouped(x, w, sizes), w)
        return y, *pull_back(jnp.ones_like(y))

    y, dw = gpu.run("gfx950", function, x, w)
    np.testing.assert_array_equal(y[:55], x[:55] @ w[0])
    np.testing.assert_array_equal(dw[..., 0], [x[:25].sum(0), x[25:55].sum(0)])


def test_a_nan_in_one_expert_reaches_no_other_row(gpu):
    x, w, sizes = operand(E4M3, (90, 128), 1), operand(FP4, (3, 24, 128), 2), np.int32([30, 20, 30])
    expected = np.array(gpu.run("gfx950", grouped, x, w.mT, sizes))
    expected[50:80, 5] = np.nan
    w = dataclasses.replace(w, scales=w.scales.at[2, 5, 1].set(255))
    np.testing.assert_array_equal(gpu.run("gfx950", grouped, x, w.mT, sizes), expected)


def test_experts_on_two_devices(gpu):
    mesh = jax.make_mesh((2,), ("experts",), (jax.sharding.AxisType.Explicit,))
    x, w, sizes = operand(None, (50, 64), 1), operand(FP4, (4, 24, 64), 2).mT, (20, 3, 0, 19)
    with jax.set_mesh(mesh):
        placed = jax.device_put(w, jax.P("experts"))
        y = gpu.run("gfx950", grouped, x, placed, np.int32(sizes))
    assert_by_group(np.asarray(y), x, w, sizes)
