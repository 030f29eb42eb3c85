"""`asp.quantize`. It has `asp.hf` generate the calibration text of a causal language model."""

from __future__ import annotations

from torch import nn

from asp import _native
from asp._compat.language_models import is_causal, max_positions
from asp.calibration.batches import Calibration
from asp.formats import table
from asp.inference.quantize import quantize_model
from asp.layers.selection import Entries
from asp.pruning.budget import Budget
from asp.state.weights import Model, unwrap_unsharded

_GENERATED_LENGTH = 256


def quantize(
    model: Model,
    weights: str = "int8",
    *,
    calibration: Calibration | None = None,
    layers: Entries | None = None,
    min_agreement: float | None = None,
    max_divergence: float | None = None,
) -> Model:
    """Quantize the weights of linears and convolutions in place, for inference on a CPU.

    Each weight gets the smallest format that holds its zeros, so a 2:4 weight runs on a sparse
    kernel. The layers take and return floats. `summary` says why a layer was not quantized as
    requested, and `unpack` restores float weights and masks.

    Args:
        model: A pruned, packed or dense model.
        weights: The number format, "int8" or "int4". With "int4", a language model's output head
            and other fragile layers stay in int8 if measuring shows that they should.
        calibration: Sample batches of the model's inputs, as for `prune_model`. They show which
            input channels hold outliers, which are then smoothed as in SmoothQuant, and the weights
            are rounded so that their errors cancel on such inputs. Without any batches, "int8" uses
            one random input. "int4" has a causal language model generate text, and refuses other
            models.
        layers: Names, globs or module types to quantize; all by default.
        min_agreement: A budget for "int4", from 0 to 1: how often the result must give the answer
            that `model` gives now, on held-out calibration batches. The most fragile layers stay
            in int8, as many as that takes.
        max_divergence: The same kind of budget for any model. It limits the KL divergence for
            logits, and otherwise the relative squared error.

    Returns:
        `model`. A call that fails or is interrupted never leaves the model partly quantized.

    >>> import asp
    >>> layer = nn.Linear(64, 16)
    >>> _ = asp.prune_model(layer)
    >>> asp.summary(quantize(layer)).to_dict()["layers"][0]["dtype"]
    'int8'
    """
    needs_calibration = table.needs_calibration(weights)  # This raises for an unknown format.
    has_budget = min_agreement is not None or max_divergence is not None
    budget = Budget(min_agreement, max_divergence) if has_budget else None
    if has_budget and not needs_calibration:
        raise ValueError(
            f"a budget applies only to int4, not to {weights}. Ask for int4, or give no budget."
        )
    # This strips wrappers such as DDP and torch.compile, and raises if FSDP shards the model.
    root = unwrap_unsharded(model, "quantized")

    def get_calibration() -> Calibration | None:
        is_missing = calibration is None and needs_calibration
        return _generated_text(root, weights) if is_missing else calibration

    quantize_model(root, weights, get_calibration, layers, budget)
    _native.return_freed_memory()  # The C allocator would hold on to the float weights' memory.
    return model


def _generated_text(model: nn.Module, number_format: str) -> Calibration:
    if not is_causal(model) or model.main_input_name != "input_ids":
        raise ValueError(
            f"{number_format} needs calibration data to stay accurate, and {type(model).__name__} "
            "cannot generate its own. Pass some batches of its inputs as calibration=, or use "
            "int8, which needs none."
        )
    from asp.hf.self_calibration import generate_calibration

    length = min(max_positions(model) or _GENERATED_LENGTH, _GENERATED_LENGTH)
    return generate_calibration(model, length=length)
