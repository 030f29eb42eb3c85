import pytest
import torch
from support import assert_on_masks, batch, mlp, pruned, rows, runs_sparse, train
from timm.utils import ModelEma, ModelEmaV2, ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import asp

AVERAGES = {
    "swa": lambda model: AveragedModel(model, use_buffers=True),
    "ema": lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
    "timm 1": lambda model: ModelEma(model, 0.5),
    "timm 2": lambda model: ModelEmaV2(model, 0.5),
    "timm 3": lambda model: ModelEmaV3(model, 0.5),
}
each_average = pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)


def inner(ema):
    return ema.ema if isinstance(ema, ModelEma) else ema.module


def follow(ema, model, policy=None):
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), 0.05), policy)
    for step in range(4):
        train(model, optimizer, range(step, step + 1))
        (ema.update_parameters if isinstance(ema, AveragedModel) else ema.update)(model)


@each_average
def test_an_average_of_a_pruned_model_runs_and_saves_sparse(average, tmp_path):
    model = pruned(mlp())
    ema = average(model)
    follow(ema, model)
    assert_on_masks(inner(ema), asp.get_masks(model))
    assert not torch.equal(inner(ema)[0].weight, model[0].weight)
    with torch.no_grad():
        asp.compile(inner(ema), backend="eager", kernels="sparse")(batch()[0])
    assert len(runs_sparse(inner(ema))) == 2
    asp.save_compressed(inner(ema), tmp_path)
    assert_on_masks(asp.load_compressed(mlp(1), tmp_path), asp.get_masks(model))


@each_average
@pytest.mark.parametrize("is_early", [True, False], ids=["made before pruning", "masks moved"])
def test_an_average_takes_the_models_masks(average, is_early):
    model = mlp() if is_early else pruned(mlp())
    ema = average(model)
    if isinstance(ema, AveragedModel):
        ema.update_parameters(model)  # the first update is a plain copy
    follow(ema, pruned(model), None if is_early else asp.SET(update={"stop": 2}))
    assert not asp.check_sparsity(inner(ema)[0].weight)
    asp.apply_masks(ema, source=torch.compile(model))
    assert_on_masks(inner(ema), asp.get_masks(model))
    assert all(row["valid"] and row["masked"] for row in rows(inner(ema)).values())


def test_saving_an_average_of_a_prepared_model_warns(tmp_path):
    model = mlp()
    asp.prepare(model)
    ema = AveragedModel(model)
    follow(ema, model, asp.SRSTE())
    with pytest.warns(UserWarning, match=r"saved unpruned.*apply_masks\(ema, source=model\)"):
        asp.save_compressed(ema.module, tmp_path)
