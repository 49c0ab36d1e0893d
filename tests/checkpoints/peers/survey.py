"""Tiny random models of any architecture, and whether transformers loads them once quantized.

    python -m tests.checkpoints.peers.survey [OPTIONS OF jax-mx quantize]

prints a line for every architecture of transformers, from which the lists in
jax_mx/checkpoints/transformers_models.py are kept up.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

from jax_mx.cli import main

from .programs import decoded_copy, peer

_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim out_hidden_size projection_dim lru_width "
    "word_embed_proj_dim",
    96: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "shared_intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "expert_ffn_hidden_size intermediate_size_mlp",
    2: "num_attention_heads n_head n_heads num_heads encoder_attention_heads moe_k moe_topk "
    "decoder_attention_heads num_key_value_heads num_experts_per_tok",
    32: "head_dim d_kv q_lora_rank kv_lora_rank qk_head_dim v_head_dim mamba_d_head mamba_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads",
    1: "n_group topk_group first_k_dense_replace n_groups",
    8: "mamba_chunk_size chunk_size",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    128: "mamba_d_ssm",
    320: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"]
DEPTHS += ["encoder_layers", "decoder_layers", "num_decoder_layers"]
LOADERS = [
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
    "AutoModel",
]


def _shrunk(config, sizes):
    depth = next((config[key] for key in DEPTHS if type(config.get(key)) is int), 0)

    def small(key, x):
        if isinstance(x, dict) and key.endswith(("config", "encoder", "decoder")):
            return _shrunk(x, sizes)
        if isinstance(x, list) and len(x) == depth > 4:
            return x[:4]
        if type(x) is not int:
            return sizes[key] if x is None and key in ("head_dim", "num_key_value_heads") else x
        is_token = key.endswith(("token_id", "token_index")) and x >= 320
        return (
            300 + len(key) % 19 if is_token else min(x, 4) if key in DEPTHS else sizes.get(key, x)
        )

    result = {key: small(key, x) for key, x in config.items() if key != "per_layer_config"}
    if config.get("model_type") == "mamba2":
        result["num_heads"] = 4
    if "mrope_section" in (result.get("rope_parameters") or {}) or "_vl_text" in config.get(
        "model_type", ""
    ):
        result["rope_parameters"] = (result.get("rope_parameters") or {}) | {
            "mrope_section": [4, 6, 6]
        }
    return result | (
        {"head_dim": 16} if "qk_rope_head_dim" in result and result.get("head_dim") else {}
    )


def tiny_model(kind, **sizes):
    """The model, and the class that loads it."""
    torch, transformers = peer("torch"), peer("transformers")
    usual = transformers.AutoConfig.for_model(kind)
    config = type(usual).from_dict(_shrunk(usual.to_dict(), SIZES | sizes))
    loaders = (getattr(transformers, name) for name in LOADERS)
    loader = next(x for x in loaders if type(config) in x._model_mapping)
    with torch.device("meta"):
        assert sum(x.numel() for x in loader.from_config(config).parameters()) < 10**8
    torch.manual_seed(0)
    return loader.from_config(config, dtype=torch.bfloat16), loader


def logits_of(model):
    torch = peer("torch")
    tokens = torch.arange(3, 11)[None]
    options = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(input_ids=tokens, use_cache=False, **options).logits.float()


def compare(loader, packed, dense, scratch, run=logits_of):
    """The largest relative error of a parameter or of the logits, against our decoded weights."""
    options = {"dtype": peer("torch").bfloat16, "output_loading_info": True}
    reference, _ = loader.from_pretrained(decoded_copy(packed, dense, scratch), **options)
    model, info = loader.from_pretrained(packed, **options)
    assert not info["missing_keys"], sorted(info["missing_keys"])
    pairs = [(run(model), run(reference))] if run else []
    if any(name.endswith("weight_packed") for name in model.state_dict()):
        model.hf_quantizer.compressor.decompress_model(model)
    if (
        type(getattr(model, "hf_quantizer", None)).__name__ != "QuarkHfQuantizer"
    ):  # Its weights stay packed.
        pairs += [(model.state_dict()[name], x) for name, x in reference.named_parameters()]
    differences = ((a.detach().float() - b.detach().float(), b.detach().float()) for a, b in pairs)
    return max(
        (float(d.nan_to_num().norm() / (b.nan_to_num().norm() + 1e-30)) for d, b in differences),
        default=0,
    )


def _verdict(kind, folder, options):
    try:
        model, loader = tiny_model(kind)
        model.save_pretrained(dense := folder / "dense")
        model, info = loader.from_pretrained(dense, output_loading_info=True)
        assert not info["missing_keys"]
    except Exception:
        return "no tiny model"
    with contextlib.redirect_stdout(out := io.StringIO()):
        status = main(["quantize", str(dense), str(folder / "packed"), "--json", *options])
    if status or "transformers" not in json.loads(out.getvalue())["runs_in"]:
        return "not offered"
    run = None
    with contextlib.suppress(Exception):  # Some need images or sound.
        run = logits_of(model) is not None and logits_of
    try:
        error = compare(loader, folder / "packed", dense, folder / "decoded", run)
    except Exception as failure:
        return f"FAILS: {failure!r:.200}"
    return "right" if error < 0.03 else f"WRONG by {error:.2f}"


if __name__ == "__main__":
    peer("transformers").logging.set_verbosity(50)
    names = peer("transformers.models.auto.configuration_auto").CONFIG_MAPPING_NAMES
    for kind in names:
        with tempfile.TemporaryDirectory() as folder:
            print(kind, _verdict(kind, Path(folder), sys.argv[1:]), flush=True)
