"""The files beside the weights that make a folder a usable model."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from jax_mx.checkpoints import documents

PATTERNS = (
    "tokenizer*",
    "tekken.json",
    "vocab.*",
    "vocab-*.json",
    "*_vocab.json",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "normalizer.json",
    "emoji.json",
    "byte_maps.json",
    "word_pronunciation.json",
    "word_shape.json",
    "*.spm",
    "*.tokenizer",
    "*.model",
    "*.tiktoken",
    "*_tokens*.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "*processor_config.json",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
_IMPORT = re.compile(rb"^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)


def _code(home: Path) -> set[Path]:
    """The modules that a config names, and those they import. Other scripts may be private."""
    wanted: list[str] = []
    for file in filter(Path.is_file, home.glob("*config.json")):
        config = documents.read(file)
        pipelines = documents.entries(config.get("custom_pipelines"))
        classes = [documents.lookup(pipeline, "impl") for pipeline in pipelines]
        for part in (config, *config.values()):
            for entry in documents.entries(documents.lookup(part, "auto_map")):
                classes += entry if isinstance(entry, list) else [entry]
        wanted += [name.rpartition(".")[0] for name in classes if isinstance(name, str)]
    found: set[Path] = set()
    while wanted:
        if not re.fullmatch(r"[\w-]{1,99}(\.\w{1,99}){0,9}", module := wanted.pop()):
            continue
        path = home.joinpath(*module.split("."))
        for file in {path.with_suffix(".py"), path / "__init__.py"} - found:
            if file.is_file():
                found.add(file)
                package = file.parent.relative_to(home).parts
                for origin, names in _IMPORT.findall(file.read_bytes()):
                    parent = [*package, *filter(None, [origin.decode()])]
                    wanted += [".".join(parent)]
                    wanted += [".".join([*parent, x.decode()]) for x in re.findall(rb"\w+", names)]
    return found


def listed(home: Path) -> set[Path]:
    """Relative to `home`."""
    files = {file for pattern in PATTERNS for file in home.glob(pattern) if file.is_file()}
    return {file.relative_to(home) for file in files | _code(home)}


def copy(home: Path, folder: Path) -> None:
    for file in listed(home):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(home / file, folder / file)
