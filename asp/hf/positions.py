"""Makes a model's position encoding depend on each token alone, as `asp.export` requires.

`asp.export` compiles a language model ahead of time, as a *decoding step*. One call of the step
takes the tokens of several sequences together, and uses asp's key-value cache in place of
transformers'. That breaks three kinds of position encoding, which look at the whole call or at the
cache:

- LongRoPE switches from its short to its long rotary frequencies when the largest position in a
  call passes the model's original context length.
- Dynamic RoPE keeps its frequencies up to the original context length, and then rescales them for
  every longer input.
- Llama 4 scales its queries by an "attention temperature" that it derives from the cache's length.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def freeze_rope(model: nn.Module, max_length: int, is_long: Callable[[], Tensor]) -> int | None:
    """Fix the frequencies of every rotary embedding that would change them at run time.

    Afterwards, a LongRoPE module computes the rotations for both its short and its long
    frequencies, and picks one for each token.

    Args:
        model: The model, which is changed in place.
        max_length: The length of the longest sequence that will run.
        is_long: During a step, returns for each token whether it takes LongRoPE's long frequencies.

    Returns:
        The sequence length past which LongRoPE switches frequencies, or None if it never does.
    """
    switches: set[int] = set()
    for rope in list[Any](model.modules()):
        kinds = _rope_types(rope)
        is_dynamic = any("dynamic" in kind for kind in kinds.values())
        if is_dynamic and max_length > rope.original_max_seq_len:
            raise ValueError(
                f"past {rope.original_max_seq_len} tokens its dynamic RoPE changes with every "
                f"token, so max_length must be at most {rope.original_max_seq_len}"
            )
        lengths = [_original_length(rope, layer) for layer in kinds if kinds[layer] == "longrope"]
        # These are the switching lengths that a sequence of up to `max_length` tokens can pass.
        if reachable := {length for length in lengths if length < max_length}:
            switches |= reachable
            # A copy is fixed to the long frequencies, and the module itself to the short ones.
            rope.long_context = _freeze(copy.deepcopy(rope), max(reachable))
        if is_dynamic or lengths:
            _freeze(rope, position=0)
        # The hook is added after `_freeze` has called the module, because `is_long` works only
        # during a step.
        if reachable:
            rope.register_forward_hook(functools.partial(_select, is_long), with_kwargs=True)
    if len(switches) > 1:
        raise ValueError(f"its layers switch to LongRoPE at different lengths, {sorted(switches)}")
    return next(iter(switches), None)


def bound_dynamic_rope(model: nn.Module) -> None:
    """Fix dynamic RoPE's frequencies, and refuse inputs past its original context length.

    This is for a model that is exported as its own `forward`, and not as a decoding step.
    """

    def require_length(rope: Any, args: Any, kwargs: Any) -> None:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        # While tracing, this comparison becomes a limit on the export's input length.
        if positions.shape[-1] > rope.original_max_seq_len:
            raise ValueError(f"its dynamic RoPE changes past {rope.original_max_seq_len} tokens")

    for rope in model.modules():
        kinds = _rope_types(rope).values()
        if any("dynamic" in kind for kind in kinds) and "longrope" not in kinds:
            _freeze(rope, position=0).register_forward_pre_hook(require_length, with_kwargs=True)


def take_over_query_scaling(model: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Turn off Llama 4's attention temperature, so that the caller can apply it instead.

    Returns:
        For each module that had a temperature, a function that maps positions to the factors by
        which to multiply the queries.
    """
    scales: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
    for attention in list[Any](model.modules()):
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            attention.attn_temperature_tuning = False
            scales[attention] = functools.partial(_temperature, attention)
    return scales


def _temperature(attention: Any, positions: Tensor) -> Tensor:
    """Compute Llama 4's factor for the query at each position, by transformers' formula."""
    periods = ((positions.float() + 1) / attention.floor_scale).floor()
    return periods.log1p() * float(attention.attn_scale) + 1


def _rope_types(module: Any) -> dict[str | None, str]:
    """Return a rotary embedding's kind of RoPE for each layer type, or {} for any other module.

    If all layers use the same kind, the only key is None.
    """
    kinds = getattr(module, "rope_type", None)
    if not hasattr(module, "original_max_seq_len"):
        return {}
    return {None: kinds} if isinstance(kinds, str) else dict(kinds or {})


def _original_length(rope: Any, layer_type: str | None) -> int:
    """Return the context length past which LongRoPE uses its long frequencies."""
    parameters = rope.config.rope_parameters
    parameters = parameters if layer_type is None else parameters[layer_type]
    return int(parameters["original_max_position_embeddings"])


def _freeze(rope: Any, position: int) -> Any:
    """Return the rotary embedding, fixed to the frequencies that it chooses at `position`."""
    kinds = _rope_types(rope)
    for layer_type in kinds:
        # Calling the module makes transformers update its frequencies for this position.
        rope(torch.zeros(1), torch.tensor([[position]]), *([layer_type] if layer_type else []))
    # transformers never updates the frequencies of the "default" kind.
    rope.rope_type = "default" if None in kinds else dict.fromkeys(kinds, "default")
    return rope


def _select(is_long: Callable[[], Tensor], rope: Any, args: Any, kwargs: Any, short: Any) -> Any:
    """As a forward hook, replace the short-context rotation by the long one for flagged tokens.

    A rotation is a (cos, sin) pair or one complex tensor, of shape [1, tokens, width].

    `short` is the module's own output. `is_long()` returns the flags.
    """
    long, mask = rope.long_context(*args, **kwargs), is_long()[None, :, None]
    if isinstance(short, Tensor):
        return torch.where(mask, long, short)
    return tuple(torch.where(mask, *pair) for pair in zip(long, short, strict=True))
