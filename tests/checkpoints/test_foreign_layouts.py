"""Other programs' safetensors layouts, against files spelled out from their descriptions."""

import dataclasses
import json

import numpy as np
import pytest
from checkpoint_files import (
    E4M3,
    FOREIGN,
    assert_same,
    file_name,
    is_listed,
    normal,
    packed,
    read_raw,
    values,
    write_raw,
)

import jax_mx as mx
from jax_mx.array import plain
from jax_mx.checkpoints import CheckpointError, describe, load, save

SAFETENSORS = [case for case in FOREIGN if case[0] != "gguf"]
ONE_FORMAT_EACH = list((dict(FOREIGN) | {"quark": mx.mxfp4}).items())


def spelled_out(layout, q):
    """The tensors that store `q`, whose tensor scale is 2^-7, as `l.weight`."""
    if layout == "gpt-oss":
        return {"l.weight_blocks": q.data.reshape(6, 4, 16), "l.weight_scales": q.scales}
    if q.format.element.bits == 8:
        return {"l.weight": q.data.view(q.format.element.dtype), "l.weight_scale": q.scales}
    data = {"l.weight_packed" if layout == "compressed-tensors" else "l.weight": q.data}
    if q.format != mx.nvfp4:
        return data | {"l.weight_scale": q.scales}
    data["l.weight_scale"] = q.scales.view(E4M3)
    if layout == "modelopt":
        return data | {"l.weight_scale_2": np.float32(1 / 128)}
    return data | {"l.weight_global_scale": np.float32([128])}


def quark_config(dtype, **changes):
    weight = {"dtype": dtype, "group_size": 32, "scale_format": "e8m0", "ch_axis": -1, **changes}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(("layout", "format"), SAFETENSORS, ids=str)
def test_the_stored_tensors_are_as_specified(tmp_path, layout, format):
    q = packed(format)
    save(tmp_path / "ours.safetensors", {"l.weight": q}, layout=layout)
    theirs = write_raw(tmp_path / "theirs.safetensors", spelled_out(layout, q))
    assert read_raw(tmp_path / "ours.safetensors") == read_raw(theirs)


@pytest.mark.parametrize(("layout", "format"), SAFETENSORS, ids=str)
def test_a_file_without_a_config_is_recognised_unless_ambiguous(tmp_path, layout, format):
    q, bias = packed(format), normal(6)
    path = write_raw(tmp_path / "m.safetensors", spelled_out(layout, q) | {"l.bias": bias})
    if layout == "quark" and format.element.bits == 6:
        with pytest.raises(CheckpointError, match=r"'l\.weight' is ambiguous.*e2m3 or mxfp6_e3m2"):
            load(path)
        config = {"quantization_config": quark_config(f"fp6_{format.element}")}
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(load(path), {"l.weight": q, "l.bias": bias})


@pytest.mark.parametrize(("layout", "format"), FOREIGN, ids=str)
def test_a_round_trip_is_exact(tmp_path, layout, format):
    tree = {"l.weight": packed(format), "embed.weight": normal(3, 4).astype("bfloat16")}
    path = tmp_path / file_name(layout)
    save(path, tree, layout=layout)
    assert describe(path)["layout"] == layout
    assert_same(load(path), tree)


@pytest.mark.parametrize("format", [mx.mxfp8_e4m3, mx.mxfp8_e5m2], ids=str)
def test_quark_mxfp8_is_read_but_not_written(tmp_path, format):
    q, config = packed(format), quark_config(f"fp8_{format.element}")
    path = write_raw(tmp_path / "m.safetensors", spelled_out("quark", q), quantization=config)
    assert_same(load(path), {"l.weight": q})
    with pytest.raises(CheckpointError, match="but quark holds"):
        save(path, load(path), layout="quark")


