"""From a file, a folder or a hub id to stored tensors and the model's config."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from jax_mx.checkpoints import documents
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.layouts import LAYOUTS, dense, native
from jax_mx.checkpoints.model import Stored

CONTAINERS = {layout.container.SUFFIX: layout.container for layout in LAYOUTS.values()}
CONFIG = "config.json"
SIDE_FILES = "*quant_config.json"
WEIGHTS = "model.safetensors"
QUANTIZATION = "quantization_config"
TRANSPOSED = "jax_mx.transposed"
# The files that make a folder of weights a usable model.
COMPANIONS = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*_tokens*.json",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
    "LICENSE*",
)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD = re.compile(r"(.+)-(\d{5})(-of-(\d{5})\.\w+)")
_LFS_POINTER = b"version https://git-lfs"


def _download(repository: str) -> Path:
    hub = require("huggingface_hub")
    wanted = ["*.safetensors", "*.safetensors.index.json", CONFIG, SIDE_FILES, *COMPANIONS]
    copies = ["*/*", "consolidated*"]  # Where repositories keep the same weights in other forms.
    try:
        folder = hub.snapshot_download(repository, allow_patterns=wanted, ignore_patterns=copies)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{repository}: no such file or folder, and fetching it as a hub id failed: {error}"
        ) from error
    return Path(folder)


def locate(source: str | os.PathLike[str]) -> Path:
    """A local path, after a download if `source` is a string that can only be a hub id."""
    if not os.fspath(source):
        raise FileNotFoundError("The path of the checkpoint is empty.")
    path = Path(os.path.expanduser(source))
    if path.exists():
        return path
    local = path.suffix in CONTAINERS or path.parent.exists()
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not local:
        return _download(source)
    raise FileNotFoundError(f"{path}: no such file or folder.")


def _shard_set(path: Path) -> tuple[str, str] | None:
    """What the names of a set such as `model-00001-of-00003.gguf` have in common."""
    match = _SHARD.fullmatch(path.name)
    return match and (match[1], match[3])


def _with_siblings(files: list[Path]) -> list[Path]:
    """`files`, and the other shards of their sets. gpt-oss has a shard 0 besides 1 to n."""
    if not (sets := set(filter(None, map(_shard_set, files)))):
        return files
    return sorted({*files, *(x for x in files[0].parent.iterdir() if _shard_set(x) in sets)})


def _all_shards(path: Path) -> list[Path]:
    """The files of the set that `path` belongs to, going by its name."""
    if match := _SHARD.fullmatch(path.name):
        for number in range(1, int(match[4]) + 1):
            if not (shard := path.with_name(f"{match[1]}-{number:05}{match[3]}")).is_file():
                raise problem(shard, None, "this shard is missing.")
    return _with_siblings([path])


def _weight_map(index: Path) -> dict[str, Path]:
    files = documents.read(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise problem(index, None, "has no weight_map.")
    for name, file in files.items():
        if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
            raise problem(index, name, f"is said to be in {file!r}, which is not a file name.")
        if not os.path.isfile(index.parent / file):
            raise problem(index.parent / file, name, "is in this shard, which is missing.")
    return {name: index.parent / file for name, file in files.items()}


def _weight_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to read, and the file of each tensor according to an index."""
    if not path.is_dir():
        indexes = [path] if path.name.endswith(".index.json") else []
    elif (path / WEIGHTS).exists():
        return [path / WEIGHTS], {}
    else:
        indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) == 1:
        weight_map = _weight_map(indexes[0])
        return _with_siblings(sorted(set(weight_map.values()))), weight_map
    if not path.is_dir():
        return _all_shards(path), {}
    found = sorted(file for file in path.iterdir() if file.suffix in CONTAINERS)
    if not found:
        raise problem(path, None, f"holds no {' or '.join(CONTAINERS)} file.")
    if _all_shards(found[0]) != found:
        names = [file.name for file in found]
        raise problem(path, None, f"holds several checkpoints: {names}. Name one of them.")
    return found, {}


def _read_shard(file: Path, suffix: str) -> Stored:
    if file.suffix not in CONTAINERS or file.suffix != suffix:
        cause = f"is not a checkpoint that can be read. Those end in {' or '.join(CONTAINERS)}."
        raise problem(file, None, cause)
    if not file.is_file():
        raise problem(file, None, "is not a regular file.")
    with open(file, "rb") as start:
        if start.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise problem(
                file, None, "is a Git LFS pointer. Fetch the weights with `git lfs pull`."
            )
    return CONTAINERS[suffix].read(file)


def read_stored(path: Path) -> tuple[Stored, dict[str, Any], list[Path]]:
    """The tensors of all shards, the config.json beside them, and the shards."""
    files, weight_map = _weight_files(path)
    stored = Stored(files[0] if len(files) == 1 else path)
    for file in files:
        shard = _read_shard(file, files[0].suffix)
        scheme = shard.metadata.get(QUANTIZATION)
        if isinstance(scheme, str) and stored.metadata.get(QUANTIZATION, scheme) != scheme:
            raise problem(file, None, f"has another {QUANTIZATION} than the shards before it.")
        for name, tensor in shard.tensors.items():
            stored.add(name, tensor)
        stored.metadata.update(shard.metadata)
        stored.types.update(shard.types)
    for name, file in weight_map.items():
        if name not in stored.tensors:
            raise problem(file, name, "is missing, though the index lists it.")
    if not WEIGHTS.endswith(files[0].suffix):
        return stored, {}, files
    config = documents.read(files[0].with_name(CONFIG))
    quantization = config.pop(QUANTIZATION, None) or {}
    ours = (native.LAYOUT.quant_method, dense.LAYOUT.quant_method)
    if documents.lookup(quantization, "quant_method") in ours:
        quantization = {}  # Such files say so themselves, so the config is another's.
    if QUANTIZATION in stored.metadata:  # A file's own word counts for more than its neighbour's.
        quantization = documents.parse(
            stored.where, stored.metadata.pop(QUANTIZATION), QUANTIZATION
        )
    if not isinstance(quantization, dict):
        raise problem(files[0].parent / CONFIG, None, f"its {QUANTIZATION} is not an object.")
    stored.quantization = quantization
    return stored, config, files
