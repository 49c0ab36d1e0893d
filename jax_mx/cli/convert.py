"""Rewrite a checkpoint in another layout, without changing a value."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from jax_mx.checkpoints import describe, transforms
from jax_mx.checkpoints.layouts import Layout, named
from jax_mx.checkpoints.model import Checkpoint
from jax_mx.checkpoints.reading import open_checkpoint
from jax_mx.checkpoints.writing import choose_layout, write_checkpoint
from jax_mx.cli import inspect, options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_destination(parser)
    parser.add_argument(
        "--transpose",
        action="store_true",
        help="store packed weights as [outputs, inputs], as other programs' layouts require",
    )


def write_and_report(
    arguments: argparse.Namespace,
    checkpoint: Checkpoint,
    layout: Layout,
    *,
    transpose: bool,
    **facts: Any,
) -> None:
    """Write the destination, and describe what is then on disk. `facts` join the JSON report."""
    dropped = sorted(named(str(checkpoint.layout)).dropped_settings(checkpoint), key=str.lower)
    if transpose:
        checkpoint = transforms.block_axis_last(checkpoint)
    with output.progress_bar("Writing", "B") as advance:
        file = write_checkpoint(arguments.destination, checkpoint, layout, advance)
    if dropped:
        print(
            f"jax-mx {arguments.subcommand}: warning: the source's {' and '.join(dropped)} "
            "quantization settings are not carried over.",
            file=sys.stderr,
        )
    summary = describe(file, layout=layout.name)
    if arguments.json:
        output.print_json({**summary, **facts})
        return
    inspect.print_totals(summary)


def run(arguments: argparse.Namespace) -> None:
    layout = choose_layout(arguments.destination, arguments.layout)
    checkpoint = open_checkpoint(arguments.source, arguments.source_layout)
    write_and_report(arguments, checkpoint, layout, transpose=arguments.transpose)
