"""`load` puts each tensor on a mesh as it reads it."""

import tracemalloc

import jax
import numpy as np
import pytest
from checkpoint_files import assert_same, normal, packed

import jax_mx as mx

TREE = {"a": packed(mx.nvfp4, (8, 64)), "b": packed(mx.mxfp4, (64, 8), axis=-2), "c": normal(8, 4)}


@pytest.fixture
def mesh():
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    return jax.make_mesh((2,), ("x",))


@pytest.fixture
def path(tmp_path):
    mx.save(tmp_path, TREE)
    return tmp_path


def shard_shapes(x):
    return [leaf.addressable_shards[0].data.shape for leaf in jax.tree.leaves(x)]


@pytest.mark.parametrize(
    "given", [lambda x: x, lambda x: dict.fromkeys(TREE, x), lambda x: lambda name, tensor: x]
)
def test_a_spec_addresses_the_tensors_own_axes(path, mesh, given):
    named = mx.load(path, sharding=given(jax.NamedSharding(mesh, jax.P("x"))))
    with jax.set_mesh(mesh):
        by_spec = mx.load(path, sharding=given(jax.P("x")))
    for loaded in (named, by_spec):
        assert_same(loaded, TREE)
        assert shard_shapes(loaded) == [(4, 32), (4, 4), (4,), (8, 16), (8, 1), (4, 4)]


def test_a_function_sees_shapes_and_may_leave_a_tensor_or_pick_a_device(path, mesh):
    seen, last = {}, mesh.devices.flat[-1]

    def place(name, tensor):
        seen[name] = tensor.shape
        return jax.sharding.SingleDeviceSharding(last) if name == "a" else None

    loaded = mx.load(path, sharding=place)
    assert seen == {name: x.shape for name, x in TREE.items()}
    assert loaded["a"].data.devices() == {last} != loaded["c"].devices()


def test_mistakes_name_the_tensor(tmp_path, mesh):
    mx.save(tmp_path, {"w": packed(mx.mxfp4, (2, 96))})
    columns = jax.NamedSharding(mesh, jax.P(None, "x"))
    for sharding, error, message in [
        (columns, ValueError, r"does not divide 'w', of shape \(2, 96\), in whole blocks of 32"),
        (jax.P("x"), ValueError, "'w' is given .* no mesh is set"),
        ({"v": columns}, ValueError, "names 'v'"),
        (mesh, TypeError, "sharding of 'w'"),
    ]:
        with pytest.raises(error, match=message):
            mx.load(tmp_path, sharding=sharding)


def test_the_host_holds_about_one_tensor(tmp_path, mesh):
    x = np.zeros((1024, 1024), np.float32)
    mx.save(tmp_path, {str(i): x for i in range(8)})
    tracemalloc.start()
    try:
        # A CPU device would adopt the memory of whole rows, which would then count as the host's.
        mx.load(tmp_path, sharding=jax.NamedSharding(mesh, jax.P(None, "x")))
        assert x.nbytes < tracemalloc.get_traced_memory()[1] < 3.5 * x.nbytes
    finally:
        tracemalloc.stop()
