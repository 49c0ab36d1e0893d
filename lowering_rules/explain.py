"""A report of the lowering that each primitive in a function gets, and why."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_mx.lowering_rules import dispatch
from jax_mx.lowering_rules.dispatch import Declined, Kernel
from jax_mx.primitives.base import name_of

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@dataclasses.dataclass(frozen=True)
class Choice:
    """The lowering of one use of a primitive."""

    primitive: str
    operands: tuple[str, ...]
    _outcome: Kernel | Declined

    @property
    def kernel(self) -> str | None:
        """The kernel's name, or None for the portable lowering."""
        return self._outcome.name if isinstance(self._outcome, Kernel) else None

    @property
    def reason(self) -> str | None:
        """Why no kernel applies, or None if one does."""
        return self._outcome.reason if isinstance(self._outcome, Declined) else None

    def __repr__(self) -> str:
        lowering = self.kernel or f"portable, because {self.reason}"
        return f"{self.primitive}({', '.join(self.operands)}): {lowering}"


def outcome_of(choice: Choice) -> Kernel | Declined:
    """What the selector returned, for the project's own tools. It is not public."""
    return choice._outcome


class Explanation(tuple[Choice, ...]):
    """The choices in program order. It prints one to a line."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "The function uses no jax_mx primitive."


def explain(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **kwargs: Any
) -> Explanation:
    """Lower `fn(*args, **kwargs)` without running it, and report what each primitive became.

    An array may be given as a `jax.ShapeDtypeStruct`; an argument that holds no array is static.
    `platform` ("cpu", "cuda", "rocm" or "tpu") lowers for a device that this machine need not have,
    and "rocm" then takes its target from `use_backend(rocm_arch=...)`.

    The result is a tuple in program order, which prints one entry to a line. An entry has the
    `primitive`'s name, the types of its `operands`, and either the name of its `kernel` or the
    `reason` that it has none. Identical uses of a primitive may appear only once. On Auto mesh
    axes, which XLA divides later, an entry is for the whole operands.

    >>> with mx.use_backend("portable"):
    ...     mx.explain(mx.quantize, jnp.ones((4, 64)), mx.mxfp4)
    quantize(float32[4,64]): portable, because the 'portable' backend was asked for
    """
    if not callable(fn):
        raise TypeError(
            f"explain: expected a function, got {type(fn).__name__}. "
            "Pass the function and then its arguments: mx.explain(fn, x), not mx.explain(fn(x))."
        )
    if platform is not None and platform not in PLATFORMS:
        raise ValueError(
            f"explain: unknown platform {platform!r}. Use one of {', '.join(PLATFORMS)}."
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    # A new function each time, since JAX would not lower again one that it has seen.
    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        return fn(*args, **kwargs)

    choices: list[Choice] = []

    def record(primitive: Primitive, avals: Sequence[Any], outcome: Kernel | Declined) -> None:
        operands = tuple(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in avals)
        choices.append(Choice(name_of(primitive), operands, outcome))

    traced = jax.jit(call).trace(arrays)
    token = dispatch.observer.set(record)
    try:
        traced.lower(lowering_platforms=None if platform is None else (platform,))
    finally:
        dispatch.observer.reset(token)
    return Explanation(choices)


def _is_array(leaf: Any) -> bool:
    return not isinstance(leaf, type) and hasattr(leaf, "shape") and hasattr(leaf, "dtype")
