"""Calibration text that a causal language model writes itself."""

from __future__ import annotations

import copy
import itertools
import numbers
from typing import Any

import torch
import transformers
from torch import Tensor

from asp._compat.language_models import count_positions, is_causal
from asp._progress import progress
from asp.calibration.batches import evaluating, input_device
from asp.calibration.fast_matmuls import FastProducts
from asp.state.weights import unwrap

_AT_ONCE = 32
_USERS_WORDS = "Zzyzx"  # to find where a chat template puts them


def generate_calibration(
    model: Any, tokenizer: Any, *, samples: int = 64, length: int = 256, seed: int = 0
) -> list[dict[str, Tensor]]:
    """Text that a causal language model writes itself, to calibrate, distill or compare on.

    It is sampled from the model's whole distribution. With a chat template the model writes both
    the user's turns and its own. Call it before pruning.

    Args:
        model: A transformers causal model. It is not changed.
        tokenizer: Its tokenizer.
        samples: The number of batches. Each is `{"input_ids": ...}`, of shape [1, length].
        length: In tokens.
        seed: For the sampling, which leaves torch's own generators as they were.
    """
    model = unwrap(model)
    if not is_causal(model):
        raise ValueError(
            f"only a causal language model writes its own calibration, and {type(model).__name__} "
            "is none. Give it batches of real inputs."
        )
    for name, value in (("samples", samples), ("length", length)):
        if not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{name} must be a whole number from 1, got {value!r}.")
    positions = count_positions(model)
    if positions and length > positions:
        raise ValueError(f"length is {length}, and the model has {positions} positions.")
    if len(opening := with_start_tokens(_opening(tokenizer), tokenizer)) >= length:
        raise ValueError(f"length is {length}, and each text's opening has {len(opening)} tokens.")
    draws, texts = torch.Generator().manual_seed(seed), []
    with evaluating(model), torch.no_grad(), FastProducts():
        for start in progress(range(0, samples, _AT_ONCE), "Writing calibration", "batch"):
            ids = torch.tensor(
                [opening] * min(_AT_ONCE, samples - start), device=input_device(model)
            )
            texts += _continued(model, ids, length, len(tokenizer), draws).cpu().split(1)
    return [{"input_ids": each.clone()} for each in texts]


def with_start_tokens(ids: list[int], tokenizer: Any) -> list[int]:
    """Prepend what the tokenizer puts before a text, such as BOS, unless `ids` starts with it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    count = len(list(itertools.takewhile(bool, encoded["special_tokens_mask"])))
    start = list(encoded["input_ids"][:count])
    return ids if ids[:count] == start else start + ids


def _opening(tokenizer: Any) -> list[int]:
    if getattr(tokenizer, "chat_template", None):
        turn = [{"role": "user", "content": _USERS_WORDS}]
        before = tokenizer.apply_chat_template(turn, tokenize=False).partition(_USERS_WORDS)[0]
        if ids := tokenizer(before.rstrip(" "), add_special_tokens=False)["input_ids"]:
            return list(ids)
    if start := with_start_tokens([], tokenizer):
        return start
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return [token]
    return list(tokenizer("\n")["input_ids"]) or [0]


def _continued(
    model: Any, ids: Tensor, length: int, vocabulary: int, draws: torch.Generator
) -> Tensor:
    """Past any end of text, as the next one follows it in training too."""

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        shares = scores[:, :vocabulary].float().softmax(dim=1).cumsum(dim=1)
        if not shares[:, -1].isfinite().all():
            raise ValueError("the model's logits hold NaN or inf. Check its weights and dtype.")
        chance = torch.rand(len(shares), 1, generator=draws, device="cpu").to(shares.device)
        tokens = torch.searchsorted(shares, chance * shares[:, -1:]).clamp(max=shares.shape[1] - 1)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0)

    # On a shallow copy, as `generate` fills what a config leaves open from the model's own.
    view = copy.copy(model)
    view.generation_config = transformers.GenerationConfig(max_length=length, use_cache=True)
    processors = transformers.LogitsProcessorList([draw])  # type: ignore[list-item]
    return view.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors)  # type: ignore[no-any-return]
