"""The search for an `ld.lld` that can link a code object."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SYSTEM_ROCM = Path("/opt/rocm")
TIMEOUT_SECONDS = 60.0

# An object with no sections, marked as the compiler marks its own. An old lld refuses the version.
_EMPTY_OBJECT = struct.pack(
    "<4s5B7xHHI3QI6H",
    *(b"\x7fELF", 2, 1, 1),  # 64 bits, little-endian.
    *(64, 4),  # The HSA ABI, with code objects of version 6.
    *(1, 224, 1, 0, 0, 0, 0x54C),  # Relocatable, for AMDGPU, for gfx942.
    *(64, 0, 0, 64, 0, 0),
)


class NoLinker(RuntimeError):
    """Nothing that was found can link. The message is a clause."""


class Linker(NamedTuple):
    path: Path
    stamp: str
    """A digest of its trial output, in which lld records its version."""


def find() -> Linker:
    """The first candidate that passes a trial: ROCm's own linkers, then those on PATH."""
    faults = []
    for path in dict.fromkeys(path.absolute() for path in _candidates()):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            outcome = _trial(path, path.stat().st_mtime_ns)
            if isinstance(outcome, Linker):
                return outcome
            faults.append(f"{path} {outcome}")
    problem = (
        f"no ld.lld here can link for AMD GPUs: {'; '.join(faults)}"
        if faults
        else "the linker ld.lld is neither in a ROCm installation nor on PATH"
    )
    raise NoLinker(f"{problem} (set ROCM_PATH, or install a recent lld)")


def install(path: Path, toolkit: Path) -> Path:
    """Put a linker where MLIR looks for one under `toolkit`."""
    link = toolkit / "llvm" / "bin" / "ld.lld"
    link.parent.mkdir(parents=True)
    link.symlink_to(path)
    return link


def _rocm_roots() -> Iterator[Path]:
    for variable in ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME"):
        if root := os.environ.get(variable):
            yield Path(root)
    for folder in sys.path:  # ROCm from pip.
        yield from _matches(folder, "_rocm_sdk_.*")
    yield SYSTEM_ROCM


def _candidates() -> Iterator[Path]:
    # A wheel cannot hold a symbolic link, so its `ld.lld` is a stub that starts `lld`. Some of
    # those stubs fail under MLIR, while `lld` itself does the job when it is called by that name.
    for root in _rocm_roots():
        for folder in (root / "llvm" / "bin", root / "lib" / "llvm" / "bin"):
            yield from (folder / "ld.lld", folder / "lld")
    folders = os.get_exec_path()
    yield from (Path(folder, "ld.lld") for folder in folders)
    versioned = [path for folder in folders for path in _matches(folder, r"ld\.lld-\d+")]
    yield from sorted(versioned, key=lambda path: -int(path.name.partition("-")[2]))


def _matches(folder: str, pattern: str) -> list[Path]:
    try:
        names = os.listdir(folder or os.curdir)
    except OSError:
        return []
    return [Path(folder, name) for name in sorted(names) if re.fullmatch(pattern, name)]


@functools.cache
def _trial(path: Path, modified: int) -> Linker | str:
    """Link as MLIR does, through a symbolic link and with a bare name as `argv[0]`."""
    with tempfile.TemporaryDirectory(prefix="jax_mx_rocm_") as name:
        source, result = Path(name, "empty.o"), Path(name, "empty.hsaco")
        source.write_bytes(_EMPTY_OBJECT)
        link = install(path, Path(name))
        try:
            done = subprocess.run(
                ["ld.lld", "-shared", str(source), "-o", str(result)],
                executable=link,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"did not finish in {TIMEOUT_SECONDS:g} s"
        except OSError as error:
            return f"did not start ({error.strerror})"
        if done.returncode:
            said = done.stderr.decode(errors="replace").replace(name, "").strip()
            return f"ended with status {done.returncode} ({said.partition(os.linesep)[0][:200]})"
        image = result.read_bytes() if result.exists() else b""
    if not image.startswith(b"\x7fELF"):
        return "wrote no code object"
    return Linker(path, hashlib.sha256(image).hexdigest())
