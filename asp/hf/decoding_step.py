"""One step of any transformers causal model, over asp's key-value cache, for `asp.export`.

The model runs without a cache of its own. asp registers an attention function that keeps the keys
and values, and a mask function that tells it the first position that each token may see.
"""

from __future__ import annotations

import functools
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
from asp._compat.language_models import count_positions
from asp._compat.transformers import use_attention
from asp.hf.decoding_probe import Probe
from asp.hf.generation_defaults import generation_defaults
from asp.hf.positions import freeze_rope, take_over_query_scaling
from asp.inference.packed_layers import PackedLayer
from asp.runtime.kv_cache import PAGE, empty_cache

_NAME = "asp_cached"
_cached_attention = _native.op("cached_attention")
_running = threading.local()  # the step that this thread is in
_EXAMPLE_TOKENS = 64
_UNSUPPORTED_ARGUMENTS = {"s_aux": "sinks", "position_bias": "a position bias"}
# A float16 cache keeps its precision, with room to spare, where the largest value is in this range.
_FLOAT16_RANGE = (1e-3, 1e4)


class DecodingStep(nn.Module):
    """It changes `model`, and raises unless that then gives the logits that it gave before."""

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        self.model, self._max_length = model, max_length
        self._layers: list[tuple[int, int, int]] = []  # heads, key width, value width
        self._peaks: list[float] = []  # The largest magnitude of each layer's keys, and values.
        self.first_positions = nn.ParameterList()  # for each mask: by position, the first it sees
        if model.dtype is torch.float64:
            raise ValueError("asp's attention takes float32, bfloat16 or float16")
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        self._picks_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

        probe = Probe(model, min(max_length, count_positions(model) or max_length))
        self._logits = probe.logit_count
        self._rope_switch = freeze_rope(model, max_length, lambda: _running.step.is_long)
        self._query_scales = take_over_query_scaling(model)
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, _first_positions)
        use_attention(model, _NAME)
        self._discover(probe.tokens[:_EXAMPLE_TOKENS])

        is_float32 = model.dtype is torch.float32
        is_quantized = any(isinstance(m, PackedLayer) and m.is_quantized for m in model.modules())
        cache = empty_cache(self._layers, model.dtype, len(probe.tokens) + 1)
        decode = functools.partial(self._decode, cache)
        probe.require_agreement(decode, is_exact=is_float32 and not is_quantized)
        # Only `quantize` trades precision. Over a long text, the cache is a third of what is read.
        low, high = _FLOAT16_RANGE
        fits = all(low < peak < high for peak in self._peaks)
        self._dtype = torch.float16 if is_float32 and is_quantized and fits else model.dtype

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, wanted: Tensor, cache: list[Tensor]
    ) -> Tensor:
        """The logits after the `wanted` ones of the tokens. Without a cache, it notes its sizes.

        In a sequence that is past LongRoPE's switch, every position has `max_length` added to it.
        """
        is_long = None
        if self._rope_switch is not None:
            is_long, positions = positions >= self._max_length, positions % self._max_length
        _running.step = _Step(self, positions, is_long, slots, cache)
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
        return {
            "max_length": self._max_length,
            "vocabulary": self._vocabulary,
            "logits": self._logits,
            "layers": self._layers,
            "cache_dtype": str(self._dtype).removeprefix("torch."),
            "rope_switch": self._rope_switch,
            "defaults": generation_defaults(self.model),
        }

    def _discover(self, tokens: Tensor) -> None:
        positions = torch.arange(len(tokens))
        self(tokens, positions, positions, positions[:1], [])
        if not self._layers:
            raise ValueError("it does not attend through transformers' AttentionInterface")

    def require_positions(self) -> None:
        """A table of positions ends, while rotary ones go on."""
        zero = torch.zeros(1, dtype=torch.int64)
        limit = count_positions(self.model)
        if limit and self._max_length > limit:
            excess = f"max_length is {self._max_length}, and the model has {limit} positions"
            try:
                cache = empty_cache(self._layers, self.model.dtype, 1)
                self._decode(cache, zero, zero + self._max_length - 1, zero, self._max_length)
            except IndexError as error:
                raise ValueError(excess) from error
            warnings.warn(f"{excess}. Past those, its text may be poor.", stacklevel=2)

    def _decode(
        self, cache: list[Tensor], tokens: Tensor, positions: Tensor, slots: Tensor, length: int
    ) -> Tensor:
        """The logits after the last of the tokens, which belong to a sequence of `length`."""
        if self._rope_switch is not None and length > self._rope_switch:
            positions = positions + self._max_length
        return self(tokens, positions, slots, torch.tensor([len(tokens) - 1]), cache)[0]  # type: ignore[no-any-return]


class _Step:
    """One call of the model. Its layers and masks are told apart by their order."""

    def __init__(
        self,
        owner: DecodingStep,
        positions: Tensor,
        is_long: Tensor | None,
        slots: Tensor,
        cache: Sequence[Tensor],
    ) -> None:
        self._owner, self._positions, self.is_long, self._slots = owner, positions, is_long, slots
        self._cache: Iterator[Tensor] | None = iter(cache) if cache else None
        self._masks = itertools.count()

    def first_slots(self, may_see: Callable[..., Tensor]) -> Tensor:
        tables = self._owner.first_positions
        if self._cache is None:
            tables.append(nn.Parameter(_bisect(may_see, self._owner._max_length), False))
        table, starts = tables[next(self._masks)], self._slots - self._positions
        firsts = starts + table[self._positions] if len(table) else starts
        return firsts.clamp(min=0)[None, None, :, None]  # A probe skips its earlier positions.

    def attend(
        self, module: nn.Module, operands: Sequence[Tensor], firsts: Any, *scaling: float
    ) -> Tensor:
        query, key, value = operands
        if self._cache is None:
            self._owner._layers.append((key.shape[1], key.shape[3], value.shape[3]))
            self._owner._peaks += [float(key.abs().max()), float(value.abs().max())]
            return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
        if (scale := self._owner._query_scales.get(module)) is not None:
            operands = (query * scale(self._positions)[:, None], key, value)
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
    operands = (query, key, value)
    return _running.step.attend(module, operands, attention_mask, scale, softcap or 0.0), None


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
