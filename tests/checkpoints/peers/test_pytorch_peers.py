"""Each layout against its own reader and writer. For PyTorch, see docs/layouts.md."""

import json

import numpy as np
import pytest

import jax_mx as mx
from jax_mx.checkpoints import load, save

from .programs import peer

pytestmark = pytest.mark.peers

# Each scheme of compressed-tensors, and the relative error of its decoder, which works in bf16.
SCHEMES = {
    "MXFP4A16": (mx.mxfp4, 0),
    "MXFP6A16": (mx.mxfp6_e2m3, 0),
    "MXFP8A16": (mx.mxfp8, 0),
    "NVFP4A16": (mx.nvfp4, 2**-7),
}
QUARK = {"fp4": mx.mxfp4, "fp6_e2m3": mx.mxfp6_e2m3, "fp6_e3m2": mx.mxfp6_e3m2}


@pytest.fixture
def torch():
    return peer("torch")


@pytest.fixture
def files(torch):
    return peer("safetensors.torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def weight(*shape):
    rng = np.random.default_rng(0)
    rows = 2 ** rng.standard_normal((*shape[:-1], 1), np.float32)
    return rng.standard_normal(shape, np.float32) * rows


def assert_decodes_to(q, tensor, rtol=0):
    expected = tensor.detach().float().numpy()
    assert expected.any()
    np.testing.assert_allclose(mx.dequantize(q, np.float32), expected, rtol=rtol)


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def layer(tensors):
    return {name.removeprefix("l."): x for name, x in tensors.items()}


def test_transformers_reads_our_gpt_oss(torch, files, path):
    mxfp4 = peer("transformers.integrations.mxfp4")
    q = mx.quantize(weight(3, 8, 96), mx.mxfp4)
    save(path, {"down_proj": q}, layout="gpt-oss")
    stored = files.load_file(path)
    decoded = mxfp4.convert_moe_packed_tensors(
        stored["down_proj_blocks"], stored["down_proj_scales"]
    )
    assert_decodes_to(q.mT, decoded)


def test_we_read_gpt_oss_packed_by_torchao(torch, files, path):
    tensors = peer("torchao.prototype.mx_formats.mx_tensor")
    theirs = tensors.MXTensor.to_mx(torch.tensor(weight(3, 8, 96)), torch.float4_e2m1fn_x2, 32)
    blocks, scales = theirs.qdata.view(torch.uint8), theirs.scale.view(torch.uint8)
    stored = {"w_blocks": blocks.reshape(3, 8, 3, 16), "w_scales": scales.reshape(3, 8, 3)}
    files.save_file(stored, path)
    assert_decodes_to(load(path)["w"], theirs.dequantize(torch.float32))


def _compressor(format):
    return peer("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(format)


@pytest.mark.parametrize("preset", SCHEMES)
def test_compressed_tensors_reads_our_tensors_and_config(files, path, preset):
    quantization = peer("compressed_tensors.quantization")
    format, rtol = SCHEMES[preset]
    q = mx.quantize(weight(8, 128), format)
    save(path.parent, {"l.weight": q}, layout="compressed-tensors")
    config = quantization.QuantizationConfig.model_validate(config_in(path.parent))
    scheme = config.config_groups["group_0"]
    fields = {"num_bits", "type", "strategy", "group_size", "symmetric", "dynamic", "scale_dtype"}
    expected = quantization.preset_name_to_scheme(preset, ["l"]).weights
    assert scheme.weights.model_dump(include=fields) == expected.model_dump(include=fields)
    decoded = _compressor(config.format).decompress(layer(files.load_file(path)), scheme)
    assert_decodes_to(q, decoded["weight"], rtol)


@pytest.mark.parametrize("preset", SCHEMES)
def test_we_read_what_compressed_tensors_writes(torch, files, path, preset):
    quantization, utils = map(
        peer, ("compressed_tensors.quantization", "compressed_tensors.quantization.utils")
    )
    format, rtol = SCHEMES[preset]
    model = torch.nn.ModuleDict({"l": torch.nn.Linear(128, 8, bias=False, dtype=torch.bfloat16)})
    w = model.l.weight.data = torch.tensor(weight(8, 128)).bfloat16()
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups={"group_0": scheme})
    )
    options = {}
    if format == mx.nvfp4:
        options["global_scale"] = utils.generate_gparam(w.min(), w.max())
        model.l.weight_global_scale.data = options["global_scale"]
    low, high = w.reshape(8, -1, format.block_size).aminmax(dim=-1)
    model.l.weight_scale.data = utils.calculate_qparams(low, high, scheme.weights, **options)[0]
    compressor = peer("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    files.save_file(model.state_dict(), path)
    compressor.update_config(path.parent)
    q = load(path.parent)["l.weight"]
    assert q.format == format
    compressor.decompress_model(model)
    assert_decodes_to(q, model.l.weight, rtol)


def test_we_read_and_reproduce_what_modelopt_writes(torch, files, path):
    tensors = peer("modelopt.torch.quantization.qtensor")
    theirs, scale, scale_2 = tensors.NVFP4QTensor.quantize(torch.tensor(weight(8, 128)), 16)
    stored = {
        "l.weight": theirs._quantized_data.clone(),
        "l.weight_scale": scale,
        "l.weight_scale_2": scale_2,
    }
    files.save_file(stored, path)
    decoded = theirs.dequantize(
        torch.float32, scale=scale, double_scale=scale_2, block_sizes={-1: 16}
    )
    # ModelOpt multiplies the two scales first, so each side rounds at a different point.
    assert_decodes_to(load(path)["l.weight"], decoded, rtol=2**-22)
    save(path, load(path), layout="modelopt")
    torch.testing.assert_close(files.load_file(path), stored, rtol=0, atol=0)


def test_modelopt_reads_our_tensors_and_derives_our_config(torch, files, path):
    tensors = peer("modelopt.torch.quantization.qtensor")
    q = mx.quantize(weight(8, 128), mx.nvfp4)
    save(path.parent, {"l.weight": q}, layout="modelopt")
    stored = layer(files.load_file(path))
    decoded = tensors.NVFP4QTensor(torch.Size(q.shape), torch.float32, stored["weight"]).dequantize(
        scale=stored["weight_scale"], double_scale=stored["weight_scale_2"], block_sizes={-1: 16}
    )
    assert_decodes_to(q, decoded, rtol=2**-22)
    convert = peer("modelopt.torch.export.convert_hf_config").convert_hf_quant_config_format
    side = json.loads(path.with_name("hf_quant_config.json").read_text())
    assert convert(side) == config_in(path.parent)


def _quark_packer(dtype):
    return peer("quark.torch.utils.pack").create_pack_method("per_group", dtype)


@pytest.mark.parametrize("dtype", QUARK)
def test_quark_reads_our_tensors_and_config(files, path, dtype):
    q = mx.quantize(weight(8, 128), QUARK[dtype])
    save(path.parent, {"l.weight": q}, layout="quark")
    config = peer("quark.torch.quantization.config.config").QConfig.from_dict(
        config_in(path.parent)
    )
    stored = layer(files.load_file(path))
    elements = _quark_packer(config.global_quant_config.weight.dtype.value).unpack(
        stored["weight"], True
    )
    assert_decodes_to(q, elements * 2 ** (stored["weight_scale"] - 127.0).repeat_interleave(32, -1))


@pytest.mark.parametrize("dtype", QUARK)
def test_we_read_what_quark_packs(torch, files, path, dtype):
    configs = peer("quark.torch.quantization.config.config")
    spec = getattr(configs, f"OCP_MX{dtype.upper().replace('_', '')}Spec")(-1, is_dynamic=False)
    config = configs.QConfig(configs.QLayerConfig(weight=spec.to_quantization_spec()))
    path.with_name("config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    element = QUARK[dtype].element
    codes = np.resize(np.arange(2**element.bits, dtype=np.uint8), (2, 64))
    elements = torch.tensor(codes.view(element.dtype).astype(np.float32))
    scales = torch.tensor([[125, 127], [130, 120]], dtype=torch.uint8)
    packed = _quark_packer(dtype).pack(elements, True)
    files.save_file({"l.weight": packed, "l.weight_scale": scales}, path)
    expected = elements * 2 ** (scales - 127.0).repeat_interleave(32, -1)
    assert_decodes_to(load(path)["l.weight"], expected)


@pytest.mark.parametrize("swizzled", [False, True])
def test_we_read_what_torchao_saves(torch, files, path, swizzled):
    tensors, nvfp4 = (peer(f"torchao.prototype.mx_formats.{x}_tensor") for x in ("mx", "nvfp4"))
    quantization, w = peer("torchao.quantization"), torch.tensor(weight(256, 384))
    elements = [
        torch.float4_e2m1fn_x2,
        torch.float8_e4m3fn,
        torch.float8_e5m2,
        "fp6_e2m3",
        "fp6_e3m2",
    ]
    theirs = [
        tensors.MXTensor.to_mx(w[:130, :160].contiguous(), x, 32, is_swizzled_scales=swizzled)
        for x in elements
    ]
    for scale in (None, torch.tensor(2.0**-6)):
        theirs.append(
            nvfp4.NVFP4Tensor.to_nvfp4(w, per_tensor_scale=scale, is_swizzled_scales=swizzled)
        )
    for granularity in (
        quantization.PerTensor(),
        quantization.PerRow(),
        quantization.PerBlock([128, 128]),
    ):
        theirs.append(quantization.Float8Tensor.from_hp(w, granularity=granularity))
    state = {f"l{i}.weight": x for i, x in enumerate(theirs)}
    flat, metadata = peer(
        "torchao.prototype.safetensors.safetensors_support"
    ).flatten_tensor_state_dict(state)
    files.save_file(flat, path, metadata)
    loaded = load(path)
    assert loaded.keys() == state.keys()
    for name, x in state.items():
        assert_decodes_to(loaded[name], x.dequantize(torch.float32))


@pytest.mark.parametrize("mode", ["mxfp4", "mxfp8", "nvfp4"])
def test_we_read_what_mlx_saves(torch, path, mode):
    mlx = peer("mlx.core")
    words, scales = mlx.quantize(mlx.array(weight(8, 128)), mode=mode)
    mlx.save_safetensors(str(path), {"l.weight": words, "l.scales": scales})
    decoded = mlx.dequantize(words, scales, mode=mode).astype(mlx.float32)
    assert_decodes_to(load(path)["l.weight"], torch.tensor(np.array(decoded)))


@pytest.mark.parametrize("kind", ["MXFP8", "MXFP4"])
def test_we_read_modelopts_mx_formats(torch, files, path, kind):
    tensors, w = peer("modelopt.torch.quantization.qtensor"), torch.tensor(weight(8, 128))
    sizes = {} if kind == "MXFP8" else {"block_size": 32}
    theirs, scale = getattr(tensors, f"{kind}QTensor").quantize(w, **sizes)
    stored = {"l.weight": theirs._quantized_data.clone(), "l.weight_scale": scale.reshape(8, 4)}
    files.save_file(stored, path)
    path.with_name("hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": kind}})
    )
    decoded = theirs.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
    assert_decodes_to(load(path)["l.weight"], decoded)