def test_the_low_nibble_comes_first_and_the_global_scale_divides(tmp_path):
    tensors = {
        "l.weight_packed": np.full((1, 8), 0xF1, np.uint8),
        "l.weight_scale": np.array([[3]], E4M3),
        "l.weight_global_scale": np.float32([4]),
    }
    q = load(write_raw(tmp_path / "m.safetensors", tensors))["l.weight"]
    assert mx.dequantize(q).tolist() == [[0.5 * 3 / 4, -6 * 3 / 4] * 8]


@pytest.mark.parametrize("stem", ["mlp.experts.down_proj_", "block.0.mlp.mlp1_weight."])
def test_gpt_oss_experts_load_under_the_dense_name(tmp_path, stem):
    q = packed(mx.mxfp4, (2, 3, 64))
    tensors = {stem + "blocks": q.data.reshape(2, 3, 2, 16), stem + "scales": q.scales}
    theirs = write_raw(tmp_path / "theirs.safetensors", tensors)
    assert_same(load(theirs), {stem[:-1]: q})
    save(tmp_path / "ours.safetensors", load(theirs), layout="gpt-oss")
    assert read_raw(tmp_path / "ours.safetensors") == read_raw(theirs)


def test_a_reciprocal_global_scale_moves_by_at_most_one_ulp(tmp_path):
    scales = np.exp(8 * normal(60))
    tree = {f"{i}.weight": packed(mx.nvfp4, (1, 16), tensor_scale=g) for i, g in enumerate(scales)}
    save(tmp_path, tree, layout="compressed-tensors")
    loaded = load(tmp_path)
    back = np.array([np.asarray(loaded[name].tensor_scale)[0] for name in tree])
    assert np.abs(back.view(np.int32) - scales.view(np.int32)).max() == 1


def test_activation_scales_follow_the_layouts_convention(tmp_path):
    tree = {"l.weight": packed(mx.nvfp4), "l.input_scale": np.float32(0.25)}
    save(tmp_path / "a", tree, layout="compressed-tensors")
    loaded = load(tmp_path / "a")
    assert list(loaded) == ["l.input_global_scale", "l.weight"]
    assert loaded["l.input_global_scale"].tolist() == [4]
    save(tmp_path / "b", loaded, layout="modelopt")
    back = load(tmp_path / "b")
    assert back["l.weight"].input_scale.tolist() == [0.25] * 6
    assert_same(back | {"l.weight": plain(back["l.weight"])}, tree)
    side = json.loads((tmp_path / "b" / "hf_quant_config.json").read_text())
    assert side["quantization"]["quant_algo"] == "NVFP4"
    save(tmp_path / "c", tree | {"m.weight": packed(mx.nvfp4)}, layout="modelopt")
    side = json.loads((tmp_path / "c" / "hf_quant_config.json").read_text())
    layers = side["quantization"]["quantized_layers"]
    assert {name: x["quant_algo"] for name, x in layers.items()} == {
        "l": "NVFP4",
        "m": "W4A16_NVFP4",
    }


@pytest.mark.parametrize("layout", ["compressed-tensors", "quark"])
def test_one_model_may_mix_formats(tmp_path, layout):
    formats = [format for name, format in FOREIGN if name == layout]
    tree = {f"h.{i}.weight": packed(format) for i, format in enumerate(formats)}
    save(tmp_path, tree, layout=layout)
    assert_same(load(tmp_path), tree)


