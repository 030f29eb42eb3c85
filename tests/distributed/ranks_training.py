import copy

import peft
import pytest
import torch
import torch.distributed as dist
from support import Recorder, pruned, rows
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from two_ranks import (
    POLICIES,
    WRAPPERS,
    Uneven,
    assert_ranks_agree,
    assert_sparse,
    fsdp,
    full,
    start,
    train,
)

import asp
from asp._compat.distributed import gathered_parameters, local_part
from asp.hf import mask_lora
from asp.state.versions import is_unwatchable

each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def sgd(model, policy=None):
    return asp.decorate(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), policy)


def assert_same(model, alone, **tolerances):
    torch.testing.assert_close(full(asp.get_masks(model)), asp.get_masks(alone))
    torch.testing.assert_close(full(model.state_dict()), dict(alone.state_dict()), **tolerances)


@each_wrapper
@pytest.mark.parametrize("is_pruned_first", [True, False])
@pytest.mark.parametrize("policy", POLICIES)
def test_two_ranks_match_one_process(wrap, is_pruned_first, policy):
    options = {"algo": asp.MASK_2D_BEST}
    alone = start(Uneven(), policy, **options)
    train(alone, sgd(alone, POLICIES[policy]()), 6, alone=True)
    if is_pruned_first:
        model = wrap(start(Uneven(), policy, **options))
    else:
        model = start(wrap(Uneven()), policy, **options)
    train(model, sgd(model, POLICIES[policy]()), 6)
    assert_sparse(model)
    assert_same(model, alone)
    for name, row in rows(alone).items():
        assert rows(model)[name]["changed"] == row["changed"]


@each_wrapper
@pytest.mark.parametrize(
    "options",
    [
        {"sparsity": 0.7, "distribution": "global"},
        {"sparsity": 0.7, "distribution": "erk", "method": "random"},
        {"n": 1, "example_inputs": torch.ones(2, 16)},
        {"calibration": [torch.randn(64, 16, generator=torch.Generator().manual_seed(0))]},
    ],
    ids=["global", "erk", "exported", "admm"],
)
@pytest.mark.filterwarnings("ignore:.*prunes all of")
def test_a_wrapped_model_is_pruned_as_a_plain_one(wrap, options):
    alone, model = pruned(Uneven(), **options), wrap(Uneven())
    with torch.no_grad():
        model(torch.ones(2, 16))  # FSDP leaves gathered parameters behind
        asp.prune_model(model, **options)
        torch.testing.assert_close(model(torch.ones(2, 16)), alone(torch.ones(2, 16)))
    assert_same(model, alone, rtol=0, atol=0)


@each_wrapper
@pytest.mark.parametrize("when", ["before", "after", "inside"])
@pytest.mark.parametrize("method", ["magnitude", "random", "sparsegpt"])
@pytest.mark.filterwarnings("ignore:.*lost the 2.4 pattern")
def test_ranks_agree_despite_their_seeds_and_tied_scores(wrap, when, method):
    rank = dist.get_rank()
    model = Uneven(seed=rank)
    with torch.no_grad():
        model.odd.weight[:3], model.first.weight[2:] = 0, 0.25
    calibration = [torch.randn(64, 16)] if method == "sparsegpt" else None
    options = {"method": method, "seed": rank, "calibration": calibration}
    if when == "before":
        model = wrap(pruned(model, **options))
    else:
        model = wrap(model)
        asp.prune_model(getattr(model, "module", model) if when == "inside" else model, **options)
    if when == "after":
        assert_sparse(model)
    train(model, sgd(model, asp.SET(update={"steps": [1]}, seed=rank)), 3)
    assert_sparse(model)
    assert all(mask.sum() * 2 == mask.numel() for mask in full(asp.get_masks(model)).values())


def test_ddp_hands_out_masks_that_only_the_first_rank_has():
    model = DistributedDataParallel(Uneven() if dist.get_rank() else pruned(Uneven()))
    train(model, sgd(model), 2)
    assert_sparse(model)


