"""A process in which JAX's real ROCm plugin compiles for a GPU that is not there.

The plugin only has to load, so the ROCm libraries that it links are stand-ins whose functions all
fail. They would clash with the lane model's HIP, hence the process of its own.
"""

import collections
import ctypes
import functools
import importlib.metadata
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import modelled
import plugin_programs
from jax.experimental import topologies

import jax_mx as mx
from jax_mx.lowering_rules import dispatch
from jax_mx.lowering_rules.rocm.targets import TARGETS
from jax_mx.primitives.base import name_of

PACKAGES = ("jax-rocm7-pjrt", "jax-rocm7-plugin")
_OF_ROCM = re.compile(r"hip|roc(?!ess)|rccl|nccl|miopen|hsa|amd_?smi", re.IGNORECASE)
_NO_DEVICE = 100  # hipErrorNoDevice


class Compiled(NamedTuple):
    hlo: str
    scratch_bytes: int
    launches: collections.Counter
    """The launches in the optimized HLO, counted by the primitive that they came from."""
    without_kernel: list[str]
    """The uses of this library's primitives that were left to XLA."""
    thunks: str
    """XLA's listing of what it would run, nested by indentation."""


def what_is_missing():
    try:
        versions = {importlib.metadata.version(name).partition(".post")[0] for name in PACKAGES}
    except importlib.metadata.PackageNotFoundError:
        return "JAX's ROCm plugin is not installed: pip install '.[test-rocm-plugin]'"
    if versions != {jax.__version__}:
        return f"JAX's ROCm plugin is for JAX {min(versions)}, but this is {jax.__version__}"
    return None


def _load_stand_ins(folder):
    files = [x.locate() for name in PACKAGES for x in importlib.metadata.files(name)]
    listing = modelled.run_tool(
        "llvm-readelf-22", "--dynamic", "--dyn-syms", *(x for x in files if x.suffix == ".so")
    )
    symbols = set(filter(_OF_ROCM.search, re.findall(r"GLOBAL +DEFAULT +UND (\w+)", listing)))
    needed = set(filter(_OF_ROCM.search, re.findall(r"Shared library: \[(.+)\]", listing)))
    # A library without symbol versions satisfies any version. So one library, loaded first, has
    # every function, and the others only lend their names.
    functions = "".join(f"int {symbol}() {{ return {_NO_DEVICE}; }}\n" for symbol in symbols)
    for name, source in {"librocm_functions.so": functions, **dict.fromkeys(needed, "")}.items():
        options = ("-x", "c", "-", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{name}")
        modelled.run_tool("c++", *options, "-o", folder / name, input=source.encode())
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


def start(folder):
    from jax._src import hardware_utils

    _load_stand_ins(folder)
    hardware_utils.num_available_amd_gpus = lambda *_, **__: 1  # Or the plugin stays unregistered.
    jax.config.update("jax_platforms", "cpu")
    jax.devices()


@functools.cache
def _device(arch):
    """Roughly an Instinct GPU. Only XLA's choices for its own fusions depend on the figures."""
    target = TARGETS[arch]
    figures = {
        "threads_per_warp": target.wave,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"shared_memory_per_{x}": target.lds_bytes for x in ("block", "block_optin", "core")},
        **{f"registers_per_{x}_limit": 1 << 17 for x in ("block", "core")},
        **{f"block_dim_limit_{x}": (1 << 31) - 1 for x in "xyz"},
        "core_count": 256,
        "fpus_per_core": 128,
        "clock_rate_ghz": 2,
        "l2_cache_size": 4 << 20,
        "memory_bandwidth": 5 << 40,
        "device_memory_size": 192 << 30,
        "rocm_compute_capability": f'{{ gcn_arch_name: "{arch}" }}',
    }
    fields = " ".join(f"{name}: {value}" for name, value in figures.items())
    config = f'platform_name: "ROCM" gpu_device_info {{ {fields} }}'
    topology = topologies.get_topology_desc(platform="rocm", target_config=config, topology="1x1x1")
    return topology.devices[0]


def compile_program(arch, name, backend):
    function, arguments = plugin_programs.PROGRAMS[name]()
    place = jax.sharding.SingleDeviceSharding(_device(arch))
    origins, without_kernel = {}, []

    def record(primitive, avals, outcome):
        if hasattr(outcome, "binary"):
            origins[outcome.binary.digest] = name_of(primitive)
        else:
            why = getattr(outcome, "reason", None) or outcome.name
            without_kernel.append(f"{name_of(primitive)}({', '.join(map(str, avals))}): {why}")

    jax.clear_caches()  # A lowering that JAX remembers would go unobserved.
    token = dispatch.observer.set(record)
    try:
        with mx.use_backend(backend, rocm_arch=arch):
            lowered = jax.jit(function, in_shardings=place).lower(*arguments)
    finally:
        dispatch.observer.reset(token)
    with tempfile.TemporaryDirectory() as dump:
        compiled = lowered.compile({"xla_dump_to": dump})
        thunks = "".join(x.read_text() for x in Path(dump).glob("*thunk_sequence_after_*.txt"))
    # The code objects make up nearly all of the text.
    hlo = re.sub(r'image = "(?:[^"\\]|\\.)*+"', "image", compiled.as_text())
    launches = collections.Counter(origins[x] for x in re.findall(r'digest = "(\w+)"', hlo))
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Compiled(hlo, scratch, launches, without_kernel, thunks)
