"""A command's batches: from a user's data, or made by the model itself."""

from __future__ import annotations

import argparse
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asp._compat.language_models import count_positions, is_causal
from asp._progress import progress
from asp.data import media, tokenizing
from asp.data.folders import is_plain_text
from asp.data.media import IMAGE, SOUND, TEXT
from asp.data.reading import Reading
from asp.data.samples import Pair
from asp.folders.libraries import DIFFUSERS, SENTENCE_TRANSFORMERS, TIMM
from asp.hf import diffusion
from asp.hf.example_inputs import main_input
from asp.hf.loaded_model import LoadedModel

Batches = list[dict[str, Any]]
_Collate = Callable[[Batches], Batches]

_KINDS = {"input_ids": TEXT, "pixel_values": IMAGE, "x": IMAGE}
_KINDS |= dict.fromkeys(("input_features", "input_values"), SOUND)
_REMEDIES = {TEXT: "a file of texts", IMAGE: "a folder of images", SOUND: "a folder of sounds"}
_HELD_OUT = 0.2  # of all that is read
_AT_ONCE, _LONGEST_TRANSCRIPT = 8, 96


def open_data(path: Path | None, options: argparse.Namespace, *splits: str) -> Reading | None:
    if path is None:
        return None
    # --field serves both --calibration and --eval, and one of them may have no fields.
    sources = (getattr(options, name, None) for name in ("calibration", "eval"))
    return Reading(
        path,
        options.field,
        splits=splits,
        most=2 * options.samples,  # This leaves enough files to hold some out.
        encoding=options.encoding,
        may_be_plain=any(
            other not in (None, path) and not is_plain_text(other) for other in sources
        ),
    )


def kind_read_by(opened: LoadedModel) -> str | None:
    if opened.library == DIFFUSERS:
        is_prompted = diffusion.takes_prompts(opened)
        return TEXT if is_prompted else IMAGE if diffusion.takes_images(opened) else None
    return _KINDS.get(main_input(opened))


def data_for(opened: LoadedModel) -> str | None:
    """Describe the data that the model needs, for messages."""
    if _scores_pairs(opened):
        return "a file of text pairs"
    return _REMEDIES.get(kind_read_by(opened) or "")


def _scores_pairs(opened: LoadedModel) -> bool:
    """Recognize rerankers, entailment classifiers and extractive question answering models."""
    name = type(opened.model).__name__
    if not opened.is_transformer or kind_read_by(opened) != TEXT:
        return False
    if name.endswith("ForSequenceClassification"):
        labels = [str(label).lower() for label in opened.model.config.id2label.values()]
        return len(labels) == 1 or "entailment" in labels
    return name.endswith(("ForQuestionAnswering", "ForNextSentencePrediction"))


def read_batches(
    reading: Reading, opened: LoadedModel, options: argparse.Namespace, *, holds_out: bool = False
) -> tuple[Batches, Batches]:
    """The batches, and with `holds_out` others that follow them in the data."""
    if (kind := kind_read_by(opened)) is None:
        raise ValueError(f"asp cannot read data for {opened.kind}. Pass it batches in Python.")
    first = reading.start(kind, _scores_pairs(opened))
    if kind != (found := media.kind_of(first)):
        raise ValueError(
            f"{reading.path} holds {found}s, and {opened.kind} reads {kind}s. "
            f"Give it {data_for(opened)}."
        )
    if opened.pipeline is not None and isinstance(first, Pair | dict):
        raise ValueError(f"{opened.kind} reads single prompts. Name one text field with --field.")
    share = 1 / (1 - _HELD_OUT) if holds_out else 1
    samples, sizes, asked, unit, collate = _samples(reading, kind, opened, options, share)
    if not samples or (unit == "tokens" and sum(sizes) < 2):
        raise ValueError(f"{reading.path} gives fewer than two tokens. Give it more text.")
    used = sum(before < asked for before in [0, *itertools.accumulate(sizes)][:-1])
    has_run_out = sum(sizes) < asked * share
    if holds_out:
        kept_back = int(len(samples) * _HELD_OUT) if has_run_out else 0
        used = max(1, min(used, len(samples) - max(1, kept_back)))
    if has_run_out and (size := sum(sizes[:used])) < asked:
        warnings.warn(
            f"{reading.path} gives {size:,} of the {asked:,} {unit} that were asked for"
            f"{', beside what is held out' * (used < len(samples))}. "
            "Give it more, or lower --samples.",
            stacklevel=1,
        )
    return collate(samples[:used]), collate(samples[used:])


