"""A transformers tokenizer as GGUF metadata, through the `gguf` package's readers."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from jax_mx.checkpoints import documents
from jax_mx.checkpoints.documents import entries, lookup
from jax_mx.checkpoints.errors import problem, require

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way to split text before its bytes are merged.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
    (_WORDS % r"\p{N}",): "qwen2",
    (_TEKKEN,): "tekken",
}

Token = tuple[bytes, float, int]  # Its text, its score and its type.


def _splitter(tokenizer: dict[str, Any]) -> str | None:
    first = tokenizer.get("pre_tokenizer")
    steps = entries(lookup(first, "pretokenizers")) or [first]
    if any(lookup(x, "add_prefix_space") or lookup(x, "individual_digits") is False for x in steps):
        return None
    steps = [x for x in steps if lookup(x, "use_regex") is not False]
    return _SPLITTERS.get(tuple(lookup(x, "pattern", "Regex") or lookup(x, "type") for x in steps))


def _ranked_pieces(model: dict[str, Any]) -> list[Token]:
    """SentencePiece's pieces from their merges. `gguf.LlamaHfVocab` would give all one score."""
    kinds, ranks = require("gguf").TokenType, {}  # type: ignore[var-annotated]
    for rank, merge in enumerate(model["merges"]):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [
        (
            text.encode(),
            -float(ranks.get(text, len(model["merges"]))),
            kinds.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else kinds.NORMAL,
        )
        for text in sorted(model["vocab"], key=model["vocab"].get)
    ]


def _base_tokens(writer: Any, home: Path, tokenizer: dict[str, Any], where: object) -> list[Token]:
    gguf = require("gguf")
    has_pieces = lookup(tokenizer, "model", "byte_fallback") or not tokenizer
    writer.add_tokenizer_model("llama" if has_pieces else "gpt2")
    if not has_pieces:
        if (splitter := _splitter(tokenizer)) is None:
            cause = (
                "the model's tokenizer.json splits text in a way that is not known here. Make a "
            )
            raise problem(where, None, cause + "dense GGUF with llama.cpp, and quantize that.")
        writer.add_tokenizer_pre(splitter)
        return [(text.encode(), *rest) for text, *rest in gguf.BpeVocab(home).bpe_tokens()]
    writer.add_tokenizer_pre("default")
    if lookup(tokenizer, "pre_tokenizer", "prepend_scheme") == "never":
        writer.add_add_space_prefix(False)
    if (home / "tokenizer.model").is_file():
        require("sentencepiece")
        return list(gguf.SentencePieceVocab(home).all_tokens())
    return _ranked_pieces(tokenizer["model"])


def add(writer: Any, home: Path | None, size: int, where: object) -> None:
    """`size` is the number of rows in the model's table, which may have more than it uses."""
    gguf = require("gguf")
    if not home or not any((home / x).is_file() for x in ("tokenizer.json", "tokenizer.model")):
        raise problem(where, None, "needs the model's tokenizer.json or tokenizer.model.")
    tokenizer, kinds = documents.read(home / "tokenizer.json"), gguf.TokenType
    tokens = _base_tokens(writer, home, tokenizer, where)
    tokens += [(b"[PAD%d]" % i, -1e4, kinds.UNUSED) for i in range(len(tokens), size)]
    listed = documents.read(home / "tokenizer_config.json").get("added_tokens_decoder") or {}
    added = {int(i): x for i, x in listed.items()}
    for i, x in (added | {x["id"]: x for x in entries(tokenizer.get("added_tokens"))}).items():
        if i < len(tokens):
            kind = kinds.CONTROL if x.get("special") else kinds.USER_DEFINED
            is_unknown = x["content"] == "<unk>"
            tokens[i] = x["content"].encode(), tokens[i][1], kinds.UNKNOWN if is_unknown else kind
    texts, scores, types = zip(*tokens[:size], strict=True)
    writer.add_token_list(texts)
    writer.add_token_scores(scores)
    writer.add_token_types(list(map(int, types)))
    has_merges = bool(tokenizer) and not lookup(tokenizer, "model", "byte_fallback")
    special = gguf.SpecialVocab(home, load_merges=has_merges, n_vocab=size)
    if tokenizer:  # llama.cpp's own default depends on the splitter.
        special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)
