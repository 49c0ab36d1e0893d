"""By default, layers' weights are taken, each along its inputs, and nothing else."""

import jax
import jax.numpy as jnp
import pytest

import jax_mx as mx

L, E, D, F, V = 3, 4, 64, 96, 200
# By path: a shape, and the block axis if it is taken.
MODELS = {
    "stacked, with names that tell nothing": {
        "tok": ((V, D), None),
        "blocks/g1": ((L, D), None),
        "blocks/qn": ((L, 16), None),
        "blocks/gate": ((L, D, F), -2),
        "blocks/up": ((L, D, F), -2),
        "blocks/b_up": ((L, F), None),
        "blocks/down": ((L, F, D), -2),
        "lm_head": ((D, V), None),
    },
    "stacked experts": {
        "moe/gate": ((L, D, E), None),
        "moe/w_in": ((L, E, D, F), -2),
        "moe/b_in": ((L, E, F), None),
        "moe/w_out": ((L, E, F, D), -2),
        "moe/shared_up": ((L, D, F), -2),
        "attn/wq": ((L, D, D), -2),
    },
    "a router without a name": {"wr": ((D, E), None), "w1": ((E, D, F), -2)},
    "Flax": {
        "Embed_0/embedding": ((V, D), None),
        "pos_embedding": ((1, 50, D), None),
        "patch_embed/kernel": ((4, 4, 3, D), None),
        "time_embed/kernel": ((D, F), -2),
        "PreNorm_0/attn/query/kernel": ((D, 8, 16), -3),
        "PreNorm_0/attn/query/bias": ((8, 16), None),
        "PreNorm_0/attn/key/kernel": ((D, 2, 16), -3),
        "PreNorm_0/attn/out/kernel": ((8, 16, D), -2),
        "Conv_0/kernel": ((3, 3, 32, D), -2),
        "depthwise/kernel": ((3, 3, 1, D), None),
        "cache/cached_key": ((2, 50, 8, 16), None),
    },
    "PyTorch": {
        "embed_tokens.weight": ((V, D), None),
        "layers.0.q_proj.weight": ((D, D), -1),
        "layers.0.mlp.gate.weight": ((E, D), None),
        "layers.0.mlp.shared_expert_gate.weight": ((1, D), None),
        "layers.0.mlp.experts.0.gate_proj.weight": ((F, D), -1),
        "layers.1.ffn_gate.weight": ((F, D), -1),
        "layers.1.ffn_up.weight": ((F, D), -1),
        "layers.1.conv1d.weight": ((F, 1, 4), None),
        "layers.1.A_log": ((F, 16), None),
        "stem.weight": ((F, D, 3, 3), -3),
    },
    "layers and fused parts after the inputs": {
        "mlp/wi/kernel": ((D, 12, F), -3),
        "qkv/kernel": ((D, 3, 2, 32), -4),
        "wi": ((D, 2, V), -3),
        "wo": ((V, D), -2),
    },
    "keys as many as the experts": {"wk": ((D, E), -2), "wv": ((D, E), -2), "w": ((E, D, F), -2)},
    "training": {
        "kernel": ((D, F), -2),
        "lora_a": ((D, 4), None),
        "opt_state/mu/w": ((D, F), None),
    },
    "GPT-2": {"wpe.weight": ((50, D), None), "h.0.attn.c_attn.weight": ((D, 3 * D), -2)},
    "outputs first, by the bias": {"fc/w": ((F, D), -1), "fc/bias": ((F,), None)},
}


def nested(leaves):
    tree = {}
    for path, (shape, _) in leaves.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = jax.ShapeDtypeStruct(shape, jnp.float32)
    return tree


def axes(tree, **options):
    packed = jax.eval_shape(lambda tree: mx.quantize_tree(tree, "mxfp4", **options), tree)
    leaves = jax.tree.leaves_with_path(packed, lambda x: isinstance(x, mx.MXArray))
    return {
        jax.tree_util.keystr(keys, simple=True, separator="/"): getattr(x, "axis", None)
        for keys, x in leaves
    }


@pytest.mark.parametrize("leaves", MODELS.values(), ids=MODELS)
def test_the_default_takes_the_weights_along_their_inputs(leaves):
    assert axes(nested(leaves)) == {path: axis for path, (_, axis) in leaves.items()}


def test_a_selected_table_is_packed_along_its_rows_unless_an_axis_is_given():
    tree = nested({"embed": ((V, D), None)})
    assert axes(tree, select="embed") == {"embed": -1}
    assert axes(tree, select="embed", axis=0) == {"embed": -2}


def test_calibration_takes_the_same_leaves():
    def model(p, tokens):
        def layer(x, w):
            return x + (x * w["g"]) @ w["w"], None

        return jax.lax.scan(layer, p["embed"][tokens], p["layers"])[0] @ p["embed"].T

    params = {
        "embed": jnp.ones((V, D)),
        "layers": {"g": jnp.ones((L, D)), "w": jnp.ones((L, D, D))},
    }
    assert list(mx.gather_hessians(model, params, [jnp.arange(5)])) == ["layers/w"]
