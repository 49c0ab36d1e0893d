"""Lists what users may rely on. Run it to rewrite public_api.txt after adding to the API."""

import abc
import argparse
import importlib
import inspect
import runpy
from pathlib import Path

import numpy as np

import jax_mx as mx
from jax_mx import cli

PACKAGE = Path(cli.__file__).parents[1]
PINNED = Path(__file__).with_suffix(".txt")
MODULES = runpy.run_path(Path(__file__).parents[1] / "docs" / "reference.py")["MODULES"]


def members(module_name):
    module = importlib.import_module(module_name)
    values = [(name, getattr(module, name)) for name in module.__all__]
    return [(name, value) for name, value in values if not inspect.ismodule(value)]


def _default(value):
    return getattr(value, "__name__", None) or repr(value)


def _inherited(name):
    """What Linen adds to each module is for Flax to promise."""
    return {"name", "parent", "scope"} if ".linen." in name else set()


def _signature(name, function):
    """One line for the positional parameters, and one for each keyword, so that a diff is plain."""
    positional, keywords = [], []
    for p in inspect.signature(function).parameters.values():
        if p.name in {"self", "cls", "_cls", *_inherited(name)}:
            continue
        text = str(p.replace(annotation=p.empty, default=p.empty))
        text += "" if p.default is p.empty else f"={_default(p.default)}"
        (keywords if p.kind is p.KEYWORD_ONLY else positional).append(text)
    return [f"{name}({', '.join(positional)})", *(f"{name}(*, {text})" for text in keywords)]


def _is_ours(function):
    function = inspect.unwrap(function)
    return inspect.isfunction(function) and PACKAGE in Path(function.__code__.co_filename).parents


def _class(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("jax_mx")]
    foreign = [base.__name__ for base in cls.__mro__ if base not in (*ours, abc.ABC)]
    yield f"class {name}({foreign[0]})"
    if not issubclass(cls, BaseException):
        yield from _signature(name, cls.__new__ if issubclass(cls, tuple) else cls.__init__)
    names = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(names - _inherited(name) - {"__init__", "__post_init__"}):
        member = inspect.getattr_static(cls, key, None)
        function = getattr(member, "__func__", member)
        if key.startswith("__") and _is_ours(function):
            yield f"{name}.{key}"
        elif not key.startswith("_"):
            label = f"{name}.{key}"
            yield from _signature(label, function) if _is_ours(function) else [label]


def _command(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand, subparser in action.choices.items():
                yield from _command(f"{name} {subcommand}", subparser)
        else:
            yield f"{name} {' '.join(action.option_strings) or action.dest}"


def lines():
    for module in MODULES:
        for name, value in members(module):
            name = f"{module}.{name}"
            if inspect.isclass(value):
                yield from _class(name, value)
            else:
                yield from _signature(name, value) if callable(value) else [name]
    choice = mx.explain(mx.quantize, np.ones(32, np.float32), mx.mxfp4)[0]
    for name, value, fields in (
        ("jax_mx.explain(...)[i]", choice, ("primitive", "operands", "kernel", "reason")),
        ("jax_mx.Format.element", mx.mxfp4.element, ("name", "bits", "max")),
    ):
        yield from (f"{name}.{field}" for field in fields if hasattr(value, field))
    yield from _command("jax-mx", cli._parser())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), "utf-8")
