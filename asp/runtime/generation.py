"""Generates text with an exported causal language model.

The export holds one compiled function, the *decoding step* (see `asp.hf.decoding_step`). The step
takes a flat list of tokens, each with its position in its sequence and its *slot*, which is its
index in the key-value cache. Each sequence owns a range of consecutive slots. So a batch is passed
as its sequences one after another, without padding. The one compiled step serves for both prefill
and decoding.

The *manifest* is the export's JSON metadata. Some models use LongRoPE, a rotary position embedding
that switches to a second, *long* set of frequencies once a sequence passes a certain length.
"""

from __future__ import annotations

import collections
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asp.runtime import archive, kv_cache
from asp.runtime.generation_options import GenerationOptions
from asp.runtime.sampling import Lengths, constrain, next_token
from asp.runtime.structure import Record

_MAX_STEP_TOKENS = 512  # Larger steps are no faster, and their activations take more memory.
_DEFAULT_NEW_TOKENS = 20  # This is transformers' default.


@dataclass
class _Row:
    """One sequence of a batch."""

    tokens: list[int]  # The prompt and the generated tokens, without padding.
    first_slot: int  # The start of this sequence's range of slots.
    cached_count: int = 0  # The number of leading tokens whose keys and values are in the cache.
    uses_long_rope: bool = False  # Whether LongRoPE's long frequencies rotated the cached keys.


_Batch = tuple[list[_Row], list[Tensor]]  # The rows, and the cache that they share.


