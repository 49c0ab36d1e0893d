"""Compare every kernel with the portable lowering, on this machine's default device.

The report is meant to be pasted into a bug ticket. The exit status is 0 if all agree, 1 if any
kernel differs or fails, and 2 if no kernel ran, or if ROCm is expected and is not in use.
"""

from __future__ import annotations

import argparse
import collections
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

import jax_mx as mx
from jax_mx.backend import ROCM_ARCHS, current_backend
from jax_mx.cli.check_cases import Case, cases
from jax_mx.lowering_rules.dispatch import Declined
from jax_mx.lowering_rules.explain import Explanation, explain, outcome_of
from jax_mx.lowering_rules.rocm import linker, selection

# Of the largest result. Summing in f32 costs about 1e-6, and one misplaced element about 1e-2.
PRODUCT_TOLERANCE = 1e-4

_PACKAGES = r"jax|jaxlib|jax[-_](rocm|cuda).*|flydsl|ml[-_]dtypes|numpy"
_ROCM_PLUGINS = r"jax[-_]rocm.*"
_VARIABLES = r"JAX_MX_.*|JAX_PLATFORMS|XLA_FLAGS|ROCM_PATH|HSA_OVERRIDE_GFX_VERSION"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="run the cases whose name contains TEXT"
    )


def _installed(pattern: str) -> list[str]:
    packages = {
        f"{package.name} {package.version}"
        for package in importlib.metadata.distributions()
        if re.fullmatch(pattern, package.name or "")
    }
    return sorted(packages)


def _default_device() -> Any:
    (device,) = jax.device_put(np.float32(0)).devices()
    return device


def _runs_on_rocm() -> bool:
    try:
        return _default_device() in jax.local_devices(backend="rocm")
    except RuntimeError:
        return False


def _why_rocm_is_expected() -> str | None:
    if architecture := current_backend().rocm_arch:
        return f"the architecture {architecture} is named (JAX_MX_ROCM_ARCH)"
    if plugins := _installed(_ROCM_PLUGINS):
        return f"a ROCm plugin is installed ({', '.join(plugins)})"
    return None


def _environment() -> dict[str, str]:
    device = _default_device()
    facts = {
        "jax-mx": mx.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "packages": ", ".join(_installed(_PACKAGES)),
        "device": f"{device.device_kind} ({device.platform}), 1 of {jax.local_device_count()}",
    }
    if architectures := selection.device_architectures():
        facts["architecture"] = ", ".join(sorted(architectures))
        try:
            facts["linker"] = str(linker.find().path)
        except linker.NoLinker as error:
            facts["linker"] = str(error)
    return facts | {k: v for k, v in sorted(os.environ.items()) if re.fullmatch(_VARIABLES, k)}


def _execute(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function)(*arguments)


def _differing_bits(actual: np.ndarray, expected: np.ndarray) -> str | None:
    got, wanted = (x.view(f"u{x.itemsize}") for x in (actual, expected))
    if not len(wrong := np.argwhere(got != wanted)):
        return None
    i = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {got.size} values differ; at {i} the kernel gave {actual[i]} "
        f"({got[i]:#x}) and the portable lowering {expected[i]} ({wanted[i]:#x})"
    )


def _differing_sums(actual: np.ndarray, expected: np.ndarray) -> str | None:
    bound = PRODUCT_TOLERANCE * np.nanmax(np.abs(expected))
    wrong = np.argwhere(~np.isclose(actual, expected, rtol=0, atol=bound, equal_nan=True))
    if not len(wrong):
        return None
    i = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {actual.size} values differ by more than {bound:.3g}; at {i} the kernel "
        f"gave {actual[i]} and the portable lowering {expected[i]}"
    )


def _difference(case: Case, arguments: tuple[Any, ...]) -> str | None:
    actual = _execute(case.function, *arguments)
    with mx.use_backend("portable"):
        expected = _execute(case.function, *arguments)
    compare = _differing_bits if case.exact else _differing_sums
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return next(filter(None, (compare(np.asarray(x), np.asarray(y)) for x, y in pairs)), None)


def _usual_backend() -> AbstractContextManager[None]:
    """The "auto" backend, with this machine's AMD GPU opted in."""
    own = next((name for name in ROCM_ARCHS if selection.device_architectures() == {name}), None)
    return mx.use_backend("auto", rocm_arch=current_backend().rocm_arch or own)


def _kernels(choices: Explanation) -> str:
    return ", ".join(choice.kernel for choice in choices if choice.kernel)


def _outcomes(case: Case) -> Iterator[tuple[str, str]]:
    """A status and a detail for each kernel that the case can get."""
    arguments = case.make_arguments()
    with _usual_backend():
        choices = explain(case.function, *arguments)
    for outcome in map(outcome_of, choices):
        if isinstance(outcome, Declined):  # A warning marks a kernel that should have been there.
            yield "FAIL" if outcome.warn else "skip", outcome.reason
            return
    checked = set()
    for backend in (_usual_backend, lambda: mx.use_backend("kernel")):
        with backend():
            kernels = _kernels(explain(case.function, *arguments))
            if kernels in checked:
                continue
            checked.add(kernels)
            difference = _difference(case, arguments)
        yield ("FAIL", f"{kernels}: {difference}") if difference else ("ok", kernels)


def run(arguments: argparse.Namespace) -> int:
    for name, value in _environment().items():
        print(f"{name}: {value}")
    print()
    if (reason := _why_rocm_is_expected()) and not _runs_on_rocm():
        print(
            f"Nothing was checked: {reason}, but the default device is "
            f"{_default_device().device_kind}, not a ROCm GPU. Run with JAX_PLATFORMS=rocm to see "
            "why JAX does not use one."
        )
        return 2
    counts: collections.Counter[str] = collections.Counter()
    for case in (case for case in cases() if arguments.only in case.name):
        try:
            outcomes = list(_outcomes(case))
        except Exception as error:  # One broken kernel must not hide the state of the others.
            outcomes = [("FAIL", f"{type(error).__name__}: {error}")]
        for status, detail in outcomes:
            counts[status] += 1
            print(f"{status:4}  {case.name:52}  {detail}", flush=True)
    if not counts:
        print(f"No case has {arguments.only!r} in its name. Try --only quantize or --only matmul.")
    else:
        print(
            f"\n{counts['ok']} agree, {counts['FAIL']} fail, {counts['skip']} have no kernel here."
        )
    return 1 if counts["FAIL"] else 0 if counts["ok"] else 2
