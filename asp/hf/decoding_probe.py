"""Check that a decoding step computes what the unchanged model does, before it is compiled.

Three probes run. The first decodes a few tokens one at a time. The second is a sequence that is as
long as a few seconds of work allow. The third is a few tokens at the last positions, where the
model is told that its cache holds all the earlier ones, so any `max_length` costs the same.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

_FEW_TOKENS, _MOST_TOKENS, _CHUNK_TOKENS = 6, 2048, 200
_MULTIPLICATIONS = 2e10  # The budget for one pass over the long sequence.

# Takes tokens, positions, slots and the sequence's length. Returns the last token's logits.
Decode = Callable[[Tensor, Tensor, Tensor, int], Tensor]


class Probe:
    """Records the model's logits now, so construct it before the model is changed."""

    def __init__(self, model: Any, length: int) -> None:
        size = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
        # torch multiplies 16-bit floats slowly on processors without instructions for them.
        budget = _MULTIPLICATIONS if model.dtype is torch.float32 else _MULTIPLICATIONS / 10
        count = min(length, _MOST_TOKENS, max(2 * _FEW_TOKENS, int(budget / size)))
        vocabulary = model.get_input_embeddings().weight.shape[0]
        self.tokens = (torch.arange(count) * 7 + 3) % vocabulary
        self._length, self._few = length, min(_FEW_TOKENS, length - 1)
        self._expected_short, self._expected_long = (
            model(input_ids=tokens[None], use_cache=False).logits[0, -self._few :].clone()
            for tokens in (self.tokens[: self._few], self.tokens)
        )
        self.logit_count = self._expected_short.shape[-1]
        self._expected_at_end: Tensor | Exception
        try:
            self._expected_at_end = self._run_at_end(model)
        except Exception as error:  # A model with another kind of cache gets a clearer error first.
            self._expected_at_end = error

    def require_agreement(self, decode: Decode, *, is_exact: bool) -> None:
        """Raise unless `decode` gives the recorded logits. It needs `len(tokens) + 1` slots.

        A model `is_exact` if it computes in float32 throughout.
        """
        # Rounding alone changes a quantized bfloat16 GPT-2's logits by 11% at its last positions.
        tolerance, later_tolerance = (1e-3, 1e-3) if is_exact else (0.1, 0.3)
        count, few = len(self.tokens), self._few
        logits = [self._decode_beside_another(decode, position) for position in range(few)]
        if not (error := _typical_error(logits, self._expected_short)) <= tolerance:
            raise ValueError(
                f"decoding with one changes its logits by {error:.1%}, so something beside plain "
                "causal attention passes between its tokens"
            )

        positions = torch.arange(count)
        chunks = (*positions[:-few].split(_CHUNK_TOKENS), *positions[-few:].split(1))
        logits = [decode(self.tokens[chunk], chunk, chunk, count) for chunk in chunks]
        _require_close(logits[-few:], self._expected_long, later_tolerance, count)

        if isinstance(self._expected_at_end, Exception):
            raise self._expected_at_end
        slots, start = torch.arange(few)[:, None], self._length - few
        logits = [decode(self.tokens[slot], start + slot, slot, self._length) for slot in slots]
        _require_close(logits, self._expected_at_end, later_tolerance, self._length)

    def _decode_beside_another(self, decode: Decode, position: int) -> Tensor:
        """Run a token behind the last token of another sequence, which must not affect it."""
        positions, slots = torch.tensor([[self._length - 1, position], [0, position + 1]])
        return decode(self.tokens[[0, position]], positions, slots, self._few)

    def _run_at_end(self, model: Any) -> Tensor:
        # One masked token comes first. Without any, transformers would skip building the mask.
        start = self._length - self._few - 1
        parameters = inspect.signature(model.forward).parameters
        cache = {"cache" if "cache" in parameters else "past_key_values": _SkippedCache(start)}
        return model(  # type: ignore[no-any-return]
            input_ids=torch.cat([self.tokens[:1], self.tokens[: self._few]])[None],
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
        return query_length, self._skipped


def _typical_error(logits: list[Tensor], expected: Tensor) -> float:
    """The median over tokens, because rounding alone can send a single token to another expert."""
    norms = expected.float().norm(dim=1).clamp(min=1e-30)
    errors = (torch.stack(logits) - expected).norm(dim=1) / norms
    return float(errors.quantile(0.5, interpolation="higher"))


def _require_close(logits: list[Tensor], expected: Tensor, tolerance: float, length: int) -> None:
    if not (error := _typical_error(logits, expected)) <= tolerance:
        raise ValueError(
            f"at {length} tokens, decoding with one changes its logits by {error:.1%}, so it uses "
            "positions in a way that asp does not know. A smaller max_length may work"
        )
