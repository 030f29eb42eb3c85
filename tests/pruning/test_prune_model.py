import copy
import io
import json
import weakref

import pytest
import torch
from support import assert_on_masks, assert_same_state, mlp, pruned, rows, snapshot
from torch import nn

import asp
from asp.pruning import method
from asp.pruning.scored_masks import by_scores


def same_masks(first, second):
    first, second = asp.get_masks(first), asp.get_masks(second)
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def through_pickle(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_the_model_is_still_the_users_model():
    model = mlp()
    parameters, before = list(model.parameters()), snapshot(model)
    asp.prune_model(model)
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(before)
    assert not list(model.buffers())
    masks = asp.get_masks(model)
    assert_on_masks(model, masks)
    assert_same_state(model, {name: value * masks.get(name, 1) for name, value in before.items()})
    x = torch.randn(2, 16)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_has_its_own_masks(duplicate):
    model = pruned(mlp())
    twin = duplicate(model)
    assert same_masks(model, twin)
    asp.prune_model(twin, 1, 4)
    assert asp.calculate_density(asp.get_masks(model)["0.weight"]) == 0.5


def test_a_deleted_model_is_freed_at_once():
    model = pruned(nn.Linear(8, 8))
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": algo} for algo in asp.MaskAlgo),
        {"n": 4, "m": 8, "algo": "mask_2d_best"},
        {"sparsity": 0.7},
    ],
)
def test_pruning_twice_changes_nothing(options):
    model = mlp()
    model[0].weight.data[:9, ::2] = 0
    twin = copy.deepcopy(pruned(model, **options))
    assert_same_state(pruned(model, **options), snapshot(twin))
    assert same_masks(model, twin)


def test_unstructured_pruning_takes_each_layers_smallest():
    model = mlp()
    magnitudes = model[0].weight.detach().abs()
    kept = asp.get_masks(pruned(model, sparsity=0.75))["0.weight"]
    assert kept.sum() == 128
    assert magnitudes[kept].min() >= magnitudes[~kept].max()


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.5}])
def test_random_masks_depend_on_the_seed_alone(options):
    models = [mlp(seed) for seed in range(3)]
    random_state = torch.get_rng_state()
    for model, seed in zip(models, (5, 5, 6), strict=True):
        asp.prune_model(model, method="random", seed=seed, **options)
    assert same_masks(models[0], models[1])
    assert not same_masks(models[0], models[2])
    assert rows(models[0])["0.weight"]["density"] == 0.5
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("options", [{}, {"algo": "mask_2d_greedy"}, {"sparsity": 0.6}])
def test_from_zeros_adopts_a_checkpoint_and_leaves_its_dense_layers(options):
    source, model = pruned(mlp(1), layers="0", **options), mlp(2)
    model.load_state_dict(source.state_dict())
    asp.prune_model(model, method="from_zeros", **options)
    assert same_masks(model, source)
    assert_same_state(model, snapshot(source))
    assert "dense" in rows(model)["2.weight"]["skipped"]


def test_from_zeros_names_the_pattern_that_it_found_instead():
    with pytest.raises(ValueError, match=r"'0.weight' holds 50% zeros.*n=4, m=8"):
        asp.prune_model(pruned(mlp(), 4, 8, with_mask=False), method="from_zeros")


def test_without_masks_only_zeros_are_left():
    model = pruned(mlp(), with_mask=False)
    assert asp.check_sparsity(model[0].weight)
    assert not any("_asp" in vars(module) for module in model.modules())
    assert asp.get_masks(pruned(pruned(mlp()), with_mask=False)) == {}


