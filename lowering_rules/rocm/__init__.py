"""Kernels for AMD GPUs: built as MLIR for the shapes at hand, compiled, and launched by FFI."""

from jax_mx.backend import register_rocm_archs
from jax_mx.lowering_rules.dispatch import register_kernel
from jax_mx.lowering_rules.rocm import rules
from jax_mx.lowering_rules.rocm.targets import TARGETS
from jax_mx.primitives.dequantize import dequantize_p
from jax_mx.primitives.quantize import fake_quantize_p, quantize_p
from jax_mx.primitives.saturating_cast import saturating_cast_p
from jax_mx.primitives.scaled_matmul import scaled_matmul_p
from jax_mx.primitives.scaling_extf import scaling_extf_p
from jax_mx.primitives.scaling_truncf import scaling_truncf_p
from jax_mx.primitives.tensor_scale import tensor_scale_p

register_rocm_archs(TARGETS)
register_kernel(saturating_cast_p, "rocm", rules.saturating_cast)
register_kernel(scaling_truncf_p, "rocm", rules.scaling_truncf)
register_kernel(scaling_extf_p, "rocm", rules.scaling_extf)
register_kernel(tensor_scale_p, "rocm", rules.tensor_scale)
register_kernel(quantize_p, "rocm", rules.quantize)
register_kernel(fake_quantize_p, "rocm", rules.fake_quantize)
register_kernel(dequantize_p, "rocm", rules.dequantize)
register_kernel(scaled_matmul_p, "rocm", rules.scaled_matmul)
