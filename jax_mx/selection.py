"""Which leaves of a tree, or tensors of a checkpoint, are quantized, and how."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jax_mx import checks
from jax_mx.array import is_packed
from jax_mx.formats import Format

# Matrices that are looked up or added rather than multiplied, and the layers that suffer most.
_LEFT_DENSE = re.compile(
    r"embed|embd|(^|\.)(wte|wpe|shared|lm_head|router|gate|ffn_gate_inp)(\.|$)|^output\.weight$"
    r"|bias(\.weight)?$|norm|A_log$"
)
_EXPERTS = re.compile(r"experts|_exps\.|mlp[12]_weight$")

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


class Leaf(NamedTuple):
    """One leaf, with the rule that takes it, or else the reason why it is left."""

    path: str
    leaf: Any
    rule: Rule | None
    reason: str

    def axis(self, operation: str, default: int) -> int:
        axis = default if self.rule is None or self.rule.axis is None else self.rule.axis
        return checks.axis_from_end(f"{operation}: {self.path}", axis, self.leaf.shape)


def is_layer_weight(name: str, leaf: Any) -> bool:
    """Whether a checkpoint's tensor is a layer's matrix or a stack of experts, by its name."""
    name, axes = name.removesuffix(".value"), len(leaf.shape)  # NNX ends a variable's path so.
    is_matrix = axes == 2 or (axes == 3 and _EXPERTS.search(name) is not None)
    return is_matrix and not _LEFT_DENSE.search(name)


def match(operation: str, named: Iterable[tuple[str, Any]], rules: Sequence[Rule]) -> list[Leaf]:
    """Give each leaf that can be quantized the first rule that matches it."""
    tests = [(rule, _predicate(operation, rule.select)) for rule in rules]
    leaves = []
    for path, leaf in named:
        reason = _obstacle(leaf)
        taken = None if reason else next((rule for rule, test in tests if test(path, leaf)), None)
        leaves.append(Leaf(path, leaf, taken, "" if taken else reason or "not selected"))
    return leaves


def choose_leaves(operation: str, tree: Any, select: Selection) -> tuple[list[Leaf], Any]:
    """`match` for a user's tree and `select`, of which a rule that takes nothing is an error."""
    given = select if isinstance(select, list | tuple) else ["" if select is None else select]
    rules = [rule if isinstance(rule, Rule) else Rule(rule) for rule in given]  # type: ignore[arg-type]
    if not rules:
        raise ValueError(f"{operation}: select is empty. Leave it out to take every matrix.")
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    named = [(jax.tree_util.keystr(keys, simple=True, separator="/"), x) for keys, x in leaves]
    choices = match(operation, named, rules)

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
    if isinstance(leaf, type) or not checks.is_wide(getattr(leaf, "dtype", int)):
        return "not a wide float array"
    return "fewer than two axes" if len(leaf.shape) < 2 else ""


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
