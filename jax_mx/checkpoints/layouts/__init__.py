"""The layouts. To add one, write a module that defines `LAYOUT`, and list it here."""

from __future__ import annotations

from jax_mx.checkpoints.layouts import (
    compressed_tensors,
    dense,
    fp8,
    gguf,
    gpt_oss,
    mlx,
    modelopt,
    native,
    quark,
    torchao,
)
from jax_mx.checkpoints.layouts.base import Layout

# The first layout of each container is its default.
LAYOUTS: dict[str, Layout] = {
    module.LAYOUT.name: module.LAYOUT
    for module in (
        native,
        gpt_oss,
        compressed_tensors,
        modelopt,
        quark,
        fp8,
        mlx,
        torchao,
        gguf,
        dense,
    )
}


def named(name: str) -> Layout:
    """Find a layout by its name, in any letter case and with `_` or `-`."""
    layout = LAYOUTS.get(str(name).lower().replace("_", "-"))
    if layout is None:
        raise ValueError(f"Unknown layout {name!r}. Use one of {', '.join(LAYOUTS)}.")
    return layout
