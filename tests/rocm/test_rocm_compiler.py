"""What happens when the compiler is missing, fails or is asked twice."""

import dataclasses
import functools
import importlib.metadata
import pickle
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_mx as mx
from jax_mx.lowering_rules.explain import explain, outcome_of
from jax_mx.lowering_rules.rocm import builder, compiler, linker, targets
from jax_mx.lowering_rules.rocm.values import F32, I32

X = jax.ShapeDtypeStruct((64, 64), jnp.float32)
Q = jax.eval_shape(lambda x: mx.quantize(x, mx.mxfp4), X)


def choice(function, *args, mode="auto", arch=None):
    with mx.use_backend(mode, rocm_arch=arch):
        return explain(function, *args, platform="rocm")[-1]


@pytest.fixture(autouse=True)
def _really_compiles(monkeypatch):
    monkeypatch.setenv("JAX_MX_CACHE_DIR", "off")


@pytest.fixture
def fresh_compiler(monkeypatch):
    """No running compiler, and an empty cache."""
    monkeypatch.setattr(compiler, "_translate", functools.cache(compiler._translate.__wrapped__))
    monkeypatch.setattr(compiler, "_worker", None)
    x = jax.ShapeDtypeStruct((7, 7, 96), jnp.float16)
    return lambda: choice(mx.fake_quantize, x, mx.mxfp4, arch="gfx950")


@pytest.mark.parametrize(("version", "found"), [(None, "not installed"), ("0.4.0", "0.4.0")])
def test_without_the_extra_the_lowering_is_portable_and_warns(
    fresh_compiler, monkeypatch, version, found
):
    def installed(name):
        if version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(importlib.metadata, "version", installed)
    with pytest.warns(RuntimeWarning, match=rf"{found}.*jax-mx\[rocm\]"):
        assert fresh_compiler().kernel is None


def test_a_compiler_that_hangs_is_stopped(fresh_compiler, monkeypatch):
    monkeypatch.setattr(compiler, "TIMEOUT_SECONDS", 0.001)
    with pytest.warns(RuntimeWarning, match="did not finish"):
        assert fresh_compiler().kernel is None
    assert compiler._worker.process.poll() is not None


def test_a_compiler_that_nobody_stops_ends_by_itself():
    request = {"source": widening_program("gfx950").source, "output": "isa", "chip": "gfx950"}
    request |= {"wave": 64, "features": "", "toolkit": "", "seconds": 0.001}
    command = [sys.executable, "-P", compiler._SCRIPT]
    done = subprocess.run(command, input=pickle.dumps(request), capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGALRM, b"")


def test_a_failed_compilation_is_not_repeated(fresh_compiler, monkeypatch):
    monkeypatch.setattr(compiler, "TIMEOUT_SECONDS", 0.001)
    workers = []
    for _ in range(2):
        with pytest.raises(compiler.CompilerError, match="did not finish"):
            compiler.compile_program(widening_program("gfx950"))
        workers.append(compiler._worker)
    assert workers[0] is workers[1]


def test_a_compiler_that_cannot_start_is_tried_again(fresh_compiler, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "absent"))
        patch.setattr(compiler.tempfile, "tempdir", str(tmp_path))
        with pytest.raises(compiler.CompilerError, match=r"could not be started.*absent"):
            compiler.compile_program(widening_program("gfx950"))
    assert not list(tmp_path.iterdir())
    assert compiler.compile_program(widening_program("gfx950")).image.startswith(b"\x7fELF")


def test_without_a_linker_the_lowering_is_portable_and_warns(fresh_compiler, monkeypatch):
    monkeypatch.setattr(linker, "_candidates", list)
    with pytest.warns(RuntimeWarning, match="ld.lld is neither.*set ROCM_PATH"):
        assert fresh_compiler().kernel is None


def widening_program(arch):
    kernel = builder.Builder("widen", targets.TARGETS[arch], 1, 64)
    buffer, offset = kernel.buffer(64 * 128), kernel.thread * 128
    operands = buffer.load(offset, I32[6]), buffer.load(offset + 24, F32)
    buffer.store(offset, builder.intrinsic("amdgcn.cvt.scalef32.pk32.f32.fp6", F32[32], *operands))
    return kernel.finish()


def test_a_compiler_crash_is_an_exception_and_the_next_kernel_compiles():
    """LLVM aborts on an instruction that the target lacks."""
    with pytest.raises(compiler.CompilerError, match=r"(?s)died with status.*scalef32"):
        compiler.compile_program(widening_program("gfx942"))
    with pytest.raises(compiler.CompilerError, match="refused widen for gfx950"):
        compiler.compile_program(dataclasses.replace(widening_program("gfx950"), source="nonsense"))
    assert compiler.compile_program(widening_program("gfx950")).image.startswith(b"\x7fELF")


def test_kernels_are_cached_and_dumped(tmp_path, monkeypatch):
    first = outcome_of(choice(mx.dequantize, Q, arch="gfx950")).binary
    monkeypatch.setenv("JAX_MX_DUMP_DIR", str(tmp_path / "new"))
    assert outcome_of(choice(mx.dequantize, Q, arch="gfx950")).binary.image is first.image
    dumped = {path.suffix: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert dumped == {".mlir": first.program.source.encode(), ".hsaco": first.image}
    assert b"gpu.module" in dumped[".mlir"] and b"arith.scaling_extf" in dumped[".mlir"]


def test_an_error_that_llvm_only_prints_is_an_exception():
    """It finds no register for this vector, and would leave out what depends on it."""
    kernel = builder.Builder("held", targets.TARGETS["gfx950"], 1, 64)
    buffer, offset, type = kernel.buffer(256), kernel.thread * 4, I32[1]
    assembly = f'llvm.inline_asm has_side_effects "", "=v,0" {buffer.load(offset, type)}'
    buffer.store(offset, kernel.emit(f"{assembly} : ({type}) -> {type}", type) + 1)
    with pytest.raises(compiler.CompilerError, match="refused held for gfx950"):
        compiler.compile_program(kernel.finish())