def test_masks_and_shadows_are_sharded_with_their_weights():
    model = fsdp(pruned(Uneven()))
    optimizer = sgd(model, asp.SRSTE())
    train(model, optimizer, 1)
    fields = optimizer.state_dict()["state"][0]
    for tensor in (asp.get_masks(model)["table"], fields["asp_mask"], fields["asp_shadow"]):
        assert tensor.placements == model.table.placements and tensor.to_local().shape == (6, 8)
    assert asp.check_sparsity(model.odd.weight) and asp.calculate_density(model.odd.weight) == 0.5
    assert torch.equal(
        asp.create_mask(model.odd.weight).to_local(), model.odd.weight.to_local() != 0
    )


def test_a_step_with_fixed_masks_gathers_nothing(monkeypatch):
    model = fsdp(pruned(Uneven()))
    optimizer = sgd(model)
    train(model, optimizer, 1)
    monkeypatch.setattr(DTensor, "full_tensor", None)
    train(model, optimizer, 2)
    monkeypatch.undo()
    assert_sparse(model)


def test_ddps_references_do_not_make_weights_look_exported():
    model = nn.parallel.DistributedDataParallel(pruned(Uneven()))
    train(model, sgd(model), 2)
    assert not is_unwatchable(model.module.first.weight)


def test_a_forward_pass_before_the_step_hides_no_mask():
    model = fsdp(pruned(Uneven()))
    model(torch.ones(2, 16)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch.no_grad():
        model(torch.ones(2, 16))
    asp.decorate(optimizer).step()
    assert_sparse(model)


def test_a_write_on_one_rank_is_noticed_by_both():
    model = fsdp(pruned(Uneven()))
    optimizer = sgd(model)
    train(model, optimizer, 1)
    if dist.get_rank() == 1:
        model.odd.weight.detach().to_local().fill_(1)
    assert not rows(model)["odd.weight"]["valid"]
    with pytest.warns(UserWarning, match=r"'odd\.weight' changed outside"):
        train(model, optimizer, 1)
    assert_sparse(model)


@each_wrapper
def test_other_sparse_weights_bring_their_pattern(wrap):
    model, other = wrap(pruned(Uneven())), wrap(pruned(Uneven(seed=1)))
    optimizer = sgd(model)
    train(model, optimizer, 1)
    model.load_state_dict(other.state_dict())
    train(model, optimizer, 1)
    torch.testing.assert_close(full(asp.get_masks(model)), full(asp.get_masks(other)))


@each_wrapper
def test_a_compiled_model_trains_alike(wrap):
    alone, model = pruned(Uneven()), wrap(pruned(Uneven()))
    train(alone, sgd(alone), 3, alone=True)
    recorder, is_ddp = Recorder(), wrap is DistributedDataParallel
    compiled = asp.compile(model, backend=recorder, kernels="sparse" if is_ddp else "auto")
    train(compiled, sgd(compiled), 3)
    assert_same(model, alone)
    assert bool(recorder.asp_ops()) == is_ddp
    assert is_ddp or "FSDP" in rows(compiled)["first.weight"]["kernel_reason"]


def test_forcing_sparse_kernels_under_fsdp_raises():
    compiled = asp.compile(fsdp(pruned(Uneven())), backend="eager", kernels="sparse")
    with pytest.raises(Exception, match="cannot run sparse: FSDP"), torch.no_grad():
        compiled(torch.ones(2, 16))


def test_a_whole_ema_takes_a_sharded_models_masks():
    ema = Uneven()
    model = pruned(fsdp(copy.deepcopy(ema)))
    asp.apply_masks(ema, source=model)
    assert_same(model, ema)


@pytest.mark.parametrize(
    "call",
    [
        asp.pack,
        lambda model: asp.permute_channels(model, torch.ones(2, 16)),
        lambda model: asp.prune_model(model, permute=True, example_inputs=torch.ones(2, 16)),
        lambda model: asp.sensitivity(model, [torch.ones(2, 16)]),
        lambda model: asp.prune_model(model, calibration=[torch.ones(2, 16)], max_divergence=1),
    ],
)
def test_what_needs_a_whole_model_says_so(call):
    with pytest.raises(ValueError, match="before fully_shard"):
        call(fsdp(pruned(Uneven())))


def test_calibration_that_fails_on_one_rank_raises_on_both_and_changes_nothing():
    model = fsdp(Uneven())
    batch = torch.full((4, 16), torch.nan if dist.get_rank() else 1.0)
    with pytest.raises((ValueError, RuntimeError), match="nothing was pruned"):
        asp.prune_model(model, calibration=[batch])
    assert_same(model, Uneven(), rtol=0, atol=0)
    assert_ranks_agree(model.state_dict())


@pytest.mark.parametrize("is_wrapper_given", [True, False])
def test_ddp_replicas_stay_one_model_when_each_permutes_and_distills(is_wrapper_given):
    model = DistributedDataParallel(Uneven())
    given = model if is_wrapper_given else model.module
    torch.manual_seed(dist.get_rank())
    batches = [torch.randn(8, 16) * torch.rand(16) ** 4]
    asp.prune_model(given, calibration=batches, permute=True)
    asp.distill(given, Uneven(), batches, steps=3)
    if not is_wrapper_given:
        train(model, sgd(model), 1)
    assert_sparse(model)


def test_distilling_keeps_a_ddp_part_without_masks_equal_on_all_ranks():
    teacher = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    model = pruned(nn.Sequential(*map(DistributedDataParallel, copy.deepcopy(teacher))))
    torch.manual_seed(dist.get_rank())
    asp.distill(model, teacher, [torch.randn(64, 16) for _ in range(4)], steps=16)
    assert model[1].module.bias.any()
    assert_ranks_agree(model.state_dict())


def test_hybrid_shardings_replicas_take_the_first_ones_masks():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards"))
    model = fully_shard(pruned(Uneven(), method="random", seed=dist.get_rank()), mesh=mesh)
    train(model, sgd(model), 2)
    assert_sparse(model)


@each_wrapper
def test_an_undecorated_optimizer_keeps_the_masks(wrap):
    alone, model = pruned(Uneven()), wrap(pruned(Uneven()))
    train(alone, sgd(alone), 3, alone=True)
    train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 3)
    assert_sparse(model)
    torch.testing.assert_close(full(asp.get_masks(model)), asp.get_masks(alone))


