"""Files that the release f013f3a wrote, from the models in released_models.py, keep opening."""

from pathlib import Path

import pytest
import torch
import transformers
from released_models import Saveable, Wrapper, gpt2
from safetensors.torch import load_file
from support import pruned, rows

import asp
import asp.hf

GOLDEN = Path(__file__).parent / "golden"
EXPECTED = load_file(GOLDEN / "expected.safetensors")
MASKS = {name.removeprefix("mask."): EXPECTED[name] for name in EXPECTED if "mask." in name}
OPENERS = {
    "transformers": transformers.AutoModelForCausalLM.from_pretrained,
    "asp.hf": asp.hf.SparseAutoModelForCausalLM.from_pretrained,
    "load_compressed": lambda folder: asp.load_compressed(gpt2(), folder),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def unpickle(name):
    return torch.load(GOLDEN / f"{name}.pt", weights_only=False)


def assert_gives(output, name):
    """A last-bit difference between processors can change how an activation is quantized."""
    tolerance = 2e-3 if name in ("gpt2_int8", "quantized") else 1e-5
    torch.testing.assert_close(output, EXPECTED[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("name", ["gpt2_float", "gpt2_int8"])
def test_a_transformers_folder_keeps_its_outputs_and_masks(name, opener):
    model = OPENERS[opener](GOLDEN / name)
    assert_gives(model(EXPECTED["ids"]).logits, name)
    dtype = rows(model)["transformer.h.0.attn.c_attn.weight"]["dtype"]
    assert dtype == ("int8" if name == "gpt2_int8" else "float32")
    torch.testing.assert_close(asp.get_masks(asp.unpack(model)), MASKS)


def test_a_wrapped_model_opens_with_and_without_its_wrapper():
    folder = GOLDEN / "gpt2_wrapped"
    for model in (asp.load_compressed(Wrapper(gpt2()), folder), OPENERS["asp.hf"](folder)):
        assert_gives(model(EXPECTED["ids"]).logits, "gpt2_float")


def from_state_dict():
    model = asp.quantize(pruned(Saveable()))
    model.load_state_dict(load_file(GOLDEN / "quantized_state_dict.safetensors"))
    return model


@pytest.mark.parametrize(
    "load",
    [
        lambda: unpickle("quantized"),
        lambda: asp.load_compressed(Saveable(), GOLDEN / "quantized"),
        from_state_dict,
    ],
    ids=["pickle", "checkpoint", "state_dict"],
)
def test_a_smoothed_int8_convolution_keeps_its_outputs_and_formats(load):
    model = load()
    assert_gives(model(EXPECTED["images"]), "quantized")
    kernels = [row["kernel"].partition(" (")[0] for row in rows(model).values()]
    assert kernels == ["sparse 2:4 int8", "sparse 8:16 int8", "dense int8"]
    with pytest.raises(ValueError, match="save_compressed"):
        model.save_pretrained("unused")


def test_a_compiled_model_with_generate_opens():
    model = unpickle("compiled")
    with torch.compiler.set_stance("force_eager"):
        assert_gives(model.generate(EXPECTED["images"]), "compiled")
    assert list(asp.get_masks(model)) == ["0.weight", "2.weight"]


def test_a_summary_and_a_comparison_keep_their_figures():
    for report, figures in unpickle("reports")[:2]:
        assert figures.items() <= report.to_dict().items()
        assert str(report)
