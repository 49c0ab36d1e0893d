"""What a layout may have no words for, kept in a file's metadata so that no conversion loses it."""

from __future__ import annotations

import collections
import dataclasses
import json
from typing import Any

from jax_mx.array import Activations
from jax_mx.checkpoints import documents
from jax_mx.checkpoints.containers import gguf
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Checkpoint, Stored

TRANSPOSED = "jax_mx.transposed"
SETTINGS = "jax_mx.settings"
GGUF = "jax_mx.gguf"
SCALED = "jax_mx.scaled_in_gguf"
KEYS = (TRANSPOSED, SETTINGS, GGUF, SCALED)


def record(checkpoint: Checkpoint, out: Stored, is_gguf: bool) -> None:
    if checkpoint.transposed:
        out.metadata[TRANSPOSED] = json.dumps({"names": checkpoint.transposed})
    groups = collections.defaultdict(list)
    for name, how in checkpoint.activations.items():
        groups[how].append(name)
    if groups or checkpoint.kv_cache:
        listed = [{"names": x, "inputs": how and how.as_json()} for how, x in groups.items()]
        settings = {"activations": listed, "kv_cache": checkpoint.kv_cache}
        out.metadata[SETTINGS] = json.dumps(settings)
    if is_gguf:
        out.gguf = checkpoint.gguf
    elif checkpoint.gguf:
        out.metadata[GGUF] = gguf.as_json(checkpoint.gguf)
        if scaled := sorted(checkpoint.scaled_in_gguf & checkpoint.tensors.keys()):
            out.metadata[SCALED] = json.dumps({"names": scaled})


def _names(value: Any, checkpoint: Checkpoint) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError("it lists no names")
    # Read as dense, a file shows only the parts of its weights.
    for name in value if checkpoint.packed else ():
        if name not in checkpoint.tensors:
            raise ValueError(f"it lists {name!r}, which is missing")
    return value


def _restored(key: str, value: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    if key == GGUF:
        return {"gguf": gguf.from_json(value)}
    if key == SCALED:
        return {"scaled_in_gguf": frozenset(_names(value["names"], checkpoint))}
    if key == TRANSPOSED:
        return {"transposed": sorted({*checkpoint.transposed, *_names(value["names"], checkpoint)})}
    activations = dict(checkpoint.activations)
    for group in value["activations"]:
        how = None if group["inputs"] is None else Activations.from_json(group["inputs"])
        activations |= dict.fromkeys(_names(group["names"], checkpoint), how)
    return {"activations": activations, "kv_cache": value["kv_cache"] and dict(value["kv_cache"])}


def restore(stored: Stored, checkpoint: Checkpoint) -> Checkpoint:
    for key in filter(stored.metadata.__contains__, KEYS):
        value = documents.parse(stored.where, stored.metadata[key], key)
        try:
            checkpoint = dataclasses.replace(checkpoint, **_restored(key, value, checkpoint))
        except (LookupError, TypeError, ValueError) as error:
            cause = f"its {key!r} metadata is damaged: {str(error)!r}."
            raise problem(stored.where, None, cause) from error
    return checkpoint