def test_an_undecorated_zero_redundancy_optimizer_keeps_the_masks():
    model = nn.parallel.DistributedDataParallel(pruned(Uneven()))
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), 3)
    assert_sparse(model)


@pytest.mark.parametrize("units", ["model", "lora_", "base_layer"])
def test_masked_adapters_train_under_fsdp_as_in_one_process(units):
    def adapted():
        config = peft.LoraConfig(r=4, target_modules=["first", "odd"], init_lora_weights=False)
        return mask_lora(peft.get_peft_model(pruned(Uneven()), config))

    alone, model = adapted(), adapted()
    layers = [
        layer for name, layer in model.named_modules() if units in name and type(layer) is nn.Linear
    ]
    fsdp(model, [] if units == "model" else layers)
    train(alone, sgd(alone), 3, alone=True)
    train(model, sgd(model), 3)
    assert_same(model, alone)


def test_the_insides_of_dtensor_and_fsdp_are_where_asp_looks():
    model = fully_shard(Uneven(), reshard_after_forward=False)
    sharded = model.table
    assert local_part(sharded).data_ptr() == sharded.to_local().data_ptr()
    model(torch.ones(2, 16))
    pairs = {id(gathered): behind for gathered, behind in gathered_parameters(type(model))}
    assert pairs[id(model.table)] is sharded is not model.table
