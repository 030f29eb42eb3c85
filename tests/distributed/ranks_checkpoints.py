import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import pruned
from tiny_models import inputs_for, logits, tiny
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from two_ranks import POLICIES, WRAPPERS, Uneven, assert_sparse, fsdp, full, start, train

import asp
from asp.hf import SparseAutoModelForCausalLM

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, 0.05),
    "stateless": lambda parameters: torch.optim.SGD(parameters, 0.1),
}


def job(wrap, policy, optimizer="adam", seed=0):
    model = wrap(start(Uneven(seed), policy))
    return model, asp.decorate(OPTIMIZERS[optimizer](model.parameters()), POLICIES[policy]())


def save(model, optimizer, folder, options=None):
    parts = get_state_dict(model, optimizer, options=options)
    dcp.save(dict(zip(("model", "optim"), parts, strict=True)), checkpoint_id=folder)


def load(model, optimizer, folder, options=None):
    weights, moments = get_state_dict(model, optimizer, options=options)
    dcp.load({"model": weights, "optim": moments}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
    )


def assert_equal(model, other):
    for read in (asp.get_masks, lambda module: module.state_dict()):
        torch.testing.assert_close(full(read(model)), full(read(other)), rtol=0, atol=0)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("wrapper", "optimizer", "is_flat"),
    [
        ("fsdp", "adam", False),
        ("fsdp", "adam", True),
        ("fsdp", "stateless", False),
        ("fsdp", "stateless", True),
        ("ddp", "adam", True),
    ],
)
def test_resuming_through_dcp_is_exact(wrapper, optimizer, is_flat, policy, folder):
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat, strict=optimizer == "adam")
    straight, first, second = (
        job(WRAPPERS[wrapper], policy, optimizer, seed) for seed in (0, 0, 1)
    )
    train(*straight, 6)
    train(*first, 3)
    save(*first, folder, options)
    load(*second, folder, options)
    for run in (first, second):
        train(*run, range(3, 6))
        assert_equal(run[0], straight[0])


def test_a_sharded_run_resumes_unsharded(folder):
    first, second = job(fsdp, "SRSTE"), job(lambda model: model, "SRSTE", seed=1)
    train(*first, 3)
    save(*first, folder)
    load(*second, folder)
    train(*first, range(3, 5))
    train(*second, range(3, 5), alone=True)
    torch.testing.assert_close(full(first[0].state_dict()), dict(second[0].state_dict()))


def test_a_full_state_dict_resumes_sharded():
    options = StateDictOptions(full_state_dict=True)
    first, second = job(fsdp, "SRSTE"), job(fsdp, "SRSTE", seed=1)
    train(*first, 3)
    weights, moments = copy.deepcopy(get_state_dict(*first, options=options))
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=moments, options=options)
    for run in (first, second):
        train(*run, range(3, 5))
    assert_equal(first[0], second[0])


@pytest.mark.parametrize("is_broadcast", [False, True])
def test_a_model_that_was_not_pruned_keeps_the_loaded_zeros_and_warns(is_broadcast, folder):
    first, model = job(fsdp, "fixed"), fsdp(Uneven(seed=1))
    train(*first, 2)
    optimizer = asp.decorate(OPTIMIZERS["adam"](model.parameters()))
    if is_broadcast:
        options = StateDictOptions(
            full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True
        )
        weights, moments = get_state_dict(*first, options=options)
        set_model_state_dict(model, weights, options=options)
        set_optimizer_state_dict(model, optimizer, moments, options=options)
    else:
        save(*first, folder)
        load(model, optimizer, folder)
    with pytest.warns(UserWarning, match="prune or prepare the model as before"):
        train(model, optimizer, 2)
    assert asp.check_sparsity(model.first.weight) and asp.check_sparsity(model.odd.weight)


def test_a_policy_refuses_to_start_over_in_a_model_that_was_not_pruned(folder):
    first, model = job(fsdp, "SRSTE"), fsdp(Uneven(seed=1))
    train(*first, 2)
    save(*first, folder)
    optimizer = asp.decorate(OPTIMIZERS["adam"](model.parameters()), asp.SRSTE())
    load(model, optimizer, folder)
    with pytest.raises(RuntimeError, match="SRSTE cannot resume"):
        train(model, optimizer, 1)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_compressed_checkpoint_opens_whole_and_wrapped(wrap, folder):
    model, optimizer = job(wrap, "RigL")
    train(model, optimizer, 3)
    with torch.no_grad():
        model(torch.ones(2, 16))
    asp.save_compressed(model, folder)
    dist.barrier()
    assert_equal(asp.load_compressed(Uneven(seed=1), folder), model)
    assert_equal(asp.load_compressed(wrap(Uneven(seed=1)), folder), model)


def test_a_failed_save_raises_on_every_rank(folder):
    (folder / "file").touch()
    with pytest.raises((NotADirectoryError, RuntimeError), match="is a file"):
        asp.save_compressed(fsdp(pruned(Uneven())), folder / "file")


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.filterwarnings("ignore:.*pruned by magnitude")
def test_the_whole_flow(name, folder):
    if dist.get_rank() == 0:
        tiny(name).save_pretrained(folder / "dense")
        model = SparseAutoModelForCausalLM.from_pretrained(folder / "dense")
        batches = [inputs_for(model, seed) for seed in range(4)]
        asp.prune_model(model, method="sparsegpt", calibration=batches)
        model.save_compressed(folder / "pruned")
    dist.barrier()

    model = SparseAutoModelForCausalLM.from_pretrained(folder / "pruned")
    masks, before = asp.get_masks(model), logits(model)
    fsdp(model, model.transformer.h if name == "gpt2" else model.model.layers)
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), 1e-2))
    for step in range(3):
        ids = inputs_for(model, 2 * step + dist.get_rank())["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_sparse(model)
    after = logits(model)
    is_first = dist.get_rank() == 0
    model.save_pretrained(folder / "tuned", save_compressed=True, is_main_process=is_first)

    tuned = SparseAutoModelForCausalLM.from_pretrained(folder / "tuned")
    assert type(tuned) is type(tiny(name)) and tuned.sparsity_config.sparsity_structure == "2:4"
    torch.testing.assert_close(asp.get_masks(tuned), masks)
    torch.testing.assert_close(logits(tuned), after)
    assert not torch.allclose(after, before)
    asp.load_compressed(model, folder / "pruned")
    torch.testing.assert_close(logits(model), before)
