"""Checks that a decoding step computes the same logits as the original model, before compiling it.

The *decoding step* is the model changed for export. It takes a flat list of tokens from any number
of sequences, and uses asp's key-value cache. A token's *slot* is its index in that cache.
`max_length` is the longest sequence that the export will accept. There are three tests:

1. A few tokens are decoded one at a time, each in the same step as a token of another sequence.
2. A sequence is decoded that is as long as a few seconds of work allow.
3. A few tokens are decoded at the last positions before `max_length`. The earlier tokens are
   skipped, so this test costs the same for any `max_length`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

_COMPARED_TOKENS = 6  # Each test compares the logits of this many tokens.
_MAX_TOKENS, _CHUNK_TOKENS = 2048, 200  # Limits for the long sequence, and for one step of it.
_MAX_MULTIPLICATIONS = 2e10  # The budget for one pass over the long sequence.

# Takes tokens, their positions, their slots in the key-value cache, and the length of their
# sequence. Returns the logits after the last token.
Decode = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Probe:
    """Records the original model's logits, and later compares the decoding step's with them.

    Construct it before the model is changed into a step. `length` is the longest sequence, in
    tokens, that the step must handle.
    """

    def __init__(self, model: Any, length: int) -> None:
        model_size = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
        # torch multiplies 16-bit floats slowly on processors without instructions for them.
        budget = _MAX_MULTIPLICATIONS / (1 if model.dtype is torch.float32 else 10)
        count = min(length, _MAX_TOKENS, max(2 * _COMPARED_TOKENS, int(budget / model_size)))
        vocabulary_size = model.get_input_embeddings().weight.shape[0]
        self.tokens = (torch.arange(count) * 7 + 3) % vocabulary_size  # Any varied tokens will do.
        self._length, self._compared = length, min(_COMPARED_TOKENS, length - 1)
        # The reference logits for tests 1 and 2.
        self._expected_short, self._expected_long = (
            model(input_ids=tokens[None], use_cache=False).logits[0, -self._compared :].clone()
            for tokens in (self.tokens[: self._compared], self.tokens)
        )
        self.logit_count = self._expected_short.shape[-1]
        self._expected_at_end: Tensor | Exception  # The reference logits for test 3.
        try:
            self._expected_at_end = self._run_at_end(model)
        except Exception as error:
            # `_run_at_end` fails for a model that cannot use transformers' `DynamicCache`. Keep the
            # error until test 3, because test 1 rejects such a model with a clearer message.
            self._expected_at_end = error

    def require_agreement(self, decode: Decode, *, is_exact: bool) -> None:
        """Raise unless `decode` reproduces the recorded logits.

        Args:
            decode: Runs the step. Its cache must have `len(self.tokens) + 1` slots.
            is_exact: Whether the model computes in float32 throughout, so that errors must be tiny.
        """
        # Rounding alone changes a quantized bfloat16 GPT-2's logits by 11% at its last positions.
        short_tolerance, tolerance = (1e-3, 1e-3) if is_exact else (0.1, 0.3)
        count, compared = len(self.tokens), self._compared
        # Test 1: a few tokens, each beside a token of another sequence.
        logits = [self._decode_after_other(decode, position) for position in range(compared)]
        if not (error := _median_error(logits, self._expected_short)) <= short_tolerance:
            raise ValueError(
                f"decoding with the cache changes its logits by {error:.1%}, so information passes "
                "between its tokens in some other way than plain causal attention"
            )

        # Test 2: the long sequence in chunks, and then its last tokens one at a time. Each token's
        # slot equals its position.
        positions = torch.arange(count)
        chunks = (*positions[:-compared].split(_CHUNK_TOKENS), *positions[-compared:].split(1))
        logits = [decode(self.tokens[chunk], chunk, chunk, count) for chunk in chunks]
        _require_close(logits[-compared:], self._expected_long, tolerance, count)

        # Test 3: the last positions, stored in the first slots.
        if isinstance(self._expected_at_end, Exception):
            raise self._expected_at_end
        slots, start = torch.arange(compared)[:, None], self._length - compared
        logits = [decode(self.tokens[slot], start + slot, slot, self._length) for slot in slots]
        _require_close(logits, self._expected_at_end, tolerance, self._length)

    def _decode_after_other(self, decode: Decode, position: int) -> Tensor:
        """Decode a token in one step with a token of another sequence, which must not affect it."""
        # The other sequence's token is at the last position, in slot 0. This sequence starts at
        # slot 1.
        positions, slots = torch.tensor([[self._length - 1, position], [0, position + 1]])
        return decode(self.tokens[[0, position]], positions, slots, self._compared)

    def _run_at_end(self, model: Any) -> Tensor:
        """Return the original model's logits for a few tokens at the last positions."""
        # An extra token comes first, which `attention_mask` hides. With an all-ones mask,
        # transformers would skip building the causal mask from `_SkippedCache`'s offsets.
        start = self._length - self._compared - 1
        parameters = inspect.signature(model.forward).parameters
        cache = {"cache" if "cache" in parameters else "past_key_values": _SkippedCache(start)}
        return model(  # type: ignore[no-any-return]
            input_ids=torch.cat([self.tokens[:1], self.tokens[: self._compared]])[None],
            position_ids=torch.arange(start, self._length)[None],
            attention_mask=(torch.arange(self._length) != start).long()[None],
            use_cache=True,
            **cache,
        ).logits[0, 1:]


class _SkippedCache(transformers.DynamicCache):
    """An empty cache that reports `skipped` earlier tokens, none of which can be attended to."""

    def __init__(self, skipped: int) -> None:
        super().__init__()
        self._skipped = skipped

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._skipped

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Return the number of keys, and the position of the first."""
        return query_length, self._skipped


def _median_error(logits: list[Tensor], expected: Tensor) -> float:
    """Return the median over tokens of the logits' relative error.

    The maximum would be too strict: in a mixture-of-experts model, rounding alone can route a
    single token to another expert.
    """
    norms = expected.float().norm(dim=1).clamp(min=1e-30)
    errors = (torch.stack(logits) - expected).norm(dim=1) / norms
    return float(errors.quantile(0.5, interpolation="higher"))


def _require_close(logits: list[Tensor], expected: Tensor, tolerance: float, length: int) -> None:
    """Raise if the median error exceeds `tolerance`. The message quotes the sequence's `length`."""
    if not (error := _median_error(logits, expected)) <= tolerance:  # NaN fails too.
        raise ValueError(
            f"at {length} tokens, decoding with the cache changes its logits by {error:.1%}, so it "
            "uses positions in a way that asp does not support. A smaller max_length may work"
        )
