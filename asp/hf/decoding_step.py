"""Wraps a transformers causal language model as the *decoding step* that `asp.export` compiles.

`asp.export` compiles a model ahead of time into a file, which asp's runtime then runs. The step
takes a flat list of tokens, which may belong to several sequences. Each token comes with its
position in its sequence and its *slot*, which is its index in asp's key-value cache. A sequence
owns consecutive slots, so a token attends to the range from some *first slot* up to its own.

The model runs without a cache of its own. Instead, asp registers two functions with transformers.
The mask function returns each token's first slot in place of an attention mask. The attention
function writes the new keys and values to their slots, and attends over the cache.

Some models use LongRoPE, a rotary position embedding with two sets of frequencies. It switches from
the *short* to the *long* set once a sequence outgrows the model's original context length.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from asp import _native
from asp._compat.language_models import max_positions
from asp._compat.transformers import use_attention
from asp.exporting.capture import Captured, capture_step, explain_failure
from asp.hf.decoding_probe import Probe
from asp.hf.generation_defaults import generation_defaults
from asp.hf.positions import freeze_rope, take_over_query_scaling
from asp.inference.packed_layers import PackedLayer
from asp.runtime.kv_cache import PAGE, empty_cache

_ATTENTION_NAME = "asp_cached"  # The name under which the two functions are registered.
_EXAMPLE_TOKENS = 64
# Arguments of transformers' attention functions that asp's kernel lacks, and what they stand for.
_UNSUPPORTED_ARGUMENTS = {"s_aux": "attention sinks", "position_bias": "a position bias"}
# float16 is safe from overflow and underflow if a layer's largest key or value is in this range.
_FLOAT16_RANGE = (1e-3, 1e4)
_cached_attention = _native.op("cached_attention")
# `_running.call` is this thread's `_Call`. The registered functions have no other way to reach it.
_running = threading.local()


def capture_decoding(model: Any, max_length: int, tokenizer: Any) -> Captured:
    """Trace one decoding step of `model`, which is changed in place. `tokenizer` may be None."""
    defaults = generation_defaults(model, tokenizer)  # This may raise, so it precedes the tracing.
    # An error here becomes a ValueError: this phrase, the model's class name, and the cause.
    with explain_failure(model, "asp cannot keep a key-value cache for"):
        step = DecodingStep(model, max_length)
    step.check_max_length()
    captured = capture_step(step)
    # The manifest is the JSON description that is stored in the exported file. These defaults for
    # `generate` also include the tokenizer's end tokens.
    captured.manifest["language_model"]["defaults"] = defaults
    return captured


class DecodingStep(nn.Module):
    """The module that is exported. It runs tokens through `model`, using asp's key-value cache.

    The constructor changes `model` in place, and raises if that changes the model's logits.
    `max_length` is the length of the longest sequence that the step must handle.
    """

    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__()
        if model.dtype is torch.float64:
            raise ValueError("asp's attention takes float32, bfloat16 or float16, not float64")
        self.model, self.max_length = model, max_length
        # The step's first call is a dry run without a cache. It fills the three lists below.
        self.cache_shapes: list[tuple[int, int, int]] = []  # (heads, key width, value width)
        self.peaks: list[float] = []  # The largest magnitude of each layer's keys and values.
        self.window_starts = nn.ParameterList()  # A table from `_window_starts` for each mask.
        self._takes_logit_indices = "logits_to_keep" in inspect.signature(model.forward).parameters

        # The probe records the unchanged model's logits on test tokens, `probe.tokens`, so that the
        # step's logits can be compared with them below.
        probe = Probe(model, min(max_length, max_positions(model) or max_length))
        # The logits for each token. This can differ from the number of rows in the input embedding.
        self._logit_count = probe.logit_count
        # Precompute the rotary frequencies, which some models would recompute from each input.
        # LongRoPE keeps a short and a long set, and the callback picks one for each token. The
        # result is the sequence length past which LongRoPE uses its long set, or None.
        self._rope_switch = freeze_rope(model, max_length, lambda: _running.call.uses_long_rope)
        # Llama 4 scales queries by their position. `_attend` does that in the model's place.
        self.query_scales = take_over_query_scaling(model)
        transformers.AttentionInterface.register(_ATTENTION_NAME, _attend)
        transformers.AttentionMaskInterface.register(_ATTENTION_NAME, _first_slots)
        use_attention(model, _ATTENTION_NAME)
        positions = torch.arange(len(tokens := probe.tokens[:_EXAMPLE_TOKENS]))
        self(tokens, positions, positions, positions[:1], cache=[])  # The dry run.
        if not self.cache_shapes:
            raise ValueError("its attention does not go through transformers' AttentionInterface")

        is_float32 = model.dtype is torch.float32
        # A `PackedLayer` is a layer that `asp.pack` or `asp.quantize` has converted.
        is_quantized = any(isinstance(m, PackedLayer) and m.is_quantized for m in model.modules())
        cache = empty_cache(self.cache_shapes, model.dtype, len(probe.tokens) + 1)
        decode = functools.partial(self._decode, cache)
        # In float32 (`is_exact`) the logits may differ by 0.1%, and otherwise by up to 30%.
        probe.require_agreement(decode, is_exact=is_float32 and not is_quantized)
        # Over a long text, the cache is a third of the memory that a step reads, so a float16 cache
        # saves time. But float16 rounds the keys and values. It is used only for a quantized model,
        # whose user has already accepted some rounding.
        low, high = _FLOAT16_RANGE
        uses_float16 = is_float32 and is_quantized and all(low < peak < high for peak in self.peaks)
        self._cache_dtype = torch.float16 if uses_float16 else model.dtype

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        slots: Tensor,
        logit_indices: Tensor,
        cache: list[Tensor],
    ) -> Tensor:
        """Run the tokens, and return the float32 logits that follow those at `logit_indices`.

        Args:
            tokens: The token ids, of shape [tokens].
            positions: Each token's position in its sequence. To select LongRoPE's long frequencies
                for a sequence, the caller adds `max_length` to all its positions.
            slots: Each token's index in the cache.
            logit_indices: The indices in `tokens` of the tokens whose logits are wanted.
            cache: The cache from `empty_cache`, which is updated. It is empty for the dry run.
        """
        uses_long_rope = None
        if self._rope_switch is not None:
            uses_long_rope, positions = positions >= self.max_length, positions % self.max_length
        layers = iter(cache) if cache else None
        _running.call = _Call(self, positions, uses_long_rope, slots, layers, itertools.count())
        try:
            logits: Tensor = self.model(
                input_ids=tokens[None],
                position_ids=positions[None],
                # Without a mask, transformers would search the positions for packed sequences.
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
                return_dict=True,
                **({"logits_to_keep": logit_indices} if self._takes_logit_indices else {}),
            ).logits[0]
        finally:
            del _running.call
        return (logits if self._takes_logit_indices else logits[logit_indices]).float()

    def example(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return arguments to trace `forward` with, and their `dynamic_shapes`."""
        tokens, outputs, pages = torch.export.dims("tokens", "outputs", "pages")
        # These stand for `tokens`, `positions` and `slots`.
        per_token = [torch.zeros(_EXAMPLE_TOKENS, dtype=torch.int64) for _ in range(3)]
        # The cache is stored in pages of `PAGE` slots, and the number of pages is dynamic.
        cache = empty_cache(self.cache_shapes, self._cache_dtype, 3 * PAGE)
        shapes = (*[{0: tokens}] * 3, {0: outputs}, [{1: pages}] * len(cache))
        return (*per_token, torch.arange(2), cache), shapes

    def description(self) -> dict[str, Any]:
        """Return what the runtime must know to call the step. The export's manifest stores it."""
        return {
            "max_length": self.max_length,
            "vocabulary": self.model.get_input_embeddings().weight.shape[0],
            "logits": self._logit_count,
            "layers": self.cache_shapes,
            "cache_dtype": str(self._cache_dtype).removeprefix("torch."),
            "rope_switch": self._rope_switch,
            "defaults": generation_defaults(self.model),
        }

    def check_max_length(self) -> None:
        """Raise or warn if `max_length` exceeds the number of positions in the model's config.

        This runs one token at the last position. A model with a table of position embeddings fails
        there, and a ValueError is raised. A model with rotary embeddings still runs, and gets a
        warning.
        """
        limit, zero = max_positions(self.model), torch.zeros(1, dtype=torch.int64)
        if limit and self.max_length > limit:
            problem = f"max_length is {self.max_length}, but the model has {limit} positions."
            try:
                cache = empty_cache(self.cache_shapes, self.model.dtype, 1)
                self._decode(cache, zero, zero + self.max_length - 1, zero, self.max_length)
            except IndexError as error:
                raise ValueError(problem) from error
            warnings.warn(f"{problem} Beyond those, its text may be poor.", stacklevel=2)

    def _decode(
        self, cache: list[Tensor], tokens: Tensor, positions: Tensor, slots: Tensor, length: int
    ) -> Tensor:
        """Return the logits after the last of `tokens`. Their sequence has `length` tokens."""
        if self._rope_switch is not None and length > self._rope_switch:
            # As in `forward`, this offset selects LongRoPE's long frequencies.
            positions = positions + self.max_length
        return self(tokens, positions, slots, torch.tensor([len(tokens) - 1]), cache)[0]  # type: ignore[no-any-return]


