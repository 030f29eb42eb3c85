import copy
import io
from pathlib import Path

import pytest
import torch
from support import assert_on_masks, assert_same_state, mlp, pruned, rows, snapshot, train
from torch import optim

import asp

GOLDEN = Path(__file__).parent / "golden" / "optimizer_state_v1.pt"


def checkpoint(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("order", ["pdmo", "dopm", "mopd", "pomd", "dmo", "mod"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.LBFGS])
def test_resuming_is_exact_in_any_order_with_or_without_pruning_again(kind, order, steps_before):
    model = pruned(mlp(), algo=asp.MASK_2D_BEST)
    optimizer = asp.decorate(kind(model.parameters(), lr=0.01))
    train(model, optimizer, steps_before)
    saved = checkpoint(model, optimizer)
    train(model, optimizer, range(3, 5))

    fresh = mlp(1)
    resumed = kind(fresh.parameters())
    actions = {
        "p": lambda: asp.prune_model(fresh, algo=asp.MASK_2D_BEST),
        "d": lambda: asp.decorate(resumed),
        "m": lambda: fresh.load_state_dict(saved["model"]),
        "o": lambda: resumed.load_state_dict(saved["optimizer"]),
    }
    for action in order:
        actions[action]()
    train(fresh, resumed, range(3, 5))
    assert_same_state(fresh, snapshot(model))
    assert_on_masks(fresh, asp.get_masks(fresh))
    assert rows(fresh)["0.weight"]["algo"] == "mask_2d_best"


def test_restored_masks_reach_copies_of_a_model_that_was_never_pruned():
    model, fresh = pruned(mlp()), mlp(1)
    saved = checkpoint(model, asp.decorate(optim.Adam(model.parameters())))
    fresh.load_state_dict(saved["model"])
    asp.decorate(optim.Adam(fresh.parameters())).load_state_dict(saved["optimizer"])
    torch.testing.assert_close(asp.get_masks(copy.deepcopy(fresh)), asp.get_masks(model))


def test_a_parameter_outside_any_module_keeps_its_restored_mask():
    layer = pruned(torch.nn.Linear(8, 8, bias=False))
    weight = torch.nn.Parameter(layer.weight.detach().clone())
    optimizer = asp.decorate(optim.SGD([weight], lr=1.0))
    optimizer.load_state_dict(asp.decorate(optim.SGD(layer.parameters(), lr=1.0)).state_dict())
    weight.sum().backward()
    optimizer.step()
    assert torch.equal(weight != 0, layer.weight != 0)


def test_a_kept_weight_that_is_zero_stays_kept():
    model, fresh = pruned(mlp()), pruned(mlp(1))
    masks = asp.get_masks(model)
    model[0].weight.data[0] = 0
    saved = checkpoint(model, asp.decorate(optim.Adam(model.parameters())))
    fresh.load_state_dict(saved["model"])
    asp.decorate(optim.Adam(fresh.parameters())).load_state_dict(saved["optimizer"])
    assert torch.equal(asp.get_masks(fresh)["0.weight"], masks["0.weight"])


def test_saving_and_loading_leave_the_live_state_and_the_checkpoint_alone():
    model = pruned(mlp())
    optimizer = asp.decorate(optim.Adam(model.parameters()))
    train(model, optimizer, 1)
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert set(saved) == {"state", "param_groups"}
    assert saved["state"][0]["asp_mask"].dtype == torch.bool
    assert set(optimizer.state[model[0].weight]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: fields.update(asp_mask=torch.ones(4, 4)), r"shape \[4, 4\]"),
        (lambda fields: fields.update(asp_version=2), "version 2.*Upgrade"),
        (lambda fields: fields.pop("asp_mask"), "cannot be restored"),
    ],
)
def test_a_mask_that_cannot_be_restored_raises_and_changes_nothing(damage, message):
    model, fresh = pruned(mlp()), pruned(mlp(1))
    optimizer = asp.decorate(optim.Adam(model.parameters()))
    train(model, optimizer, 1)
    saved = optimizer.state_dict()
    damage(saved["state"][2])
    masks, resumed = asp.get_masks(fresh), asp.decorate(optim.Adam(fresh.parameters()))
    with pytest.raises(ValueError, match=message):
        resumed.load_state_dict(saved)
    assert not resumed.state
    assert torch.equal(asp.get_masks(fresh)["0.weight"], masks["0.weight"])


def test_format_version_1_still_loads():
    """Layer 0 is 2:4 in 2D and has Adam state. Layer 2 is 75% sparse, and frozen without state."""
    saved, model = torch.load(GOLDEN, weights_only=True), mlp(width=8)
    optimizer = asp.decorate(optim.Adam(model.parameters()))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.state[model[0].weight]["step"] == 2
    train(model, optimizer, 1)
    assert_on_masks(model, {name: saved["model"][name] != 0 for name in ("0.weight", "2.weight")})
    assert [(row["pattern"], row["algo"], row["density"]) for row in rows(model).values()] == [
        ("2:4", "mask_2d_best", 0.5),
        ("unstructured", None, 0.25),
    ]
