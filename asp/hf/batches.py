"""Makes batches for a loaded model, from a user's data or from samples that the model generates.

A batch is a dict of keyword arguments for the model's `forward`. Batches serve to calibrate pruning
and to measure accuracy. A sample of a user's data is a text, a chat, a `Pair` of texts, a dict of
token ids, or an image or sound file (`Media`).

A `LoadedModel` holds the module to prune as `model`. For a diffusers pipeline, that module is the
denoiser, and `pipeline` is the pipeline around it. `is_transformer` says that the module is a model
of the transformers library.
"""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asp._compat.language_models import is_causal, max_positions
from asp._progress import progress
from asp.data import tokenizing
from asp.data.media import IMAGE, SOUND, TEXT, Media, kind_of
from asp.data.samples import Pair
from asp.data.source import DataSource
from asp.folders.libraries import DIFFUSERS, SENTENCE_TRANSFORMERS
from asp.hf import diffusion
from asp.hf.inputs import file_reader, main_input
from asp.hf.loaded_model import LoadedModel
from asp.hf.self_calibration import generate_calibration

Batches = list[dict[str, Any]]

# The kind of data that a model reads, by the name of its main argument. timm calls that "x".
_KIND_BY_INPUT = {"input_ids": TEXT, "pixel_values": IMAGE, "x": IMAGE}
_KIND_BY_INPUT |= {"input_features": SOUND, "input_values": SOUND}
_NEEDED_DATA = {TEXT: "a file of texts", IMAGE: "a folder of images", SOUND: "a folder of sounds"}
_HELD_OUT_SHARE = 0.2
# To check a budget, up to `MAX_BUDGET_SAMPLES` are held out. Long samples take much time, so
# `_MIN_BUDGET_SAMPLES` suffice once they are `_BUDGET_RATIO` times as much as the calibration data.
_MIN_BUDGET_SAMPLES, MAX_BUDGET_SAMPLES, _BUDGET_RATIO = 256, 1000, 1.5
_STREAMED_SAMPLES = 256  # A stream is read and tokenized in chunks of this many.
_BATCH_SIZE = 8
_MAX_DECODER_TOKENS = 96  # The longest transcript or caption to generate.


class _SampleStream(NamedTuple):
    """The samples for one kind of model, how many of them to take, and how to batch them."""

    samples: Iterable[Any]
    wanted: int
    unit: str  # What `wanted` counts: "tokens", or else whole samples such as "images".
    collate: Callable[[list[Any]], Iterable[dict[str, Any]]]


def describe_needed_data(loaded: LoadedModel) -> str | None:
    """Return a phrase such as "a file of texts", or None if asp cannot read the model's data."""
    if _scores_pairs(loaded):
        return "a file of text pairs"
    return _NEEDED_DATA.get(_input_kind(loaded) or "")


def can_generate(loaded: LoadedModel) -> bool:
    """Tell whether this is a causal language model, or a pipeline that needs no prompt."""
    if not loaded.is_transformer:
        return diffusion.generates_unprompted(loaded)
    return is_causal(loaded.model) and _input_kind(loaded) == TEXT


def generate_batches(loaded: LoadedModel, samples: int, length: int, seed: int) -> Batches:
    """Have a model that `can_generate` make about `samples` batches. A text has `length` tokens."""
    if loaded.pipeline is not None:
        # Each run of the pipeline gives one batch for each of its `STEPS` denoising steps.
        no_prompts = [None] * math.ceil(samples / diffusion.STEPS)
        return diffusion.denoiser_inputs(loaded, no_prompts, seed)
    tokenizer, length = _tokenizer_and_length(loaded, length)
    return generate_calibration(loaded.model, tokenizer, samples=samples, length=length, seed=seed)


