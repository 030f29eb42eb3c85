import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_on_masks, assert_same_state, mlp, pruned, rows, snapshot, train
from torch import nn

import asp

GOLDEN = Path(__file__).parent / "golden"


class Varied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Embedding(12, 32)
        self.first = nn.Linear(32, 32).to(torch.bfloat16)
        self.conv = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(8)
        self.head = nn.Linear(32, 12, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("flags", torch.rand(5) > 0.5)
        self.register_buffer("nothing", torch.empty(0, 3))
        self.settings = {"seed": seed}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state


def varied_and_pruned():
    model = Varied()
    asp.prune_model(model, algo=asp.MASK_2D_BEST, layers="first")
    asp.prune_model(model, sparsity=0.8, layers="conv")
    with torch.no_grad():
        model.first.weight[0] = 0  # kept, although zero
    return model


def packable(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))


def tensors(model):
    return {key: each for key, each in model.state_dict().items() if torch.is_tensor(each)}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("shard_size", ["1GB", 1500])
def test_everything_comes_back(tmp_path, device, shard_size):
    model = varied_and_pruned()
    asp.save_compressed(model, tmp_path, max_shard_size=shard_size)
    assert (len(list(tmp_path.iterdir())) > 2) == (shard_size == 1500)
    with torch.device(device):
        loaded = Varied(seed=1)
    assert asp.load_compressed(loaded, str(tmp_path)) is loaded

    torch.testing.assert_close(tensors(loaded), tensors(model), rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(model))
    assert loaded.head.weight is loaded.table.weight
    assert loaded.settings == {"seed": 0}
    assert rows(loaded) == rows(model) | {"table.weight": rows(loaded)["table.weight"]}


@pytest.mark.parametrize("version", [1, 3])
def test_the_golden_checkpoint_opens_whole(version):
    loaded = asp.load_compressed(Varied(seed=1), GOLDEN / f"checkpoint_v{version}")
    expected = load_file(GOLDEN / "expected_v1.safetensors")
    masks = {key[5:]: expected.pop(key) for key in list(expected) if key.startswith("mask ")}
    torch.testing.assert_close(tensors(loaded), expected, rtol=0, atol=0)
    torch.testing.assert_close(asp.get_masks(loaded), masks)
    assert rows(loaded)["first.weight"]["algo"] == "mask_2d_best"
    assert loaded.settings == {"seed": 0}


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 0.565), (torch.float32, 0.535)])
def test_two_four_takes_little_more_than_half(tmp_path, dtype, most):
    layer = pruned(nn.Linear(512, 512, bias=False).to(dtype))
    asp.save_compressed(layer, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size <= most * layer.weight.nbytes


def test_what_would_not_shrink_stays_dense_and_keeps_its_mask(tmp_path):
    layer = pruned(nn.Linear(64, 64), sparsity=0.02)
    asp.save_compressed(layer, tmp_path)
    assert set(load_file(tmp_path / "model.safetensors")) == {"weight", "bias"}
    loaded = asp.load_compressed(nn.Linear(64, 64), tmp_path)
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(layer))


def test_fine_tuning_goes_on_under_the_loaded_masks(tmp_path):
    model, loaded = pruned(mlp()), pruned(mlp(seed=1), 1, 4)
    optimizer = asp.decorate(torch.optim.AdamW(loaded.parameters()))
    asp.save_compressed(asp.compile(model), tmp_path)
    asp.load_compressed(loaded, tmp_path)
    train(loaded, optimizer, 3)
    assert_on_masks(loaded, asp.get_masks(model))
    assert asp.get_masks(asp.load_compressed(loaded, tmp_path, with_mask=False)) == {}


