"""The arguments that several checkpoint commands share."""

from __future__ import annotations

import argparse
from typing import Any

from jax_mx.checkpoints import weights
from jax_mx.checkpoints.layouts import LAYOUTS
from jax_mx.checkpoints.model import Checkpoint
from jax_mx.formats import FORMATS, SCALE_RULES

FORMAT: dict[str, Any] = {"type": str.lower, "choices": list(FORMATS), "metavar": "FORMAT"}
RULES = list(dict.fromkeys(rule for rules in SCALE_RULES.values() for rule in rules))


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a .safetensors or .gguf file, a folder, or a hub id")
    parser.add_argument(
        "--source-layout", metavar="LAYOUT", help="its layout, if that is not recognised"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def add_destination(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "destination",
        help="a .safetensors or .gguf file, or a folder, which also gets the config and tokenizer",
    )
    parser.add_argument(
        "--layout", help=f"one of {', '.join(LAYOUTS)} (default: jax-mx, or gguf for a .gguf file)"
    )


def add_selection(parser: argparse.ArgumentParser) -> None:
    patterns: dict[str, Any] = {"action": "extend", "nargs": "+", "default": [], "metavar": "GLOB"}
    parser.add_argument(
        "--include",
        help="take these tensors (default: layers' weights, and no tables, heads or routers)",
        **patterns,
    )
    parser.add_argument("--exclude", help="leave these tensors out", **patterns)
    parser.add_argument(
        "--input-axis",
        type=int,
        choices=(-1, -2, -3),
        help="-1 for [outputs, inputs] weights, -2 for [inputs, outputs], -3 for "
        "[inputs, heads, size] (default: by layer)",
    )


def selected(
    checkpoint: Checkpoint, arguments: argparse.Namespace, any_shape: bool = True
) -> dict[str, int]:
    """The input axis of each weight that the options of `add_selection` choose."""
    return weights.select_weights(
        checkpoint,
        include=arguments.include,
        exclude=arguments.exclude,
        input_axis=arguments.input_axis,
        any_shape=any_shape,
    )
