"""Has a causal language model generate its own calibration text, for users who have no data.

Calibration is running a model on sample inputs, to measure which weights matter before pruning.
"""

from __future__ import annotations

import copy
import numbers
from typing import Any

import torch
import transformers
from torch import Tensor

from asp._compat.language_models import is_causal, max_positions
from asp._progress import progress
from asp.calibration.batches import eval_mode, input_device
from asp.calibration.fast_matmuls import FastMatmuls
from asp.data.tokenizing import with_start_tokens
from asp.state.weights import unwrap

_BATCH_SIZE = 32
_PLACEHOLDER = "Zzyzx"  # A rare word, to find where a chat template puts the user's message.


def generate_calibration(
    model: Any, tokenizer: Any = None, *, samples: int = 64, length: int = 256, seed: int = 0
) -> list[dict[str, Tensor]]:
    """Sample text from a causal language model, as data for `prune_model`, `distill` or `compare`.

    Call this before pruning. Tokens are sampled from the model's full distribution, whatever its
    generation config says. With a chat template, the model writes both sides of a conversation.

    Args:
        model: A causal language model from transformers. It is not changed.
        tokenizer: The model's tokenizer. Without it, each text starts from the config's
            beginning-of-sequence token, and no chat template is used.
        samples: The number of batches. Each is `{"input_ids": ...}`, of shape [1, length].
        length: The number of tokens in each batch.
        seed: Seeds the sampling. torch's global random state is not changed.
    """
    model = unwrap(model)  # The module inside wrappers such as DDP and `torch.compile`.
    if not is_causal(model):
        raise ValueError(
            f"{type(model).__name__} is not a causal language model, so it cannot generate its own "
            "calibration data. Give it batches of real inputs."
        )
    for name, value in (("samples", samples), ("length", length)):
        if not isinstance(value, numbers.Integral) or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}.")
    positions = max_positions(model)
    if positions and length > positions:
        raise ValueError(f"length={length} is more than the model's {positions} positions.")
    if tokenizer is None:
        config = model.config.get_text_config()
        opening, vocab_size = [_start_token(config)], config.vocab_size
    else:
        # `with_start_tokens` prepends the tokenizer's BOS token, or the like, if it is missing.
        opening = with_start_tokens(_opening_tokens(tokenizer), tokenizer)
        vocab_size = len(tokenizer)
    if len(opening) >= length:
        raise ValueError(f"length={length} leaves no room after the {len(opening)} opening tokens.")
    generator, texts = torch.Generator().manual_seed(seed), []
    # `FastMatmuls` runs dense matmuls through faster CPU kernels.
    with eval_mode(model), torch.no_grad(), FastMatmuls():
        for start in progress(range(0, samples, _BATCH_SIZE), "Generating text", "batch"):
            rows = min(_BATCH_SIZE, samples - start)
            ids = torch.tensor(opening, device=input_device(model)).repeat(rows, 1)
            texts += _sample_continuations(model, ids, length, vocab_size, generator).split(1)
    return [{"input_ids": text.to("cpu", copy=True)} for text in texts]


def _start_token(config: Any) -> int:
    """Return the config's BOS token, or else its EOS token, after which a new text starts too."""
    tokens = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
    return next((t for t in tokens if isinstance(t, int) and 0 <= t < config.vocab_size), 0)


def _opening_tokens(tokenizer: Any) -> list[int]:
    """Return the tokens that every text starts from.

    The result is the first of the following that exists: what the chat template puts before the
    user's first message, the special tokens that the tokenizer puts before any text, its BOS or EOS
    token, and a newline.
    """
    if getattr(tokenizer, "chat_template", None):
        chat = [{"role": "user", "content": _PLACEHOLDER}]
        before = tokenizer.apply_chat_template(chat, tokenize=False).partition(_PLACEHOLDER)[0]
        # A trailing space would become a token of its own, though it belongs to the next word.
        if ids := tokenizer(before.rstrip(" "), add_special_tokens=False)["input_ids"]:
            return list(ids)
    if start := with_start_tokens([], tokenizer):
        return start
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return [token]
    return list(tokenizer("\n")["input_ids"]) or [0]


def _sample_continuations(
    model: Any, ids: Tensor, length: int, vocab_size: int, generator: torch.Generator
) -> Tensor:
    """Extend each row of `ids` to `length` tokens, by sampling token ids below `vocab_size`.

    Sampling goes on after an end-of-text token. The model then starts a new text, as it did in
    training.
    """

    def sample(_: Tensor, logits: Tensor) -> Tensor:
        # `generate` would sample with torch's global generator. So it runs greedily instead, and
        # this logits processor draws a token with `generator` and sets all other logits to -inf.
        cdf = logits[:, :vocab_size].float().softmax(dim=1).cumsum(dim=1)
        if not cdf[:, -1].isfinite().all():
            raise ValueError("the model's logits contain NaN or inf. Check its weights and dtype.")
        uniform = torch.rand(len(cdf), 1, generator=generator, device="cpu").to(cdf.device)
        tokens = torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=cdf.shape[1] - 1)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

    # `generate` takes any unset option, such as a repetition penalty, from the model's generation
    # config. Replacing that config on a shallow copy leaves the user's model as it is.
    clone = copy.copy(model)
    clone.generation_config = transformers.GenerationConfig(max_length=length, use_cache=True)
    processors = transformers.LogitsProcessorList([sample])  # type: ignore[list-item]
    return clone.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=processors)  # type: ignore[no-any-return]
