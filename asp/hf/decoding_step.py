"""One step of any transformers causal model, over asp's key-value cache, for `asp.export`.

The model runs without a cache of its own. asp registers an attention function that keeps the keys
and values, and a mask function that tells it the first position that each token may see.
"""

from __future__ import annotations

import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from asp import _native
from asp._compat.transformers import use_attention
from asp.inference.packed_layers import PackedLayer
from asp.model.language import count_positions
from asp.serving.kv_cache import PAGE, empty_cache
from asp.serving.options import NAMES, GenerationOptions

_NAME = "asp_cached"
_cached_attention = _native.op("cached_attention")
_running = threading.local()  # the step that this thread is in
_PROBED_TOKENS, _EXAMPLE_TOKENS = 6, 64
_UNSUPPORTED_ARGUMENTS = {"s_aux": "sinks", "position_bias": "a position bias"}
# Settings of a generation config that change the text, with the value at which they do not.
_UNSUPPORTED_DEFAULTS = {
    **{"num_beams": 1, "num_return_sequences": 1, "typical_p": 1, "guidance_scale": 1},
    **dict.fromkeys(("min_length", "min_p", "no_repeat_ngram_size", "epsilon_cutoff"), 0),
    **dict.fromkeys(("eta_cutoff", "bad_words_ids", "suppress_tokens", "stop_strings"), 0),
    **dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"), 0),
}


class DecodingStep(nn.Module):
    """It changes `model`, and raises unless that then gives the logits that it gave before."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model, self._max_length = model, max_length
        self._layers: list[tuple[int, int, int]] = []  # heads, key width, value width
        self.first_positions = nn.ParameterList()  # for each mask: by position, the first it sees
        # Only `quantize` trades precision. Over a long text, the cache is a third of what is read.
        is_quantized = any(isinstance(m, PackedLayer) and m.is_quantized for m in model.modules())
        self._dtype = (
            torch.float16 if is_quantized and model.dtype is torch.float32 else model.dtype
        )
        if self._dtype is torch.float64:
            raise ValueError("asp's attention takes float32, bfloat16 or float16")
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        count = min(_PROBED_TOKENS, max_length)
        tokens = (torch.arange(count) * 7 + 3) % self._vocabulary
        expected = model(input_ids=tokens[None], use_cache=False).logits[0].float()
        self._logits = expected.shape[-1]
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, _first_positions)
        use_attention(model, _NAME)
        self._discover()
        self._compare(tokens, expected, is_quantized)

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, wanted: Tensor, cache: list[Tensor]
    ) -> Tensor:
        """The logits after the `wanted` ones of the tokens. Without a cache, it notes its sizes."""
        _running.step = _Step(self, positions, slots, cache)
        try:
            logits = self.model(
                input_ids=tokens[None],
                position_ids=positions[None],
                # Without one, the model looks for packed sequences in the positions' values.
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                return_dict=True,
                **({"logits_to_keep": wanted} if self._picks_logits else {}),
            ).logits[0]
        finally:
            del _running.step
        return (logits if self._picks_logits else logits[wanted]).float()  # type: ignore[no-any-return]

    def example(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Arguments to trace with, and their dynamic shapes."""
        tokens, wanted, pages = torch.export.dims("tokens", "wanted", "pages")
        columns = [torch.zeros(_EXAMPLE_TOKENS, dtype=torch.int64) for _ in range(3)]
        cache = empty_cache(self._layers, self._dtype, 3 * PAGE)
        shapes = (*[{0: tokens}] * 3, {0: wanted}, [{1: pages}] * len(cache))
        return (*columns, torch.arange(2), cache), shapes

    def description(self) -> dict[str, Any]:
        """For the manifest."""
        config = self.model.generation_config
        ignored = [
            name
            for name, idle in _UNSUPPORTED_DEFAULTS.items()
            if getattr(config, name, None) not in (None, [], idle)
        ]
        if ignored:
            warnings.warn(
                f"an exported model generates without {', '.join(ignored)}, which the model's "
                "generation config sets.",
                stacklevel=2,
            )
        defaults = {name: value for name in NAMES if (value := getattr(config, name)) is not None}
        GenerationOptions(**defaults)
        return {
            "max_length": self._max_length,
            "vocabulary": self._vocabulary,
            "logits": self._logits,
            "layers": self._layers,
            "cache_dtype": str(self._dtype).removeprefix("torch."),
            "defaults": defaults,
        }

    def _discover(self) -> None:
        zero = torch.zeros(1, dtype=torch.int64)
        self(zero, zero, zero, zero, [])
        if not self._layers:
            raise ValueError("it does not attend through transformers' AttentionInterface")

    def require_positions(self) -> None:
        """A table of positions ends, while rotary ones go on."""
        zero = torch.zeros(1, dtype=torch.int64)
        limit = count_positions(self.model)
        if limit and self._max_length > limit:
            excess = f"max_length is {self._max_length}, and the model has {limit} positions"
            try:
                last = zero + self._max_length - 1
                self(
                    zero, last, last, zero, empty_cache(self._layers, self._dtype, self._max_length)
                )
            except IndexError as error:
                raise ValueError(excess) from error
            warnings.warn(f"{excess}. Past those, its text may be poor.", stacklevel=2)

    def _compare(self, tokens: Tensor, expected: Tensor, is_quantized: bool) -> None:
        """A token at a time, and out of step with its slots, so that any other state shows."""
        cache, zero = (
            empty_cache(self._layers, self._dtype, PAGE),
            torch.zeros(1, dtype=torch.int64),
        )
        steps = [
            self(token[None], zero + at, zero + at + 1, zero, cache)[0]
            for at, token in enumerate(tokens)
        ]
        error = float((torch.stack(steps) - expected).norm() / expected.norm())
        if not error <= (1e-3 if self._dtype is torch.float32 else 0.1):
            raise ValueError(
                f"decoding with one changes its logits by {error:.1%}, so something beside plain "
                "causal attention passes between its tokens"
            )


