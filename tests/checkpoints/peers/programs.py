"""Finding the other programs, and models to give them."""

import importlib
import importlib.util
import json
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_mx as mx
from jax_mx.cli import main

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(pydoc_data.topics.topics["execmodel"].split())


def peer(module):
    """Skip where the package is absent. One that is installed but broken fails."""
    for package in ("torch", module.partition(".")[0]):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs the package {package}; see docs/layouts.md")
    return importlib.import_module(module)


def command(capsys, *arguments):
    capsys.readouterr()
    status = main([*map(str, arguments), "--json"])
    out, error = capsys.readouterr()
    assert status == 0, error
    return json.loads(out)


def decoded_copy(source, like, folder):
    """A dense folder with the values that we decode `source` to, oriented as its model has them."""
    turned = mx.checkpoints.describe(source)["transposed"]
    tensors = {
        name: mx.dequantize(x.mT if name in turned else x) if isinstance(x, mx.MXArray) else x
        for name, x in mx.load(source).items()
    }
    mx.save(folder, tensors, like=like, layout="dense")
    return folder


def smol_logits(weights, tokens):
    """SmolLM2-135M in JAX, for `mx.quantized`."""

    def norm(x, name):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[name + ".weight"]

    def turned(x):
        angles = np.arange(len(x))[:, None, None] * 1e5 ** -(np.arange(32) / 32)
        a, b, cos, sin = x[..., :32], x[..., 32:], np.cos(angles), np.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    table = weights["model.embed_tokens.weight"].astype(jnp.float32)
    x = table[tokens]
    for layer in (f"model.layers.{i}." for i in range(30)):

        def linear(x, name, layer=layer):
            return x @ weights[f"{layer}{name}_proj.weight"].T

        h = norm(x, layer + "input_layernorm")
        q, k, v = (linear(h, f"self_attn.{part}").reshape(len(x), -1, 64) for part in "qkv")
        h = jax.nn.dot_product_attention(turned(q), turned(k), v, is_causal=True)
        x += linear(h.reshape(x.shape), "self_attn.o")
        h = norm(x, layer + "post_attention_layernorm")
        x += linear(jax.nn.silu(linear(h, "mlp.gate")) * linear(h, "mlp.up"), "mlp.down")
    return norm(x, "model.norm") @ table.T


def our_log_probabilities(path, windows):
    weights, run = mx.load(path), jax.jit(mx.quantized(smol_logits))
    return np.stack([jax.nn.log_softmax(run(weights, np.asarray(x))) for x in windows])


def perplexity(log_probabilities, following):
    return np.exp(-np.take_along_axis(log_probabilities, following[..., None], -1).mean())


def divergence(p, q):
    return (np.exp(p) * (p - q)).sum(-1).mean()
