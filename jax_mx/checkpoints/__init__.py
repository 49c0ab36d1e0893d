"""Checkpoints in our own layout and in those of other programs."""

from jax_mx.checkpoints.errors import CheckpointError
from jax_mx.checkpoints.trees import describe, load, save

__all__ = ["CheckpointError", "describe", "load", "save"]
