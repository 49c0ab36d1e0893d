"""Opening a checkpoint: recognise its layout and describe its tensors, reading none of them."""

from __future__ import annotations

import dataclasses
import os

from jax_mx.checkpoints import documents, layouts, sources
from jax_mx.checkpoints.containers import gguf
from jax_mx.checkpoints.errors import CheckpointError, problem
from jax_mx.checkpoints.layouts import LAYOUTS, Layout, dense, native
from jax_mx.checkpoints.model import Checkpoint, Stored


def _candidates(stored: Stored, suffix: str) -> list[Layout]:
    possible = [layout for layout in LAYOUTS.values() if suffix == layout.container.SUFFIX]
    if native.LAYOUT in possible and native.KEY in stored.metadata:
        return [native.LAYOUT]
    method = stored.quantization.get("quant_method")
    if method is None:
        return [layout for layout in possible if layout.claims(stored)] or [dense.LAYOUT]
    declared = [layout for layout in possible if layout.quant_method == method]
    if not declared:
        raise problem(
            stored.where,
            None,
            f"has the quant_method {method!r}, which is not a microscaling layout. "
            "layout='dense' reads the tensors as they are stored.",
        )
    # A config that belongs to another file must not pass packed bytes off as dense tensors.
    if declared[0] is dense.LAYOUT or declared[0].read(stored).packed:
        return declared
    return [layout for layout in possible if layout.claims(stored)] or declared


def _recognise(stored: Stored, suffix: str) -> Layout:
    """The layout that explains every tensor. Where several do, they must agree."""
    candidates = _candidates(stored, suffix)
    if len(candidates) == 1:
        return candidates[0]
    readings, errors = {}, {}
    for layout in candidates:
        try:
            readings[layout.name] = {n: q.format for n, q in layout.read(stored).packed.items()}
        except CheckpointError as error:
            errors[layout.name] = str(error).removeprefix(f"{stored.where}: ")
    names = " or ".join(layout.name for layout in candidates)
    if not readings and len(set(errors.values())) == 1:
        raise problem(stored.where, None, errors[candidates[0].name])
    if not readings:
        causes = " ".join(f"As {name}: {error}" for name, error in errors.items())
        raise problem(stored.where, None, f"is ambiguous: it could be {names}. {causes}")
    (first, formats), *others = readings.items()
    for _, other in others:
        for name, _ in sorted(formats.items() ^ other.items(), key=str):
            cause = f"is ambiguous: {names} would decode it differently. Name the layout."
            raise problem(stored.where, name, cause)
    unexplained = Stored(stored.where, LAYOUTS[first].read(stored).dense)
    for name, cause in errors.items():
        if LAYOUTS[name].claims(unexplained):
            raise problem(stored.where, None, f"mixes {first} and {name}. As {name}: {cause}")
    return LAYOUTS[first]


def _transposed(stored: Stored, checkpoint: Checkpoint) -> list[str]:
    if (value := stored.metadata.get(sources.TRANSPOSED)) is None:
        return []
    text = value if isinstance(value, str) else gguf.text(value)
    names = documents.parse(stored.where, text, sources.TRANSPOSED).get("names")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise problem(stored.where, None, f"its {sources.TRANSPOSED!r} metadata lists no names.")
    for name in names:
        # Read as dense, a file shows only the parts of its weights.
        if name not in checkpoint.tensors and checkpoint.packed:
            raise problem(stored.where, name, "is listed as transposed, but is missing.")
    return names


def open_checkpoint(source: str | os.PathLike[str], layout: str | None = None) -> Checkpoint:
    chosen = None if layout is None else layouts.named(layout)
    stored, config, files = sources.read_stored(sources.locate(source))
    suffix = files[0].suffix
    chosen = chosen or _recognise(stored, suffix)
    if suffix != chosen.container.SUFFIX:
        cause = f"is not a {chosen.container.SUFFIX} file, as the {chosen.name} layout needs."
        raise problem(stored.where, None, cause)
    if native.KEY in stored.metadata and chosen is not native.LAYOUT:
        raise problem(stored.where, None, f"has the jax-mx layout, not {chosen.name}.")
    ours = (native.KEY, sources.TRANSPOSED)
    checkpoint = chosen.read(stored)
    return dataclasses.replace(
        checkpoint,
        layout=chosen.name,
        metadata={key: value for key, value in stored.metadata.items() if key not in ours},
        config=config,
        files=tuple(files),
        transposed=_transposed(stored, checkpoint),
        quantization=stored.quantization,
    )