class ExportedLanguageModel:
    """What `asp.load_exported` returns for a causal language model."""

    def __init__(self, export: archive.LoadedExport) -> None:
        # `export.run` calls the compiled step on a list of tensors, and returns a list of tensors.
        self._name, self._run = export.manifest["model"], export.run
        self._config = export.manifest["language_model"]  # The step's sizes and default options.
        self.max_length: int = self._config["max_length"]
        # A longer sequence uses LongRoPE's long frequencies. "rope_switch" is None if none can.
        self._rope_switch: int = self._config["rope_switch"] or self.max_length
        self._cache_dtype = getattr(torch, self._config["cache_dtype"])
        # The row and cache of the last call that had a single prompt, for the next such call to
        # reuse. Popping from a deque is atomic, so two threads never get the same cache.
        self._previous: collections.deque[_Batch] = collections.deque(maxlen=1)

    def __repr__(self) -> str:
        return f"<exported {self._name}, max_length={self.max_length}>"

    def __call__(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Record:
        """Return an output whose `logits` cover every position, and are zero at the padding."""
        prompts, is_token = self._unpadded_prompts(input_ids, attention_mask)
        shape = (*input_ids.shape, self._config["logits"])  # That entry is the vocabulary size.
        logits = torch.zeros(shape, dtype=torch.float32, device="cpu")
        # The 0 reserves no slots for new tokens.
        logits[is_token] = self._run_new_tokens(*self._new_batch(prompts, 0), all_logits=True)
        # A `Record` is a dict that can be read like a transformers output, as in `output.logits`.
        return Record(logits=logits)

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        streamer: Any = None,
        **options: Any,
    ) -> Tensor:
        """Return the prompts followed by their new tokens, as transformers' `generate` does.

        If a single prompt shares a prefix with the previous call's prompt and answer, that prefix
        is not computed again. That makes the next turn of a chat cheap.

        Args:
            input_ids: The prompts, of shape [batch, tokens].
            attention_mask: 1 for a token and 0 for padding, which may be on either side.
            streamer: An object like transformers' `TextStreamer`. Its `put` method receives the
                prompts and then each step's new tokens. Its `end` method is called last.
            **options: Fields of `GenerationOptions`, such as `max_new_tokens`, `do_sample` and
                `temperature`. They mean what they do in transformers. An option that is left out
                takes its value from the exported model's generation config.
        """
        settings = GenerationOptions.for_call(self._config["defaults"], options)
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise TypeError(f"streamer must have the methods put and end, got {_show(streamer)}.")
        end_tokens, pad = settings.end_tokens, settings.pad_token_id
        # Like transformers, infer the mask from the padding token, if it is not an end token.
        if attention_mask is None and pad not in (None, *end_tokens) and torch.is_tensor(input_ids):
            attention_mask = input_ids != int(pad or 0)
        prompts, _ = self._unpadded_prompts(input_ids, attention_mask)
        pad = end_tokens[0] if pad is None and end_tokens else pad
        requested = _count_new_tokens(settings, input_ids.shape[1])
        steps = min(requested, max(1, self.max_length - max(map(len, prompts))))
        start_batch = self._resumed_batch if len(prompts) == 1 else self._new_batch
        rows, cache = start_batch(prompts, steps)
        results, unfinished = input_ids.tolist(), list(range(len(rows)))
        try:
            if streamer is not None:
                streamer.put(input_ids)
            for step in range(steps):
                logits = self._run_new_tokens([rows[index] for index in unfinished], cache).numpy()
                lengths = Lengths(input_ids.shape[1], generated=step, max_new_tokens=requested)
                new_tokens = [pad] * len(rows)  # A finished row gets padding.
                for index, row_logits in zip(unfinished, logits, strict=True):
                    # Apply penalties, and ban or force tokens, by changing the logits in place.
                    constrain(row_logits, rows[index].tokens, lengths, settings)
                    new_tokens[index] = token = next_token(row_logits, settings)
                    rows[index].tokens.append(token)
                for result, new_token in zip(results, new_tokens, strict=True):
                    result.append(new_token)
                if streamer is not None:
                    streamer.put(torch.tensor(new_tokens, device="cpu"))
                unfinished = [index for index in unfinished if new_tokens[index] not in end_tokens]
                if not unfinished:
                    break
        finally:
            if len(rows) == 1:
                self._previous.append((rows, cache))
            if streamer is not None:
                streamer.end()
        if unfinished and steps < requested:
            warnings.warn(
                f"generation stopped after {steps} of {requested} new tokens, because it reached "
                f"the export's max_length of {self.max_length}.",
                stacklevel=2,
            )
        return torch.tensor(results, device="cpu")

    def _unpadded_prompts(self, ids: Tensor, mask: Tensor | None) -> tuple[list[list[int]], Tensor]:
        """Validate the inputs. Return each row's tokens without padding, and the mask as bools."""
        if not torch.is_tensor(ids) or ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"input_ids must be a tensor of integers, got {_show(ids)}.")
        if ids.dim() != 2 or not ids.numel() or not ids.is_cpu:
            raise ValueError(f"input_ids must be [batch, tokens] on the CPU, got {_show(ids)}.")
        mask = torch.ones_like(ids) if mask is None else mask
        if not torch.is_tensor(mask) or mask.shape != ids.shape or not mask.is_cpu:
            shape = list(ids.shape)
            raise ValueError(f"attention_mask must be {shape} on the CPU, got {_show(mask)}.")
        if not ((is_token := mask == 1) | (mask == 0)).all():
            raise ValueError("attention_mask must hold only 1 for tokens and 0 for padding.")
        size = self._config["vocabulary"]
        if len(unknown := ids[(ids < 0) | (ids >= size)]):
            raise ValueError(f"token {int(unknown[0])} is outside the vocabulary of {size} tokens.")
        prompts = [row[row_mask].tolist() for row, row_mask in zip(ids, is_token, strict=True)]
        if not all(prompts):
            raise ValueError(f"row {prompts.index([])} of input_ids is all padding.")
        if (longest := max(map(len, prompts))) > self.max_length:
            raise ValueError(
                f"a prompt has {longest} tokens, but the export's max_length is {self.max_length}. "
                "Shorten the prompt, or export with a larger max_length."
            )
        return prompts, is_token

    def _new_batch(self, prompts: Sequence[list[int]], new_tokens: int) -> _Batch:
        """Allocate a cache in which each prompt has slots for itself and for `new_tokens` more."""
        lengths = (len(prompt) + new_tokens for prompt in prompts)
        *first_slots, slots = itertools.accumulate(lengths, initial=0)
        # The entry "layers" holds (heads, key width, value width) for each attention layer.
        cache = kv_cache.empty_cache(self._config["layers"], self._cache_dtype, slots)
        return list(map(_Row, prompts, first_slots)), cache

    def _resumed_batch(self, prompts: Sequence[list[int]], new_tokens: int) -> _Batch:
        """Like `_new_batch` for one prompt, but reuse the previous call's cache.

        The common prefix of the prompt and the previous sequence stays cached.
        """
        try:
            (previous,), cache = self._previous.pop()
        except IndexError:
            return self._new_batch(prompts, new_tokens)
        (prompt,) = prompts
        # The prompt's last token always runs again, because its logits are needed.
        pairs = zip(previous.tokens[: previous.cached_count], prompt[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if (slots := len(prompt) + new_tokens) > kv_cache.capacity(cache):
            # Doubling the cache keeps the total cost of copying linear in the length of a chat.
            slots = max(slots, min(2 * shared, self.max_length))
            old, cache = cache, kv_cache.empty_cache(self._config["layers"], cache[0].dtype, slots)
            kv_cache.copy_slots(old, cache, shared)
        # The row starts at slot 0, and has `shared` tokens cached.
        return [_Row(prompt, 0, shared, previous.uses_long_rope)], cache

    def _run_new_tokens(
        self, rows: Sequence[_Row], cache: list[Tensor], all_logits: bool = False
    ) -> Tensor:
        """Run the tokens that are not in the cache yet, and add them to it.

        Returns the logits after each row's last token, or with `all_logits` after every token.
        """
        for row in rows:
            # When LongRoPE switches frequencies, all the keys of the sequence change.
            if (is_long := len(row.tokens) > self._rope_switch) != row.uses_long_rope:
                row.cached_count, row.uses_long_rope = 0, is_long
        # For each token: its id, its position, its slot, and whether its logits are needed. Adding
        # `max_length` to a position tells the step to use LongRoPE's long frequencies.
        pending = [
            (
                row.tokens[position],
                position + self.max_length if row.uses_long_rope else position,
                row.first_slot + position,
                all_logits or position + 1 == len(row.tokens),
            )
            for row in rows
            for position in range(row.cached_count, len(row.tokens))
        ]
        results = []
        for start in range(0, len(pending), _MAX_STEP_TOKENS):
            chunk = pending[start : start + _MAX_STEP_TOKENS]
            # Transposing gives one array for each of the four fields.
            *inputs, needs_logits = np.array(chunk, np.int64).T.copy()
            logit_indices = needs_logits.nonzero()[0]
            # The step must compute the logits of at least one token, even if none are needed.
            inputs.append(logit_indices if len(logit_indices) else np.zeros(1, np.int64))
            logits = self._step(list(map(torch.from_numpy, inputs)), cache)
            if len(logit_indices):
                results.append(logits)
        for row in rows:
            row.cached_count = len(row.tokens)
        return results[0] if len(results) == 1 else torch.cat(results)

    def _step(self, inputs: list[Tensor], cache: list[Tensor]) -> Tensor:
        """Run the compiled step. If a float16 cache overflows, convert it to float32 and retry."""
        try:
            return self._run([*inputs, *cache])[0]
        except (RuntimeError, ValueError) as error:
            # asp's attention kernel raises with this text if a key or value is too large to cache.
            if kv_cache.OVERFLOW not in str(error):
                raise
        cache[:] = [tensor.float() for tensor in cache]
        return self._run([*inputs, *cache])[0]


def _count_new_tokens(options: GenerationOptions, prompt_length: int) -> int:
    """Return how many tokens the options ask for. `max_new_tokens` overrides `max_length`."""
    if options.max_new_tokens is not None or options.max_length is None:
        return options.max_new_tokens or _DEFAULT_NEW_TOKENS
    if options.max_length <= prompt_length:
        raise ValueError(
            f"the prompt has {prompt_length} tokens, so max_length={options.max_length} leaves no "
            "room for new ones. Set max_new_tokens instead."
        )
    return options.max_length - prompt_length


def _show(value: object) -> str:
    """Describe an invalid argument for an error message."""
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} {list(value.shape)} on {value.device}"
