"""transformers runs the model folders that we write, with the weights that we decode."""

import json

import numpy as np
import pytest

import jax_mx as mx

from .programs import SMOL, TEXT, command, divergence, our_log_probabilities, peer, perplexity
from .survey import compare, logits_of, tiny_model

pytestmark = pytest.mark.peers

PLAIN = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gpt_neox", "gemma3_text", "mamba", "t5"]
VISION = ["llava", "gemma3", "qwen2_5_vl"]
EXPERTS = ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"]
CASES = [
    *((kind, "") for kind in (*PLAIN, *VISION, *EXPERTS, "gpt_oss")),
    *((kind, "--format nvfp4") for kind in (*PLAIN, *VISION)),
    *((kind, "--format nvfp4 --rule *.experts.*=mxfp4") for kind in EXPERTS),
    ("llama", "--format mxfp6_e2m3 --rule *.down_proj.*=mxfp8 --shard-size 50KB"),
    ("llava", "--exclude *.model.layers.0.* --rule *vision*=mxfp8"),
    ("gemma3", "--exclude *vision* --rule *.1.mlp.*=nvfp4"),
    ("llama", "--layout quark --rule *.down_proj.*=mxfp6_e3m2"),
    ("llava", "--layout quark --exclude *.model.layers.0.*"),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_a_tiny_model_has_our_weights_and_their_logits(capsys, tmp_path, kind, options):
    peer("quark" if "quark" in options else "compressed_tensors")
    model, loader = tiny_model(kind)
    model.save_pretrained(dense := tmp_path / "dense")
    report = command(capsys, "quantize", dense, tmp_path / "packed", *options.split())
    assert "transformers" in report["runs_in"] and report["quantized"]
    error = compare(loader, tmp_path / "packed", dense, tmp_path / "decoded")
    # compressed-tensors rounds NVFP4's two scales to bf16 as it decodes.
    assert error <= (0.03 if "nvfp4" in options else 0)


@pytest.mark.parametrize(("kind", "options"), [("gpt2", []), ("mixtral", ["--format", "nvfp4"])])
def test_what_it_would_get_wrong_it_does_not_find(capsys, tmp_path, kind, options):
    model, loader = tiny_model(kind)
    model.save_pretrained(tmp_path / "dense")
    assert command(capsys, "quantize", tmp_path / "dense", tmp_path / "packed", *options)[
        "passed_over"
    ]
    with pytest.raises(OSError, match="no file named model"):
        loader.from_pretrained(tmp_path / "packed")


def published(kind, preset, folder, **settings):
    """A tiny model that compressed-tensors itself has quantized."""
    torch, quantization = peer("torch"), peer("compressed_tensors.quantization")
    utils = peer("compressed_tensors.quantization.utils")
    model, loader = tiny_model(kind, hidden_size=256, intermediate_size=256, head_dim=128)
    groups = {"g": quantization.preset_name_to_scheme(preset, ["Linear"])}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"], **settings)
    quantization.apply_quantization_config(model, config)
    for name, x in model.named_parameters():
        usual = {"weight_global_scale": 2e4, "input_global_scale": 512, "weight_zero_point": 0}
        if (last := name.rpartition(".")[2]) in usual:
            x.data.fill_(usual[last])
        elif last == "weight_scale":
            steps = 2.0 ** torch.randint(0, 2, x.shape)
            x.data = steps.to(x.dtype) * {"NVFP4": 128, "MXFP4": 2**-7}.get(preset, 2**-12)
        elif last.endswith("_scale"):
            x.data.fill_(2**-6)
    assert utils.is_module_quantized(model.model.layers[0].mlp.up_proj)
    compressor = peer("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    peer("safetensors.torch").save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    return loader


PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"]


@pytest.mark.parametrize("preset", PRESETS)
def test_settings_survive_a_trip_through_our_layout_and_mean_the_same_here(
    capsys, tmp_path, preset
):
    torch = peer("torch")
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    loader = published("llama", preset, tmp_path / "a", **cache)
    command(capsys, "convert", tmp_path / "a", tmp_path / "ours", "--layout", "jax-mx")
    command(capsys, "convert", tmp_path / "ours", tmp_path / "b")
    before, after = (loader.from_pretrained(tmp_path / x, dtype=torch.bfloat16) for x in "ab")
    assert torch.equal(logits_of(before), logits_of(after))
    assert json.loads((tmp_path / "b/config.json").read_text())["quantization_config"][
        "kv_cache_scheme"
    ]
    layer, x = after.model.layers[0].mlp.up_proj.float(), torch.randn(1, 9, 256)
    w = mx.load(tmp_path / "b")["model.layers.0.mlp.up_proj.weight"]
    theirs = layer(x).detach().numpy()
    errors = [
        np.linalg.norm(f(w, x.numpy()) - theirs) / np.linalg.norm(theirs)
        for f in (mx.quantized(lambda w, x: x @ w.T), lambda w, x: x @ w.T)
    ]
    assert errors[0] < 0.005 < 0.02 < errors[1]


def test_quark_is_told_of_activations_and_of_the_cache(capsys, tmp_path):
    peer("quark")
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    loader = published("llama", "MXFP4", tmp_path / "a", kv_cache_scheme=cache)
    command(capsys, "convert", tmp_path / "a", tmp_path / "b", "--layout", "quark")
    model, info = loader.from_pretrained(tmp_path / "b", output_loading_info=True)
    assert not any(info.values())
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.input_quantizer.qspec.dtype.value == "fp4"
    assert attention.k_proj.output_quantizer.scale == 2**-6


@pytest.mark.parametrize(
    ("kind", "layout", "rows"),
    [("llama", "fp8", 128), ("qwen3_moe", "fp8", 128), ("qwen3_moe", "compressed-tensors", 1)],
)
def test_it_reads_our_fp8(tmp_path, kind, layout, rows):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    model, loader = tiny_model(kind, head_dim=128, **sizes)
    model.save_pretrained(dense := tmp_path / "dense")
    tensors, format = mx.load(dense), mx.Format("e4m3", 128, "f32")
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        scales = 2.0 ** -(12 + np.arange(len(tensors[name]), dtype=np.float32)[:, None] // rows % 2)
        tensors[name] = mx.quantize(tensors[name], format, scales=scales)
    mx.save(tmp_path / "packed", tensors, like=dense, layout=layout)
    assert compare(loader, tmp_path / "packed", dense, tmp_path / "decoded") == 0


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_real_model_scores_as_it_does_here(capsys, tmp_path, format):
    torch, transformers = peer("torch"), peer("transformers")
    peer("compressed_tensors")
    assert (
        command(capsys, "quantize", SMOL, tmp_path, "--format", format)["layout"]
        == "compressed-tensors"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template
    windows = np.reshape(tokenizer(TEXT).input_ids[:512], (2, 256))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with torch.no_grad():
        model(torch.tensor(windows[:1, :1]))  # It decodes the weights at the first call.
        theirs = (
            torch.nn.Module.float(model)(torch.tensor(windows))
            .logits.log_softmax(-1)
            .numpy()[:, 128:-1]
        )
    ours = our_log_probabilities(tmp_path, windows)[:, 128:-1]
    scores = [perplexity(x, windows[:, 129:]) for x in (ours, theirs)]
    print(f"{format}: perplexity {scores[0]:.2f} here, {scores[1]:.2f} in transformers")
    assert scores[1] == pytest.approx(scores[0], rel=0.005) and divergence(ours, theirs) < 0.001