def read_batches(
    source: DataSource,
    loaded: LoadedModel,
    samples: int,
    length: int,
    *,
    hold_out: bool = False,
    for_budget: bool = False,
) -> tuple[Batches, Batches]:
    """Read batches for the model, and return them with a second list of held-out batches.

    Args:
        source: The data, which is read only as far as needed. Too little of it gives a warning.
        loaded: The model, which decides how the data is tokenized or processed.
        samples: How many images or sounds to read. A text model reads `samples * length` tokens.
        length: The most tokens in one sequence. It is lowered to the model's own limit.
        hold_out: Read further, and hold out the last fifth of all that is read. Without it, the
            second list is empty.
        for_budget: Hold out enough samples to check a budget on, if the data has them.
    """
    # How much to read in all, as a multiple of the amount that was asked for.
    share = 1 / (1 - _HELD_OUT_SHARE) if hold_out else 1
    stream, wanted, unit, collate = _sample_stream(source, loaded, samples, length, share)
    taken, totals = [], [0]  # `totals[i]` is the size of the first i samples, in `unit`.
    used = 0  # The number of samples for the first list: the fewest that reach `wanted`.
    for sample in stream:
        taken.append(sample)
        size = torch.as_tensor(sample["input_ids"]).numel() if unit == "tokens" else 1
        totals.append(totals[-1] + size)
        used += totals[-2] < wanted
        if totals[-1] >= wanted * share and (
            not for_budget or _can_check_budget(loaded, len(taken) - used, totals[-1] / wanted - 1)
        ):
            break
    if totals[-1] < (2 if unit == "tokens" else 1):
        raise ValueError(f"{source.path} gives fewer than two tokens. Give it more text.")
    has_run_out = totals[-1] < wanted * share
    if hold_out:
        # Hold out at least one sample, unless it is the only one. If the data ran out, hold out a
        # fifth of what there is, although the first list then gets less than it should.
        held_out = max(1, int(len(taken) * _HELD_OUT_SHARE)) if has_run_out else 1
        used = max(1, min(used, len(taken) - held_out))
    if has_run_out and totals[used] < wanted:
        besides = ", not counting those held out" if used < len(taken) else ""
        warnings.warn(
            f"{source.path} gives {totals[used]:,} of the {wanted:,} {unit} that were asked "
            f"for{besides}. Give it more data, or lower --samples.",
            stacklevel=1,
        )
    return list(collate(taken[:used])), list(collate(taken[used:]))


def _can_check_budget(loaded: LoadedModel, count: int, ratio: float) -> bool:
    """Tell whether `count` held-out samples suffice, at `ratio` times the calibration data."""
    if loaded.library == DIFFUSERS or can_generate(loaded):
        return True  # Each of their samples holds hundreds of answers.
    return count >= MAX_BUDGET_SAMPLES or (count >= _MIN_BUDGET_SAMPLES and ratio >= _BUDGET_RATIO)


def stream_batches(
    source: DataSource, loaded: LoadedModel, length: int, skip: int
) -> Iterator[dict[str, Any]]:
    """Yield batches of all the source's samples after the first `skip`, reading them as needed."""
    stream = _sample_stream(source, loaded, _STREAMED_SAMPLES, length)
    next(itertools.islice(source, skip, skip), None)  # The stream has not read anything yet.
    while chunk := list(itertools.islice(stream.samples, _STREAMED_SAMPLES)):
        yield from stream.collate(chunk)


def _input_kind(loaded: LoadedModel) -> str | None:
    """Return TEXT, IMAGE or SOUND, or None if the model reads something else."""
    if loaded.library != DIFFUSERS:
        return _KIND_BY_INPUT.get(main_input(loaded))
    if diffusion.takes_prompts(loaded):
        return TEXT
    return IMAGE if diffusion.takes_images(loaded) else None


def _scores_pairs(loaded: LoadedModel) -> bool:
    """Tell whether the model reads two texts at once, such as a query and a passage.

    Rerankers, entailment classifiers and extractive question answering models do.
    """
    if not loaded.is_transformer or _input_kind(loaded) != TEXT:
        return False
    if loaded.class_name.endswith("ForSequenceClassification"):
        labels = [str(label).lower() for label in loaded.model.config.id2label.values()]
        return len(labels) == 1 or "entailment" in labels
    return loaded.class_name.endswith(("ForQuestionAnswering", "ForNextSentencePrediction"))


def _sample_stream(
    source: DataSource, loaded: LoadedModel, count: int, length: int, share: float = 1
) -> _SampleStream:
    """Check that the data suits the model, and choose how the model reads it.

    `count` and `length` are the `samples` and `length` of `read_batches`. The caller will read
    `share` times the wanted amount, in order to hold some samples out.
    """
    name, kind = loaded.class_name, _input_kind(loaded)
    if kind is None:
        raise ValueError(f"asp cannot read data for {name}. Pass it batches in Python.")
    # This picks the data's files and fields that suit the model, and peeks at the first sample.
    first = source.start(kind, _scores_pairs(loaded))
    if kind != kind_of(first):
        raise ValueError(
            f"{source.path} holds {kind_of(first)}s, and {name} reads {kind}s. "
            f"Give it {describe_needed_data(loaded)}."
        )
    if kind != TEXT:
        collate = functools.partial(_media_batches, loaded, kind, file_reader(loaded, kind))
        return _SampleStream(source, count, f"{kind}s", collate)
    texts: Iterable[Any] = source  # From here on, the samples are known not to be media files.
    if loaded.pipeline is not None:
        if isinstance(first, Pair | dict):
            raise ValueError(f"{name} reads single prompts. Name one text field with --field.")
        # Each prompt gives one batch for every denoising step.
        prompts, wanted = tokenizing.plain_lines(texts), math.ceil(count / diffusion.STEPS)
        run_pipeline = functools.partial(diffusion.denoiser_inputs, loaded)
        return _SampleStream(prompts, wanted, "prompts", run_pipeline)
    tokenizer, length = _tokenizer_and_length(loaded, length)
    texts = _check_token_ids(texts, loaded)
    if is_causal(loaded.model):
        # A causal model reads all the text joined, and cut into windows of `length` tokens.
        read = functools.partial(
            tokenizing.joined_windows, texts, tokenizer, length, math.ceil(count * share)
        )
        windows = itertools.chain.from_iterable(iter(read, []))
        return _SampleStream(windows, count * length, "tokens", list)
    # A sentence embedder encodes the two texts of a pair separately. Other models read both as one
    # input. That includes sentence-transformers' cross-encoders, which have `num_labels`.
    joins_pairs = loaded.library != SENTENCE_TRANSFORMERS or hasattr(loaded.model, "num_labels")
    sentences = tokenizing.sentences(texts, tokenizer, length, joins_pairs)
    collate = functools.partial(_padded_batches, loaded.model, tokenizer)
    return _SampleStream(sentences, count * length, "tokens", collate)