def test_a_later_call_replaces_only_the_selected_masks():
    model = pruned(pruned(mlp()), 1, 4, layers=["2"])
    assert [(row["pattern"], row["skipped"]) for row in rows(model).values()] == [
        ("2:4", None),
        ("1:4", None),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 4}, "n=4, m=4"),
        ({"n": 0}, "n=0"),
        ({"algo": "fast"}, "'fast'"),
        ({"method": "obs"}, "'obs'.*magnitude"),
        ({"sparsity": 60}, "sparsity=60.*fraction"),
        ({"sparsity": float("nan")}, "sparsity=nan"),
        ({"sparsity": 0.5, "m": 8}, "conflicts"),
        ({"sparsity": 0.5, "algo": asp.MASK_2D_BEST}, "conflicts"),
        ({"layers": ["9"]}, "'9' matches nothing"),
        ({"layers": ["1"]}, "'1' holds no weight"),
        ({"layers": []}, "nothing to prune"),
        ({"m": 7}, r"(?s)nothing to prune.*0.weight: its input dimension \(16\)"),
        ({"method": "from_zeros"}, "(?s)nothing to prune.*no zeros to adopt"),
    ],
)
def test_bad_options_raise_and_change_nothing(options, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        asp.prune_model(model, **options)
    assert_same_state(model, before)
    assert not any("_asp" in vars(module) for module in model.modules())


def holding(value):
    layer = nn.Linear(8, 8)
    layer.weight.data[3, 3] = value
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: holding(torch.nan), "NaN or inf"),
        (lambda: holding(-torch.inf), "NaN or inf"),
        (lambda: nn.LazyLinear(8), "lazy.*forward pass"),
        (lambda: nn.Linear(8, 8, device="meta"), "meta.*Load"),
    ],
)
def test_a_weight_without_usable_values_is_named_and_can_be_excluded(make, message):
    model = nn.Sequential(nn.Linear(8, 8), make())
    before = snapshot(model[0])
    with pytest.raises(ValueError, match=rf"'1.weight'.*{message}"):
        asp.prune_model(model)
    assert_same_state(model[0], before)
    asp.set_excluded_layers(model, ["1"])
    assert list(asp.get_masks(pruned(model))) == ["0.weight"]


def test_get_masks_returns_copies():
    model = pruned(mlp())
    asp.get_masks(model)["0.weight"].fill_(True)
    assert_on_masks(model, asp.get_masks(model))


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.8}])
@pytest.mark.parametrize("convert", [lambda model: model, nn.Module.double, nn.Module.bfloat16])
def test_apply_masks_mends_even_one_entry(options, convert):
    model = convert(pruned(mlp(), **options))
    masks = asp.get_masks(model)
    model[0].weight.data[tuple((~masks["0.weight"]).nonzero()[40])] = torch.nan
    assert not rows(model)["0.weight"]["valid"]
    assert "asp.apply_masks" in str(asp.summary(model))
    asp.apply_masks(model)
    assert_on_masks(model, masks)


def test_apply_masks_takes_another_models_masks():
    source, model = pruned(mlp(1)), mlp(2)
    asp.apply_masks(model, source=source)
    assert_on_masks(model, asp.get_masks(source))
    assert same_masks(model, source)
    with pytest.raises(ValueError, match="same architecture"):
        asp.apply_masks(mlp(width=8), source=source)


def test_remove_masks_leaves_the_zeros_and_no_trace():
    model = mlp()
    asp.set_excluded_layers(model, ["2"])
    masks = asp.get_masks(pruned(model))
    asp.remove_masks(model)
    assert_on_masks(model, masks)
    assert not any("_asp" in vars(module) for module in model.modules())


def test_the_summary_reads_the_real_tensors():
    summary = asp.prune_model(mlp(), algo=asp.MASK_2D_BEST, layers=["0"])
    assert json.loads(json.dumps(summary.to_dict()))["layers"][0] == {
        "name": "0.weight",
        "shape": [32, 16],
        "pattern": "2:4",
        "algo": "mask_2d_best",
        "density": 0.5,
        "valid": True,
        "masked": True,
        "skipped": None,
        "found_by": "registry",
        "kernel": None,
        "kernel_reason": None,
        "changed": None,
        "fallback": None,
        "choice": None,
        "input_grad_kernel": None,
        "input_grad_reason": None,
        "weight_grad_kernel": None,
        "weight_grad_reason": None,
        "dtype": "float32",
    }
    assert str(summary).splitlines()[1].split()[:5] == ["0.weight", "32x16", "2:4", "2D", "50.0%"]
    assert rows(pruned(mlp(), 4, 8, with_mask=False))["0.weight"]["pattern"] == "4:8"


def test_a_method_needs_only_to_register(monkeypatch):
    monkeypatch.setitem(method.all_methods(), "smallest", None)  # so that it is taken out again

    @method.register(method.Chooser)
    def smallest(candidate, pattern, seed):
        return by_scores(candidate, pattern, lambda views: (1 / each.abs() for each in views))

    model = mlp()
    largest = asp.create_mask(model[0].weight)
    asp.prune_model(model, method="smallest")
    assert torch.equal(asp.get_masks(model)["0.weight"], ~largest)
