"""Which weights on a GPU are 2:4, and their compressed copies.

A CUDA graph replays no Python, so a compiled model's guard calls `refresh` before each run. A copy
is made there, outside the graph's memory pool, and is only ever rewritten in place: a replay reads
the new values at the old address.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from asp.kernels import records
from asp.kernels.cuda import cusparselt
from asp.kernels.packing import TWO_FOUR
from asp.masks.checks import holds
from asp.masks.pattern import NM
from asp.model.versions import readable_bytes, stamp_of, version_of

TRANSPOSABLE = "2:4 2D"
_SAMPLED_ENTRIES = 61


@dataclass
class Known:
    format: str | None = None  # None unless the weight is 2:4
    copies: dict[torch.dtype, Tensor] = field(default_factory=dict)
    sample: tuple[int, list[float]] | None = None  # and the version it was taken at
    mask: tuple[weakref.ref[Tensor], int, str | None] | None = None  # its version and format


_known: weakref.WeakKeyDictionary[records.Record, Known] = weakref.WeakKeyDictionary()


def refresh(weight: Tensor, owner: Tensor | None, copy_as: torch.dtype | None = None) -> Known:
    """What the weight is now. Nothing is known of one that changed while a graph is captured."""
    record, version = records.record_of(weight), version_of(weight if owner is None else owner)
    known = _known.setdefault(record, Known())
    outdated = [] if copy_as is None or copy_as in known.copies else [copy_as]
    if record.checked_at != version:
        if cusparselt.is_capturing():
            return Known()
        known.format = _vouched_format(weight, record, known) or _format_of(weight)
        outdated += known.copies
    if known.format is not None and outdated and not cusparselt.is_capturing():
        with torch.inference_mode(False), torch.no_grad():
            for dtype in outdated:
                fresh = cusparselt.compress(weight.to(dtype))
                known.copies.setdefault(dtype, fresh).copy_(fresh)
    record.checked_at = version
    return known


def notice_writes(weights: Sequence[Tensor]) -> None:
    """Writes through `.data` move no version. One transfer fetches a sample of all the weights."""
    if cusparselt.is_capturing():
        return
    for device in {weight.device for weight in weights}:
        own = [weight for weight in weights if weight.device == device]
        samples = torch.stack([_sample(weight) for weight in own]).tolist()
        for weight, sample in zip(own, samples, strict=True):
            record, version = records.record_of(weight), version_of(weight)
            known = _known.setdefault(record, Known())
            if (
                known.sample is not None
                and known.sample[0] == version
                and known.sample[1] != sample
            ):
                records.mark_stale(weight)
                if (masked := record.masked_owner(weight)) is not None:
                    masked[1].agreed = None
            known.sample = (version, sample)


def _sample(weight: Tensor) -> Tensor:
    entries = readable_bytes(weight) // weight.element_size()
    step = (entries - 1) // (_SAMPLED_ENTRIES - 1)
    step -= step > 0 and step % 2 == 0  # odd, so that it meets every place in a group
    return weight.detach().as_strided([_SAMPLED_ENTRIES], [step])


def _vouched_format(weight: Tensor, record: records.Record, known: Known) -> str | None:
    """The mask's format, if an optimizer has just applied it: that saves a stall on every step."""
    masked = record.masked_owner(weight)
    if masked is None or known.format is None or masked[1].agreed != stamp_of(masked[0]):
        return None
    kept = masked[1].kept
    if known.mask is None or known.mask[0]() is not kept or known.mask[1] != version_of(kept):
        format = _format_of(records.kept_in(weight, *masked))
        known.mask = (weakref.ref(kept), version_of(kept), format)
    return known.mask[2]


def _format_of(matrix: Tensor) -> str | None:
    if not holds(matrix, NM(2, 4), input_dim=1):
        return None
    return TRANSPOSABLE if holds(matrix, NM(2, 4), input_dim=0) else TWO_FOUR