class _Call(NamedTuple):
    """One call of the step. Layers and masks are identified by the order in which they run."""

    step: DecodingStep
    positions: Tensor
    uses_long_rope: Tensor | None  # A flag for each token, if the model has LongRoPE.
    slots: Tensor
    cache: Iterator[Tensor] | None  # The cache of the layers still to run, or None in the dry run.
    mask_numbers: Iterator[int]  # Counts the masks of this call, to index `step.window_starts`.


def _first_slots(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> Tensor:
    """Return the first slot that each token may attend to, shaped like an attention mask.

    transformers calls this once for each kind of mask in the model, such as full or sliding window.
    """
    call: _Call = _running.call
    tables = call.step.window_starts
    if call.cache is None:  # The dry run.
        table = _window_starts(mask_function, call.step.max_length)
        tables.append(nn.Parameter(table, requires_grad=False))
    table, sequence_starts = tables[next(call.mask_numbers)], call.slots - call.positions
    # An empty table means that the mask has no window, so tokens attend to their whole sequence.
    first_slots = sequence_starts + table[call.positions] if len(table) else sequence_starts
    # The result can be negative only while the step is being checked against the model. One check
    # runs tokens at very late positions, but stores them from slot 0 on, with no earlier tokens.
    return first_slots.clamp(min=0)[None, None, :, None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend over the cache. The operands are [1, heads, tokens, width], as transformers has them.

    `attention_mask` is the result of `_first_slots`.
    """
    for name, feature in _UNSUPPORTED_ARGUMENTS.items():
        if kwargs.get(name) is not None:
            raise ValueError(f"the model uses {feature}, which asp's attention kernel lacks")
    call: _Call = _running.call
    if call.cache is None:  # The dry run only records the layer's shapes and magnitudes.
        call.step.cache_shapes.append((key.shape[1], key.shape[3], value.shape[3]))
        call.step.peaks += [float(key.abs().max()), float(value.abs().max())]
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    if not isinstance(attention_mask, Tensor) or attention_mask.dtype is not torch.int64:
        raise ValueError("the model builds or changes its attention mask itself")
    dtype, scale = query.dtype, query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    if (query_scale := call.step.query_scales.get(module)) is not None:
        query = query * query_scale(call.positions)[:, None]
    # The cache's next two tensors hold this layer's keys and values.
    operands = (query.float(), key.float(), value.float(), next(call.cache), next(call.cache))
    first_slots = attention_mask.flatten()
    # A softcap of 0 leaves the attention scores uncapped.
    output = _cached_attention(*operands, call.slots, first_slots, scale, softcap or 0.0)
    return output.to(dtype), None


def _window_starts(may_attend: Callable[..., Tensor], length: int) -> Tensor:
    """Return the first position that each position may attend to, found by binary search.

    `may_attend(batch, head, query position, key position)` is a mask function of transformers. The
    result is empty if every position attends to the whole sequence before it.
    """
    zero, positions = torch.zeros((), dtype=torch.int64), torch.arange(length)
    if may_attend(zero, zero, positions[:-1], positions[1:]).any():
        raise ValueError("the model's tokens attend to later tokens")
    low, high = torch.zeros_like(positions), positions
    for _ in range(length.bit_length()):
        middle = (low + high) // 2
        is_visible = may_attend(zero, zero, positions, middle)
        low, high = low.where(is_visible, middle + 1), middle.where(is_visible, high)
    return high.int() if high.any() else high[:0]
