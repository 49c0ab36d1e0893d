"""Compiling one kernel for large abstract operands, and reading its code object."""

import re

import jax
import jax.numpy as jnp
import modelled

import jax_mx as mx
from jax_mx.lowering_rules.rocm import resources

FNUZ = mx.Format("e4m3fnuz")


def array(dtype=jnp.float32, shape=(4096, 4096)):
    return jax.ShapeDtypeStruct(shape, dtype)


def operand(format, rows=4096):
    dense = array(jnp.bfloat16, (rows, 4096))
    return dense if format is None else jax.eval_shape(lambda x: mx.quantize(x, format), dense)


def compiled(arch, function, *args):
    """Lower for a target; return the kernel and its disassembly, having checked for scratch use."""
    lowered, (binary,) = modelled.lower(arch, function, *args)
    assert "custom_call @jax_mx_rocm_launch" in lowered.as_text()
    if arch == "gfx1250":  # LLVM 22 cannot decode the scale prefix that LLVM 24 encodes.
        text = "\n".join(resources.assembly(binary))
    else:
        text = modelled.run_tool("llvm-objdump-22", "-d", f"--mcpu={arch}", "-", input=binary.image)
    notes = modelled.run_tool("llvm-readelf-22", "--notes", "-", input=binary.image)
    reported = dict(re.findall(r"\.(\w+): +(\S+)", notes))
    used = resources.resources(binary)
    assert reported["target"].endswith(arch)
    assert used.vector_registers == int(reported["vgpr_count"])
    assert used.lds_bytes == int(reported["group_segment_fixed_size"])
    assert used.scratch_bytes == int(reported["private_segment_fixed_size"]) == 0
    assert "scratch_" not in text
    assert int(reported["kernarg_segment_size"]) == 8 * len(binary.program.sizes)
    return binary, text