def can_generate(opened: LoadedModel) -> bool:
    if not opened.is_transformer:
        return diffusion.draws_unprompted(opened)
    return is_causal(opened.model) and kind_read_by(opened) == TEXT


def own_batches(
    opened: LoadedModel, options: argparse.Namespace, samples: int, seed: int
) -> Batches:
    """For a model that `can_generate`."""
    from asp.hf import generate_calibration

    if opened.pipeline is not None:
        return diffusion.recorded_calls(opened, [None] * math.ceil(samples / diffusion.STEPS), seed)
    tokenizer, length = _tokenizer_and_length(opened, options)
    return generate_calibration(opened.model, tokenizer, samples=samples, length=length, seed=seed)


def _samples(
    reading: Iterator[Any],
    kind: str,
    opened: LoadedModel,
    options: argparse.Namespace,
    share: float,
) -> tuple[Batches, list[int], int, str, _Collate]:
    """The samples and their sizes, the size asked for and its unit, and how they are batched."""
    if kind != TEXT:
        files = list(itertools.islice(reading, math.ceil(options.samples * share)))
        samples = list(map(_processor(opened, kind), progress(files, "Reading", "file")))
        collate = lambda some: [_with_answer(opened, each) for each in _stacked(some)]  # noqa: E731
        return samples, [1] * len(samples), options.samples, f"{kind}s", collate
    if opened.pipeline is not None:
        asked = math.ceil(options.samples / diffusion.STEPS)
        lines = itertools.islice(tokenizing.plain_lines(reading), math.ceil(asked * share))
        prompts = [{"prompt": each} for each in lines]
        collate = lambda some: diffusion.recorded_calls(opened, [e["prompt"] for e in some], 0)  # noqa: E731
        return prompts, [1] * len(prompts), asked, "prompts", collate
    tokenizer, length = _tokenizer_and_length(opened, options)
    asked, reading = options.samples * length, _within_vocabulary(reading, opened)
    if is_causal(opened.model):
        samples = tokenizing.running_text(
            reading, tokenizer, length, math.ceil(options.samples * share)
        )
        return samples, [each["input_ids"].numel() for each in samples], asked, "tokens", list
    samples, sizes, total = [], [], 0
    # An embedder encodes a query and a passage separately.
    joins_pairs = opened.library != SENTENCE_TRANSFORMERS or hasattr(opened.model, "num_labels")
    for sentence in tokenizing.sentences(reading, tokenizer, length, joins_pairs):
        samples.append(sentence)
        sizes.append(len(sentence["input_ids"]))
        if (total := total + sizes[-1]) >= asked * share:
            break
    return (
        samples,
        sizes,
        asked,
        "tokens",
        lambda some: list(_padded(some, tokenizer, opened.model)),
    )


def _within_vocabulary(items: Iterable[Any], opened: LoadedModel) -> Iterator[Any]:
    size = getattr(opened.model.config.get_text_config(), "vocab_size", math.inf)
    for item in items:
        for token in item["input_ids"] if isinstance(item, dict) else ():
            if not 0 <= token < size:
                raise ValueError(
                    f"the data has the token id {token}, and {opened.kind} has {size:,} tokens. "
                    "Give it text, or ids from its own tokenizer."
                )
        yield item


