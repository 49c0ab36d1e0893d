"""Patterns for a set of modules, which still match once a loader has renamed them.

Loaders move modules under other parents, as in `language_model.model.layers` becoming
`model.language_model.layers`. So a pattern holds only the end of a name that sets it apart.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

_WRAPPERS = ("model", "language_model", "vision_model", "backbone")
_ANY_WRAPPERS = rf"(?:(?:{'|'.join(_WRAPPERS)})\.)*"


def _candidates(name: str) -> Iterator[tuple[str, ...]]:
    """The words of ever narrower patterns. One that starts with "" is the whole name."""
    *parents, last = name.split(".")
    exact = ["", *(re.escape(word) for word in parents if word not in _WRAPPERS), re.escape(last)]
    general = [r"\d+" if word.isdigit() else word for word in exact]
    for words in (general, exact):
        for start in reversed(range(len(words))):
            if words[start] != r"\d+" and not words[start].isdigit():
                yield tuple(words[start:])


def _pattern(words: tuple[str, ...]) -> str:
    # No loader puts a wrapper beside a number, or below one.
    numbered = [i for i, word in enumerate(words) if word == r"\d+" or word.isdigit()]
    text = _ANY_WRAPPERS if words[0] == "" else r"(?:.*\.)?"
    for i, word in enumerate(words[:-1]):
        if word:
            is_loose = i + 1 < min(numbered, default=len(words))
            text += word + r"\." + (_ANY_WRAPPERS if is_loose else "")
    return f"re:{text}{words[-1]}$"


def matching(chosen: Collection[str], others: Collection[str]) -> list[str]:
    """Entries for `targets` or `ignore` that match the `chosen` modules and none of the others."""
    taken = {words for name in others for words in _candidates(name)}
    found = []
    for name in chosen:
        words = next((words for words in _candidates(name) if words not in taken), None)
        found.append(name if words is None else _pattern(words))
    return sorted(set(found))


def globs(chosen: Collection[str], others: Collection[str]) -> list[str]:
    """The same for `fnmatch`: each name, and its shortest end that none of the others has."""

    def ends(name: str) -> list[str]:
        words = name.split(".")
        return [".".join(words[i:]) for i in reversed(range(len(words))) if not words[i].isdigit()]

    taken = {end for name in others for end in ends(name)}
    found = set(
        filter(None, (next((x for x in ends(name) if x not in taken), None) for name in chosen))
    )
    # `language_model.model.layers` becomes `model.language_model.layers`.
    loose = {x for x in found if x.startswith("model.") and f"language_{x}" not in taken}
    return sorted(
        {*chosen, *found, *(f"*.{x}" for x in found), *(f"*.language_{x}" for x in loose)}
    )
