"""Prune a language model on some text, save it, and answer prompts from the packed weights.

    echo "The history of the bicycle" | python examples/serve_language_model.py TEXT_FILE

Each line of standard input is a prompt. A second run reuses the saved model.
"""

import argparse
import sys
from pathlib import Path

import torch

import asp
from asp.hf import SparseAutoModelForCausalLM, SparseAutoTokenizer

WINDOW = 256


def prune(name: str, text: str, windows: int, folder: Path) -> None:
    model = SparseAutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = SparseAutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    asp.prune_model(model, calibration=ids.split(WINDOW, dim=1)[:windows])
    tokenizer.save_pretrained(folder)
    model.save_compressed(folder)


def serve(folder: Path, new_tokens: int) -> None:
    model = SparseAutoModelForCausalLM.from_pretrained(folder, packed=True)
    tokenizer = SparseAutoTokenizer.from_pretrained(folder)
    print(model.sparsity_config, file=sys.stderr)
    for prompt in filter(None, map(str.strip, sys.stdin)):
        output = model.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=new_tokens,
            repetition_penalty=1.2,
            pad_token_id=tokenizer.eos_token_id,
        )
        print(tokenizer.decode(output[0], skip_special_tokens=True), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="UTF-8 text like that which the model will see")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", type=Path, default="sparse-model")
    parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens to read")
    parser.add_argument("--new-tokens", type=int, default=40)
    options = parser.parse_args()
    if not (options.out / "config.json").exists():
        text = options.text.read_text(encoding="utf-8-sig")
        prune(options.model, text, options.windows, options.out)
    serve(options.out, options.new_tokens)


if __name__ == "__main__":
    main()
