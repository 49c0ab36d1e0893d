"""The projections that servers join into one matrix, for which they keep one tensor scale."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF = {name: group for group in _GROUPS for name in group}


def fused_groups(shapes: Mapping[str, tuple[int, ...]]) -> list[list[str]]:
    """The paths in each group that has more than one member."""
    groups = collections.defaultdict(list)
    for path, shape in shapes.items():
        module, _, last = (
            re.sub(r"(?<=kernel)[./]value$", "", path).replace(".", "/").rpartition("/")
        )
        if last in ("weight", "kernel"):
            module, _, last = module.rpartition("/")
        if len(shape) > 1 and last in _GROUP_OF:
            # The first and third layers of a plain MLP have these names too, but are no twins.
            twin = shape if last in ("w1", "w3") else None
            groups[module, _GROUP_OF[last], twin].append(path)
    return [group for group in groups.values() if len(group) > 1]