def _tokenizer_and_length(loaded: LoadedModel, length: int) -> tuple[Any, int]:
    """Return the tokenizer, and `length` lowered to what the model and the tokenizer accept."""
    tokenizer, positions = loaded.tokenizer(), max_positions(loaded.model) or length
    return tokenizer, int(min(length, positions, tokenizer.model_max_length))


def _check_token_ids(samples: Iterable[Any], loaded: LoadedModel) -> Iterator[Any]:
    """Pass the samples on, but raise if a tokenized one has an id outside the vocabulary."""
    size = getattr(loaded.model.config.get_text_config(), "vocab_size", math.inf)
    for sample in samples:
        for token in sample["input_ids"] if isinstance(sample, dict) else ():
            if not 0 <= token < size:
                raise ValueError(
                    f"the data has the token id {token}, and {loaded.class_name} has {size:,} "
                    "tokens. Give it text, or ids from its own tokenizer."
                )
        yield sample


def _padded_batches(model: Any, tokenizer: Any, samples: Batches) -> Iterator[dict[str, Tensor]]:
    """Batch tokenized sentences. A tokenizer without a padding token gives batches of one."""
    size = 1 if tokenizer.pad_token is None else _BATCH_SIZE
    is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
    for start in range(0, len(samples), size):
        sentences = samples[start : start + size]
        batch = dict(tokenizer.pad(sentences, padding=size > 1, return_tensors="pt"))
        # The decoder reads the same text. A classifier such as BART's derives that input itself.
        if is_encoder_decoder and not hasattr(model, "classification_head"):
            batch["decoder_input_ids"] = batch["input_ids"]
        yield batch


def _media_batches(
    loaded: LoadedModel, kind: str, read: Callable[[Media], dict[str, Tensor]], files: list[Media]
) -> Iterator[dict[str, Tensor]]:
    """Batch consecutive images of the same size. Each sound is its own batch, to avoid padding.

    `read` turns one file into a batch of one sample.
    """
    samples = map(read, progress(files, "Reading", "file"))
    for _, alike in itertools.groupby(samples, lambda inputs: [t.shape for t in inputs.values()]):
        while group := list(itertools.islice(alike, _BATCH_SIZE if kind == IMAGE else 1)):
            batch = {name: torch.cat([sample[name] for sample in group]) for name in group[0]}
            yield batch | _decoder_inputs(loaded, batch)


@torch.no_grad()
def _decoder_inputs(loaded: LoadedModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the input of an image or speech model's decoder, or {} if the model needs none.

    The decoder reads the caption or the transcript that the model generates for this batch.
    """
    model = loaded.model
    if not (loaded.is_transformer and getattr(model.config, "is_encoder_decoder", False)):
        return {}
    if model.can_generate():
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items()}
        # Use at most half of the decoder's positions, as Whisper needs some for its start tokens.
        limit = min(_MAX_DECODER_TOKENS, getattr(model.config, "max_target_positions", 999) // 2)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The user did not choose these generation settings.
            answer = model.generate(
                **inputs, max_new_tokens=limit, do_sample=False, return_dict_in_generate=True
            )
        return {"decoder_input_ids": answer["sequences"].cpu()}
    if (start := getattr(model.config, "decoder_start_token_id", None)) is None:
        return {}  # An object detector's decoder reads learned queries, and no tokens.
    return {"decoder_input_ids": torch.full((len(next(iter(batch.values()))), 1), start)}