class _Step:
    """One call of the model. Its layers and masks are told apart by their order."""

    def __init__(
        self, owner: DecodingStep, positions: Tensor, slots: Tensor, cache: Sequence[Tensor]
    ) -> None:
        self._owner, self._positions, self._slots = owner, positions, slots
        self._cache: Iterator[Tensor] | None = iter(cache) if cache else None
        self._masks = itertools.count()

    def first_slots(self, may_see: Callable[..., Tensor]) -> Tensor:
        tables = self._owner.first_positions
        if self._cache is None:
            tables.append(nn.Parameter(_bisect(may_see, self._owner._max_length), False))
        table, starts = tables[next(self._masks)], self._slots - self._positions
        return (starts + table[self._positions] if len(table) else starts)[None, None, :, None]

    def attend(self, operands: Sequence[Tensor], firsts: Any, *scaling: float) -> Tensor:
        query, key, value = operands
        if self._cache is None:
            self._owner._layers.append((key.shape[1], key.shape[3], value.shape[3]))
            return query.new_zeros(1, 1, query.shape[1], value.shape[3])
        if not isinstance(firsts, Tensor) or firsts.dtype is not torch.int64:
            raise ValueError("it builds or changes its attention mask itself")
        cache, floats = itertools.islice(self._cache, 2), (each.float() for each in operands)
        y = _cached_attention(*floats, *cache, self._slots, firsts.flatten(), *scaling)
        return y.to(query.dtype)  # type: ignore[no-any-return]


def _first_positions(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> Tensor:
    return _running.step.first_slots(mask_function)  # type: ignore[no-any-return]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, noun in _UNSUPPORTED_ARGUMENTS.items():
        if others.get(name) is not None:
            raise ValueError(f"its attention has {noun}")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return _running.step.attend((query, key, value), attention_mask, scale, softcap or 0.0), None


def _bisect(may_see: Callable[..., Tensor], length: int) -> Tensor:
    """For each position, the first that it may see. Empty if that is always 0."""
    zero, positions = torch.zeros((), dtype=torch.int64), torch.arange(length)
    if may_see(zero, zero, positions[:-1], positions[1:]).any():
        raise ValueError("its tokens see later ones")
    low, high = torch.zeros_like(positions), positions
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        sees = may_see(zero, zero, positions, middle)
        low, high = low.where(sees, middle + 1), middle.where(sees, high)
    return high.int() if high.any() else high[:0]
