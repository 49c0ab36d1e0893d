"""`quantize_tree`: what it takes, what it says, and how it rotates."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from model_helpers import assert_close, normal

import jax_mx as mx
from jax_mx import Hadamard, Rule, gptq, quantize_tree

PARAMS = {
    "embedding": normal(0, 10, 64),
    "layers": [{"kernel": np.asarray(normal(1, 64, 8)), "bias": normal(2, 8)}],
    "mask": np.ones((4, 4), np.int32),
    "name": "tiny",
}


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_the_first_matching_rule_sets_the_options():
    rules = [Rule("embed", "mxfp8", axis=-1, scale_rule="rceil"), lambda path, x: x.ndim == 2]
    tree = quantize_tree(PARAMS, "mxfp4", select=rules, scale_rule="ceil")
    kernel = PARAMS["layers"][0]["kernel"]
    assert_same(tree["embedding"], mx.quantize(PARAMS["embedding"], "mxfp8", scale_rule="rceil"))
    assert_same(
        tree["layers"][0]["kernel"], mx.quantize(kernel, "mxfp4", axis=0, scale_rule="ceil")
    )
    assert tree["layers"][0]["bias"] is PARAMS["layers"][0]["bias"]
    assert tree["mask"] is PARAMS["mask"]


def test_the_report_accounts_for_every_leaf():
    reports = []
    tree = quantize_tree(PARAMS, "mxfp4", select="layers/0", report=reports.append)
    quantize_tree(tree, "mxfp8", select="", report=reports.append)
    first, second = reports
    assert first.taken == {"layers/0/kernel": "MXArray(float32[64,8], mxfp4, axis=-2)"}
    assert first.left == {
        "embedding": "not selected",
        "layers/0/bias": "fewer than two axes",
        "mask": "not a wide float array",
        "name": "not a wide float array",
    }
    assert first.bytes_before - first.bytes_after == 64 * 8 * (32 - 4.25) / 8
    assert list(second.taken) == ["embedding"]
    assert second.left["layers/0/kernel"] == "already packed"


def test_rotation_turns_the_weight_and_its_hessian():
    w, x = normal(3, 64, 8), np.asarray(normal(4, 200, 64)).cumsum(1)
    # With 16 points the matrix's entries are powers of two, so only the sums round.
    matrix = np.kron(np.eye(4), scipy.linalg.hadamard(16) / 4).astype(np.float32)
    tree = quantize_tree({"w": w}, "mxfp4", hadamard=Hadamard(16), hessians={"w": x.T @ x})
    expected = gptq(matrix @ w, (x @ matrix).T @ (x @ matrix), "mxfp4")
    assert_same(tree["w"].packed, expected)
    assert_close(
        mx.dequantize(tree["w"]), jnp.asarray(matrix.T @ np.asarray(mx.dequantize(expected)))
    )


def test_a_rotated_array_stands_for_the_original():
    w = normal(5, 8, 40).astype(jnp.bfloat16)
    q = pickle.loads(
        pickle.dumps(quantize_tree(w, "mxint8", axis=1, hadamard=Hadamard(32, seed=1)))
    )
    assert (q.shape, q.dtype, q.nbytes) == (w.shape, w.dtype, 8 * (64 + 2))
    assert_close(mx.dequantize(q), w, 2**-6)
    with pytest.raises(TypeError, match="dequantize"):
        np.asarray(q)
    with pytest.raises(TypeError, match=r"Call mx\.dequantize"):
        mx.hadamard(q)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"select": "dense"}, ValueError, "'dense' matches no matrix.*embedding, layers/0/kernel"),
        ({"select": "bias"}, ValueError, "matches no matrix"),
        ({"select": ["kernel", "layers"]}, ValueError, "'layers' matches no matrix"),
        ({"select": []}, ValueError, "select is empty"),
        ({"select": "*kernel"}, ValueError, "not a regular expression"),
        ({"select": 3}, TypeError, "cannot select by 3"),
        ({"axis": 2}, ValueError, "layers/0/kernel: axis 2 is out of range"),
        ({"select": Rule("kernel", "fp5")}, ValueError, "layers/0/kernel: .*unknown format"),
        ({"hadamard": 32}, TypeError, r"Use Hadamard\(32\)"),
        ({"hadamard": Hadamard(random=True)}, ValueError, "Fix the signs with a seed"),
        ({"hessians": {}}, ValueError, "no entry for layers/0/kernel"),
        ({"hessians": np.eye(2)}, TypeError, "hessians must map paths"),
        ({"select": "emb", "hessians": {"embedding": np.eye(10)}}, ValueError, "embedding: gptq"),
        ({"report": True}, TypeError, "report must be callable"),
    ],
)
def test_bad_options_name_the_fix(options, error, message):
    with pytest.raises(error, match=f"quantize_tree: .*{message}"):
        quantize_tree(PARAMS, "mxfp4", **options)


def test_a_tree_without_matrices_is_an_error():
    with pytest.raises(ValueError, match="none of the tree's 1 leaves"):
        quantize_tree({"bias": jnp.ones(4)}, "mxfp4")


def test_likely_mistakes_are_explained():
    w = jnp.ones((32, 2))
    with pytest.raises(TypeError, match="the tree comes first"):
        mx.quantize_tree("mxfp4", {"w": w})
    with pytest.raises(TypeError, match="the function comes first"):
        mx.gather_hessians({"w": w}, jnp.matmul, [w])
    with pytest.raises(ValueError, match="2 leaves have the path a/b"):
        mx.quantize_tree({"a/b": w, "a": {"b": w}}, "mxfp4")
    with pytest.raises(ValueError, match=r"no leaf looks like .*: embedding is a table.*`select`"):
        mx.quantize_tree({"embedding": w}, "mxfp4")
    with pytest.raises(TypeError, match="as `recipe=`"):
        Rule("mlp", mx.recipes.mxfp8)
