"""GGUF, against the reader, the writer and the block codecs of the gguf package."""

import tracemalloc

import gguf
import numpy as np
import pytest
from checkpoint_files import assert_same, normal, packed, values, write_gguf

import jax_mx as mx
from jax_mx.checkpoints import CheckpointError, load, save

TYPES = gguf.GGMLQuantizationType


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def decoded(path):
    tensors = gguf.GGUFReader(path).tensors
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in tensors}


@pytest.mark.parametrize("shape", [(64,), (2, 3, 128), (300, 2048)])
def test_gguf_decodes_our_mxfp4(path, shape):
    q = packed(mx.mxfp4, shape)
    save(path, {"w": q})
    np.testing.assert_array_equal(decoded(path)["w"], values(q))
    assert_same(load(path), {"w": q})


def test_gguf_decodes_our_nvfp4_with_a_scale_per_expert(path):
    q = packed(mx.nvfp4, (2, 3, 128), tensor_scale=np.float32([[0.003], [0.07]]))
    save(path, {"blk.0.ffn_up_exps.weight": q})
    theirs = decoded(path)
    scale = theirs["blk.0.ffn_up_exps.scale"][:, None, None]
    np.testing.assert_array_equal(theirs["blk.0.ffn_up_exps.weight"] * scale, values(q))
    assert_same(load(path), {"blk.0.ffn_up_exps.weight": q})


@pytest.mark.parametrize("kind", ["MXFP4", "Q8_0", "BF16"])
def test_we_decode_what_gguf_quantizes(path, kind):
    write_gguf(path, {"w": (gguf.quantize(normal(2, 5, 96), TYPES[kind]), kind), "b": normal(5)})
    loaded = load(path)
    w = values(loaded["w"]) if kind == "MXFP4" else np.asarray(loaded["w"], np.float32)
    np.testing.assert_array_equal(w, decoded(path)["w"])
    np.testing.assert_array_equal(loaded["b"], normal(5))


@pytest.mark.parametrize("scale", [None, 0.3])
def test_every_nvfp4_scale_byte_decodes_as_in_gguf(path, scale):
    records = np.random.default_rng(0).integers(0, 256, (32, 36), np.uint8)
    records[:, :4] = np.arange(128).reshape(32, 4)
    tensors = {"l.weight": (records.reshape(16, 72), "NVFP4")}
    write_gguf(path, tensors | ({"l.scale": np.float32([scale])} if scale else {}))
    loaded = load(path)
    assert list(loaded) == ["l.weight"]
    expected = decoded(path)["l.weight"] * np.float32(scale or 1)
    np.testing.assert_array_equal(values(loaded["l.weight"]), expected)


@pytest.mark.parametrize(("kind", "size"), [("MXFP4", 17), ("NVFP4", 36)])
def test_a_scale_that_ggml_reads_differently_is_refused(path, kind, size):
    write_gguf(path, {"w": (np.full((1, size), 255, np.uint8), kind)})
    with pytest.raises(CheckpointError, match="'w' has the scale byte 255"):
        load(path)


def test_dense_tensors_survive(path):
    names = ["int8", "int64", "float16", "bfloat16", "float64"]
    tree = {name: normal(2, 3).astype(name) for name in names} | {"scalar": np.float32(3)}
    save(path, tree)
    assert_same(load(path), tree)


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"w": packed(mx.nvfp4, (2, 48))}, "multiple of 64"),
        ({"w": np.ones(2, bool)}, "dtype bool"),
        ({"w" * 64: normal(2)}, "63 bytes per name"),
        ({"w": normal(1, 1, 1, 1, 2)}, "4 axes"),
        ({"l.weight": packed(mx.nvfp4), "l.scale": normal(1)}, "name of two tensors"),
    ],
)
def test_what_ggml_cannot_hold_is_refused(path, tree, cause):
    with pytest.raises(CheckpointError, match=cause):
        save(path, tree)


def test_a_split_file_loads_whole_or_not_at_all(path):
    tree = {name: normal(4, seed=i) for i, name in enumerate("abc")}
    write_gguf(path, tree, split_max_tensors=2)
    first, second = sorted(path.parent.iterdir())
    assert_same(load(first), tree)
    assert_same(load(path.parent), tree)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second}: this shard is missing"):
        load(first)
    with pytest.raises(CheckpointError, match="one of 2 shards"):
        load(first.rename(path))


def test_a_big_endian_file_is_refused(path):
    write_gguf(path, {"w": normal(4)}, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(CheckpointError, match="big-endian"):
        load(path)


def test_a_huge_array_length_fails_at_once(path):
    write_gguf(path, {"w": normal(4)}, lambda writer: writer.add_array("list", [1, 2, 3]))
    data = bytearray(path.read_bytes())
    start = data.index(b"list") + 12
    data[start : start + 8] = (2**60).to_bytes(8, "little")
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"claims {2**60} entries"):
        load(path)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        (5, 0, "starts at byte"),  # The offset of the tensor before.
        (5, 252, "'b' starts at byte"),
        (3, 8, "224 bytes after its last tensor"),  # A smaller shape.
        (2, 1000, "claims 1000 axes"),
    ],
)
def test_tensors_must_tile_the_file(path, part, value, cause):
    write_gguf(path, {"a": normal(64), "b": normal(64)})
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[1].field.parts[part][0] = value
    reader.data.flush()
    with pytest.raises(CheckpointError, match=cause):
        load(path)


def test_a_vocabulary_costs_no_memory_to_pass(path):
    def fill(writer):
        writer.add_token_list(["token"] * 20_000)
        writer.add_token_types([1] * 20_000)

    write_gguf(path, {"w": normal(4)}, fill)
    assert_same(load(path), {"w": normal(4)})
    tracemalloc.start()
    try:
        load(path)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size
    finally:
        tracemalloc.stop()
