"""GPT-2 on packed weights: perplexity, weight bytes and generation speed, per format."""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gpt2_model as gpt2
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import jax_mx as mx
from jax_mx.formats import FORMATS, SCALE_RULES

MODEL = "openai-community/gpt2"
MATRICES = r"h\.\d+\.(attn|mlp)\.c_\w+\.weight"
WINDOW = 512
# Which characters of the text serve each purpose, and how many of their tokens.
PASSAGES = {"scoring": (0, 60_000, 2048), "calibration": (200_000, 300_000, 8192)}
PROMPT, NEW_TOKENS, TIMED_RUNS = "The colours of the rainbow are", 64, 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 text to score (default: Python's manual)"
    )
    parser.add_argument(
        "--formats",
        nargs="+",
        type=str.lower,
        choices=["f32", *FORMATS],
        default=["f32", "mxfp8", "mxfp6_e2m3", "nvfp4", "mxfp4"],
        metavar="FORMAT",
        help="any of %(choices)s",
    )
    parser.add_argument("--activations", action="store_true", help="quantize activations too")
    parser.add_argument("--gptq", action="store_true", help="calibrate, and round by GPTQ")
    parser.add_argument("--hadamard", action="store_true", help="rotate runs of 32 inputs first")
    parser.add_argument("--scale-rule", choices=SCALE_RULES["e8m0"], help="how scales are chosen")
    options = parser.parse_args()
    for name in set(options.formats) & set(FORMATS):
        if options.scale_rule not in (None, *SCALE_RULES[FORMATS[name].scale]):
            parser.error(
                f"{name} has no scale rule {options.scale_rule}. Leave it out of --formats."
            )
    return options


def read_text(path: Path | None) -> str:
    """The text, with each run of white space as one space."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else " ".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"gpt2.py: cannot read {path} as UTF-8 text: {error}")
    return " ".join(text.split())


def download(name: str) -> str:
    try:
        return hf_hub_download(MODEL, name)
    except OSError as error:
        sys.exit(
            f"gpt2.py: could not get {name} of {MODEL} from the Hugging Face Hub or its local "
            f"cache. The first run needs a network, to download 550 MB.\n{error}"
        )


def windows(tokenizer: Any, text: str, purpose: str) -> np.ndarray:
    """The tokens for one of `PASSAGES`, as rows of `WINDOW`."""
    start, stop, count = PASSAGES[purpose]
    ids = tokenizer.encode(text[start:stop]).ids
    if len(ids) < count:
        sys.exit(
            f"gpt2.py: {purpose} needs {count:,} tokens from characters {start:,} to {stop:,}, but "
            f"a text of {len(text):,} characters has {len(ids):,} there. Pass a longer --text."
        )
    return np.array(ids[:count], np.int32).reshape(-1, WINDOW)


def load_weights() -> dict[str, jax.Array]:
    tensors = load_file(download("model.safetensors"))
    # `attn.bias` is the causal mask, not a weight.
    params = {k: jnp.asarray(v) for k, v in tensors.items() if not k.endswith(".attn.bias")}
    return {**params, "lm_head.weight": params["wte.weight"]}


def progress(steps: Iterable[Any], description: str) -> Iterable[Any]:
    return tqdm(steps, desc=description, leave=False, disable=None)


def pack_matrices(
    dense: gpt2.Params, name: str, options: argparse.Namespace, hessians: Any
) -> gpt2.Params:
    """Quantize the attention and MLP matrices along their input axis."""
    hadamard = mx.Hadamard(32) if options.hadamard else None
    params = dict(dense)
    for path in progress([p for p in dense if re.search(MATRICES, p)], f"{name}: quantizing"):
        leaf = {path: dense[path]}
        params |= mx.quantize_tree(
            leaf, name, scale_rule=options.scale_rule, hadamard=hadamard, hessians=hessians
        )
    return params


def pack_head(params: gpt2.Params, name: str) -> gpt2.Params:
    """Quantize the output head, less its mean row.

    The mean row adds the same to every logit, so it changes no probability. Left in, its rounding
    errors meet the few final activations that are 500 times the rest, and 4-bit text is noise.
    """
    head = params["lm_head.weight"]
    return {**params, "lm_head.weight": mx.quantize(head - head.mean(0), name)}


def weight_bytes(params: gpt2.Params) -> int:
    """What each generated token reads: all but the two tables, of which it reads one row."""
    return sum(w.nbytes for path, w in params.items() if path not in ("wte.weight", "wpe.weight"))


def on_matrices(fn: Any, recipe: mx.Recipe | None) -> Any:
    """`fn` on packed weights. The recipe leaves out the head, which four bits would ruin."""
    return mx.quantized(fn, recipe, select=recipe and MATRICES)


def perplexity(
    params: gpt2.Params, recipe: mx.Recipe | None, scored: np.ndarray, name: str
) -> float:
    loss = jax.jit(on_matrices(gpt2.loss, recipe))
    losses = [float(loss(params, window)) for window in progress(scored, f"{name}: scoring")]
    return float(np.exp(np.mean(losses)))


def generation(
    params: gpt2.Params, recipe: mx.Recipe | None, prompt: np.ndarray, name: str
) -> tuple[float, np.ndarray]:
    """Tokens per second, as the median of the runs after the one that compiles, and the tokens."""
    generate = jax.jit(on_matrices(gpt2.generate, recipe), static_argnums=2)
    seconds = []
    for _ in progress(range(1 + TIMED_RUNS), f"{name}: generating"):
        start = time.perf_counter()
        tokens = np.asarray(generate(params, prompt, NEW_TOKENS))
        seconds.append(time.perf_counter() - start)
    return NEW_TOKENS / statistics.median(seconds[1:]), tokens


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text)
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    prompt = np.array(tokenizer.encode(PROMPT).ids, np.int32)
    scored = windows(tokenizer, text, "scoring")
    calibration = list(windows(tokenizer, text, "calibration")) if options.gptq else None
    dense, hessians = load_weights(), None
    if calibration:
        batches = progress(calibration, "calibrating")
        hessians = mx.gather_hessians(gpt2.loss, dense, batches, select=MATRICES)

    print(f"{'format':<12}{'perplexity':>11}{'weight bytes':>15}{'tokens/s':>10}  {PROMPT}...")
    for name in options.formats:
        params: gpt2.Params = dense
        recipe = None
        if name != "f32":
            params = pack_matrices(dense, name, options, hessians)
            if options.activations:
                recipe = mx.recipes.forward_only(name, scale_rule=options.scale_rule)
        score = perplexity(params, recipe, scored, name)
        if name != "f32" and not options.activations:
            params = pack_head(params, name)
        speed, tokens = generation(params, recipe, prompt, name)
        sample = " ".join(tokenizer.decode(tokens[:8].tolist()).split())
        row = f"{name:<12}{score:>11.3f}{weight_bytes(params):>15,}{speed:>10.1f}  {sample}"
        print(row, flush=True)
    matrices = "the 48 attention and MLP matrices" + " and their inputs" * options.activations
    head = "stays f32" if options.activations else "is quantized too"
    print(f"\nPerplexity: {matrices} are quantized, and the head is f32.")
    print(f"Weight bytes and tokens/s: the head {head}. The embedding tables are not counted.")


if __name__ == "__main__":
    main()