def _padded(samples: Batches, tokenizer: Any, model: Any) -> Iterator[dict[str, Tensor]]:
    at_once = 1 if tokenizer.pad_token is None else _AT_ONCE
    for start in range(0, len(samples), at_once):
        some = samples[start : start + at_once]
        batch = dict(tokenizer.pad(some, padding=at_once > 1, return_tensors="pt"))
        # A classifier such as BART's derives its decoder's input itself, shifted by one token.
        if getattr(model.config, "is_encoder_decoder", False) and not hasattr(
            model, "classification_head"
        ):
            batch["decoder_input_ids"] = batch["input_ids"]
        yield batch


def _stacked(samples: Batches) -> Iterator[dict[str, Tensor]]:
    """Images of one size go together. Sounds stay apart, and need no padding."""
    for _, alike in itertools.groupby(samples, lambda each: [t.shape for t in each.values()]):
        while some := list(itertools.islice(alike, _AT_ONCE)):
            if _KINDS.get(next(iter(some[0]))) == SOUND:
                yield from some
            else:
                yield {name: torch.cat([each[name] for each in some]) for name in some[0]}


def _processor(opened: LoadedModel, kind: str) -> Callable[[Any], dict[str, Tensor]]:
    """From a file to a batch of one, as the model's own library does it."""
    if opened.library == DIFFUSERS:
        draws = torch.Generator().manual_seed(0)
        return lambda file: diffusion.noised(opened, media.open_image(file), draws)
    if opened.library == TIMM:
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(opened.model)
        transform, mode = create_transform(**config), "L" if config["input_size"][0] == 1 else "RGB"
        return lambda file: {
            "x": transform(media.open_image(file).convert(mode))[None].to(opened.dtype)
        }
    import transformers

    loader: Any = (
        transformers.AutoImageProcessor if kind == IMAGE else transformers.AutoFeatureExtractor
    )
    try:
        processor = loader.from_pretrained(opened.component, trust_remote_code=False)
    except OSError as error:
        raise ValueError(
            f"{opened.folder} has no processor for {kind}s. Save one there with save_pretrained."
        ) from error

    def process(file: Any) -> dict[str, Tensor]:
        if kind == IMAGE:
            mode = "L" if getattr(opened.model.config, "num_channels", 3) == 1 else "RGB"
            inputs = processor(media.open_image(file).convert(mode), return_tensors="pt")
        else:
            rate = processor.sampling_rate
            inputs = processor(
                media.open_sound(file, rate), sampling_rate=rate, return_tensors="pt"
            )
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        return {n: t.to(opened.dtype) if t.is_floating_point() else t for n, t in tensors.items()}

    return process


@torch.no_grad()
def _with_answer(opened: LoadedModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A decoder reads the transcript or the caption that the model gives now."""
    model = opened.model
    if not (opened.is_transformer and getattr(model.config, "is_encoder_decoder", False)):
        return batch
    if model.can_generate():
        inputs = {name: each.to(model.device) for name, each in batch.items()}
        most = min(_LONGEST_TRANSCRIPT, getattr(model.config, "max_target_positions", 999) // 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about generation settings, which are not the user's
            answer = model.generate(
                **inputs, max_new_tokens=most, do_sample=False, return_dict_in_generate=True
            )
        return {**batch, "decoder_input_ids": answer["sequences"].cpu()}
    if (start := getattr(model.config, "decoder_start_token_id", None)) is None:
        return batch  # a detector, whose decoder has queries of its own
    count = len(next(iter(batch.values())))
    return {**batch, "decoder_input_ids": torch.full((count, 1), start)}


def _tokenizer_and_length(opened: LoadedModel, options: argparse.Namespace) -> tuple[Any, int]:
    tokenizer = opened.tokenizer()
    positions = count_positions(opened.model) or math.inf
    return tokenizer, int(min(options.sequence_length, positions, tokenizer.model_max_length))
