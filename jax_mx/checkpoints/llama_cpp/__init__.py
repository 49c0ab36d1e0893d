"""From a transformers model to the names, metadata and vocabulary that llama.cpp runs."""

from jax_mx.checkpoints.llama_cpp.architectures import fitted, without_tensor_scale

__all__ = ["fitted", "without_tensor_scale"]
