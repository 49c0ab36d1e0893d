"""The sums of outer products that calibration keeps on the host, and their means."""

from __future__ import annotations

import collections
import itertools
import math
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_mx.methods.hessians import Hessian, counted


class Sums:
    """The rows of all leaves are numbered in one sequence, since a product may span several."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has each leaf's, with its inputs last."""
        self._shapes, self._lock = shapes, threading.Lock()
        starts = itertools.accumulate((math.prod(s[:-1]) for s in shapes.values()), initial=0)
        self.first_rows = dict(zip(shapes, starts, strict=False))
        self.parts: dict[str, dict[tuple[int, int], Any]] = collections.defaultdict(dict)
        """Totals and counts, by leaf and by the first and last of its rows that they met."""

    def record(self, totals: jax.Array, counts: jax.Array, rows: jax.Array) -> None:
        """Add each group's sum, by a callback, which reaches the host from any loop or branch."""
        jax.debug.callback(self._add, totals, counts, rows)

    def _add(self, *arrays: Any) -> None:
        paths, starts = [*self.first_rows], [*self.first_rows.values()]
        with self._lock:
            for total, count, rows in zip(*map(np.asarray, arrays), strict=True):
                owners = np.searchsorted(starts, rows, side="right") - 1
                for owner in np.unique(owners):
                    own = rows[owners == owner] - starts[owner]
                    parts, span = self.parts[paths[owner]], (int(own.min()), int(own.max()))
                    before, seen = parts.get(span, (0, 0))
                    parts[span] = before + total, seen + int(count)

    def mean(self, path: str) -> Hessian:
        parts, (*rows, length) = self.parts.pop(path), self._shapes[path]
        # The stack is as many leading axes as no single product spanned.
        for depth in reversed(range(len(rows))):
            per_layer = math.prod(rows[depth:])
            if all(first // per_layer == last // per_layer for first, last in parts):
                break
        totals = np.zeros((math.prod(rows[:depth]), length, length), np.float32)
        counts = np.zeros((len(totals), 1, 1), np.float32)
        for (first, _), (total, count) in parts.items():
            totals[first // per_layer] += total
            counts[first // per_layer] += count
        totals /= np.maximum(counts, 1)
        return counted(totals.reshape(*rows[:depth], length, length), counts.reshape(rows[:depth]))
