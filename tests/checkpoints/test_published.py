"""The schemes in which models are published, against files spelled out from their descriptions."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import (
    E4M3,
    assert_same,
    fp8,
    normal,
    packed,
    read_raw,
    scheme_in,
    values,
    without_metadata,
    write_model,
    write_raw,
)

import jax_mx as mx
from jax_mx.checkpoints import CheckpointError, describe, load, save

E8M0 = ml_dtypes.float8_e8m0fnu
BLOCK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4, MXFP8, NVFP4 = (packed(format) for format in (mx.mxfp4, mx.mxfp8, mx.nvfp4))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}}


def modelopt_nvfp4(stem, q=NVFP4):
    scales = {"_scale": q.scales.view(E4M3), "_scale_2": np.float32(2**-7)}
    return {stem: q.data} | {stem + part: x for part, x in scales.items()}


def assert_values(q, expected):
    np.testing.assert_array_equal(values(q), expected)


FP8_FILES = [
    (BLOCK, (128, 128), "_scale_inv", (2, 3)),
    ({}, (128, 128), "_scale_inv", (2, 3)),
    (BLOCK | {"weight_block_size": [64, 64]}, (64, 64), "_scale_inv", (4, 5)),
    ({"quant_method": "fp8", "activation_scheme": "static"}, (200, 300), "_scale", ()),
    ({"quant_method": "fbgemm_fp8"}, (1, 300), "_scale", (200, 1)),
    ({"quant_algo": "FP8"}, (200, 300), "_scale", ()),
    ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, 300), "_scale", (200,)),
    ({"quant_algo": "FP8_PB_WO"}, (128, 128), "_scale", (2, 1, 3, 1)),
    (compressed(strategy="tensor"), (200, 300), "_scale", (1,)),
    (compressed(strategy="channel"), (1, 300), "_scale", (200, 1)),
    (compressed(strategy="block", block_structure=[128, 128]), (128, 128), "_scale", (2, 3)),
    ({}, (1, 300), "_scale", (200, 1)),
]


@pytest.mark.parametrize(("scheme", "tile", "suffix", "shape"), FP8_FILES, ids=str)
def test_fp8_stays_packed(tmp_path, scheme, tile, suffix, shape):
    data, scales, expected = fp8((200, 300), tile)
    tensors = {"l.weight": data, "l.weight" + suffix: scales.reshape(shape)}
    loaded = load(write_model(tmp_path, tensors, quantization_config=scheme))
    assert list(loaded) == ["l.weight"]
    assert loaded["l.weight"].format == mx.Format("e4m3", min(tile[1], 128), "f32")
    assert_values(loaded["l.weight"], expected)


def test_the_kernels_multiply_by_loaded_fp8(tmp_path, backend):
    data, scales, expected = fp8((200, 300), (128, 128))
    tensors = {"l.weight": data, "l.weight_scale_inv": scales}
    w, x = (
        load(write_model(tmp_path, tensors, quantization_config=BLOCK))["l.weight"],
        normal(3, 300),
    )
    np.testing.assert_allclose(jax.jit(lambda x, w: x @ w.T)(x, w), x @ expected.T, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "tile"),
    [
        *(("compressed-tensors", tile) for tile in [(200, 384), (1, 384), (128, 128), (1, 128)]),
        *(("modelopt", tile) for tile in [(200, 384), (1, 384), (128, 128)]),
        ("fp8", (128, 128)),
    ],
)
def test_fp8_is_written_with_the_scales_that_it_came_with(run, tmp_path, layout, tile):
    data, scales, expected = fp8((200, 384), tile)
    tensors = {"l.weight": data, "l.weight_scale": scales}
    tensors |= {"l.input_scale": np.float32(2)} if scales.size == 1 else {}
    run(
        "convert",
        write_model(tmp_path / "in", tensors),
        out := tmp_path / "out",
        "--layout",
        layout,
    )
    stored = read_raw(out / "model.safetensors")
    assert stored["l.weight_scale" + "_inv" * (layout == "fp8")][2] == scales.tobytes()
    assert_values(load(without_metadata(out))["l.weight"], expected)


def test_scales_that_a_layout_would_have_to_merge_are_refused(tmp_path):
    q = mx.quantize(normal(4, 256), mx.Format("e4m3", 128, "f32"))
    with pytest.raises(CheckpointError, match="not one for each block"):
        save(tmp_path, {"l.weight": q}, layout="fp8")


def test_quantizing_fp8_takes_its_values_and_never_its_scales(run, tmp_path):
    data, scales, expected = fp8((256, 256), (128, 128))
    source = write_raw(
        tmp_path / "in.safetensors", {"l.weight": data, "l.weight_scale_inv": scales}
    )
    run("quantize", source, tmp_path / "out.safetensors", "--format", "nvfp4")
    assert_same(load(tmp_path / "out.safetensors"), {"l.weight": mx.quantize(expected, mx.nvfp4)})
    assert [row["tensor"] for row in run("compare", source, "--json")] == ["l.weight"] * 4


@pytest.mark.parametrize("scheme", [{"quant_algo": "MIXED_PRECISION"}, BLOCK], ids=str)
def test_one_file_mixes_every_format(run, tmp_path, scheme):
    tiled, single = fp8((130, 128), (128, 128)), fp8((6, 128), (6, 128))
    tensors = modelopt_nvfp4("a.weight") | {
        "b.weight": MXFP8.data.view(E4M3),
        "b.weight_scale": MXFP8.scales,
        "c.weight": MXFP4.data,
        "c.weight_scale": MXFP4.scales,
        "d.weight": tiled[0],
        "d.weight_scale_inv": tiled[1],
        "e.weight": single[0],
        "e.weight_scale": single[1].reshape(()),
    }
    source = write_model(tmp_path / "in", tensors, quantization_config=scheme)
    run("convert", source, tmp_path / "out", "--layout", "compressed-tensors")
    expected = [*map(values, (NVFP4, MXFP8, MXFP4)), tiled[2], single[2]]
    for folder in (source, without_metadata(tmp_path / "out")):
        for q, right in zip(load(folder).values(), expected, strict=True):
            assert_values(q, right)


def test_deepseek_v4(tmp_path):
    data, exponents = normal(130, 256).astype(E4M3), np.uint8([[120, 125], [127, 131]])
    tensors = {"wq.weight": data, "wq.scale": exponents.view(E8M0)}
    tensors |= {"w1.weight": MXFP4.data.view(np.int8), "w1.scale": MXFP4.scales.view(E8M0)}
    loaded = load(
        write_model(tmp_path, tensors, quantization_config=BLOCK | {"scale_fmt": "ue8m0"})
    )
    factors = np.exp2(exponents - 127.0).repeat(128, 0).repeat(128, 1)[:130]
    assert_values(loaded.pop("wq.weight"), data.astype(np.float32) * factors)
    assert_values(loaded.pop("w1.weight"), values(MXFP4))
    assert not loaded


@pytest.mark.parametrize("inputs_first", [False, True])
def test_modelopts_fused_experts_keep_their_orientation(run, tmp_path, inputs_first):
    q, name = packed(mx.nvfp4, (2, 64, 64)), "mlp.experts.down_proj"
    turn = (lambda x: x.mT) if inputs_first else (lambda x: x)
    tensors = {name: turn(q.data), name + "_weight_scale": turn(q.scales).view(E4M3)}
    tensors |= {name + "_weight_scale_2": np.float32(2**-7), name + "_input_scale": np.float32(3)}
    source = write_model(tmp_path / "in", tensors, quantization_config={"quant_algo": "NVFP4"})
    loaded = load(source)[name]
    assert (loaded.axis, loaded.input_scale.max()) == (-2 if inputs_first else -1, 3)
    assert_values(loaded, turn(values(q)))
    save(tmp_path / "out", load(source), like=source)
    assert read_raw(tmp_path / "out/model.safetensors") == read_raw(source / "model.safetensors")


@pytest.mark.parametrize(("shape", "axis"), [((2, 128, 256), -2), ((2, 256, 128), -1)])
def test_fp8_experts_are_blocked_along_their_inputs(tmp_path, shape, axis):
    (data, scales, expected), name = fp8(shape, (128, 128)), "mlp.experts.gate_up_proj"
    tensors = {name: data, name + "_scale_inv": scales}
    source = write_model(tmp_path / "in", tensors, hidden_size=128, quantization_config=BLOCK)
    q = load(source)[name]
    assert q.axis == axis
    assert_values(q, expected)
    save(tmp_path / "out", {name: q}, like=source)
    assert read_raw(tmp_path / "out/model.safetensors") == read_raw(source / "model.safetensors")


@pytest.mark.parametrize(
    "place",
    [
        lambda scheme: {"text_config": {"quantization_config": scheme}},
        lambda scheme: {"compression_config": scheme},
        lambda scheme: {"quantization_config": scheme, "parts": [{"quantization_config": scheme}]},
        lambda scheme: {
            "quantization_config": scheme,
            "llm_config": {"quantization_config": scheme},
        },
    ],
)
def test_a_nested_scheme_is_read_and_not_left_behind(run, tmp_path, place):
    data, scales, expected = fp8((128, 192), (96, 96))
    scheme = compressed(strategy="block", block_structure=[96, 96])
    source = write_model(
        tmp_path / "in", {"l.weight": data, "l.weight_scale": scales}, **place(scheme)
    )
    assert_values(load(source)["l.weight"], expected)
    run("convert", source, tmp_path / "out")
    assert "config_groups" not in (tmp_path / "out/config.json").read_text()
    assert scheme_in(tmp_path / "out") == {"quant_method": "jax_mx"}


def test_modelopts_side_file_is_enough(tmp_path):
    write_model(tmp_path, modelopt_nvfp4("l.weight") | {"l.input_scale": np.float32(2)})
    side = {"quantization": {"quant_algo": "W4A16_NVFP4", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    summary = describe(tmp_path)
    assert (summary["activations"], summary["kv_cache"]["num_bits"]) == ({}, 8)


@pytest.mark.parametrize("format", [mx.mxfp4, mx.mxfp8, mx.nvfp4], ids=str)
@pytest.mark.parametrize("has_config", [False, True])
def test_mlx(run, tmp_path, format, has_config):
    q = packed(format, (2, 3, 128), tensor_scale=1.0)
    scheme = {"bits": format.element.bits, "group_size": format.block_size}
    tensors = {"l.weight": q.data.view(np.uint32), "l.scales": q.scales}
    source = write_model(tmp_path / "in", tensors, **{"quantization": scheme} if has_config else {})
    assert_same(load(source), {"l.weight": q})
    run("convert", source, tmp_path / "out")
    assert "bits" not in (tmp_path / "out/config.json").read_text()
    assert "only read" in run("convert", source, tmp_path / "o", "--layout", "mlx", status=1)


def test_torchao_with_tiled_scales(tmp_path):
    q = packed(mx.mxfp4, (130, 160))
    row, block = np.indices(q.scales.shape)
    tiled = np.zeros(256 * 8, np.uint8)
    tiled[(row // 128 * 2 + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = (
        q.scales
    )
    fields = {
        "elem_dtype": {"_data": "float4_e2m1fn_x2"},
        "block_size": 32,
        "is_swizzled_scales": True,
    }
    metadata = {"l.weight": json.dumps({"_type": "MXTensor", "_data": fields})}
    tensors = {"l._weight_qdata": q.data, "l._weight_scale": tiled.reshape(64, 32).view(E8M0)}
    assert_same(load(write_raw(tmp_path / "a.safetensors", tensors, metadata)), {"l.weight": q})
    with pytest.raises(CheckpointError, match="metadata that gives its format is missing"):
        load(write_raw(tmp_path / "b.safetensors", tensors))


def test_torchaos_optional_scale_is_missed_if_its_metadata_lists_it(tmp_path):
    tensors = {"l._weight_qdata": NVFP4.data, "l._weight_scale": NVFP4.scales.view(E4M3)}
    fields = {"_type": "NVFP4Tensor", "_tensor_data_names": ["per_tensor_scale", "qdata", "scale"]}
    with pytest.raises(CheckpointError, match="_per_tensor_scale' is missing"):
        load(write_model(tmp_path, tensors, {"l.weight": json.dumps(fields)}))


BYTES, WORDS, ONES = (
    np.ones((4, 64), np.int8),
    np.ones((4, 8), np.uint32),
    np.ones((4, 1), np.float32),
)
INT4 = compressed(num_bits=4, type="int", group_size=32)


@pytest.mark.parametrize(
    ("tensors", "metadata", "scheme", "named"),
    [
        (modelopt_nvfp4("l.weight") | {"l.comfy_quant": BYTES[0]}, None, {}, "ComfyUI"),
        (modelopt_nvfp4("l.weight"), {"_quantization_metadata": "{}"}, {}, "ComfyUI"),
        ({"l.weight": BYTES.view(E4M3), "l.scale_weight": ONES[0]}, None, {}, "ComfyUI"),
        ({"l.qweight": WORDS, "l.scales": ONES}, None, {}, "GPTQ"),
        ({"l.weight": BYTES, "l.weight.absmax": ONES}, None, {}, "bitsandbytes"),
        ({"l.q_weight": WORDS, "l.q_scale_max": ONES}, None, {}, "ExLlama"),
        ({"l.trellis": WORDS, "l.suh": ONES}, None, {}, "ExLlama"),
        ({"l.weight": BYTES, "l.SCB": ONES}, None, {}, "bitsandbytes"),
        ({"l.weight._data": BYTES, "l.weight._scale": ONES}, None, {}, "Quanto"),
        ({"l.weight": WORDS, "l.scales": ONES, "l.biases": ONES}, None, {}, "MLX's affine"),
        (
            {"l.weight_packed": WORDS.view(np.int32), "l.weight_scale": ONES},
            None,
            INT4,
            "4-bit 'int'",
        ),
        (
            {"l.weight": BYTES, "l.weight_scale": ONES},
            None,
            {"quant_algo": "W4A16_AWQ"},
            "W4A16_AWQ",
        ),
        ({"l._weight_qdata": BYTES}, {"l.weight": '{"_type": "Int4Tensor"}'}, {}, "Int4Tensor"),
    ],
)
def test_another_scheme_is_refused_by_name(tmp_path, tensors, metadata, scheme, named):
    write_model(tmp_path, tensors, metadata, quantization_config=scheme)
    with pytest.raises(CheckpointError, match=f"{named}.* jax-mx does not support") as error:
        load(tmp_path)
    assert not any(word in str(error.value) for word in ("damage", "missing", "mismatch"))
    assert load(tmp_path, layout="dense").keys() == tensors.keys()


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"l.weight": BYTES, "l.weight_scale": ONES}, "l.weight"),
        ({"l.weight": BYTES, "l.scales": ONES}, "l.scales"),
        ({"l.kernel": BYTES, "l.kernel_scale": ONES}, "l.kernel"),
        ({"l.codes": WORDS, "l.scales": ONES}, "l.scales"),
        ({"experts.up_packed": BYTES[None], "experts.up_scale": ONES}, "experts.up_scale"),
        ({"l.qvalue": BYTES, "l.scale": ONES}, "l.scale"),
        ({"l.weight": BYTES.view(E4M3), "l.dequant_scale": ONES}, "l.dequant_scale"),
        ({"l.weight": normal(4, 64), "l.weight_scale_inv": ONES}, "l.weight_scale_inv"),
        (modelopt_nvfp4("l.weight") | {"l.smooth_scale": ONES}, "l.smooth_scale"),
        (modelopt_nvfp4("l.weight") | {"x.proj_weight_scale": ONES}, "x.proj_weight_scale"),
        (
            {"l.weight": WORDS, "l.scales": np.ones((4, 4), np.uint8), "l.global_scale": ONES[0]},
            "l.global_scale",
        ),
    ],
)
def test_a_scale_that_nothing_accounts_for_is_named(tmp_path, tensors, named):
    with pytest.raises(CheckpointError, match=named):
        load(write_model(tmp_path, tensors))


@pytest.mark.parametrize("scheme", [BLOCK, {"quant_algo": "NVFP4"}, {"quant_method": "mxfp4"}])
@pytest.mark.parametrize(
    ("name", "codes"),
    [("experts.up", BYTES[None]), ("experts.up", BYTES[None].view(E4M3)), ("l.weight", WORDS)],
)
def test_codes_that_have_lost_their_scales_are_named(tmp_path, scheme, name, codes):
    with pytest.raises(CheckpointError, match=f"'{name}' holds the codes"):
        load(write_model(tmp_path, {name: codes}, quantization_config=scheme))


def test_gains_that_are_called_scales_are_no_trace_of_quantization(tmp_path):
    tensors = {"norm.scale": ONES, "l.weight": normal(4, 64), "l.scale": ONES, "logit_scale": ONES}
    tensors |= {"mask": BYTES, "position_ids": WORDS}
    assert_same(load(write_model(tmp_path, tensors)), tensors)


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf])
def test_an_unusable_fp8_scale_is_refused(tmp_path, scale):
    tensors = {"l.weight": BYTES.view(E4M3), "l.weight_scale": np.float32(scale)}
    with pytest.raises(CheckpointError, match="negative or not finite"):
        load(write_model(tmp_path, tensors))


def test_integers_that_a_user_saved_beside_the_weights_come_back(tmp_path):
    own = {"state": BYTES, "state_scale": ONES}
    save(tmp_path / "a", tree := {"l.weight": NVFP4} | own, layout="modelopt")
    assert_same(load(tmp_path / "a"), tree)
    with pytest.raises(CheckpointError, match="state_scale"):
        load(without_metadata(tmp_path / "a"))
