"""The loop that runs an exported language model, with continuous batching.

The export holds one compiled function, the *decoding step* (see `asp.hf.decoding_step`). The step
takes a flat list of tokens, each with its position in its sequence and its *slot*, which is its
index in the key-value cache. So a batch needs no padding, one step can mix prompts with newly
generated tokens, and requests may join or leave between any two steps.

Some models use LongRoPE, a rotary position embedding that switches to a second, *long* set of
frequencies once a sequence passes a certain length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asp.runtime import archive, kv_cache
from asp.runtime.kv_cache import Slab, SlabCache
from asp.runtime.requests import Request

_MAX_STEP_TOKENS = 512  # Larger steps are no faster, and their activations take more memory.


class _Chunk(NamedTuple):
    """The tokens of one request that a step runs: those after the cached ones, up to `end`."""

    request: Request
    slab: Slab
    end: int


class Decoder:
    """Advances its requests together, one step at a time. It is not thread-safe.

    At most `max_running` requests hold a slab of the cache at a time. The others wait in order.
    """

    def __init__(self, export: archive.LoadedExport, max_running: int) -> None:
        config = export.manifest["language_model"]
        self._run, self._max_running = export.run, max_running
        self._max_length: int = config["max_length"]
        # A longer sequence uses LongRoPE's long frequencies. "rope_switch" is None if none can.
        self._rope_switch: int = config["rope_switch"] or self._max_length
        # A sequence that overflows a float16 cache moves to the float32 one, and the others stay.
        self._cache, self._float32_cache = (
            SlabCache(config["layers"], dtype, self._max_length, max_running)
            for dtype in (getattr(torch, config["cache_dtype"]), torch.float32)
        )
        self._slabs: dict[Request, Slab | None] = {}  # For each unfinished request.

    def set_requests(self, requests: Iterable[Request]) -> None:
        """Have the next steps work on these unfinished requests. Any other gives up its slab."""
        slabs = {request: self._slabs.pop(request, None) for request in requests}
        for slab in filter(None, self._slabs.values()):
            slab.is_free = True
        # The running requests stay in front of the waiting ones.
        self._slabs = dict(sorted(slabs.items(), key=lambda item: item[1] is None))

    def step(self) -> None:
        """Run the next tokens of the running requests, and give each one its logits.

        A request that fails is finished and gets its `error` set. The others are not affected.
        """
        running = itertools.islice(self._slabs, self._max_running)
        pairs = [(request, self._slab_of(request)) for request in running]
        # Requests that need only one token go first, so that a long prompt does not hold them up.
        pairs.sort(key=lambda pair: len(pair[0].tokens) - len(pair[1].tokens) > 1)
        chunks, room = [], _MAX_STEP_TOKENS
        for request, slab in pairs:
            if count := min(len(request.tokens) - len(slab.tokens), room):
                chunks.append(_Chunk(request, slab, len(slab.tokens) + count))
                room -= count
        for cache in (self._cache, self._float32_cache):
            if in_cache := [chunk for chunk in chunks if chunk.slab in cache]:
                self._advance(cache, in_cache)
        self.set_requests([request for request in self._slabs if not request.is_finished])

    def _slab_of(self, request: Request) -> Slab:
        if (slab := self._slabs[request]) is None:
            # A token whose logits are needed must run, even if its key and value are cached.
            reusable = [] if request.needs_all_logits else request.tokens[:-1]
            slab = self._slabs[request] = self._cache.take(reusable)
        # When LongRoPE switches frequencies, all the keys of the sequence change.
        if (is_long := len(request.tokens) > self._rope_switch) != slab.uses_long_rope:
            slab.tokens, slab.uses_long_rope = [], is_long
        return slab

    def _advance(self, cache: SlabCache, chunks: list[_Chunk]) -> None:
        """Run chunks that share a cache, and hand out their logits."""
        try:
            all_logits = self._logits(cache, chunks)
        except Exception as error:
            self._recover(cache, chunks, error)
            return
        for (request, slab, end), logits in zip(chunks, all_logits, strict=True):
            slab.tokens += request.tokens[len(slab.tokens) : end]
            try:
                if len(logits):
                    request.receive(logits, end)
            except Exception as error:
                request.fail(error)

    def _recover(self, cache: SlabCache, chunks: list[_Chunk], error: Exception) -> None:
        """Run the chunks of a failed step one by one, so that only the cause of the error fails."""
        request, slab, _ = chunks[0]
        if len(chunks) > 1:
            for chunk in chunks:
                self._advance(cache, [chunk])
        elif kv_cache.OVERFLOW in str(error):
            slab.is_free, self._slabs[request] = True, self._float32_cache.take([])
        else:
            request.fail(error)

    def _logits(self, cache: SlabCache, chunks: list[_Chunk]) -> tuple[Tensor, ...]:
        """Call the compiled step, and return the rows of logits that each chunk needs, if any."""
        cache.reserve(max(len(chunk.request.tokens) for chunk in chunks))
        tokens, positions, slots, logit_indices = (list[int]() for _ in range(4))
        counts = []
        for request, slab, end in chunks:
            start, first_slot = len(slab.tokens), cache.first_slot(slab)
            # Adding `max_length` to a position tells the step to use LongRoPE's long frequencies.
            offset = self._max_length if slab.uses_long_rope else 0
            tokens += request.tokens[start:end]
            positions += range(offset + start, offset + end)
            slots += range(first_slot + start, first_slot + end)
            count = end - start if request.needs_all_logits else int(end == len(request.tokens))
            logit_indices += range(len(tokens) - count, len(tokens))
            counts.append(count)
        # The step must compute the logits of at least one token, even if none are needed.
        columns = (tokens, positions, slots, logit_indices or [0])
        inputs = [torch.from_numpy(np.array(column, np.int64)) for column in columns]
        (logits,) = self._run([*inputs, *cache.tensors])
        return logits[: len(logit_indices)].split_with_sizes(counts)
