"""The example's GPT-2, on a tiny random model, against a NumPy one in f64."""

import importlib.util
from pathlib import Path

import jax
import numpy as np
import scipy.special
from model_helpers import assert_close, dequantized, normal, run_packed

from jax_mx import Rule, quantize_tree, quantized

_spec = importlib.util.spec_from_file_location(
    "gpt2_model", Path(__file__).parents[2] / "examples" / "gpt2_model.py"
)
gpt2 = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(gpt2)

D, LAYERS = 128, 2
TOKENS = np.array([7, 150, 3, 3, 42], np.int32)
SHAPES = {"wte.weight": (200, D), "wpe.weight": (16, D), "lm_head.weight": (200, D)}
_MODULES = {
    "ln_1": (D,),
    "ln_2": (D,),
    "attn.c_attn": (D, 3 * D),
    "attn.c_proj": (D, D),
    "mlp.c_fc": (D, 4 * D),
    "mlp.c_proj": (4 * D, D),
}
_NAMED = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in _MODULES.items()}
for _name, _shape in {**_NAMED, "ln_f": (D,)}.items():
    SHAPES |= {f"{_name}.weight": _shape, f"{_name}.bias": _shape[-1:]}
PARAMS = {
    name: normal(i, *shape, scale=0.1) + ("ln_" in name and name.endswith("weight"))
    for i, (name, shape) in enumerate(SHAPES.items())
}


def reference_logits(params, tokens):
    p = {name: np.asarray(w, np.float64) for name, w in params.items()}

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * p[name + ".weight"] + p[name + ".bias"]

    def linear(name, x):
        return x @ p[name + ".weight"] + p[name + ".bias"]

    def attend(q, k, v):
        scores = np.where(np.tri(len(q)), q @ k.T / 8, -np.inf)
        return scipy.special.softmax(scores, axis=1) @ v

    x = p["wte.weight"][tokens] + p["wpe.weight"][: len(tokens)]
    for h in (f"h.{i}." for i in range(LAYERS)):
        qkv = np.hsplit(linear(h + "attn.c_attn", norm(h + "ln_1", x)), 3)
        heads = map(attend, *(np.hsplit(part, D // 64) for part in qkv))
        x = x + linear(h + "attn.c_proj", np.hstack(list(heads)))
        u = linear(h + "mlp.c_fc", norm(h + "ln_2", x))
        gelu = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
        x = x + linear(h + "mlp.c_proj", gelu)
    return norm("ln_f", x) @ p["lm_head.weight"].T


def test_the_loss_is_that_of_each_next_token():
    logs = scipy.special.log_softmax(reference_logits(PARAMS, TOKENS), axis=1)
    expected = -logs[np.arange(4), TOKENS[1:]].mean()
    assert_close(jax.jit(gpt2.loss)(PARAMS, TOKENS), np.float32(expected))


def test_cached_generation_on_packed_weights_equals_recomputing_every_prefix():
    packed = quantize_tree(PARAMS, "mxfp4", select=["c_", Rule("lm_head|wte", axis=-1)])
    tokens = list(TOKENS)
    for _ in range(8):
        tokens.append(reference_logits(dequantized(packed), tokens)[-1].argmax())
    generate = quantized(lambda params, prompt: gpt2.generate(params, prompt, 8))
    assert run_packed(generate, (packed, TOKENS), D * D).tolist() == tokens[5:]
    assert len(set(tokens[5:])) > 3
