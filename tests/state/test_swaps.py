import copy
import gc

import pytest
import torch
from support import assert_on_masks, mlp, pruned, train
from torch import nn

import asp


def by_torch_ao(model):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model, inplace=False)


def by_torchao(model):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    rounding = IntxFakeQuantizeConfig(torch.int8, "per_channel")
    quantize_(model, QATConfig(weight_config=rounding, step="prepare"))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
@pytest.mark.parametrize("swap", [by_torch_ao, by_torchao])
def test_masks_survive_quantization_aware_training(swap):
    masks, model = asp.get_masks(pruned(mlp())), swap(pruned(mlp()))
    gc.collect()
    assert type(model[0]) is not nn.Linear
    train(model, asp.decorate(torch.optim.AdamW(model.parameters())), 2)
    assert_on_masks(model, masks)
    torch.testing.assert_close(asp.get_masks(copy.deepcopy(model)), masks)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_they_survive_in_assigned_weights_and_in_a_copy_made_at_once():
    masks = asp.get_masks(model := pruned(mlp()))
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    model = by_torchao(model)
    gc.collect()
    torch.testing.assert_close(asp.get_masks(copy.deepcopy(model)), masks)


def test_a_masked_weight_can_swap_its_content():
    masks = asp.get_masks(model := pruned(mlp()))
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach().clone()))
    train(model, asp.decorate(torch.optim.AdamW(model.parameters())), 2)
    assert_on_masks(model, masks)


def test_another_holder_of_a_weight_keeps_no_old_mask():
    model = pruned(mlp())
    holder = nn.ParameterList(model.parameters())
    masks = asp.get_masks(pruned(model, 1, 4))
    assert not asp.get_masks(holder)
    train(model, asp.decorate(torch.optim.AdamW(holder)), 2)
    assert_on_masks(model, masks)


def test_removing_masks_reaches_a_module_that_was_swapped_out():
    model = pruned(mlp())
    old, model[0] = model[0], nn.Linear(16, 32)
    model[0].weight = old.weight
    assert "0.weight" in asp.get_masks(model)
    asp.remove_masks(model)
    train(model, asp.decorate(torch.optim.AdamW(model.parameters())), 2)
    assert not asp.get_masks(model) and not asp.check_sparsity(old.weight)


@pytest.mark.parametrize("way", ["state_dict", "checkpoint", "source", "optimizer"])
def test_a_2d_mask_turns_1d_with_a_warning(tmp_path, way):
    model = pruned(mlp(), algo=asp.MASK_2D_BEST)
    asp.save_compressed(other := pruned(mlp(1)), tmp_path)
    with pytest.warns(UserWarning, match="was pruned 2:4 2D, but .* are 2:4\\."):
        if way == "checkpoint":
            asp.load_compressed(model, tmp_path)
        else:
            model.load_state_dict(other.state_dict())
        if way == "optimizer":
            ours, theirs = (asp.decorate(torch.optim.SGD(m.parameters())) for m in (model, other))
            ours.load_state_dict(theirs.state_dict())
        asp.apply_masks(model, source=other if way == "source" else None)
    assert_on_masks(model, asp.get_masks(other))
