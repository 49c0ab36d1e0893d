"""Trace a function on dense stand-ins, and evaluate its jaxpr with weights in their place."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_mx import compat
from jax_mx.models import equations, views
from jax_mx.models.coverage import Coverage
from jax_mx.models.origins import Origin, Origins
from jax_mx.models.weight import dense, dense_type, is_weight

Key = jax.Array | None


def fold(key: Key, index: Any) -> Key:
    return None if key is None else jax.random.fold_in(key, index)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Sends matrix products to `multiply`, and dequantizes a weight where nothing else applies."""

    multiply: Callable[[JaxprEqn, Any, Any, Key], jax.Array]
    """Takes a `dot_general` equation, its operands and a key of its own."""
    grouped: Callable[[JaxprEqn, list[Any], Key], jax.Array]
    """The same for a `ragged_dot_general` equation."""
    rules: Mapping[str, Callable[[Interpreter, JaxprEqn, list[Any], Key], Sequence[Any]]]
    """By name, how to evaluate the primitives that hold jaxprs."""
    dense_products: bool = False
    """Whether `multiply` also takes the products that have no weight."""
    for_derivatives: Interpreter | None = None
    """What runs a custom derivative rule, which must stay linear. None means this one."""
    coverage: Coverage | None = None
    """Watches for products that miss the recipe or the kernels."""
    origins: Sequence[Origin] = ()
    """Those of the operands of the equation whose body this evaluates, for `coverage`."""

    def call(
        self, fn: Callable[..., Any], args: Sequence[Any], key: Key, finish: Any = lambda x: x
    ) -> Any:
        """`fn(*args)`, for pytrees that may hold weights. Each array of the result is finished."""
        leaves, structure = jax.tree.flatten(tuple(args), is_leaf=is_weight)
        weights = {i: leaf for i, leaf in enumerate(leaves) if is_weight(leaf)}
        returned = []

        def traced(*stand_ins: jax.Array) -> list[jax.Array]:
            given = dict(zip(weights, stand_ins, strict=True))
            inputs = [given.get(i, x) for i, x in enumerate(leaves)]
            result = fn(*jax.tree.unflatten(structure, inputs))
            outputs, layout = jax.tree.flatten(result)
            arrays = {i: x for i, x in enumerate(outputs) if isinstance(x, jax.Array)}
            returned.append((outputs, layout, list(arrays)))
            return list(arrays.values())

        jaxpr = jax.make_jaxpr(traced)(*(dense_type(w) for w in weights.values()))
        ((outputs, layout, positions),) = returned
        run = dataclasses.replace(self, origins=[Origin.WEIGHT] * len(weights))
        values = run.evaluate(jaxpr, list(weights.values()), key)
        for i, value in zip(positions, values, strict=True):
            outputs[i] = finish(value)
        return jax.tree.unflatten(layout, outputs)

    def evaluate(self, closed: Any, operands: Sequence[Any], key: Key) -> list[Any]:
        jaxpr, constants = compat.closed_body(closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
        last_use |= dict.fromkeys(_variables(jaxpr.outvars))
        origins = Origins(jaxpr, self.origins if self.coverage else ())

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for i, eqn in enumerate(jaxpr.eqns):
            results = self._apply(eqn, read(eqn.invars), origins.of(eqn.invars), key, i)
            values.update(zip(eqn.outvars, results, strict=True))
            for variable in _variables(eqn.invars):  # Outside jit, this frees the activations.
                if last_use[variable] == i:
                    values.pop(variable, None)
        return read(jaxpr.outvars)

    def _apply(
        self, eqn: JaxprEqn, operands: list[Any], origins: list[Origin], key: Key, index: int
    ) -> Sequence[Any]:
        name, has_weight = eqn.primitive.name, any(map(is_weight, operands))
        skipped = not has_weight and not (self.dense_products and equations.multiplies(eqn))
        if self.coverage:
            self.coverage.check(eqn, operands, origins, skipped=skipped)
        if skipped:
            return compat.bind_equation(eqn, operands)
        if equations.is_ragged_dot(eqn):
            return [self.grouped(eqn, operands, fold(key, index))]
        if equations.is_dot(eqn):
            return [self.multiply(eqn, operands[0], operands[1], fold(key, index))]
        if name in self.rules:
            inside = dataclasses.replace(self, origins=origins)
            return self.rules[name](inside, eqn, operands, fold(key, index))
        if has_weight and (moved := views.view(eqn, operands)) is not None:
            return moved
        if equations.multiplies(eqn):
            warnings.warn(
                f"quantized: cannot see into {name}, so its matrix products run on dense values. "
                f"Apply mx.quantized to the function inside the {name}.",
                stacklevel=2,
            )
        return compat.bind_equation(eqn, map(dense, operands))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
