import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import pruned, with_another_mask
from tiny_models import inputs_for, tiny
from two_ranks import WRAPPERS, Uneven, assert_sparse, fsdp, full

import asp

each_wrapper = pytest.mark.parametrize(
    "wrap", [lambda model: model, *WRAPPERS.values()], ids=["plain", *WRAPPERS]
)
OPTIONS = {"steps": 24, "lr": 3e-3, "loss_fn": F.mse_loss}


def alone():
    """Return a context in which asp sees a single process."""
    return mock.patch.object(dist, "is_initialized", lambda: False)


def batches():
    return list(torch.randn(70, 32, 16, generator=torch.Generator().manual_seed(1)))


def own_halves():
    return [batch[dist.get_rank() :: 2] for batch in batches()]


def in_one_process():
    with alone():
        model = pruned(Uneven())
        return asp.distill(model, Uneven(), batches(), **OPTIONS), dict(model.state_dict())


@each_wrapper
@pytest.mark.parametrize("wrap_teacher", [lambda model: model, fsdp], ids=["whole", "sharded"])
def test_two_ranks_with_half_of_each_batch_match_one_process(wrap, wrap_teacher):
    (losses, weights), model = in_one_process(), wrap(pruned(Uneven()))
    found = asp.distill(model, wrap_teacher(Uneven()), own_halves(), **OPTIONS)
    assert found == pytest.approx(losses, rel=1e-4) and losses[-1] < 0.8 * losses[0]
    torch.testing.assert_close(full(model.state_dict()), weights)
    assert_sparse(model)
    assert all(parameter.grad is None for parameter in model.parameters())


@each_wrapper
@pytest.mark.parametrize("as_data", [list, iter])
def test_ranks_with_the_same_data_divide_it(wrap, as_data):
    data, model, seen = batches(), pruned(Uneven()), []

    def note(module, args):
        if torch.is_grad_enabled():
            seen.append(next(at for at, each in enumerate(data) if torch.equal(each, args[0])))

    model.register_forward_pre_hook(note)
    asp.distill(model := wrap(model), Uneven(), as_data(data), **OPTIONS)
    dist.all_gather_object(both := [None, None], seen)
    assert len(seen) == 24 and len({*both[0], *both[1]}) == 48
    assert_sparse(model)


@each_wrapper
def test_a_run_resumes_on_two_ranks_or_in_one_process(wrap, folder, tmp_path):
    (losses, weights), steps = in_one_process(), itertools.count()

    def failing(output, target):
        if torch.is_grad_enabled() and next(steps) == 11:
            raise KeyboardInterrupt
        return F.mse_loss(output, target)

    model, options = wrap(pruned(Uneven())), {**OPTIONS, "checkpoint": folder / "run"}
    with pytest.raises(KeyboardInterrupt):
        asp.distill(model, Uneven(), own_halves(), **options | {"loss_fn": failing}, save_every=5)
    torch.testing.assert_close(full(model.state_dict()), dict(pruned(Uneven()).state_dict()))
    (tmp_path / "copy").write_bytes((folder / "run").read_bytes())
    dist.barrier()
    model = wrap(pruned(with_another_mask(Uneven())))  # The file brings its own masks.
    assert asp.distill(model, Uneven(), own_halves(), **options) == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(full(model.state_dict()), weights)
    assert_sparse(model)
    with alone():
        model = pruned(Uneven())
        asp.distill(model, Uneven(), batches(), **options | {"checkpoint": tmp_path / "copy"})
    torch.testing.assert_close(dict(model.state_dict()), weights)


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_a_sharded_transformer_trains_as_a_whole_one(name):
    teacher = tiny(name)
    whole, sharded = pruned(copy.deepcopy(teacher)), pruned(copy.deepcopy(teacher))
    fsdp(sharded, [each for each in sharded.modules() if type(each).__name__.endswith("Layer")])
    data = [inputs_for(teacher, seed) for seed in range(70)]
    expected = asp.distill(whole, teacher, data, steps=6)
    assert asp.distill(sharded, teacher, data, steps=6) == pytest.approx(expected, rel=1e-3)
    assert_sparse(sharded)


def test_a_bad_batch_on_one_rank_raises_on_both():
    data = own_halves()
    data[5] = data[5] * (torch.nan if dist.get_rank() else 1)
    with pytest.raises(ValueError, match="the loss is nan"):
        asp.distill(pruned(Uneven()), Uneven(), data, **OPTIONS | {"steps": 70})
