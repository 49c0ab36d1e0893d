"""Errors for treating a packed array as an array of values.

They are attached at run time, so that type checkers go on reporting the same mistakes.
"""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

C = TypeVar("C", bound=type)

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("neg", "pos", "abs", "lt", "le", "gt", "ge", "float", "array")
_ADVICE = "holds packed codes. Call mx.dequantize(q) to get its values."


def _refuse(q: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(f"{q!r} {_ADVICE} Its only arithmetic is the matrix product `@`.")


def _ufunc(q: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """NumPy turns `ndarray @ q` into a call of this."""
    if ufunc is not np.matmul or method != "__call__" or kwargs:
        _refuse(q)
    return q @ inputs[1] if inputs[0] is q else q.__rmatmul__(inputs[0])


def _missing(q: Any, name: str) -> Any:
    kind = type(q).__name__
    if name == "block_until_ready":
        raise AttributeError(f"{kind} has no `{name}`. It is a pytree: call jax.{name}(q).")
    on_arrays = hasattr(jax.Array, name) and hasattr(np.ndarray, name) and name[0] != "_"
    if (on_arrays or name == "dequantize") and not hasattr(type(q), name):
        raise AttributeError(f"{kind} has no `{name}`, since it {_ADVICE}")
    return object.__getattribute__(q, name)  # Raises the original error again.


def with_refusals(cls: C) -> C:
    """Make arithmetic, conversions and array methods fail with a pointer to `dequantize`."""
    names = (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS)
    methods: dict[str, Any] = {"array_ufunc": _ufunc, "getattr": _missing}
    methods.update(dict.fromkeys(names, _refuse))
    for name, method in methods.items():
        setattr(cls, f"__{name}__", method)
    return cls
