"""Prune a language model on some text, export it in int8, and answer prompts from that file.

    echo "The history of the bicycle" | python examples/serve_language_model.py TEXT_FILE

Each line of standard input is a prompt. A second run starts from the exported file at once, and so
does `asp generate sparse-model/model.pt2`.
"""

import argparse
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer

import asp

WINDOW, MAX_LENGTH = 256, 1024


def build(name: str, text: str, windows: int, folder: Path) -> None:
    model = asp.hf.SparseAutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = asp.hf.SparseAutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    batches = ids.split(WINDOW, dim=1)[:windows]
    asp.prune_model(model, calibration=batches)
    # The checkpoint is the lasting form. An export serves only this kind of machine.
    tokenizer.save_pretrained(folder)
    model.save_compressed(folder)
    asp.quantize(model, calibration=batches)
    asp.export(model, folder / "model.pt2", max_length=MAX_LENGTH, tokenizer=tokenizer)


def serve(folder: Path, new_tokens: int) -> None:
    """Without transformers."""
    model = asp.load_exported(folder / "model.pt2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for prompt in filter(None, map(str.strip, sys.stdin)):
        ids = torch.tensor([tokenizer.encode(prompt).ids])
        output = model.generate(ids, max_new_tokens=new_tokens, repetition_penalty=1.2)
        print(tokenizer.decode(output[0].tolist()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="UTF-8 text like that which the model will see")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", type=Path, default="sparse-model")
    parser.add_argument("--windows", type=int, default=64, help=f"of {WINDOW} tokens to read")
    parser.add_argument("--new-tokens", type=int, default=40)
    options = parser.parse_args()
    if not (options.out / "model.pt2").exists():
        text = options.text.read_text(encoding="utf-8-sig")
        build(options.model, text, options.windows, options.out)
    serve(options.out, options.new_tokens)


if __name__ == "__main__":
    main()
