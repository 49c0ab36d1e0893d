"""From a transformers model to the names, metadata and vocabulary that llama.cpp runs."""

from jax_mx.checkpoints.llama_cpp.architectures import translated, without_tensor_scale

__all__ = ["translated", "without_tensor_scale"]
