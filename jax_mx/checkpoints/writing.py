"""Writing a checkpoint, one tensor at a time, to a file or a model folder."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_mx.array import MXArray
from jax_mx.checkpoints import atomic, documents, layouts, sources
from jax_mx.checkpoints.containers import safetensors
from jax_mx.checkpoints.errors import CheckpointError, problem
from jax_mx.checkpoints.layouts import LAYOUTS, Layout, dense
from jax_mx.checkpoints.model import Checkpoint, Stored, Tensor

# Called with the bytes just written and the bytes to write in all.
Progress = Callable[[int, int], object]


def _is_folder(destination: str | os.PathLike[str]) -> bool:
    path = Path(destination)
    return path.is_dir() or not path.suffix or os.fspath(destination).endswith(os.sep)


def choose_layout(destination: str | os.PathLike[str], layout: str | None) -> Layout:
    """The named layout, or else the default one for the extension."""
    if not os.fspath(destination):
        raise ValueError("The path to write is empty. Use '.' for the current folder.")
    suffix = safetensors.SUFFIX if _is_folder(destination) else Path(destination).suffix
    possible = [x for x in LAYOUTS.values() if suffix == x.container.SUFFIX]
    if not possible:
        endings = ", ".join(sources.CONTAINERS)
        cause = f"has an unknown extension. End the path in {endings}, or {os.sep} for a folder."
        raise problem(os.fspath(destination), None, cause)
    chosen = possible[0] if layout is None else layouts.named(layout)
    if chosen not in possible:
        cause = f"the {chosen.name} layout needs a path that ends in {chosen.container.SUFFIX}."
        raise problem(os.fspath(destination), None, cause)
    return chosen


def _signature(tensor: Tensor | None) -> Any:
    if isinstance(tensor, MXArray):
        return tensor.shape, tensor.format, tensor.axis
    return tensor and (tensor.shape, tensor.dtype)


def _plan(checkpoint: Checkpoint, layout: Layout, where: Path) -> Stored:
    """Decide what to store, and refuse whatever would not be read back as it is."""
    if not layout.records_rotation:
        for name in (*checkpoint.rotation, *checkpoint.rotated_arrays):
            cause = f"is rotated, which {layout.name} cannot record. Use the jax-mx layout."
            raise problem(where, name, cause)
    out = Stored(where)
    if checkpoint.layout and LAYOUTS[checkpoint.layout].container is layout.container:
        out.metadata.update(checkpoint.metadata)
    if checkpoint.transposed:
        out.metadata[sources.TRANSPOSED] = json.dumps({"names": checkpoint.transposed})
    layout.write(checkpoint, out)
    out.quantization = {"quant_method": layout.quant_method, **out.quantization}
    if not checkpoint.packed:
        out.quantization = {"quant_method": dense.LAYOUT.quant_method}
    if layout.container is safetensors:
        out.metadata["format"] = "pt"  # transformers refuses a file without it.
        out.metadata[sources.QUANTIZATION] = json.dumps(out.quantization)
    try:
        reread = layout.read(out).tensors
    except CheckpointError as error:
        raise CheckpointError(f"{error} A dense tensor has a name that the layout uses.") from error
    for name, tensor in checkpoint.tensors.items():
        renamed = name not in out.tensors and name not in reread  # An activation scale.
        if not renamed and _signature(reread.get(name)) != _signature(tensor):
            cause = f"would be read back from {layout.name} as something else. Rename it."
            raise problem(where, name, cause)
    return out


def _check_destination(checkpoint: Checkpoint, file: Path, folder: bool) -> None:
    shadows = file.name == sources.WEIGHTS  # A folder that has this file is read as it alone.
    for source in checkpoint.files:
        if file.exists() and file.samefile(source):
            raise problem(file, None, "is the input, which is never overwritten.")
        if shadows and file.parent.exists() and file.parent.samefile(source.parent):
            raise problem(file.parent, None, "holds the input, which is never overwritten.")
    if folder:
        for other in sorted(file.parent.glob("*.safetensors*")):
            if other != file:
                cause = f"already holds {other.name!r}, which would be left stale."
                raise problem(file.parent, None, cause + " Choose another folder.")


def _write_model_files(
    stage: Path, folder: Path, checkpoint: Checkpoint, layout: Layout, out: Stored
) -> None:
    for pattern in sources.COMPANIONS if checkpoint.files else ():
        for file in filter(Path.is_file, checkpoint.files[0].parent.glob(pattern)):
            shutil.copyfile(file, stage / file.name)
    config = dict(checkpoint.config or documents.read(folder / sources.CONFIG))
    config.pop(sources.QUANTIZATION, None)
    files = {sources.CONFIG: config}
    if checkpoint.packed:
        config[sources.QUANTIZATION] = out.quantization
        files.update(layout.side_files(out))
    for stale in folder.glob(sources.SIDE_FILES):
        if stale.name not in files:
            cause = f"holds {stale.name!r}, which describes another layout. Choose another folder."
            raise problem(folder, None, cause)
    for name, document in files.items():
        (stage / name).write_text(json.dumps(document, indent=2) + "\n")


def write_checkpoint(
    destination: str | os.PathLike[str],
    checkpoint: Checkpoint,
    layout: Layout,
    progress: Progress = lambda done, total: None,
) -> Path:
    """Write atomically, and return the file that holds the tensors."""
    folder = _is_folder(destination)
    file = Path(destination, sources.WEIGHTS) if folder else Path(destination)
    _check_destination(checkpoint, file, folder)
    out = _plan(checkpoint, layout, file)
    total = sum(tensor.nbytes for tensor in out.tensors.values())
    try:
        with atomic.staging(file.parent) as stage:
            if folder:
                _write_model_files(stage, file.parent, checkpoint, layout, out)
            layout.container.write(stage / file.name, out, lambda done: progress(done, total))
            layout.container.read(stage / file.name)  # The format's own reader must accept it.
    except OSError as error:
        cause = f"{file} was not written: {error.strerror or error}"
        if error.errno is None:
            raise OSError(cause) from error
        raise OSError(error.errno, cause, error.filename) from error
    return file
