"""The search for a linker, in mock installations of ROCm."""

import dataclasses
import functools
import shutil
import sys

import jax
import modelled
import pytest

import jax_mx as mx
from jax_mx.lowering_rules.rocm import compiler, linker

PIP = "site-packages/_rocm_sdk_core/lib/llvm/bin"

# It finds its neighbour from `argv[0]`, so it works from a shell but not as MLIR starts it.
STUB = r"""
#include <string>
#include <unistd.h>
int main(int, char** argv) {
  const std::string self = argv[0];
  if (self.find('/') == self.npos) return write(2, "no path in argv[0]\n", 19) > 0;
  return execv((self.substr(0, self.rfind('/')) + "/lld").c_str(), argv);
}
"""


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    path = tmp_path_factory.mktemp("stub") / "ld.lld"
    modelled.run_tool("c++", "-x", "c++", "-", "-o", path, input=STUB.encode())
    return path.read_bytes()


@pytest.fixture
def put(stub, tmp_path, monkeypatch):
    """On a machine with no linker, add a real one or else a program with the given content."""
    real = shutil.which("ld.lld-22")
    for variable in ("ROCM_ROOT", "ROCM_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "named"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(linker, "SYSTEM_ROCM", tmp_path / "opt")
    others = [folder for folder in sys.path if not linker._matches(folder, "_rocm_sdk_.*")]
    monkeypatch.setattr(sys, "path", [*others, str(tmp_path / "site-packages")])

    def put(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.symlink_to(real)
        else:
            path.write_bytes(content)
            path.chmod(0o755)
        return path

    return put


def test_the_order_is_the_named_rocm_then_pips_then_the_systems_then_path(put):
    names = (
        *("named/llvm/bin/ld.lld", "named/lib/llvm/bin/ld.lld", f"{PIP}/ld.lld"),
        "site-packages/_rocm_sdk_devel_linux_x86_64/lib/llvm/bin/ld.lld",
        *("opt/llvm/bin/ld.lld", "bin/ld.lld", "bin/ld.lld-22", "bin/ld.lld-9"),
    )
    for path in [*map(put, names)]:
        assert linker.find().path == path
        path.unlink()
    with pytest.raises(linker.NoLinker, match=r"neither.*set ROCM_PATH"):
        linker.find()


def test_a_kernel_links_beside_a_stub_that_only_works_from_a_shell(put, stub, monkeypatch):
    broken, real = put(f"{PIP}/ld.lld", stub), put(f"{PIP}/lld")
    assert "LLD" in modelled.run_tool(broken, "--version")
    assert linker.find().path == real
    monkeypatch.setenv("JAX_MX_CACHE_DIR", "off")
    monkeypatch.setattr(compiler, "_translate", functools.cache(compiler._translate.__wrapped__))
    monkeypatch.setattr(compiler, "_worker", None)
    x = jax.ShapeDtypeStruct((3, 32), "float32")
    (binary,) = modelled.lower("gfx950", lambda x: mx.fake_quantize(x, mx.mxfp4), x)[1]
    assert binary.image[:9] == linker._EMPTY_OBJECT[:9], "the trial has another ABI version"
    # The trial is right to refuse the stub: the compiler cannot use it either.
    compiler._worker.close()
    monkeypatch.setattr(linker, "find", lambda: linker.Linker(broken, ""))
    with pytest.raises(compiler.CompilerError, match="lld invocation failed"):
        compiler.compile_program(dataclasses.replace(binary.program, name="again"))
    compiler._worker.close()


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"#!/bin/sh\necho unknown ABI version >&2; exit 3", r"status 3 \(unknown ABI version\)"),
        (b"#!/bin/sh\nexit 0", "wrote no code object"),
        (b"#!/bin/sh\nwhile :; do :; done", "did not finish"),
        (b"#!/absent/python", "did not start"),
        (b"\x7fELF", "did not start"),
    ],
)
def test_a_broken_linker_is_named_or_else_passed_over(put, monkeypatch, content, fault):
    broken = put(f"{PIP}/ld.lld", content)
    with monkeypatch.context() as patch:
        if "finish" in fault:
            patch.setattr(linker, "TIMEOUT_SECONDS", 0.1)
        with pytest.raises(linker.NoLinker, match=f"{broken} .*{fault}"):
            linker.find()
    working = put("bin/ld.lld-22")
    assert linker.find().path == working


def test_the_stamp_follows_the_linkers_output_and_not_its_place(put):
    put("bin/ld.lld-22")
    first = linker.find()
    real = put(f"{PIP}/ld.lld")
    assert linker.find() == (real, first.stamp)
    other = put("named/llvm/bin/ld.lld", f'#!/bin/sh\nexec {real} --build-id "$@"'.encode())
    assert linker.find().path == other and linker.find().stamp != first.stamp
