"""Prune a language model on some text, export it in int8, and answer prompts from that file.

    echo "The history of the bicycle" | python examples/serve_language_model.py TEXT_FILE

Each line of standard input is a prompt. If the exported file already exists, the script skips the
pruning and answers at once. `asp generate sparse-model/model.pt2` can use that file too.
"""

import argparse
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer

import asp

WINDOW, MAX_LENGTH = 256, 1024


def build(name: str, text: str, windows: int, folder: Path) -> None:
    """Prune the model, calibrated on `text`, and write a checkpoint and an export to `folder`."""
    model = asp.hf.SparseAutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = asp.hf.SparseAutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    batches = ids.split(WINDOW, dim=1)[:windows]
    asp.prune_model(model, calibration=batches)
    # Keep a checkpoint too, because an export runs only with this kind of CPU and this torch.
    tokenizer.save_pretrained(folder)
    model.save_compressed(folder)
    asp.quantize(model, calibration=batches)
    asp.export(model, folder / "model.pt2", max_length=MAX_LENGTH, tokenizer=tokenizer)


def serve(folder: Path, new_tokens: int) -> None:
    """Answer each line of standard input from the export. This does not import transformers."""
    model = asp.load_exported(folder / "model.pt2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for prompt in filter(None, map(str.strip, sys.stdin)):
        ids = torch.tensor([tokenizer.encode(prompt).ids])
        output = model.generate(ids, max_new_tokens=new_tokens, repetition_penalty=1.2)
        print(tokenizer.decode(output[0].tolist()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path, help="a UTF-8 file of text to calibrate on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--out", type=Path, default="sparse-model")
    parser.add_argument(
        "--windows", type=int, default=64, help=f"how many windows of {WINDOW} tokens to read"
    )
    parser.add_argument("--new-tokens", type=int, default=40)
    options = parser.parse_args()
    if not (options.out / "model.pt2").exists():
        text = options.text.read_text(encoding="utf-8-sig")
        build(options.model, text, options.windows, options.out)
    serve(options.out, options.new_tokens)


if __name__ == "__main__":
    main()
