"""The weight files of a model folder: how tensors are dealt among them, and which they replace."""

from __future__ import annotations

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from jax_mx.checkpoints import documents, sources
from jax_mx.checkpoints.errors import problem
from jax_mx.checkpoints.model import Lazy, Stored

SHARD_BYTES = 5 * 10**9
_PRODUCER = {"producer": "jax-mx"}


def replaceable(folder: Path) -> list[Path]:
    """The weights that a write to `folder` supersedes, with those that readers start from first."""
    files = [folder / f"{stem}.safetensors" for stem in sources.STEMS]
    for index in [file.with_name(file.name + sources.INDEX) for file in files]:
        if documents.lookup(documents.read(index), "metadata", "producer") == _PRODUCER["producer"]:
            named = sources.weight_map(index).values()
            files += [index, *sorted({file for file in named if file.parent == folder})]
    for other in sorted({*folder.glob("*.safetensors*")} - {*files}):
        cause = f"already holds {other.name!r}, which would be left stale. Choose another folder."
        raise problem(folder, None, cause)
    return files


def _dealt(out: Stored, limit: float) -> list[dict[str, Lazy]]:
    """In order, and with the parts of a layer together."""
    shards: list[dict[str, Lazy]] = []
    size = 0
    for _, run in itertools.groupby(out.tensors.items(), lambda x: x[0].rpartition(".")[0] or x[0]):
        tensors = dict(run)
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if not shards or size + nbytes > limit:
            shards, size = [*shards, {}], 0
        shards[-1].update(tensors)
        size += nbytes
    return shards


def split(
    out: Stored, folder: Path, stem: str, limit: float
) -> tuple[dict[str, Stored], dict[str, Any] | None]:
    """The files by name, and their index if there are several.

    No shard takes the name of a file in `folder`, so the old set stays whole until the index moves.
    """
    shards = _dealt(out, limit)
    if len(shards) < 2:
        return {f"{stem}.safetensors": out}, None
    for prefix in (stem, f"{stem}-b"):
        count = len(shards)
        names = [f"{prefix}-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        if not any((folder / name).exists() for name in names):
            break
    files = {
        name: dataclasses.replace(out, tensors=tensors, metadata={"format": "pt"})
        for name, tensors in zip(names, shards, strict=True)
    }
    files[names[0]].metadata = out.metadata
    total = sum(tensor.nbytes for tensor in out.tensors.values())
    weight_map = {name: file for file, shard in files.items() for name in shard.tensors}
    return files, {"metadata": {"total_size": total, **_PRODUCER}, "weight_map": weight_map}
