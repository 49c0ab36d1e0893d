"""What a model's config.json says: of quantization, wherever that is nested, and of its sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax_mx.checkpoints import documents
from jax_mx.checkpoints.errors import problem
from jax_mx.roles import TABLE, WEIGHT, Role, roles

CONFIG = "config.json"
QUANTIZATION = "quantization_config"
MODELOPT = "hf_quant_config.json"
SIDE_FILES = "*quant*_config.json"

# The models whose layers are transformers' Conv1D, which stores [inputs, outputs].
_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def _sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The config and those of its parts, the language model's first."""
    yield config
    for key in sorted(config, key=lambda key: key != "text_config"):
        if isinstance(config[key], dict):
            yield from _sections(config[key])


def _is_scheme(key: str, value: Any) -> bool:
    is_mlx = key == "quantization" and documents.lookup(value, "bits") is not None
    return is_mlx or key in (QUANTIZATION, "compression_config")


def without_schemes(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: without_schemes(x) for key, x in config.items() if not _is_scheme(key, x)}
    return list(map(without_schemes, config)) if isinstance(config, list) else config


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config without its schemes, and the outermost scheme, with its `quant_method`."""
    config = documents.read(folder / CONFIG)
    found = (x for part in _sections(config) for key, x in part.items() if x and _is_scheme(key, x))
    scheme: Any = next(found, {})
    if not isinstance(scheme, dict):
        raise problem(folder / CONFIG, None, f"its {QUANTIZATION} is not an object.")
    for side in (scheme.get("quantization"), documents.read(folder / MODELOPT).get("quantization")):
        scheme = side | scheme if isinstance(side, dict) else scheme
    for key, method in (("quant_algo", "modelopt"), ("bits", "mlx")):
        if key in scheme and not scheme.get("quant_method"):
            scheme = scheme | {"quant_method": method}
    return without_schemes(config), scheme


def model_type(config: dict[str, Any]) -> str | None:
    """The architecture, if this is the config of a transformers model."""
    kind = config.get("model_type") or next(iter(documents.entries(config.get("architectures"))), 0)
    return kind if kind and isinstance(kind, str) else None


def model_types(config: dict[str, Any]) -> set[str]:
    """Those of the model and of its parts."""
    return set(filter(None, map(model_type, _sections(config))))


def has_conv1d(config: dict[str, Any]) -> bool:
    return not model_types(config).isdisjoint(_CONV1D)


def has_experts(config: dict[str, Any]) -> bool:
    return any(part.get(key) for part in _sections(config) for key in _EXPERT_COUNTS)


def roles_in(config: dict[str, Any], tensors: Mapping[str, Any]) -> dict[str, Role]:
    widths = (part.get(key) for part in _sections(config) for key in ("hidden_size", "d_model"))
    hidden = next((width for width in widths if type(width) is int), None)
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    known = roles(shapes, conv1d=has_conv1d(config), hidden=hidden)
    # Outside the numbered layers, what has a row for each token is a table or a head.
    tokens = [part.get("vocab_size") for part in _sections(config)]
    for name, shape in shapes.items():
        is_per_token = len(shape) == 2 and shape[0] in tokens and shape[0] != hidden
        if is_per_token and known[name].kind == WEIGHT and not re.search(r"\.\d+\.", name):
            known[name] = Role(TABLE, -1)
    return known
