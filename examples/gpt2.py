"""Quantizes pretrained GPT-2 in one call, and compares it with the float model."""

import argparse
import codecs
import pathlib
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp

import gpt2_model as gpt2
import jaxquant as jq
from pretrained import load_tokenizer

SCORED_TOKENS, NEW_TOKENS = 2048, 64
PROMPT = "The best way to learn a language is"
RECIPES = ("w8", "w8a8", "w4", "w4a8", "nf4", "fp8")


def read_text(name: str) -> str:
    try:
        data = pathlib.Path(name).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or not text.strip():
        raise argparse.ArgumentTypeError(f"{name} is empty or not UTF-8. Give a UTF-8 text file.")
    return "\n".join(text.splitlines())


def measure(forward: Any, weights: Any, prompt: jax.Array, tokenizer: Any) -> tuple[str, str, str]:
    """The size in MB, the tokens a second, and a sample."""
    generate = gpt2.generator(forward, NEW_TOKENS)
    sample = generate(weights, prompt, jax.random.key(0)).tolist()  # This call compiles.
    start = time.perf_counter()
    generate(weights, prompt, jax.random.key(0)).block_until_ready()
    speed = NEW_TOKENS / (time.perf_counter() - start)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    return f"{size / 1e6:.0f}", f"{speed:.1f}", tokenizer.decode(prompt.tolist() + sample)


def kernel() -> str:
    backend = jax.default_backend()
    return jq.cpu_kernel() if backend == "cpu" else f"XLA ({backend})"


def quantize_and_compare(recipe: str, text: str, destination: str | None) -> None:
    print("Loading GPT-2 (a 550 MB download, the first time) ...", file=sys.stderr)
    params, tokenizer = gpt2.load()
    prompt = jnp.array(tokenizer.encode(PROMPT).ids)

    # These two lines are all the quantization.
    qparams = jq.quantize_params(gpt2.forward, params, prompt, recipe=recipe)
    qforward = jq.lift(gpt2.forward)

    if destination is not None:
        try:
            jq.save(destination, qparams)
        except (OSError, ValueError) as error:
            sys.exit(str(error))
        print(f"Saved {destination}", file=sys.stderr)

    print("Scoring and generating ...", file=sys.stderr)
    tokens = tokenizer.encode(text).ids[:SCORED_TOKENS]
    score = jax.jit(lambda weights, tokens: qforward(weights, tokens)[0])
    kl = gpt2.mean_kl(lambda t: score(params, t), lambda t: score(qparams, t), tokens)
    models = (gpt2.forward, params), (qforward, qparams)
    sizes, speeds, samples = zip(*(measure(*m, prompt, tokenizer) for m in models), strict=True)
    for label, plain, quantized in [
        ("", "float32", recipe),
        ("size (MB)", *sizes),
        (f"KL divergence, {len(tokens)} tokens", "0", f"{kl:.4f}"),
        ("tokens a second", *speeds),
        ("kernel", "XLA", kernel()),
    ]:
        print(f"{label:28}{plain:>12}{quantized:>14}")
    print(f"\nfloat32: {samples[0]!a}\n\n{recipe}: {samples[1]!a}")


def generate_from(path: str) -> None:
    try:
        qparams = jq.load(path)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if not isinstance(qparams, dict) or qparams.keys() != {"wte", "wpe", "h", "ln_f"}:
        sys.exit(f"{path} does not hold this example's GPT-2. Make a file with --save.")
    tokenizer = load_tokenizer(gpt2.REPOSITORY)
    prompt = jnp.array(tokenizer.encode(PROMPT).ids)
    size, speed, sample = measure(jq.lift(gpt2.forward), qparams, prompt, tokenizer)
    print(f"{size} MB, {speed} tokens a second, kernel {kernel()}\n\n{sample!a}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=read_text, metavar="FILE", help="prose to score")
    parser.add_argument("--recipe", choices=RECIPES, help="the preset (default: w8)")
    parser.add_argument("--save", metavar="FILE", help="write the quantized model there")
    parser.add_argument(
        "--load", metavar="FILE", help="generate from a saved model, without the float weights"
    )
    args = parser.parse_args()
    if args.load is None:
        quantize_and_compare(args.recipe or "w8", args.text or gpt2.prose(), args.save)
    elif args.text or args.recipe or args.save:
        parser.error("--load runs the file as it is, so it takes no other option")
    else:
        generate_from(args.load)


if __name__ == "__main__":
    main()
