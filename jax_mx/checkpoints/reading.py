"""Opening a checkpoint: recognise its layout and describe its tensors, reading none of them."""

from __future__ import annotations

import dataclasses
import os

from jax_mx.checkpoints import carried, configs, layouts, leftovers, sources
from jax_mx.checkpoints.containers import gguf
from jax_mx.checkpoints.errors import CheckpointError, problem, unsupported
from jax_mx.checkpoints.layouts import LAYOUTS, Layout, calibration, dense, native, torchao
from jax_mx.checkpoints.model import Checkpoint, Stored


def _candidates(stored: Stored, suffix: str) -> list[Layout]:
    possible = [layout for layout in LAYOUTS.values() if suffix == layout.container.SUFFIX]
    if native.LAYOUT in possible and native.KEY in stored.metadata:
        return [native.LAYOUT]
    method = stored.quantization.get("quant_method")
    if method is None:
        return [layout for layout in possible if layout.claims(stored)] or [dense.LAYOUT]
    declared = [layout for layout in possible if method in layout.methods]
    if not declared:
        raise unsupported(stored.where, None, f"the quant_method {method!r}")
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


def open_checkpoint(source: str | os.PathLike[str], layout: str | None = None) -> Checkpoint:
    chosen = None if layout is None else layouts.named(layout)
    stored, files = sources.read_stored(path := sources.locate(source))
    suffix, is_raw = files[0].suffix, chosen is dense.LAYOUT
    # What we wrote was read back then, and llama.cpp's models have scales that are parameters.
    is_ours = configs.QUANTIZATION in stored.metadata and "quant_method" in stored.quantization
    is_checked = not (is_ours or native.KEY in stored.metadata or is_raw or suffix == gguf.SUFFIX)
    if is_checked:
        leftovers.refuse_known(stored)
    chosen = chosen or _recognise(stored, suffix)
    if suffix != chosen.container.SUFFIX:
        cause = f"is not a {chosen.container.SUFFIX} file, as the {chosen.name} layout needs."
        raise problem(stored.where, None, cause)
    if native.KEY in stored.metadata and chosen is not native.LAYOUT:
        raise problem(stored.where, None, f"has the jax-mx layout, not {chosen.name}.")
    checkpoint = chosen.read(stored)
    if is_checked:
        leftovers.refuse_unread(checkpoint, chosen.name)
    is_undecoded = is_raw and leftovers.has_codes(checkpoint)
    stale = {native.KEY, configs.QUANTIZATION, *carried.KEYS}
    stale = set() if is_undecoded else set(stored.metadata) if chosen is torchao.LAYOUT else stale
    checkpoint = dataclasses.replace(
        checkpoint,
        layout=chosen.name,
        metadata={key: value for key, value in stored.metadata.items() if key not in stale},
        gguf=stored.gguf,
        config=stored.config,
        undecoded=stored.quantization if is_undecoded else None,
        files=tuple(files),
        home=sources.home_of(path),
    )
    checkpoint = carried.restore(stored, checkpoint)
    checkpoint.activations = calibration.settled(checkpoint, guess=chosen is not native.LAYOUT)
    return checkpoint
