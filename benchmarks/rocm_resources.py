"""Report what the ROCm kernels use, from their code objects. It needs no GPU and times nothing.

    python benchmarks/rocm_resources.py [--arch gfx950]

The last two columns describe the loop over K: its matrix instructions per KiB that it loads from
global memory, and the floating-point operations that this makes per byte.
"""

import argparse
import re
import sys

import jax
import jax.numpy as jnp

import jax_mx as mx
from jax_mx.backend import ROCM_ARCHS
from jax_mx.lowering_rules.explain import outcome_of
from jax_mx.lowering_rules.rocm import resources
from jax_mx.lowering_rules.rocm.targets import TARGETS

SIZE = 8192
FNUZ = mx.Format("e4m3fnuz")
COLUMNS = "target|operation|VGPRs|SGPRs|LDS bytes|scratch|waves/SIMD|matrix instr./KiB|FLOP/byte"


def name(format):
    return "bf16" if format is None else "e4m3fnuz" if format == FNUZ else format.name


def operand(format, rows=SIZE):
    dense = jax.ShapeDtypeStruct((rows, SIZE), jnp.bfloat16)
    return dense if format is None else jax.eval_shape(lambda x: mx.quantize(x, format), dense)


def operations(arch):
    """A label, a function and its arguments for each row of the table."""
    has_fnuz = TARGETS[arch].is_native(FNUZ.element)
    native = [FNUZ] if has_fnuz else [mx.mxfp8, mx.mxfp6_e2m3, mx.mxfp4, mx.nvfp4]
    products = [(format, format, SIZE) for format in native]
    for a, b, rows in [*products, (None, mx.mxfp4, SIZE), (None, mx.mxfp4, 8)]:
        label = f"{name(a)} x {name(b)}" + (f", M = {rows}" if rows != SIZE else "")
        yield label, lambda x, w: x @ w.T, operand(a, rows), operand(b)
    format = FNUZ if has_fnuz else mx.mxfp4
    yield f"quantize {name(format)}", mx.quantize, operand(None), format
    yield f"dequantize {name(format)}", mx.dequantize, operand(format)


def intensity(binary):
    loop = resources.main_loop(binary) or resources.assembly(binary)  # It may be unrolled.
    if not (count := resources.matrix_instructions(loop)):
        return "", ""
    per_byte = count / (resources.bytes_loaded(loop) * binary.program.target.wave)
    m, n, k = map(int, re.search(r"(\d+)x(\d+)x(\d+)", binary.program.name).groups())
    return f"{1024 * per_byte:.2f}", f"{2 * m * n * k * per_byte:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--arch", choices=ROCM_ARCHS, help="one target instead of all")
    chosen = parser.parse_args().arch
    print("|", " | ".join(COLUMNS.split("|")), "|\n" + "| --- " * len(COLUMNS.split("|")) + "|")
    for arch in [chosen] if chosen else ROCM_ARCHS:
        for label, function, *arguments in operations(arch):
            with mx.use_backend("auto", rocm_arch=arch):
                choice = mx.explain(function, *arguments, platform="rocm")[-1]
            if choice.kernel is None:
                sys.exit(str(choice))
            binary = outcome_of(choice).binary
            used = vars(resources.resources(binary)).values()
            print("|", " | ".join(map(str, [arch, label, *used, *intensity(binary)])), "|")


if __name__ == "__main__":
    main()
