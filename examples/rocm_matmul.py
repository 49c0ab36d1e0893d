"""Print the MLIR and the AMD GPU instructions of one matrix product. No GPU is needed.

    python examples/rocm_matmul.py --arch gfx950 --lhs mxfp8 --rhs mxfp4

It needs the `rocm` extra and `ld.lld`.
"""

import argparse
import sys

import jax
import jax.numpy as jnp

import jax_mx as mx
from jax_mx.backend import ROCM_ARCHS
from jax_mx.formats import FORMATS
from jax_mx.lowering_rules.explain import outcome_of
from jax_mx.lowering_rules.rocm import resources


def operand(format: str, shape: tuple[int, int], axis: int) -> object:
    """Only the shapes matter, so nothing is allocated."""
    dense = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    if format == "bf16":
        return dense
    return jax.eval_shape(lambda x: mx.quantize(x, format, axis=axis), dense)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--arch", choices=ROCM_ARCHS, default="gfx950", help="the GPU (default: %(default)s)")
    named = {"type": str.lower, "metavar": "FORMAT", "help": "%(choices)s (default: %(default)s)"}
    add("--lhs", choices=[*FORMATS, "bf16"], default="mxfp8", **named)
    add("--rhs", choices=list(FORMATS), default="mxfp4", **named)
    sizes = "of an [M, K] by [K, N] product (default: 4096 each)"
    add("--shape", type=int, nargs=3, default=[4096] * 3, metavar=("M", "N", "K"), help=sizes)
    options = parser.parse_args()
    if min(options.shape) < 1:
        parser.error(f"--shape must be positive, got {options.shape}")

    m, n, k = options.shape
    a, b = operand(options.lhs, (m, k), axis=1), operand(options.rhs, (k, n), axis=0)
    with mx.use_backend("auto", rocm_arch=options.arch):
        (choice,) = mx.explain(mx.scaled_matmul, a, b, platform="rocm")
    if choice.kernel is None:
        sys.exit(str(choice))

    binary = outcome_of(choice).binary
    print(binary.program.source)
    print("\n".join(resources.assembly(binary)))
    print(f"\n{choice}\n{resources.resources(binary)}")


if __name__ == "__main__":
    main()
