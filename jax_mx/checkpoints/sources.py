"""From a file, a folder or a hub id to stored tensors and the model's config."""

from __future__ import annotations

import os
import re
from pathlib import Path

from jax_mx.checkpoints import companions, configs, documents
from jax_mx.checkpoints.configs import QUANTIZATION
from jax_mx.checkpoints.errors import problem, require
from jax_mx.checkpoints.layouts import LAYOUTS, dense, native
from jax_mx.checkpoints.model import Stored

CONTAINERS = {layout.container.SUFFIX: layout.container for layout in LAYOUTS.values()}
WEIGHTS = "model.safetensors"
# transformers looks only for the first stem. Our layout has the second where it would be misread.
STEMS = ("model", "jax_mx")
INDEX = ".index.json"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SHARD = re.compile(r"(.+)-(\d{5})(-of-(\d{5})\.\w+)")
_LFS_POINTER = b"version https://git-lfs"


def _download(repository: str) -> Path:
    hub = require("huggingface_hub")
    indexes = f"*.safetensors{INDEX}"
    wanted = ["*.safetensors", indexes, configs.CONFIG, configs.SIDE_FILES, "*.py"]
    # Where repositories keep the same weights in other forms.
    copies = ["*/*.safetensors*", "*/*.json", "*/*.model", "consolidated*"]
    try:
        folder = hub.snapshot_download(
            repository, allow_patterns=[*wanted, *companions.PATTERNS], ignore_patterns=copies
        )
        for index in Path(folder).glob(indexes):
            named = documents.entries(documents.read(index).get("weight_map"))
            if absent := sorted({x for x in map(str, named) if not Path(folder, x).exists()}):
                hub.snapshot_download(repository, allow_patterns=absent)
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


def _shard_set(path: Path) -> tuple[Path, str, str] | None:
    """What the names of a set such as `model-00001-of-00003.gguf` have in common."""
    match = _SHARD.fullmatch(path.name)
    return match and (path.parent, match[1], match[3])


def _with_siblings(files: list[Path]) -> list[Path]:
    """`files`, and the other shards of their sets. gpt-oss has a shard 0 besides 1 to n."""
    if not (sets := set(filter(None, map(_shard_set, files)))):
        return files
    beside = (x for folder in {file.parent for file in files} for x in folder.iterdir())
    return sorted({*files, *(x for x in beside if _shard_set(x) in sets)})


def _all_shards(path: Path) -> list[Path]:
    """The files of the set that `path` belongs to, going by its name."""
    if match := _SHARD.fullmatch(path.name):
        for number in range(1, int(match[4]) + 1):
            if not (shard := path.with_name(f"{match[1]}-{number:05}{match[3]}")).is_file():
                raise problem(shard, None, "this shard is missing.")
    return _with_siblings([path])


def weight_map(index: Path) -> dict[str, Path]:
    files = documents.read(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise problem(index, None, "has no weight_map.")
    for name, file in files.items():
        is_name = isinstance(file, str) and file.isprintable()
        if not is_name or Path(file).is_absolute() or ".." in Path(file).parts:
            cause = f"is said to be in {file!r}, which is not a file name in the index's folder."
            raise problem(index, name, cause)
    return {name: index.parent / file for name, file in files.items()}


def _index_of(path: Path) -> Path | None:
    """Like transformers, this passes over an index that has been left beside a single file."""
    if not path.is_dir():
        return path if path.name.endswith(INDEX) else None
    usual, indexes = path / (WEIGHTS + INDEX), list(path.glob(f"*.safetensors{INDEX}"))
    index = usual if usual in indexes else indexes[0] if len(indexes) == 1 else None
    if index and (path / WEIGHTS).exists():
        named = documents.entries(documents.read(index).get("weight_map"))
        return index if any(file in named for file in (WEIGHTS, f"./{WEIGHTS}")) else None
    return index


def _weight_files(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to read, and the file of each tensor according to an index."""
    if index := _index_of(path):
        named = weight_map(index)
        for name, file in named.items():
            if not os.path.isfile(file):
                raise problem(file, name, "is in this shard, which is missing.")
        return _with_siblings(sorted(set(named.values()))), named
    for file in (path / f"{stem}.safetensors" for stem in STEMS):
        if path.is_dir() and file.exists():
            return [file], {}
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


def home_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def read_stored(path: Path) -> tuple[Stored, list[Path]]:
    """The tensors of all shards with the config beside them, and the shards."""
    files, named = _weight_files(path)
    stored = Stored(files[0] if len(files) == 1 else path)
    for file in files:
        shard = _read_shard(file, files[0].suffix)
        own = shard.metadata.get(QUANTIZATION)
        if own is not None and stored.metadata.get(QUANTIZATION, own) != own:
            raise problem(file, None, f"has another {QUANTIZATION} than the shards before it.")
        for name, tensor in shard.tensors.items():
            stored.add(name, tensor)
        stored.metadata.update(shard.metadata)
        stored.gguf.update(shard.gguf)
        stored.types.update(shard.types)
    for name, file in named.items():
        if name not in stored.tensors:
            raise problem(file, name, "is missing, though the index lists it.")
    if not WEIGHTS.endswith(files[0].suffix):
        return stored, files
    stored.config, scheme = configs.read(home_of(path))
    if QUANTIZATION in stored.metadata:  # A file's own word counts for more than its neighbour's.
        stored.quantization = documents.parse(
            stored.where, stored.metadata[QUANTIZATION], QUANTIZATION
        )
    elif scheme.get("quant_method") not in (*native.LAYOUT.methods, *dense.LAYOUT.methods):
        stored.quantization = scheme  # Files of those two say so themselves.
    return stored, files
