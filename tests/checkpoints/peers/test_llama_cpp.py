"""llama.cpp runs the GGUF files that we make of transformers models."""

import io
import re
import shutil
import subprocess

import numpy as np
import pytest

import jax_mx as mx
from jax_mx.cli import main

from .programs import (
    SMOL,
    TEXT,
    command,
    decoded_copy,
    divergence,
    our_log_probabilities,
    peer,
    perplexity,
)

pytestmark = pytest.mark.peers

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def scored(tmp_path):
    """For a file: the windows of tokens, and the log-probabilities in the second half of each."""
    if not (program := shutil.which("llama-perplexity")):
        pytest.skip("needs llama-perplexity on the PATH; see docs/layouts.md")

    def run(path, length, count):
        (text := tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
        options = ["-c", length, "-b", length, "--chunks", count, "--no-escape"]
        arguments = [program, "-m", path, "-f", text, *options, "--save-all-logits", tmp_path / "p"]
        done = subprocess.run(list(map(str, arguments)), capture_output=True, errors="replace")
        assert done.returncode == 0, done.stderr[-2000:]
        data = (tmp_path / "p").read_bytes()
        size = np.frombuffer(data, np.int32, 1, 12).item()
        windows = np.frombuffer(data, np.int32, length * count, 20).reshape(count, length)
        rows = np.frombuffer(data, np.uint16, offset=20 + windows.nbytes)
        rows = rows.reshape(count, length // 2 - 1, -1)
        step, least = np.moveaxis(rows[..., :4].copy().view(np.float32), -1, 0)[..., None]
        return windows, step * rows[..., 4 : 4 + size] + least

    return run


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_real_model_scores_as_it_does_here(capsys, tmp_path, scored, format):
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained(SMOL)
    report = command(capsys, "quantize", SMOL, tmp_path / "m.gguf", "--format", format)
    assert (report["runs_in"], len(report["quantized"])) == (["jax_mx", "llama.cpp"], 210)
    command(capsys, "quantize", SMOL, tmp_path / "m.safetensors", "--format", format)
    windows, theirs = scored(tmp_path / "m.gguf", 256, 2)
    assert windows.ravel().tolist() == tokenizer(TEXT).input_ids[:512]
    ours = our_log_probabilities(tmp_path / "m.safetensors", windows)[:, 128:-1]
    scores = [perplexity(x, windows[:, 129:]) for x in (ours, theirs)]
    print(f"{format}: perplexity {scores[0]:.2f} here, {scores[1]:.2f} in llama.cpp")
    # ggml rounds activations to 8 bits. A wrong permutation or scale gives a divergence above 1.
    assert scores[1] == pytest.approx(scores[0], rel=0.02) and divergence(ours, theirs) < 0.01


def _byte_level(kind):
    """The architecture's own way to split text, with merges that are learnt here."""
    transformers = peer("transformers")
    if kind == "qwen":
        return transformers.Qwen2Tokenizer().train_new_from_iterator([TEXT], 500)
    converters = peer("transformers.convert_slow_tokenizer")
    tokenizers, pattern = peer("tokenizers"), converters.TikTokenConverter().pattern
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=True))
    tokenizer.pre_tokenizer = steps.Sequence(
        [
            steps.Split(tokenizers.Regex(pattern), "isolated"),
            steps.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    options = {"initial_alphabet": steps.ByteLevel.alphabet(), "special_tokens": ["<a>", "<z>"]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False, **options)
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<a>", eos_token="<z>"
    )


def _sentence_pieces(folder, keep):
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    peer("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.split(". ")),
        model_writer=(model := io.BytesIO()),
        vocab_size=500,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = peer("transformers").LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    if not keep:
        (folder / "tokenizer.model").unlink()
    return tokenizer


@pytest.mark.parametrize(
    ("kind", "vocabulary", "format", "changes"),
    [
        ("llama", "bytes", "nvfp4", {"rope_parameters": LLAMA3}),
        ("llama", "pieces", "mxfp4", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mistral", "pieces in JSON", "mxfp4", {"head_dim": 64}),
        ("qwen2", "qwen", "nvfp4", {"tie_word_embeddings": True}),
        ("qwen3", "qwen", "nvfp4", {"head_dim": 64, "rope_parameters": YARN}),
    ],
)
def test_tiny_models_score_as_in_transformers(
    capsys, tmp_path, scored, kind, vocabulary, format, changes
):
    torch, transformers = peer("torch"), peer("transformers")
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "vocab_size": 512,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **sizes, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for x in model.parameters():
        x.data += 0.2 * torch.randn_like(x) * (x.ndim == 1)
    model.save_pretrained(dense := tmp_path / "dense")
    if vocabulary.startswith("pieces"):
        tokenizer = _sentence_pieces(dense, keep=vocabulary == "pieces")
    else:
        (tokenizer := _byte_level(vocabulary)).save_pretrained(dense)
    command(capsys, "quantize", dense, tmp_path / "packed", "--format", format)
    if kind == "qwen2":  # Its graph skips tensor scales.
        assert main(["convert", str(tmp_path / "packed"), str(tmp_path / "m.gguf")]) == 1
        command(capsys, "quantize", dense, tmp_path / "m.gguf", "--format", format)
        tensors = mx.load(dense)
        for name in filter(re.compile("_proj.weight").search, tensors):
            tensors[name] = mx.quantize(tensors[name], format, tensor_scale=1.0)
        mx.save(tmp_path / "packed", tensors, like=dense)
    else:
        command(capsys, "convert", tmp_path / "packed", tmp_path / "m.gguf")
    windows, theirs = scored(tmp_path / "m.gguf", 128, 4)
    assert windows.ravel().tolist() == tokenizer(TEXT).input_ids[:512]
    copy = decoded_copy(tmp_path / "packed", dense, tmp_path / "decoded")
    with torch.no_grad():
        logits = type(model).from_pretrained(copy)(torch.tensor(windows[:1]).long()).logits
    assert divergence(logits.log_softmax(-1).numpy()[:, 64:-1], theirs[:1]) < 0.002
