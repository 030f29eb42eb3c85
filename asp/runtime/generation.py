"""A loaded language model: the loop around its one compiled step.

The step takes any number of tokens, each with its position and its slot in the cache. So a batch
is its rows' tokens one after another, without padding, and a prompt is read like a new token.
"""

from __future__ import annotations

import collections
import functools
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asp.runtime import archive, kv_cache
from asp.runtime.generation_options import GenerationOptions
from asp.runtime.sampling import Progress, constrain, next_token
from asp.runtime.structure import Record

_STEP_TOKENS = 512  # more at once are no faster, and their activations take memory
_USUAL_NEW_TOKENS = 20  # as in transformers


@dataclass
class _Row:
    tokens: list[int]  # without padding
    first_slot: int
    cached: int = 0  # of its tokens
    is_long: bool = False  # Whether the cached keys were rotated with LongRoPE's long frequencies.


class _Remembered(NamedTuple):
    row: _Row
    cache: list[Tensor]


class ExportedLanguageModel:
    def __init__(self, contents: archive.Contents) -> None:
        self._name, self._run = contents.manifest["model"], contents.run
        self._own = own = contents.manifest["language_model"]
        self.max_length: int = own["max_length"]
        self._vocabulary: int = own["vocabulary"]
        self._rope_switch: int = own["rope_switch"] or self.max_length
        self._cache_dtype = getattr(torch, own["cache_dtype"])
        self._empty_cache = functools.partial(kv_cache.empty_cache, own["layers"])
        # The last single request's. A call takes it out, so no two threads share it.
        self._remembered: collections.deque[_Remembered] = collections.deque(maxlen=1)

    def __repr__(self) -> str:
        return f"<exported {self._name}, max_length={self.max_length}>"

    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Record:
        """The `logits` of every position, and zeros at the padding."""
        prompts, is_token = self._prompts(input_ids, attention_mask)
        rows, cache = self._lay_out(prompts, 0)
        logits = torch.zeros(
            *input_ids.shape, self._own["logits"], dtype=torch.float32, device="cpu"
        )
        logits[is_token] = self._advance(rows, cache, every_token=True)
        return Record(logits=logits)

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        streamer: Any = None,
        **options: Any,
    ) -> Tensor:
        """The prompts with their new tokens, as from transformers' `generate`.

        A single prompt reuses the cache for what it shares with the last one and its answer.

        Args:
            input_ids: [batch, tokens].
            attention_mask: Zero at the padding, on either side.
            streamer: Its `put` gets the prompt and then each step's tokens, and `end` follows.
            **options: Those of `GenerationOptions`, such as `max_new_tokens`, `do_sample` and
                `temperature`. They have transformers' meanings, and the model's defaults.
        """
        chosen = GenerationOptions.of(self._own["defaults"], options)
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"a streamer has the methods put and end, got {_kind(streamer)}.")
        ends, padding = chosen.end_tokens, chosen.pad_token_id
        if attention_mask is None and padding not in (None, *ends) and torch.is_tensor(input_ids):
            attention_mask = input_ids != int(padding or 0)
        prompts, _ = self._prompts(input_ids, attention_mask)
        padding = ends[0] if padding is None and ends else padding
        wanted = _count_new_tokens(chosen, input_ids.shape[1])
        count = min(wanted, max(1, self.max_length - max(map(len, prompts))))
        rows, cache = (
            self._resume(prompts[0], count) if len(prompts) == 1 else self._lay_out(prompts, count)
        )
        results, unfinished = input_ids.tolist(), list(range(len(rows)))
        try:
            if streamer is not None:
                streamer.put(input_ids)
            for made in range(count):
                logits = self._advance([rows[at] for at in unfinished], cache).numpy()
                progress, new = Progress(input_ids.shape[1], made, wanted), [padding] * len(rows)
                for at, scores in zip(unfinished, logits, strict=True):
                    constrain(scores, rows[at].tokens, progress, chosen)
                    new[at] = token = next_token(scores, chosen)
                    rows[at].tokens.append(token)
                for result, each in zip(results, new, strict=True):
                    result.append(each)
                if streamer is not None:
                    streamer.put(torch.tensor(new, device="cpu"))
                if not (unfinished := [at for at in unfinished if new[at] not in ends]):
                    break
        finally:
            if len(rows) == 1:
                self._remembered.append(_Remembered(rows[0], cache))
            if streamer is not None:
                streamer.end()
        if unfinished and count < wanted:
            warnings.warn(
                f"generation stopped after {count} of {wanted} new tokens, at the export's "
                f"max_length of {self.max_length}.",
                stacklevel=2,
            )
        return torch.tensor(results, device="cpu")

    def _prompts(self, ids: Any, mask: Any) -> tuple[list[list[int]], Tensor]:
        """Each row's tokens, and where they stand."""
        if not torch.is_tensor(ids) or ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"input_ids must be a tensor of integers, got {_kind(ids)}.")
        if ids.dim() != 2 or not ids.numel() or not ids.is_cpu:
            raise ValueError(f"input_ids must be [batch, tokens] on the CPU, got {_kind(ids)}.")
        mask = torch.ones_like(ids) if mask is None else mask
        if not torch.is_tensor(mask) or mask.shape != ids.shape or not mask.is_cpu:
            raise ValueError(f"attention_mask must be {list(ids.shape)} too, got {_kind(mask)}.")
        if not ((is_token := mask == 1) | (mask == 0)).all():
            raise ValueError("attention_mask must hold only 1 for tokens and 0 for padding.")
        if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise ValueError(
                f"the token {int(outside[0])} is outside the vocabulary of {self._vocabulary}."
            )
        prompts = [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)]
        if not all(prompts):
            raise ValueError(f"row {prompts.index([])} of input_ids is all padding.")
        if (longest := max(map(len, prompts))) > self.max_length:
            raise ValueError(
                f"a prompt has {longest} tokens, and the export's max_length is {self.max_length}. "
                "Shorten it, or export with a larger one."
            )
        return prompts, is_token

    def _lay_out(self, prompts: Sequence[list[int]], room: int) -> tuple[list[_Row], list[Tensor]]:
        *starts, end = itertools.accumulate((len(each) + room for each in prompts), initial=0)
        return list(map(_Row, prompts, starts)), self._empty_cache(self._cache_dtype, end)

    def _resume(self, prompt: list[int], room: int) -> tuple[list[_Row], list[Tensor]]:
        try:
            last, cache = self._remembered.pop()
        except IndexError:
            return self._lay_out([prompt], room)
        # The prompt's last token runs in any case, for its logits.
        pairs = zip(last.tokens[: last.cached], prompt[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if (slots := len(prompt) + room) > kv_cache.capacity(cache):
            # Doubling keeps a chat's copying linear.
            slots = max(slots, min(2 * shared, self.max_length))
            old, cache = cache, self._empty_cache(cache[0].dtype, slots)
            kv_cache.copy_slots(old, cache, shared)
        return [_Row(prompt, 0, shared, last.is_long)], cache

    def _advance(
        self, rows: Sequence[_Row], cache: list[Tensor], every_token: bool = False
    ) -> Tensor:
        """Run the tokens that are not cached yet. Gives the logits after each row's last."""
        for row in rows:
            # At LongRoPE's switch every key of a sequence changes, so its tokens all run again.
            if (is_long := len(row.tokens) > self._rope_switch) != row.is_long:
                row.cached, row.is_long = 0, is_long
        pending = [
            (
                row.tokens[at],
                at + self.max_length if row.is_long else at,  # See `DecodingStep.forward`.
                row.first_slot + at,
                every_token or at + 1 == len(row.tokens),
            )
            for row in rows
            for at in range(row.cached, len(row.tokens))
        ]
        parts = []
        for start in range(0, len(pending), _STEP_TOKENS):
            *columns, is_wanted = np.array(pending[start : start + _STEP_TOKENS], np.int64).T.copy()
            wanted = is_wanted.nonzero()[0]
            columns.append(wanted if len(wanted) else np.zeros(1, np.int64))  # it takes one or more
            logits = self._step(list(map(torch.from_numpy, columns)), cache)
            if len(wanted):
                parts.append(logits)
        for row in rows:
            row.cached = len(row.tokens)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _step(self, inputs: list[Tensor], cache: list[Tensor]) -> Tensor:
        """Run the compiled step. If a float16 cache overflows, it becomes float32 in place."""
        try:
            return self._run([*inputs, *cache])[0]
        except (RuntimeError, ValueError) as error:
            if kv_cache.OVERFLOW not in str(error):
                raise
        cache[:] = [tensor.float() for tensor in cache]
        return self._run([*inputs, *cache])[0]


def _count_new_tokens(options: GenerationOptions, prompt: int) -> int:
    if options.max_new_tokens is not None or options.max_length is None:
        return options.max_new_tokens or _USUAL_NEW_TOKENS
    if options.max_length <= prompt:
        raise ValueError(
            f"the prompt has {prompt} tokens, and max_length is {options.max_length}. "
            "Set max_new_tokens."
        )
    return options.max_length - prompt


def _kind(value: Any) -> str:
    if not torch.is_tensor(value):
        return f"a {type(value).__name__}"
    return f"{value.dtype} {list(value.shape)} on {value.device}"
