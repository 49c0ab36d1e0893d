"""Which leaves of a tree are quantized, and how."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_mx.formats import Format
from jax_mx.models.rotated import is_packed
from jax_mx.primitives import checks

Selector = str | re.Pattern[str] | Callable[[str, Any], bool]


@dataclasses.dataclass(frozen=True)
class Rule:
    """Options for some leaves, in the `select` of `quantize_tree`. None means the call's own.

    `select` is a regular expression that is searched for in a leaf's path, such as
    "layers/0/kernel", or a predicate `(path, leaf)`.

    >>> Rule("embedding", mx.mxfp8, axis=-1)
    Rule(select='embedding', format=mxfp8_e4m3, axis=-1, scale_rule=None)
    """

    select: Selector
    """Which leaves the rule takes."""
    format: Format | str | None = None
    """The format of those leaves. `gather_hessians` ignores it."""
    _: dataclasses.KW_ONLY
    axis: int | None = None
    """The axis that the model contracts, along which blocks run."""
    scale_rule: str | None = None
    """How scales are chosen, as in `mx.quantize`."""


Selection = Selector | Rule | Sequence[Selector | Rule] | None


class Choice(NamedTuple):
    """One leaf, with the rule that takes it, or else the reason why it is left."""

    path: str
    leaf: Any
    rule: Rule | None
    reason: str

    def axis(self, operation: str, default: int) -> int:
        axis = default if self.rule is None or self.rule.axis is None else self.rule.axis
        return checks.axis_from_end(f"{operation}: {self.path}", axis, self.leaf.shape)


def choose(operation: str, tree: Any, select: Selection) -> tuple[list[Choice], Any]:
    """Give each leaf the first rule that matches it. A rule that takes nothing is an error."""
    given = select if isinstance(select, list | tuple) else ["" if select is None else select]
    rules = [rule if isinstance(rule, Rule) else Rule(rule) for rule in given]  # type: ignore[arg-type]
    if not rules:
        raise ValueError(f"{operation}: select is empty. Leave it out to take every matrix.")
    tests = [(rule, _predicate(operation, rule.select)) for rule in rules]
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    choices = []
    for keys, leaf in leaves:
        path, reason = jax.tree_util.keystr(keys, simple=True, separator="/"), _obstacle(leaf)
        taken = None if reason else next((rule for rule, test in tests if test(path, leaf)), None)
        choices.append(Choice(path, leaf, taken, "" if taken else reason or "not selected"))

    candidates = [choice.path for choice in choices if not _obstacle(choice.leaf)]
    if not candidates:
        raise ValueError(
            f"{operation}: none of the tree's {len(choices)} leaves is a dense float array with "
            "two or more axes. Pass the model's parameters, before any is packed."
        )
    for path, count in collections.Counter(c.path for c in choices if c.rule).items():
        if count > 1:  # They would share one Hessian, and one line of the report.
            raise ValueError(f"{operation}: {count} leaves have the path {path}. Rename one.")
    for rule in rules:
        if not any(choice.rule is rule for choice in choices):
            shown = ", ".join(candidates[:8]) + (", ..." if len(candidates) > 8 else "")
            raise ValueError(
                f"{operation}: {rule.select!r} matches no matrix that an earlier rule has not "
                f"taken. The paths of the {len(candidates)} matrices are {shown}"
            )
    return choices, structure


def _obstacle(leaf: Any) -> str:
    if is_packed(leaf):
        return "already packed"
    if not isinstance(leaf, jax.Array | np.ndarray) or not checks.is_wide(leaf.dtype):
        return "not a wide float array"
    return "fewer than two axes" if leaf.ndim < 2 else ""


def _predicate(operation: str, select: Any) -> Callable[[str, Any], Any]:
    if callable(select):
        return select
    if not isinstance(select, str | re.Pattern):
        raise TypeError(
            f"{operation}: cannot select by {select!r}. Use a regular expression, a predicate "
            "(path, leaf), a Rule, or a list of these."
        )
    try:
        pattern = re.compile(select)
    except re.error as error:
        raise ValueError(
            f"{operation}: {select!r} is not a regular expression: {error}. It is searched for "
            "anywhere in a path, and `.*` stands for any text."
        ) from None
    return lambda path, leaf: pattern.search(path)