def test_a_folder_gets_a_config_and_keeps_its_other_keys(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tree = {"l.weight": packed(mx.mxfp4), "head.weight": normal(2, 2)}
    save(tmp_path, tree, layout="compressed-tensors")
    config = json.loads((tmp_path / "config.json").read_text())
    quantization = config.pop("quantization_config")
    assert config == {"model_type": "llama"}
    assert quantization["quant_method"] == "compressed-tensors"
    assert quantization["format"] == "mxfp4-pack-quantized"
    assert quantization["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert is_listed("head", quantization["ignore"]) and not is_listed("l", quantization["ignore"])


def test_a_neighbours_config_does_not_decide(tmp_path):
    q = packed(mx.mxfp6_e2m3)
    (tmp_path / "config.json").write_text(
        json.dumps({"quantization_config": quark_config("fp6_e3m2")})
    )
    save(tmp_path / "a.safetensors", {"l.weight": q}, layout="quark")
    assert_same(load(tmp_path / "a.safetensors"), {"l.weight": q})
    q = packed(mx.mxfp4)
    path = write_raw(tmp_path / "b.safetensors", spelled_out("gpt-oss", q))
    assert_same(load(path), {"l.weight": q})


def test_the_dense_layout_stores_any_names_as_they_are(tmp_path):
    tensors = spelled_out("quark", packed(mx.mxfp4))
    save(tmp_path, tensors, layout="dense")
    assert_same(load(tmp_path), tensors)
    assert json.loads((tmp_path / "config.json").read_text()) == {}


def _with_nan(q):
    scales = q.scales.copy()
    scales[0, 0] = 0x7F if q.format.has_tensor_scale else 255
    assert np.isnan(values(dataclasses.replace(q, scales=scales))[0, 0])
    return dataclasses.replace(q, scales=scales)


@pytest.mark.parametrize(("layout", "format"), ONE_FORMAT_EACH, ids=str)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda format: packed(mx.mxint8), "is mxint8, but"),
        (lambda format: packed(format, (128, 128), axis=-2), "is blocked along axis -2"),
        (lambda format: packed(format, (2, 100)), "needs whole blocks"),
        (lambda format: _with_nan(packed(format)), "NaN or negative block scale"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(tmp_path, layout, format, make, cause):
    path = tmp_path / file_name(layout)
    with pytest.raises(CheckpointError, match=rf"{path}: 'l\.weight' .*{cause}"):
        save(path, {"l.weight": make(format)}, layout=layout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt", "gguf"])
def test_unequal_tensor_scales_are_refused(tmp_path, layout):
    q = packed(mx.nvfp4, (2, 64), tensor_scale=np.float32([1, 2]))
    with pytest.raises(CheckpointError, match="rows with different tensor scales"):
        save(tmp_path / file_name(layout), {"l.weight": q}, layout=layout)


@pytest.mark.parametrize(
    ("layout", "tree", "cause"),
    [
        ("quark", {"kernel": packed(mx.mxfp4)}, "matrices named"),
        ("quark", {"l.weight": packed(mx.mxfp4, (2, 2, 32))}, "matrices named"),
        ("dense", {"l.weight": packed(mx.mxfp4)}, "is packed"),
        ("quark", {"l.weight": packed(mx.mxfp4), "l.weight_scale": 1.0}, "name of two tensors"),
        ("gpt-oss", {"x_blocks": np.ones(2, np.uint8)}, "a name that the layout uses"),
        ("gpt-oss", spelled_out("gpt-oss", packed(mx.mxfp4)), "read back .* as something else"),
    ],
)
def test_names_that_would_not_read_back_are_refused(tmp_path, layout, tree, cause):
    with pytest.raises(CheckpointError, match=cause):
        save(tmp_path / "m.safetensors", tree, layout=layout)


def _dropped(layout, format, part):
    return {k: x for k, x in spelled_out(layout, packed(format)).items() if k != "l.weight" + part}


@pytest.mark.parametrize(
    ("layout", "format", "part"),
    [
        ("gpt-oss", mx.mxfp4, "_scales"),
        ("gpt-oss", mx.mxfp4, "_blocks"),
        ("compressed-tensors", mx.mxfp4, "_scale"),
        ("compressed-tensors", mx.nvfp4, "_global_scale"),
        ("compressed-tensors", mx.nvfp4, "_packed"),
        ("modelopt", mx.nvfp4, "_scale_2"),
        ("modelopt", mx.nvfp4, "_scale"),
        ("quark", mx.mxfp4, "_scale"),
        ("quark", mx.mxfp4, ""),
    ],
    ids=str,
)
def test_a_missing_part_is_named(tmp_path, layout, format, part):
    path = write_raw(tmp_path / "m.safetensors", _dropped(layout, format, part))
    with pytest.raises(CheckpointError, match=rf"{path}: 'l\.weight' .*'l\.weight{part}' is miss"):
        load(path)


@pytest.mark.parametrize(("layout", "format"), ONE_FORMAT_EACH[:-1], ids=str)
def test_mismatched_shapes_are_named(tmp_path, layout, format):
    tensors = spelled_out(layout, packed(format))
    name = "l.weight_scales" if layout == "gpt-oss" else "l.weight_scale"
    path = write_raw(tmp_path / "m.safetensors", tensors | {name: tensors[name].T})
    with pytest.raises(CheckpointError, match=rf"{path}: 'l\.weight' has mismatched shapes"):
        load(path)


@pytest.mark.parametrize(
    ("layout", "format", "extra"),
    [
        ("modelopt", mx.nvfp4, "_global_scale"),
        ("compressed-tensors", mx.nvfp4, "_scale_2"),
        ("compressed-tensors", mx.mxfp4, "_global_scale"),
        ("compressed-tensors", mx.mxfp4, "_zero_point"),
        ("gpt-oss", mx.mxfp4, ""),
    ],
    ids=str,
)
def test_parts_that_contradict_each_other_are_refused(tmp_path, layout, format, extra):
    tensors = spelled_out(layout, packed(format)) | {"l.weight" + extra: np.float32([2])}
    with pytest.raises(CheckpointError, match=r"'l\.weight' is ambiguous"):
        load(write_raw(tmp_path / "m.safetensors", tensors))


def test_a_file_that_mixes_layouts_is_refused(tmp_path):
    q = packed(mx.mxfp4)
    tensors = spelled_out("quark", q) | {"x_blocks": q.data.reshape(6, 4, 16)}
    with pytest.raises(CheckpointError, match="'x_scales' is missing"):
        load(write_raw(tmp_path / "m.safetensors", tensors))
    path = write_raw(tmp_path / "m.safetensors", tensors | {"x_scales": q.scales})
    with pytest.raises(CheckpointError, match="gpt-oss or quark would decode it differently"):
        load(path)
    assert len(load(path, layout="dense")) == 4


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e-45])
def test_an_unusable_global_scale_is_refused(tmp_path, scale):
    tensors = spelled_out("compressed-tensors", packed(mx.nvfp4))
    tensors["l.weight_global_scale"] = np.float32([scale])
    with pytest.raises(CheckpointError, match="not positive and finite"):
        load(write_raw(tmp_path / "m.safetensors", tensors))


def _compressed(**config):
    return {"quant_method": "compressed-tensors", **config}


@pytest.mark.parametrize(
    ("layout", "config", "cause"),
    [
        ("quark", {"quant_method": "awq"}, "quant_method 'awq'"),
        ("quark", quark_config("int4"), "Quark scheme .* does not support"),
        ("quark", quark_config("fp4", ch_axis=0), "Quark scheme .* does not support"),
        ("quark", quark_config("fp6_e2m3"), "mismatched shapes"),
        ("quark", quark_config("fp4") | {"algo_config": [{"r4": True}]}, "rotates activations"),
        (
            "compressed-tensors",
            _compressed(config_groups={"g": {"weights": {"num_bits": 4, "type": "int"}}}),
            "weights of 4-bit 'int', which jax-mx does not support",
        ),
        (
            "compressed-tensors",
            _compressed(config_groups={"g": {"weights": {"num_bits": 8, "type": "float"}}}),
            "no group of the quantization_config",
        ),
        (
            "compressed-tensors",
            _compressed(
                transform_config={"config_groups": {"v": {"apply": [{"location": "input"}]}}}
            ),
            "rotates activations",
        ),
    ],
)
def test_a_config_that_means_something_else_is_refused(tmp_path, layout, config, cause):
    tensors = spelled_out(layout, packed(mx.mxfp4))
    with pytest.raises(CheckpointError, match=cause):
        load(write_raw(tmp_path / "m.safetensors", tensors, quantization=config))
