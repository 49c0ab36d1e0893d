"""Quantize the weights of a dense checkpoint along their input axis, and write any layout.

Layouts other than jax-mx hold weights as [outputs, inputs], so GPT-2's and Flax's are transposed.
"""

from __future__ import annotations

import argparse

from jax_mx.checkpoints import transforms
from jax_mx.checkpoints.reading import open_checkpoint
from jax_mx.checkpoints.writing import choose_layout
from jax_mx.cli import convert, options
from jax_mx.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_destination(parser)
    formats = f"one of {', '.join(FORMATS)} (default: mxfp4)"
    parser.add_argument("--format", default="mxfp4", help=formats, **options.FORMAT)
    parser.add_argument(
        "--scale-rule", choices=options.RULES, help="default: floor, or nearest for nvfp4"
    )
    options.add_selection(parser)


def run(arguments: argparse.Namespace) -> None:
    layout = choose_layout(arguments.destination, arguments.layout)
    checkpoint = open_checkpoint(arguments.source, arguments.source_layout)
    axes = options.selected(checkpoint, arguments, any_shape=layout.any_axis)
    format = FORMATS[arguments.format]
    checkpoint = transforms.quantize_weights(checkpoint, axes, format, arguments.scale_rule)
    convert.write_and_report(
        arguments, checkpoint, layout, transpose=not layout.any_axis, quantized=sorted(axes)
    )
