"""Damaged checkpoints are read or clearly refused, quickly and within a bound on memory."""

import json
import random
import struct
import time
import tracemalloc

import gguf
import jax
import numpy as np
import pytest
from checkpoint_files import (
    E4M3,
    FOREIGN,
    file_name,
    fp8,
    normal,
    packed,
    write_gguf,
    write_model,
    write_raw,
)

import jax_mx as mx
from jax_mx.checkpoints import CheckpointError, describe, load, save
from jax_mx.checkpoints.layouts import LAYOUTS
from jax_mx.checkpoints.planning import plan
from jax_mx.checkpoints.reading import open_checkpoint
from jax_mx.checkpoints.writing import write

pytestmark = pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.slow)])

SAFETENSORS = [("jax-mx", mx.nvfp4), *(pair for pair in FOREIGN if pair[0] != "gguf")]
PEAK_BYTES, CPU_SECONDS = 2**21, 2  # For files of a few kilobytes.
NUMBERS = [0, 1, 2, 3, 8, 9, 16, 32, 39, 40, 64, 255, 2**16, 2**21, 2**31, 2**40, 2**62, 2**63]
DTYPES = ["U8", "I8", "BOOL", "F8_E4M3", "F8_E8M0", "F4", "F16", "F32", "I32", "F64"]
WORDS = ["mxfp4", "quark", "modelopt", "compressed-tensors", "jax_mx", "fp6_e3m2", "e4m3"]
PATHS = ["..", "../model.safetensors", "/model.safetensors", "config.json", "a\0b", "x" * 5000]
PARTS = ["", "_packed", "_scale", "_scale_2", "_global_scale", "_blocks", "_scales", ":scales"]
ODD = [None, True, -1, 1.5, 10**30, float("nan"), "", "\ud800", "\x1b[2J", [], [[]], {}, {"": {}}]
DEEP = json.loads("[" * 100 + "]" * 100)


@pytest.fixture(autouse=True)
def traced_allocations(tmp_path):
    for layout in ("jax-mx", "gguf"):  # What is imported on first use does not count.
        save(path := tmp_path / "first" / file_name(layout), {"w": normal(2)})
        load(path)
    tracemalloc.start()
    yield
    tracemalloc.stop()


def attempt(path, folder, *, copy=False):
    """The bytes of each tensor, or None after a short CheckpointError that names the file.

    `copy` also writes them, in the layout that it names or else in their own.
    """
    tracemalloc.reset_peak()
    before, start = tracemalloc.get_traced_memory()[0], time.thread_time()
    try:
        json.dumps(describe(path), allow_nan=False)
        checkpoint = open_checkpoint(path)
        layout = LAYOUTS[copy if isinstance(copy, str) else checkpoint.layout]
        contents = {}
        for name, tensor in checkpoint.tensors.items():
            leaves = jax.tree.leaves(tensor)
            arrays = [leaf.read() for leaf in leaves]
            assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in leaves]
            contents[name] = [x.tobytes() for x in arrays]
        if any(checkpoint.activations.values()):
            hash(jax.tree.structure(load(path)))  # As jit does.
        if copy:
            write(plan(folder / "copy" / file_name(layout.name), checkpoint, layout))
    except CheckpointError as error:
        assert str(folder) in str(error) and len(str(error)) < 4000 and str(error).isprintable()
        contents = None
    assert tracemalloc.get_traced_memory()[1] - before < PEAK_BYTES
    assert time.thread_time() - start < CPU_SECONDS
    return contents


def renamed(name, rng):
    stem = name.rpartition(rng.choice("._:"))[0]
    return rng.choice([stem + rng.choice(PARTS), name + rng.choice(PARTS), name[1:], name * 999])