def test_zeros_become_masks_where_none_were_saved(tmp_path):
    model = pruned(mlp(), with_mask=False, layers="0")
    asp.save_compressed(model, tmp_path)
    masks = asp.get_masks(asp.load_compressed(mlp(seed=1), tmp_path))
    torch.testing.assert_close(masks, {"0.weight": model[0].weight != 0})


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_packed_load_runs_saves_and_unpacks(tmp_path, device):
    model, x = pruned(packable()), torch.randn(5, 64)
    asp.save_compressed(model, tmp_path / "first")
    with torch.device(device):
        loaded = packable(1)
    asp.load_compressed(loaded, tmp_path / "first", packed=True)
    assert rows(loaded)["2.weight"]["kernel_reason"] == "packed"
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), model(x))
    asp.save_compressed(loaded, tmp_path / "second")
    for again in (asp.load_compressed(packable(2), tmp_path / "second"), asp.unpack(loaded)):
        assert_same_state(again, snapshot(model))
        torch.testing.assert_close(asp.get_masks(again), asp.get_masks(model))


def test_a_compiled_model_runs_the_loaded_weights(tmp_path):
    model, other, x = pruned(mlp()), pruned(mlp(seed=1)), torch.randn(5, 16)
    compiled = asp.compile(model, kernels="sparse", backend="eager")
    asp.save_compressed(other, tmp_path)
    with torch.no_grad():
        compiled(x)
        asp.load_compressed(compiled, tmp_path)
        torch.testing.assert_close(compiled(x), other(x))


def test_views_of_one_buffer_and_lazy_layers(tmp_path):
    model, whole = nn.Linear(8, 4), torch.randn(40)
    model.weight.data, model.bias.data = whole[:32].view(4, 8), whole[30:34]
    asp.save_compressed(model, tmp_path)
    assert_same_state(asp.load_compressed(nn.LazyLinear(4), tmp_path), snapshot(model))


def test_a_weight_that_lost_its_pattern_is_saved_whole_with_a_warning(tmp_path):
    model = pruned(mlp())
    model.load_state_dict(mlp(seed=2).state_dict())
    with pytest.warns(UserWarning, match="lost its 2:4 pattern.*asp.apply_masks"):
        asp.save_compressed(model, tmp_path)
    assert_same_state(asp.load_compressed(mlp(seed=1), tmp_path), snapshot(model))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda: mlp(width=64), r"'0.weight' has shape \[32, 16\]"),
        (lambda: mlp().append(nn.Linear(8, 8)), "lacks '3.weight'"),
        (lambda: mlp()[:1], "the model has no '2."),
        (lambda: asp.pack(pruned(packable(1))), "asp.unpack"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(tmp_path, target, message):
    asp.save_compressed(pruned(mlp(seed=2)), tmp_path)
    model = target()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        asp.load_compressed(model, tmp_path)
    assert_same_state(model, before)


def test_a_meta_buffer_that_no_checkpoint_holds_is_named(tmp_path):
    model = mlp()
    model.register_buffer("scale", torch.ones(2), persistent=False)
    asp.save_compressed(model, tmp_path)
    with pytest.raises(ValueError, match="'scale' is on the meta device"):
        asp.load_compressed(copy.deepcopy(model).to("meta"), tmp_path)


def test_what_cannot_be_stored_is_named_and_leaves_no_folder(tmp_path):
    model = Varied()
    model.settings = {"when": object()}
    with pytest.raises(ValueError, match=r"'_extra_state'.*never pickles"):
        asp.save_compressed(model, tmp_path / "out")
    with pytest.raises(ValueError, match=r"'0.weight' has no values"):
        asp.save_compressed(mlp().to("meta"), tmp_path / "out")
    with pytest.raises(ValueError, match="max_shard_size"):
        asp.save_compressed(mlp(), tmp_path / "out", max_shard_size="big")
    assert list(tmp_path.iterdir()) == []


def test_the_index_lists_every_key_of_every_shard(tmp_path):
    asp.save_compressed(varied_and_pruned(), tmp_path, max_shard_size="2KiB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    found = {key: file.name for file in tmp_path.glob("*.safetensors") for key in load_file(file)}
    assert index["weight_map"] == found
