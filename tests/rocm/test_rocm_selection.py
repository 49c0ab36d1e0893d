"""Which lowering a ROCm program gets."""

import sys

import jax
import jax.numpy as jnp
import modelled
import pytest

import jax_mx as mx
from jax_mx.lowering_rules.explain import explain
from jax_mx.lowering_rules.rocm import resources, selection

X = jax.ShapeDtypeStruct((64, 64), jnp.float32)
Q = jax.eval_shape(lambda x: mx.quantize(x, mx.mxfp4), X)


def choice(function, *args, mode="auto", arch=None):
    with mx.use_backend(mode, rocm_arch=arch):
        return explain(function, *args, platform="rocm")[-1]


def square(q):
    return q @ q.T


@pytest.fixture
def devices(monkeypatch):
    return lambda *names: monkeypatch.setattr(selection, "device_architectures", lambda: set(names))


def test_the_target_comes_from_the_device_unless_one_is_named(devices):
    devices("gfx942")
    assert choice(mx.dequantize, Q).kernel.startswith("gfx942")
    assert choice(mx.dequantize, Q, arch="GFX950").kernel.startswith("gfx950")


@pytest.mark.parametrize(
    ("names", "reason"),
    [((), "no AMD GPU"), (("gfx90a",), "gfx90a has no kernels"), (("gfx942", "gfx950"), "differ")],
)
def test_without_a_known_device_the_lowering_is_portable(devices, names, reason):
    devices(*names)
    assert reason in choice(mx.dequantize, Q).reason


def test_gfx1250_needs_no_opt_in(devices):
    devices("gfx1250")
    large = jax.eval_shape(lambda: mx.quantize(jnp.ones((1024, 128)), mx.mxfp4))
    assert "wmma_32x16x128" in choice(square, large).kernel


@pytest.mark.parametrize(
    ("arch", "function", "reason"),
    [
        ("gfx942", lambda x: mx.quantize(x, mx.Format("e2m1", 1024), block_rows=64), "workgroup"),
        ("gfx950", lambda x: mx.quantize(x, mx.Format("e2m1", 256), scale_rule="mse"), "than 128"),
    ],
)
def test_what_has_no_kernel_says_why(arch, function, reason):
    assert reason in choice(function, X, arch=arch).reason
    with pytest.raises(ValueError, match=reason):
        choice(function, X, mode="kernel", arch=arch)


def test_a_kernel_that_spills_is_not_used(monkeypatch):
    spilling = resources.Resources(512, 0, scratch_bytes=4)
    monkeypatch.setattr(resources, "resources", lambda binary: spilling)
    assert "scratch memory" in choice(mx.dequantize, Q, arch="gfx950").reason


def test_float64_has_no_kernel(x64):
    assert "float64" in choice(mx.dequantize, Q, jnp.float64, arch="gfx950").reason


def test_an_exported_program_has_no_kernel():
    with mx.use_backend("auto", rocm_arch="gfx950"):
        exported = jax.export.export(jax.jit(mx.dequantize), platforms=["rocm"])(Q)
    assert "custom_call" not in exported.mlir_module()


def test_an_unknown_architecture_is_an_error():
    with pytest.raises(ValueError, match=r"'gfx90a'.*gfx950, gfx942, gfx1250"):
        mx.use_backend("auto", rocm_arch="gfx90a")


def test_the_environment_names_a_target_and_importing_starts_nothing():
    script = """
import sys, jax, jax_mx
assert "flydsl" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
print(jax_mx.backend.current_backend().rocm_arch)
"""
    command = ("env", "JAX_MX_ROCM_ARCH=gfx942", sys.executable, "-c", script)
    assert modelled.run_tool(*command).strip() == "gfx942"


def test_what_the_xla_backend_declines_gets_a_kernel():
    q = jax.eval_shape(lambda x: mx.quantize(x, mx.mxfp6_e2m3), X)
    assert "scaled_mfma" in choice(square, q, mode="xla", arch="gfx950").kernel