def mutated(value, rng):
    """A JSON value with one part changed, renamed or removed. JSON in strings counts as parts."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutated(json.loads(value), rng))
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (chance := rng.random()) < 0.08:
            del value[key]
        elif chance < 0.2 and isinstance(value, dict):
            value[renamed(key, rng)] = value.pop(key)
        elif chance < 0.3 and isinstance(value, list):
            value = rng.choice([value[::-1], [1, *value], [*value, 0], [1] * 70 + value])
        else:
            value[key] = mutated(value[key], rng)
        return value
    if type(value) is int and rng.random() < 0.7:
        return rng.choice(
            [value + 1, value - 1, value * 2, value // 2, -value, rng.choice(NUMBERS)]
        )
    if isinstance(value, str) and rng.random() < 0.7:
        return rng.choice(DTYPES if value in DTYPES else PATHS if "." in value else WORDS)
    return rng.choice([*ODD, DEEP])


def model(layout, format):
    tree = {"l.weight": packed(format, (2, 64)), "l.bias": normal(2)}
    if layout == "jax-mx":
        tree["r"] = mx.RotatedArray(packed(mx.mxfp6_e3m2, (2, 64)), mx.Hadamard(32, seed=1), 40)
    return tree


def split(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join(path, header, body):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


@pytest.mark.parametrize(("layout", "format"), SAFETENSORS, ids=str)
def test_a_safetensors_header(tmp_path, layout, format, rounds):
    path, rng, read = tmp_path / "m.safetensors", random.Random(f"{layout}{format}"), set()
    save(path, model(layout, format), layout=layout)
    header, body = split(path)
    whole = sorted(attempt(path, tmp_path).values())
    bare = {name: x for name, x in header.items() if name != "__metadata__"}
    for i in range(rounds):
        original = rng.choice([header, header, bare])
        join(path, mutated(original, rng), body)
        contents = attempt(path, tmp_path, copy=i % 8 == 0)
        read.add(contents is not None)
        if original is bare and format == mx.mxfp8:
            continue  # Without its scale's name, this is a valid file of fp8 weights.
        # One fault may rename a tensor, but it never takes one apart or changes its bytes.
        assert contents is None or sorted(contents.values()) == whole, split(path)[0]
    assert read == {True, False}


@pytest.mark.parametrize(("layout", "format"), dict(SAFETENSORS[1:]).items(), ids=str)
def test_a_config_and_an_index(tmp_path, layout, format, rounds):
    folder, rng, read = tmp_path / "model", random.Random(layout), set()
    save(tmp_path / "model.safetensors", {"outside": normal(2)})
    save(folder, model(layout, format), layout=layout)
    whole, weight_map = attempt(folder, tmp_path), {}
    tensors = jax.device_get(load(folder, layout="dense"))
    for i, (name, x) in enumerate(tensors.items()):
        weight_map[name] = f"model-{i + 1:05}-of-{len(tensors):05}.safetensors"
        write_raw(folder / weight_map[name], {name: x})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert attempt(folder, tmp_path) == whole
    documents = {file: file.read_text() for file in sorted(folder.glob("*.json"))}
    for _ in range(rounds):
        file = rng.choice(list(documents))
        file.write_text(mutated(documents[file], rng))
        contents = attempt(folder, tmp_path)
        read.add(contents is not None)
        assert contents in (None, whole), file.read_text()
        file.write_text(documents[file])
    assert read == {True, False}


def published(layout):
    """The tensors, metadata and config of a layout that `save` does not fill so."""
    q, (data, scales, _) = packed(mx.nvfp4, (2, 64)), fp8((3, 256), (128, 128))
    if layout == "fp8":
        scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}
        scheme["weight_block_size"] = [128, 128]
        return {"l.weight": data, "l.weight_scale_inv": scales}, {}, {"quantization_config": scheme}
    if layout == "mlx":
        tensors = {"l.weight": q.data.view(np.uint32), "l.scales": q.scales}
        return tensors, {}, {"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}
    mx8, one = packed(mx.mxfp8, (2, 64)), np.float32(1)
    tensors = {"a._weight_qdata": q.data, "a._weight_scale": q.scales.view(E4M3)}
    tensors |= {"a._weight_per_tensor_scale": one, "a._weight_act_per_tensor_scale": one}
    tensors |= {"b._weight_qdata": mx8.data.view(E4M3), "b._weight_scale": mx8.scales}
    tensors |= {"c._weight_qdata": data, "c._weight_scale": scales}
    element = {"elem_dtype": {"_data": "float8_e4m3fn"}, "block_size": 32}
    weights = {
        "a.weight": ("NVFP4Tensor", {"is_swizzled_scales": False}, {"block_size": 16}),
        "b.weight": ("MXTensor", element, element | {"scaling_mode": {"_data": "RCEIL"}}),
        "c.weight": (
            "Float8Tensor",
            {"block_size": [128, 128]},
            {"granularity": {"_type": "PerRow"}},
        ),
    }
    metadata = {}
    for name, (kind, fields, inputs) in weights.items():
        parts = [x.partition("_weight_")[2] for x in tensors if x[0] == name[0]]
        fields = fields | {"act_quant_kwargs": {"_data": inputs}}
        metadata[name] = json.dumps({"_type": kind, "_data": fields, "_tensor_data_names": parts})
    return tensors, metadata, {"quantization_config": {"quant_method": "torchao"}}


@pytest.mark.parametrize("layout", ["fp8", "mlx", "torchao"])
def test_a_published_header_and_config(tmp_path, layout, rounds):
    (tensors, metadata, config), rng, read = published(layout), random.Random(layout), set()
    folder = write_model(tmp_path / "model", tensors, metadata or None, **config)
    assert describe(folder)["layout"] == layout
    header, body = split(path := folder / "model.safetensors")
    whole = sorted(attempt(folder, tmp_path).values())
    for i in range(2 * rounds):
        join(path, mutated(header, rng) if i % 3 else header, body)
        (folder / "config.json").write_text(json.dumps(config if i % 3 else mutated(config, rng)))
        contents = attempt(folder, tmp_path, copy=i % 8 == 0 and "compressed-tensors")
        read.add(contents is not None)
        assert contents is None or sorted(contents.values()) == whole, split(path)[0]
    assert read == {True, False}


@pytest.mark.parametrize(
    ("key", "copies"),
    [("jax_mx.settings", ["modelopt", "compressed-tensors", "gguf"]), ("jax_mx.gguf", ["gguf"])],
)
def test_what_the_metadata_carries(tmp_path, key, copies, rounds):
    inputs = {
        "format": ["e2m1", 16, "e4m3"],
        "per": "block",
        "scale_rule": None,
        "calibrated": True,
    }
    carried = {
        "jax_mx.settings": {
            "activations": [{"names": ["l.weight"], "inputs": inputs}],
            "kv_cache": {"num_bits": 8, "type": "float", "strategy": "tensor"},
        },
        "jax_mx.gguf": {"name": [[8], "a"], "size": [[4], 3], "tokens": [[9, 8], ["a", "b"]]},
    }[key]
    path, rng, read = tmp_path / "m.safetensors", random.Random(key), set()
    save(path, {"l.weight": packed(mx.nvfp4, (2, 64)), "l.input_scale": np.float32(2)})
    (header, body), whole = split(path), attempt(path, tmp_path)
    for i in range(2 * rounds):
        header["__metadata__"][key] = json.dumps(mutated(carried, rng) if i else carried)
        join(path, header, body)
        contents = attempt(path, tmp_path, copy=copies[i % len(copies)])
        read.add(contents is not None)
        assert contents == whole or (i and contents is None), header["__metadata__"][key]
    assert read == {True, False}


@pytest.mark.parametrize("kind", ["MXFP4", "NVFP4", "Q8_0", "F32"])
def test_a_gguf_header(tmp_path, kind, rounds):
    def fill(writer):
        writer.add_custom_alignment(64)
        writer.add_token_list(["a", "bc"])
        writer.add_array("numbers", [1, 2, 3])
        writer.add_uint16("split.count", 1)
        writer.add_string("jax_mx.transposed", '{"names": ["l.weight"]}')

    path, rng, read = tmp_path / "m.gguf", random.Random(kind), set()
    record = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    # With this many rows, a wrong type changes the size by more than padding can hide.
    weight = normal(4, 32) if kind == "F32" else (np.ones((64, 2 * record), np.uint8), kind)
    # A damaged count can run on into the zeros.
    tensors = {"zeros": np.zeros(2**15, np.float32), "l.weight": weight, "l.scale": np.float32([2])}
    whole = write_gguf(path, tensors, fill).read_bytes()
    reader, places = gguf.GGUFReader(path), []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors)):
        for part in field.parts:
            start = part.ctypes.data - reader.data.ctypes.data
            places.append([(start + i * part.itemsize, part.itemsize) for i in range(part.size)])
    del reader
    names = set(attempt(path, tmp_path))
    for i in range(2 * rounds):
        data, faults = bytearray(whole), rng.choice([1, 1, 3])
        for _ in range(faults):
            start, size = rng.choice(rng.choice(places))
            old = int.from_bytes(whole[start : start + size], "little")
            new = rng.choice([old + 1, old - 1, old * 2, old + 64, -1, *rng.sample(NUMBERS, 4)])
            data[start : start + size] = struct.pack("<Q", new % 2**64)[:size]
        path.write_bytes(data)
        contents = attempt(path, tmp_path, copy=i % 2 == 0)
        read.add(contents is not None)
        if contents is not None and faults == 1:
            assert len(contents) >= len(names)
            assert not any(any(x[0]) for name, x in contents.items() if name == "zeros")
    assert read == {True, False}


def test_random_names_and_shapes(tmp_path, rounds):
    rng, read = random.Random(0), set()
    shapes = [(), (1,), (16,), (2, 1), (2, 2), (2, 16), (2, 24), (2, 1, 16), (2**40, 0), (0, 0)]
    dtypes = ["uint8", "uint8", "float8_e4m3fn", "float32", "int32"]
    for _ in range(8 * rounds):
        names = ["l.weight" + part for part in rng.sample(PARTS, rng.randint(1, 3))]
        tensors = {name: np.ones(rng.choice(shapes), rng.choice(dtypes)) for name in names}
        read.add(attempt(write_raw(tmp_path / "m.safetensors", tensors), tmp_path) is not None)
    assert read == {True, False}
